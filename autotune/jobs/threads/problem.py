"""The problem of `threads`: an engine's settings on a machine's topology, raced."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput, NothingFits
from autotune.jobs.threads.controls import pinned_cpus
from autotune.jobs.threads.engines.base import Engine, WarmEngine
from autotune.jobs.threads.engines.llama2c import Llama2c
from autotune.jobs.threads.engines.llamacpp import GENERATION, PROMPT, LlamaCpp
from autotune.jobs.threads.engines.program import Program
from autotune.jobs.threads.engines.pytorch import Decoder, Module, Transformers
from autotune.jobs.threads.job import Job
from autotune.jobs.threads.space import Space, cost, must_prove
from autotune.jobs.threads.trials import ThreadTrials
from autotune.jobs.timing import programs
from autotune.jobs.timing.cpu_slots import CpuSlots
from autotune.jobs.timing.evidence import (
    Wording,
    finished_race,
    group_evidence,
    race_evidence,
)
from autotune.jobs.timing.readings import Reading
from autotune.jobs.timing.runs import TRIAL_SECONDS, run_program, timed_resources
from autotune.jobs.timing.search import RacedJob
from autotune.specs.hardware.topology import Topology, detect, format_cpus
from autotune.specs.inputs.builder import names_builder
from autotune.specs.inputs.shell import shell_line
from autotune.specs.settings.criteria import direction_from
from autotune.specs.settings.threads import UNTOUCHED
from autotune.trials.command import Command, python_module
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome
from autotune.tuning.problem import Problem, Run, Settings
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.result import Group

ENGINES: dict[str, type[Engine]] = {
    "torch": Decoder,
    "transformers": Transformers,
    "llama2c": Llama2c,
    "llama.cpp": LlamaCpp,
    "command": Program,
}


def setting_name(settings: Mapping[str, Any], without: Sequence[str] = ()) -> str:
    """As in `./runomp, 2 x 4 threads, passive waiting`."""
    shown = {key: value for key, value in settings.items() if key not in without}
    threads, instances = shown["threads"], shown.get("instances", 1)
    count = "default threads" if threads is None else f"{threads} thread{'s' * (threads > 1)}"
    wait, bind = (shown.get(key, UNTOUCHED) for key in ("wait_policy", "bind"))
    parts = [
        shown.get("phase"),
        shown.get("binary"),
        shown.get("batch") and f"batch {shown['batch']}",
        f"{instances} x {count}" if instances > 1 else count,
        wait != UNTOUCHED and f"wait {wait}",
        bind != UNTOUCHED and f"bind {bind}",
    ]
    return ", ".join(filter(None, parts))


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
        self.space = space = Space(job, self.engine, self.topology)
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

    def answer(self, runs: Sequence[Run]) -> dict[str, Any]:
        race, space = self.race, self.space
        fixed = [key for key in ("binary", "batch") if len(space.others.get(key, ())) == 1]
        wording = Wording(
            race=race,
            metric=self.engine.metric,
            name=lambda settings: setting_name(settings, fixed),
            knobs="Threads",
            order=lambda standing: space.place(standing.settings),
            cpus=len(self.topology.cpus),
            default_competes=space.default in space.entrants,
        )
        result = finished_race(race, runs)
        configs = {name: self._config(group, runs) for name, group in result.groups.items()}
        config = dict(configs[race.group(result.best.winner.settings)])
        if race.by == "phase":
            config["prompt_threads"] = configs.get(PROMPT, {}).get("threads")
        evidence = race_evidence(wording, result, runs) | self._to_paste(config)
        evidence["warnings"] += self.engine.warnings + (
            self.cpu_slots.warnings() if self.cpu_slots else []
        )
        files = programs.files_in(self._program(config), self.engine.cwd)
        evidence |= {
            "subject": self.engine.subject,
            "winner": result.best.winner.settings,
            "topology": self.topology.describe(),
            "assumptions": self._assumptions(),
            "folders": {"cwd": str(self.engine.cwd)},
            "programs": programs.identities(files),
        }
        if race.by is not None:
            evidence[f"by_{race.by}"] = {
                name: configs[name]
                | {
                    "evidence": group_evidence(wording, group)
                    | self._to_paste(configs[name] if race.by == "batch" else config)
                }
                for name, group in result.groups.items()
            }
        return config | {"evidence": evidence}

    def _config(self, group: Group, runs: Sequence[Run]) -> dict[str, Any]:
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
        return notes + (self.cpu_slots.assumptions() if self.cpu_slots else [])


def _pinning(cpus: Sequence[int] | None) -> list[str]:
    if cpus is None:
        return []
    if os.name == "nt":
        return ["cmd", "/c", "start", "/b", "/affinity", f"{sum(1 << cpu for cpu in cpus):x}"]
    return ["taskset", "-c", format_cpus(cpus)]


def _node_topology(launcher: Launcher, cwd: Path) -> Topology:
    """That of a node which the cluster gives our jobs."""
    with tempfile.TemporaryDirectory(prefix="autotune-", dir=cwd) as folder:
        ran = run_program(
            launcher,
            Command(python_module("autotune.specs.hardware.topology")),
            TrialContext(folder=Path(folder), timeout_seconds=TRIAL_SECONDS),
            {"topology": Reading(regex=r'^\{"cores".*')},
            resources=timed_resources(launcher),
        )
    if ran.failed:
        raise NothingFits(f"Cannot read the CPUs of a node: {ran.failed.reason}")
    return Topology.of(json.loads(ran.found["topology"]))
