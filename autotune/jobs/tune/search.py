"""Find the best setting of any function or command, by racing repeated runs."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.timing.programs import stored_folder
from autotune.jobs.timing.search import read_options
from autotune.jobs.tune.file import as_typed, read_space
from autotune.jobs.tune.function import FunctionTrials
from autotune.jobs.tune.knobs import knobs_from
from autotune.jobs.tune.problem import Tuning, widest
from autotune.jobs.tune.space import OPTION_KEYS, SPACE_KEYS, Space, space_from
from autotune.jobs.tune.trials import CommandTrials, Places
from autotune.specs.hardware.topology import detect
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.values import reject_unknown, several
from autotune.tuning.problem import Runner, Settings
from autotune.tuning.running import Config, RunOptions
from autotune.tuning.storage.studies import Record


def run(
    measure: Callable[[Settings], Any] | AnyPath | Sequence[str] | None,
    space: Mapping[str, Any] | AnyPath | None,
    command: Sequence[str] | str | None,
    narrow: Mapping[str, Any] | None,
    values: Mapping[str, Any],
) -> Config:
    running = read_options(values, OPTION_KEYS, "tune has nothing to predict from")
    function = measure if callable(measure) else None
    if isinstance(measure, str | os.PathLike) and space is None:
        space = measure
    elif measure is not None and function is None:
        command = measure if command is None else command  # type: ignore[assignment]
    if not isinstance(narrow, Mapping | None):
        raise InvalidInput("narrow must give values to knobs, as in {'threads': [1, 2]}.")
    path = None
    if space is None and narrow:  # without a space to narrow, these are the knobs
        space = dict.fromkeys(narrow, 0)
    described: dict[str, Any] = {"knobs": space}
    if isinstance(space, str | os.PathLike):
        described, path = read_space(space)
    described |= {
        k: v for k, v in {**values, "command": command}.items() if k in SPACE_KEYS and v is not None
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
    return tuning.run(tuning.problem(name, _job(described, tuning.space, running)), running)


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """Returns the way to measure a stored study's winner again, and its settings."""
    assert record.config is not None
    if "command" not in record.job:
        raise InvalidInput(
            f"The study {record.name} tuned a Python function, which a study cannot hold. "
            "Call autotune.tune again under a new study name."
        )
    evidence = record.config["evidence"]
    places = Places(stored_folder(evidence, "cwd"), stored_folder(evidence, "here"))
    described = {key: value for key, value in record.job.items() if key in SPACE_KEYS}
    tuning = _for_command(described, places, options, evidence["figures"])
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


def _for_command(
    described: Mapping[str, Any],
    places: Places,
    options: RunOptions,
    earlier_figures: Mapping[str, Any] | None = None,
) -> Tuning:
    topology = detect()
    space = space_from(described, topology, for_function=False)
    if earlier_figures and (guard := space.guard) and guard.expected is None:
        space = replace(space, guard=replace(guard, expected=earlier_figures[guard.name]))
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
