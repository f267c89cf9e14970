"""Find the fastest thread setting of a model on an engine, or of any program."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput, NothingFits
from autotune.jobs.threads.busy_threads import effect_of_counts
from autotune.jobs.threads.describe import name_settings
from autotune.jobs.threads.engines import (
    Decoder,
    Engine,
    Module,
    OnnxRuntime,
    Program,
    Transformers,
    WarmEngine,
    uses_joblib,
)
from autotune.jobs.threads.job import JOB_KEYS, Job, resolve_job
from autotune.jobs.threads.llama import GENERATION, PROMPT, Llama2c, LlamaCpp
from autotune.jobs.threads.space import ThreadSpace, cost, must_prove
from autotune.jobs.threads.trials import ThreadTrials, pinned_cpus
from autotune.jobs.timing.cpu_slots import CpuSlots
from autotune.jobs.timing.evidence import (
    Wording,
)
from autotune.jobs.timing.readings import Reading
from autotune.jobs.timing.runs import (
    TRIAL_SECONDS,
    WALL,
    ProgramTimer,
    file_identities,
    files_behind,
    stored_folder,
)
from autotune.jobs.timing.search import RacedJob, read_options
from autotune.specs.hardware.topology import Topology, detect, format_cpus
from autotune.specs.inputs.builder import names_builder
from autotune.specs.inputs.shell import shell_line
from autotune.specs.settings.criteria import TOLERANCE, direction_from, tolerance_from
from autotune.specs.settings.threads import UNTOUCHED
from autotune.trials.command import Command, names_in, python_module
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome
from autotune.tuning.problem import Problem, Run, Runner, Settings
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.result import GroupResult, RaceResult, Verdict
from autotune.tuning.running import Config, RunOptions
from autotune.tuning.storage import studies
from autotune.tuning.storage.studies import Record

ENGINES: dict[str, type[Engine]] = {
    "torch": Decoder,
    "transformers": Transformers,
    "llama2c": Llama2c,
    "llama.cpp": LlamaCpp,
    "onnxruntime": OnnxRuntime,
    "command": Program,
}

_HOW_TO_PASS_THE_COUNT = (
    "Pass the count in: put {threads} in the command, and hand it to your library, as in "
    "`intra_op_num_threads` of ONNX Runtime's SessionOptions. If the program reads a variable of "
    "its own, name that with --env. A .onnx file can also be timed as it is, with --model."
)


def _without_counts(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in ("threads", "workers")}


class ThreadTuning(RacedJob):
    def __init__(
        self, job: Job, cwd: Path, launcher: Launcher, jobs: int, tolerance: float
    ) -> None:
        if launcher.remote and job.instances != (1,):
            raise InvalidInput(
                "instances are timed on this machine only. Run autotune on the node."
            )
        self.job, self.launcher = job, launcher
        # Bad input is refused before a cluster is asked for anything.
        self.engine = (Module if names_builder(job.model) else ENGINES[job.engine])(job, cwd)
        self.topology = _node_topology(launcher, cwd) if launcher.remote else detect()
        self.space = space = ThreadSpace(job, self.engine, self.topology)
        self._trials = ThreadTrials(self.engine, self.topology, launcher)
        widest = max(map(cost, space.entrants))
        self.cpu_slots = None if launcher.remote else CpuSlots(self.topology, jobs, widest)
        by = next((key for key in ("phase", "batch") if len(space.others.get(key, ())) > 1), None)
        self.race = Race(
            direction=direction_from(self.engine.direction),
            entrants=space.entrants,
            default=space.default,
            default_may_win=space.default_may_win,
            warm_ups=space.warm_ups(),
            by=by,
            headline=GENERATION if by == "phase" else None,
            tolerance=tolerance,
            cost=cost,
            must_prove=must_prove,
            refine=space.refine,
            cpus=len(self.topology.cpus),
        )
        fixed = [key for key in ("binary", "batch") if len(space.others.get(key, ())) == 1]
        self.wording = Wording(
            race=self.race,
            metric=self.engine.metric,
            name=lambda settings: name_settings(settings, fixed),
            knobs="Threads",
            order=lambda standing: space.place(standing.settings),
            default_competes=space.default in space.entrants,
        )

    def problem(self, launcher_name: str) -> Problem:
        return Problem(
            kind="threads",
            name=f"{Path(self.engine.subject or '').name.partition('.py:')[0]}-threads",
            job=self.job.stored() | {"launcher": launcher_name},
            hardware={"topology": self.topology.describe()},
            metric=self.engine.metric,
            direction=self.race.direction,
            dimensions=self.space.dimensions,
            when_unset={"threads": self.space.default_count}
            | ({"workers": self.topology.usable} if self.engine.has_workers else {}),
        )

    def close(self) -> None:
        self._trials.close()
        super().close()

    def measure(self, settings: Settings, context: TrialContext) -> Outcome:
        if self.cpu_slots is None:
            return self._trials.measure(settings, context)
        alone = self.race.is_default(settings) and settings not in self.space.entrants
        return self.cpu_slots.run(self._trials.measure, settings, context, alone=alone)

    def config(self, group: GroupResult, result: RaceResult, runs: Sequence[Run]) -> Config:
        config = self._settings(group, runs)
        if self.race.by == "phase":  # one line to paste holds the counts of both phases
            prompt = result.groups.get(PROMPT)
            both = self._settings(result.best, runs) | {
                "prompt_threads": prompt and self._settings(prompt, runs)["threads"]
            }
            config, pasted = both if group is result.best else config, both
        else:
            pasted = config
        evidence = self._to_paste(pasted) | {
            "subject": self.engine.subject,
            "winner": group.winner.settings,
            "topology": self.topology.describe(),
            "assumptions": self._assumptions(),
            "warnings": self.engine.warnings + self._unsearched_workers(runs),
            "folders": {"cwd": str(self.engine.cwd)},
        }
        evidence |= self._effect(group, runs)
        if group is result.best:
            files = files_behind(self._program(config), self.engine.cwd)
            evidence["programs"] = file_identities(files)
        return config | {"evidence": evidence}

    def _effect(self, group: GroupResult, runs: Sequence[Run]) -> dict[str, Any]:
        """Returns `took_effect`. Where that is false, its reason replaces the race's own."""
        alike = _without_counts(group.winner.settings)
        own = [run for run in runs if _without_counts(run.settings) == alike]
        if isinstance(self.engine, WarmEngine):  # it is given the count, and says what it has
            told = [
                (r.settings["threads"], r.outcome.figures.get("threads")) for r in own if r.outcome
            ]
            held = [asked == has for asked, has in told if asked and has]
            return {"took_effect": all(held) if held else None}
        instances = alike.get("instances", 1)
        effect = effect_of_counts(
            own, lambda settings: cost(settings) // instances, self.topology.usable
        )
        if effect is None or effect.followed:
            return {"took_effect": effect and True}
        uses_more = effect.busy > effect.asked
        differ = any(
            each.verdict in (Verdict.SLOWER, Verdict.CUT_OFF) and each.settings["threads"]
            for each in group.standings
            if _without_counts(each.settings) == alike
        )
        if differ and not uses_more:  # its threaded part may have been too short to see
            return {"took_effect": None}
        busy = f"{effect.busy} threads" if effect.busy > 1 else "1 thread"
        why = [f"The setting did not take effect: the program kept {busy} busy at every count."]
        if not uses_more:
            why.append("Either its work is too small to split, or it does not read the setting.")
        if self.job.command and self.engine.has_default:
            why.append(_HOW_TO_PASS_THE_COUNT)
        elif self.job.command:
            why.append("Check that the program hands {threads} to its library.")
        return {"took_effect": False, "why": why} | ({"no_difference": False} if uses_more else {})

    def _unsearched_workers(self, runs: Sequence[Run]) -> list[str]:
        seen = any(run.outcome and "loky_workers" in run.outcome.figures for run in runs)
        if self.engine.has_workers or not seen:
            return []
        flag = f"--workers 1-{self.topology.usable}"
        return [f"The program starts joblib workers. Add {flag} to search their number too."]

    def _settings(self, group: GroupResult, runs: Sequence[Run]) -> dict[str, Any]:
        """The same keys whatever the engine. A default that wins gives its count, if it told it."""
        job, winner = self.job, group.winner.settings
        told = (
            r.outcome.figures.get("threads") for r in runs if r.settings == winner and r.outcome
        )
        return {
            "engine": job.engine,
            "model": None if job.command else job.checkpoint or self.engine.subject,
            "command": job.command or None,
            "binary": winner.get("binary"),
            "threads": winner["threads"] or next(filter(None, told), None),
            "instances": winner.get("instances", 1),
            "workers": winner.get("workers"),
            "batch": winner.get("batch"),
            "wait_policy": winner.get("wait_policy", UNTOUCHED),
            "bind": winner.get("bind", UNTOUCHED),
        }

    def _program(self, config: Settings) -> list[str]:
        """The user's own files that a run depends on."""
        if self.job.command:
            return self.engine.argv(config)
        return [word for word in (config["binary"], self.job.checkpoint) if word]

    def _to_paste(self, config: Settings) -> dict[str, Any]:
        """`launch` is as measured. `pin` adds a binding that the winner did not have."""
        variables = self._trials.variables(config)

        def lines(settings: Settings) -> list[str]:
            pins = pinned_cpus(settings, self.topology)
            return [
                shell_line([*_pinning(cpus), *self.engine.argv_to_paste(settings, n)], variables)
                + " &" * (len(pins) > 1 and os.name != "nt")
                for n, cpus in enumerate(pins)
            ]

        launch, pinned = lines(config), lines(config | {"bind": "cores"})
        return {
            "variables": variables,
            "launch": launch,
            "pin": pinned if pinned != launch else [],
            "python": self.engine.python_line(config),
        }

    def _assumptions(self) -> list[str]:
        engine, notes = self.engine, list(self.engine.assumptions)
        if not engine.has_default:
            notes.append(f"The default is taken to be every usable CPU: {self.topology.usable}.")
        elif inherited := [f"{n}={os.environ[n]}" for n in engine.variables if n in os.environ]:
            notes.append(f"The default ran with {' '.join(inherited)}, from this shell.")
        if self.job.instances != (1,):
            combined = "summed over" if self.race.sign > 0 else "the slowest's, divided among"
            notes.append(f"The metric is {combined} the instances.")
        return notes


def _pinning(cpus: Sequence[int] | None) -> list[str]:
    if cpus is None:
        return []
    if os.name == "nt":
        return ["cmd", "/c", "start", "/b", "/affinity", f"{sum(1 << cpu for cpu in cpus):x}"]
    return ["taskset", "-c", format_cpus(cpus)]


def _node_topology(launcher: Launcher, cwd: Path) -> Topology:
    """That of a node which the cluster gives our jobs."""
    with tempfile.TemporaryDirectory(prefix="autotune-", dir=cwd) as folder:
        ran = ProgramTimer(launcher, WALL, "minimize").run(
            Command(python_module("autotune.specs.hardware.topology")),
            {"topology": Reading(regex=r'^\{"cores".*')},
            TrialContext(folder=Path(folder), timeout_seconds=TRIAL_SECONDS),
        )
    if ran.failed:
        raise NothingFits(f"Cannot read the CPUs of a node: {ran.failed.reason}")
    return Topology.of(json.loads(ran.found["topology"]))


def run(values: Mapping[str, Any]) -> Config:
    options = read_options(values, (*JOB_KEYS, "tolerance"), "threads always measures")
    job, tolerance = resolve_job(values), tolerance_from(values.get("tolerance"))
    job = replace(job, uses_joblib=_searches_joblib(job, options))
    tuning = ThreadTuning(job, Path.cwd(), options.open_launcher(), options.jobs, tolerance)
    return tuning.run(tuning.problem(options.launcher), options)


def _searches_joblib(job: Job, options: RunOptions) -> bool:
    """A user who names the way in for the counts gets that way. A resumed study keeps its own."""
    if job.workers or job.env or {"threads", "workers"} & set(names_in(job.command)):
        return False
    if job.command and options.study:
        with suppress(InvalidInput):  # there is no such study yet
            stored = studies.read(studies.find(options.study, options.storage))
            return bool(stored.job.get("uses_joblib"))
    return uses_joblib(job.command, Path.cwd())


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """Returns the way to measure a stored study's winner again, and its settings."""
    assert record.config is not None
    evidence = record.config["evidence"]
    cwd = stored_folder(evidence, "cwd")
    tuning = ThreadTuning(resolve_job(record.job), cwd, options.open_launcher(), 1, TOLERANCE)
    return tuning.runner(), evidence["winner"]
