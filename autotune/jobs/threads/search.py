"""Find the fastest thread setting of a model on an engine, or of any program."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput, NothingFits
from autotune.jobs.threads.describe import name_settings
from autotune.jobs.threads.engines import Decoder, Engine, Module, Program, Transformers, WarmEngine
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
from autotune.trials.command import Command, python_module
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome
from autotune.tuning.problem import Problem, Run, Runner, Settings
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.result import Group, Result
from autotune.tuning.running import Config, RunOptions
from autotune.tuning.storage.studies import Record

ENGINES: dict[str, type[Engine]] = {
    "torch": Decoder,
    "transformers": Transformers,
    "llama2c": Llama2c,
    "llama.cpp": LlamaCpp,
    "command": Program,
}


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
            when_unset={"threads": self.space.default_count},
        )

    def close(self) -> None:
        self._trials.close()
        super().close()

    def measure(self, settings: Settings, context: TrialContext) -> Outcome:
        if self.cpu_slots is None:
            return self._trials.measure(settings, context)
        alone = self.race.is_default(settings) and settings not in self.space.entrants
        return self.cpu_slots.run(self._trials.measure, settings, context, alone=alone)

    def config(self, group: Group, result: Result, runs: Sequence[Run]) -> Config:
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
            "warnings": self.engine.warnings,
            "folders": {"cwd": str(self.engine.cwd)},
        }
        if group is result.best:
            files = files_behind(self._program(config), self.engine.cwd)
            evidence["programs"] = file_identities(files)
        return config | {"evidence": evidence}

    def _settings(self, group: Group, runs: Sequence[Run]) -> dict[str, Any]:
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
        in_torch = isinstance(self.engine, WarmEngine) and config["threads"]
        return {
            "variables": variables,
            "launch": launch,
            "pin": pinned if pinned != launch else [],
            "python": f"torch.set_num_threads({config['threads']})" if in_torch else None,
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
    tuning = ThreadTuning(job, Path.cwd(), options.open_launcher(), options.jobs, tolerance)
    return tuning.run(tuning.problem(options.launcher), options)


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """Returns the way to measure a stored study's winner again, and its settings."""
    assert record.config is not None
    evidence = record.config["evidence"]
    cwd = stored_folder(evidence, "cwd")
    tuning = ThreadTuning(resolve_job(record.job), cwd, options.open_launcher(), 1, TOLERANCE)
    return tuning.runner(), evidence["winner"]
