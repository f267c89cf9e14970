"""Find the best setting of any function or command, by racing repeated runs."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.timing.cpu_slots import WAITING_SHARE, CpuSlots
from autotune.jobs.timing.evidence import (
    Wording,
)
from autotune.jobs.timing.runs import file_identities, files_behind, stored_folder
from autotune.jobs.timing.search import RacedJob, read_options
from autotune.jobs.tune.describe import setting_name
from autotune.jobs.tune.knobs import knobs_from
from autotune.jobs.tune.space import (
    OPTION_KEYS,
    SPACE_KEYS,
    KnobSpace,
    as_typed,
    read_space,
    space_from,
)
from autotune.jobs.tune.trials import CommandTrials, Folders, FunctionTrials, Measure, guarded
from autotune.specs.hardware.topology import Topology, detect
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.shell import shell_line
from autotune.specs.inputs.values import reject_unknown, several
from autotune.trials.context import Slot, TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Problem, Run, Runner, Settings, settings_key
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.result import GroupResult, RaceResult, SettingResult, Verdict
from autotune.tuning.running import Config, RunOptions
from autotune.tuning.storage.studies import Record

MOST_WARM_UPS = 8


def thread_count(space: KnobSpace, settings: Settings) -> int:
    """The product of the knobs that count threads, by their names or their variables'."""
    count = 1
    for name, knob in space.knobs.items():
        counts_threads = any(word.lower().endswith("threads") for word in (name, *knob.env))
        if counts_threads and type(settings[name]) is int:
            count *= max(settings[name], 1)
    return count


def widest(space: KnobSpace) -> int:
    most = {
        name: max((value for value in knob.values if type(value) is int), default=None)
        for name, knob in space.knobs.items()
    }
    return max(thread_count(space, settings) for settings in space.grid.listed or [most])


class KnobTuning(RacedJob):
    def __init__(
        self,
        space: KnobSpace,
        trials: CommandTrials | FunctionTrials,
        topology: Topology,
        launcher: Launcher,
        jobs: int,
    ) -> None:
        self.space, self.topology, self.launcher, self._jobs = space, topology, launcher, jobs
        self._command = trials if isinstance(trials, CommandTrials) else None
        self._measure: Measure = trials.measure
        self._one_at_a_time = bool(self._command and self._command.one_at_a_time)
        if self._command and not launcher.remote:
            self.cpu_slots = CpuSlots(topology, 1 if self._one_at_a_time else jobs, widest(space))
            self._measure = partial(self.cpu_slots.run, self._measure)
        if space.guard:
            self._measure = guarded(self._measure, space.guard, space.reference_for)
        self.race = Race(
            direction=space.direction,
            entrants=space.grid,
            default=space.default,
            warm_ups=self._warm_ups(),
            by=space.by,
            tolerance=space.tolerance,
            cost=lambda settings: thread_count(space, settings),
            must_prove=lambda settings: not space.lists(settings),
            cpus=len(topology.cpus),
        )
        varied = [name for name, knob in space.knobs.items() if len(knob.values) > 1]
        raced = [name for name in varied if name != space.by]
        self.wording = Wording(
            race=self.race,
            metric=space.metric,
            name=lambda settings: setting_name(settings, varied or list(space.knobs)),
            knobs="Threads" if len(raced) == 1 and widest(space) > 1 else "The knobs",
            order=lambda standing: [
                _place(space.knobs[k].values, v) for k, v in standing.settings.items()
            ],
            default_competes=space.lists(space.first),
        )

    def problem(self, name: str, job: dict[str, Any]) -> Problem:
        space = self.space
        dimensions = {
            knob: values if space.first[knob] in values else [*values, space.first[knob]]
            for knob, values in space.grid.knobs.items()
        }
        return Problem(
            kind="tune",
            name=name,
            job=job,
            hardware={"cpus": self.topology.usable} if self.cpu_slots else {},
            metric=space.metric,
            direction=space.direction,
            dimensions=dimensions,
        )

    def _warm_ups(self) -> list[Settings]:
        """The guard's references first, and then a setting of each build and interpreter."""
        space = self.space
        groups = space.knobs[space.by].values if space.by and space.guard else ()
        chosen = [space.reference_for({space.by or "": value}) for value in groups] or [space.first]
        loaded = self._command.program_knobs if self._command else []
        variants: dict[str, Settings] = {}
        for settings in (*chosen, *(space.grid.listed or ())):
            variants.setdefault(settings_key({name: settings[name] for name in loaded}), settings)
        return [*chosen, *(s for s in variants.values() if s not in chosen)][:MOST_WARM_UPS]

    def measure(self, settings: Settings, context: TrialContext) -> Outcome:
        return self._measure(settings, context)

    def workers(self, jobs: int) -> Sequence[Slot]:
        return [Slot()] if self._one_at_a_time else super().workers(jobs)

    def config(self, group: GroupResult, result: RaceResult, runs: Sequence[Run]) -> Config:
        settings, guard = group.winner.settings, self.space.guard
        outcomes = (run.outcome for run in runs if run.settings == settings)
        figures = [o.figures for o in outcomes if o and o.status is Status.OK][-1]
        evidence: dict[str, Any] = {
            "launch": [],
            "assumptions": self._assumptions(result.standings),
            "warnings": self._overlap_warnings(runs),
        }
        if guard:
            evidence |= {"guard": guard.name, "figures": {guard.name: figures[guard.name]}}
        if self._command:
            folders, folder = self._command.folders, Path(figures.get("folder", "."))
            command = self._command.command(settings, folder, Path())
            env = {name: value for name, value in command.env.items() if value is not None}
            setup = map(shell_line, self._command.setup_to_repeat(settings, folder))
            evidence["launch"] = [*setup, shell_line(command.argv, env)]
            evidence["folders"] = {"cwd": str(folders.cwd), "here": str(folders.here)}
            evidence["programs"] = file_identities(files_behind(command.argv, folders.cwd))
        return settings | {"evidence": evidence}

    def _assumptions(self, standings: Sequence[SettingResult]) -> list[str]:
        if not any(standing.verdict == Verdict.SAMPLED for standing in standings):
            return []
        listed = self.space.grid.listed
        of = f"{len(listed):,}" if listed else "its many"
        return [
            f"{len(standings)} of {of} settings were sampled, and the best of those were raced."
        ]

    def _overlap_warnings(self, runs: Sequence[Run]) -> list[str]:
        timed = [
            r.outcome.figures for r in runs if r.outcome and "cpu_seconds" in r.outcome.figures
        ]
        cpu, wall = (
            sum(figures[key] for figures in timed) for key in ("cpu_seconds", "wall_seconds")
        )
        if self._jobs > 1 and not self._command and cpu > WAITING_SHARE * wall:
            return [f"With jobs={self._jobs}, calls that use the CPU slow each other down."]
        return []


def _place(values: list[Any], value: Any) -> int:
    return values.index(value) if value in values else -1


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
            folders = Folders(Path.cwd(), path.absolute().parent if path else Path.cwd())
            tuning = _for_command(described, folders, running)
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
    folders = Folders(stored_folder(evidence, "cwd"), stored_folder(evidence, "here"))
    described = {key: value for key, value in record.job.items() if key in SPACE_KEYS}
    tuning = _for_command(described, folders, options, evidence["figures"])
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
    folders: Folders,
    options: RunOptions,
    earlier_figures: Mapping[str, Any] | None = None,
) -> KnobTuning:
    topology = detect()
    space = space_from(described, topology, for_function=False)
    if earlier_figures and (guard := space.guard) and guard.expected is None:
        space = replace(space, guard=replace(guard, expected=earlier_figures[guard.name]))
    launcher = options.open_launcher()
    trials = CommandTrials(space, folders, launcher, widest(space))
    return KnobTuning(space, trials, topology, launcher, options.jobs)


def _for_function(
    described: Mapping[str, Any], function: Callable[[Settings], Any], options: RunOptions
) -> KnobTuning:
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
    return KnobTuning(space, trials, topology, options.open_launcher(), options.jobs)


def _job(described: Mapping[str, Any], space: KnobSpace, options: RunOptions) -> dict[str, Any]:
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
