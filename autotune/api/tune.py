"""`autotune.tune`."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.api.running import RUN_KEYS, Config, RunOptions, run_measured, run_options
from autotune.errors import InvalidInput
from autotune.hardware.topology import detect
from autotune.inputs.files import AnyPath
from autotune.inputs.values import reject_unknown, several
from autotune.problems.command.file import as_typed, read_space
from autotune.problems.command.function import FunctionTrials
from autotune.problems.command.knobs import knobs_from
from autotune.problems.command.problem import Tuning, widest
from autotune.problems.command.space import SPACE_KEYS, Space, space_from
from autotune.problems.command.trials import CommandTrials, Places
from autotune.problems.timing.runs import TRIAL_SECONDS
from autotune.tuning.problem import Runner, Settings
from autotune.tuning.racing.sampler import RacingSampler
from autotune.tuning.studies import Record

_OWN_KEYS = tuple(key for key in SPACE_KEYS if key not in ("command", "knobs"))


def tune(
    measure: Callable[[Settings], Any] | AnyPath | Sequence[str] | None = None,
    space: Mapping[str, Any] | AnyPath | None = None,
    *,
    command: Sequence[str] | str | None = None,
    narrow: Mapping[str, Any] | None = None,
    **options: Any,
) -> Config:
    """Finds the best setting of any function or command, by racing repeated runs.

    Args:
        measure: A function that takes one dict of settings and returns the metric, or a dict that
            holds it. In its place, the path of a space file or a command's list of words.
        space: Each knob's values, as in `{"threads": [1, 2, 4]}`, or the path of a space file.
        command: The words of a command to tune, with a `{placeholder}` for each knob.
        narrow: Other values for some of a space file's knobs, as in `{"threads": [1, 2]}`.
        options: The other keys of a space file (`direction`, `metric`, `constraints`, `guard`,
            `setup`, `before_each`, `env`, `default`, `by`, `tolerance`), and those of every job
            (`trials`, `timeout`, `trial_timeout`, `seed`, `jobs`, `study`, `storage`, `launcher`,
            `partition`, `account`, `time_limit`, `slurm_options`).

    Returns:
        The best value of each knob, and `evidence`.
    """
    reject_unknown(options, (*_OWN_KEYS, *RUN_KEYS), "argument")
    options = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in options.items()}  # arrays
    running = run_options(options).with_defaults(trial_timeout=TRIAL_SECONDS)
    if running.trials == 0:
        raise InvalidInput("tune has nothing to predict from, so trials must be at least 1.")
    function = measure if callable(measure) else None
    if isinstance(measure, str | os.PathLike) and space is None:
        space = measure
    elif measure is not None and function is None:
        command = measure if command is None else command  # type: ignore[assignment]
    if not isinstance(narrow, Mapping | None):
        raise InvalidInput("narrow must give values to knobs, as in {'threads': [1, 2]}.")
    path = None
    described: dict[str, Any] = {"knobs": space}
    if isinstance(space, str | os.PathLike):
        described, path = read_space(space)
    described |= {
        k: v
        for k, v in {**options, "command": command}.items()
        if k in SPACE_KEYS and v is not None
    }
    if (function is None) == (described.get("command") is None):
        raise InvalidInput("Give either a function or a command to tune.")
    try:
        described = _narrowed(described, narrow or {})
        if function is None:
            places = Places(Path.cwd(), path.absolute().parent if path else Path.cwd())
            tuning = _for_command(described, places, running)
        else:
            tuning = _for_function(described, function, running)
    except InvalidInput as error:
        raise InvalidInput(f"{space}: {error}" if path else error) from None
    name = path.stem if path else Path(tuning.space.command[0]).name if not function else "tune"
    problem = tuning.problem(name, _job(described, tuning.space, running))
    sampler = RacingSampler(tuning.race(), running.seed)
    return run_measured(problem, tuning.runner(), sampler, tuning.answer, running)


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """For `check`: the way to measure a stored study's winner again, and its settings."""
    assert record.config is not None
    if "command" not in record.job:
        raise InvalidInput(
            f"The study {record.name} tuned a Python function, which a study cannot hold. "
            "Call autotune.tune again under a new study name."
        )
    evidence = record.config["evidence"]
    folders = (Path(evidence["folders"][key]) for key in ("cwd", "here"))
    places = Places(*(folder if folder.is_dir() else Path.cwd() for folder in folders))
    described = {key: value for key, value in record.job.items() if key in SPACE_KEYS}
    tuning = _for_command(described, places, options)
    if (guard := tuning.space.guard) and guard.expected is None:
        guard = replace(guard, expected=evidence["figures"][guard.name])
        tuning.space = replace(tuning.space, guard=guard)
    return tuning.runner(), {name: record.config[name] for name in tuning.space.knobs}


def _narrowed(described: dict[str, Any], narrow: Mapping[str, Any]) -> dict[str, Any]:
    """With each knob written out in full, as the study stores it."""
    knobs = knobs_from(described.get("knobs"))
    reject_unknown(narrow, knobs, "knob")
    for name, given in narrow.items():
        values = map(as_typed, several(given)) if isinstance(given, str) else several(given)
        knobs[name] = knobs[name].narrowed(name, values)
    default = described.get("default")
    if isinstance(default, Mapping):  # a knob that is pinned is so for the default too
        pinned = {name: knobs[name].values[0] for name in narrow if len(knobs[name].values) == 1}
        described = described | {"default": {**default, **pinned}}
    return described | {"knobs": {name: knob.written() for name, knob in knobs.items()}}


def _for_command(described: Mapping[str, Any], places: Places, options: RunOptions) -> Tuning:
    topology = detect()
    space = space_from(described, topology, for_function=False)
    launcher = options.open_launcher()
    trials = CommandTrials(space, places, launcher, widest(space))
    return Tuning(space, trials, topology, launcher, options.jobs)


def _for_function(
    described: Mapping[str, Any], function: Callable[[Settings], Any], options: RunOptions
) -> Tuning:
    setup = described.get("setup") or described.get("before_each")
    if (
        options.launcher != "local"
        or described.get("env")
        or not (setup is None or callable(setup))
    ):
        raise InvalidInput(
            "A function is called in this process: it takes no launcher or env, "
            "and its setup is a function too."
        )
    topology = detect()
    space = space_from(described, topology, for_function=True)
    trials = FunctionTrials(space, function, setup)
    return Tuning(space, trials, topology, options.open_launcher(), options.jobs)


def _job(described: Mapping[str, Any], space: Space, options: RunOptions) -> dict[str, Any]:
    """All that gives the runs their meaning. For a command, it is a space of its own."""
    rules = described.get("constraints") or []
    job: dict[str, Any] = {
        "knobs": {name: knob.values for name, knob in space.knobs.items()},
        "constraints": [
            r for r in (rules if isinstance(rules, list | tuple) else [rules]) if not callable(r)
        ],
        **{key: described.get(key) for key in ("metric", "guard")},
        **{key: getattr(space, key) for key in ("direction", "default", "by")},
    }
    if space.command:
        job |= {key: getattr(space, key) for key in ("command", "env", "setup", "before_each")}
        job |= {"knobs": described["knobs"], "launcher": options.launcher}
    return json.loads(json.dumps(job, default=str))
