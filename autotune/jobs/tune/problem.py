"""The problem of `tune`: any command or function, raced over a space of knobs."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from autotune.jobs.timing import programs
from autotune.jobs.timing.cpu_slots import WAITING_SHARE, CpuSlots
from autotune.jobs.timing.evidence import (
    Wording,
    finished_race,
    group_evidence,
    race_evidence,
)
from autotune.jobs.timing.search import RacedJob
from autotune.jobs.tune.function import FunctionTrials
from autotune.jobs.tune.guard import Measure, guarded
from autotune.jobs.tune.space import Space
from autotune.jobs.tune.trials import CommandTrials
from autotune.specs.hardware.topology import Topology
from autotune.specs.inputs.shell import shell_line
from autotune.trials.context import Slot, TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.trials.placeholders import as_text
from autotune.tuning.problem import Problem, Run, Settings, settings_key
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.result import Group, Standing, Verdict

MOST_WARM_UPS = 8


def setting_name(settings: Mapping[str, Any], knobs: Sequence[str]) -> str:
    return " ".join(
        f"{name}={'unset' if settings[name] is None else as_text(settings[name])}" for name in knobs
    )


def thread_count(space: Space, settings: Settings) -> int:
    """The product of the knobs that count threads, by their names or their variables'."""
    count = 1
    for name, knob in space.knobs.items():
        counts_threads = any(word.lower().endswith("threads") for word in (name, *knob.env))
        if counts_threads and type(settings[name]) is int:
            count *= max(settings[name], 1)
    return count


def widest(space: Space) -> int:
    most = {
        name: max((value for value in knob.values if type(value) is int), default=None)
        for name, knob in space.knobs.items()
    }
    return max(thread_count(space, settings) for settings in space.grid.listed or [most])


class Tuning(RacedJob):
    def __init__(
        self,
        space: Space,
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

    def answer(self, runs: Sequence[Run]) -> dict[str, Any]:
        space, race = self.space, self.race
        varied = [name for name, knob in space.knobs.items() if len(knob.values) > 1]
        raced = [name for name in varied if name != space.by]
        wording = Wording(
            race=race,
            metric=space.metric,
            name=lambda settings: setting_name(settings, varied or list(space.knobs)),
            knobs="Threads" if len(raced) == 1 and widest(space) > 1 else "The knobs",
            order=lambda standing: [
                _place(space.knobs[k].values, v) for k, v in standing.settings.items()
            ],
            cpus=len(self.topology.cpus),
            default_competes=space.lists(space.first),
        )
        result = finished_race(race, runs)
        evidence = race_evidence(wording, result, runs)
        evidence = self._with_details(evidence, result.best, runs)
        evidence["assumptions"] = self._assumptions(result.standings)
        evidence["warnings"] += self._overlap_warnings(runs)
        if space.by is not None:
            evidence[f"by_{space.by}"] = {
                name: group.winner.settings
                | {"evidence": self._with_details(group_evidence(wording, group), group, runs)}
                for name, group in result.groups.items()
            }
        return result.best.winner.settings | {"evidence": evidence}

    def _with_details(
        self, evidence: dict[str, Any], group: Group, runs: Sequence[Run]
    ) -> dict[str, Any]:
        """Adds what only the winner's runs hold: its guarded value, and its command."""
        settings, guard = group.winner.settings, self.space.guard
        outcomes = (run.outcome for run in runs if run.settings == settings)
        figures = [o.figures for o in outcomes if o and o.status is Status.OK][-1]
        if guard:
            evidence["guard"] = guard.name
            evidence["figures"][guard.name] = figures[guard.name]
        evidence["launch"] = []
        if self._command:
            places, folder = self._command.places, Path(figures.get("folder", "."))
            command = self._command.command(settings, folder, Path())
            env = {name: value for name, value in command.env.items() if value is not None}
            setup = map(shell_line, self._command.setup_to_repeat(settings, folder))
            evidence["launch"] = [*setup, shell_line(command.argv, env)]
            evidence["folders"] = {"cwd": str(places.cwd), "here": str(places.here)}
            evidence["programs"] = programs.identities(programs.files_in(command.argv, places.cwd))
        return evidence

    def _assumptions(self, standings: Sequence[Standing]) -> list[str]:
        notes = self.cpu_slots.assumptions() if self.cpu_slots else []
        if any(standing.verdict == Verdict.SAMPLED for standing in standings):
            listed = self.space.grid.listed
            of = f"{len(listed):,}" if listed else "its many"
            notes.append(
                f"{len(standings)} of {of} settings were sampled, and the best of those were raced."
            )
        return notes

    def _overlap_warnings(self, runs: Sequence[Run]) -> list[str]:
        if self.cpu_slots:
            return self.cpu_slots.warnings()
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
