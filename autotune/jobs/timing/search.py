"""What `threads` and `tune` share: their options, and a race from its runs to its answer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.timing.cpu_slots import CpuSlots
from autotune.jobs.timing.evidence import Wording, finished_race, group_evidence, race_evidence
from autotune.jobs.timing.runs import TRIAL_SECONDS
from autotune.specs.inputs.values import reject_unknown
from autotune.trials.context import Slot, TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome
from autotune.tuning.problem import Problem, Run, Runner, Settings
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.result import GroupResult, RaceResult
from autotune.tuning.racing.sampler import RacingSampler
from autotune.tuning.running import RUN_KEYS, Config, RunOptions, run_measured, run_options

_JOINED = ("assumptions", "warnings")  # a job adds to these, and replaces any other evidence


def read_options(
    values: Mapping[str, Any], own_keys: Collection[str], why_it_measures: str
) -> RunOptions:
    reject_unknown(values, (*own_keys, *RUN_KEYS), "argument")
    options = run_options(values).with_defaults(trial_timeout=TRIAL_SECONDS)
    if options.trials == 0:
        raise InvalidInput(f"{why_it_measures}, so trials must be at least 1.")
    return options


class RacedJob(ABC):
    """A job gives its race and a way to measure. The answer is built here for both."""

    race: Race
    wording: Wording
    launcher: Launcher
    cpu_slots: CpuSlots | None = None  # where its trials are processes on this machine

    @abstractmethod
    def measure(self, settings: Settings, context: TrialContext) -> Outcome: ...

    @abstractmethod
    def config(self, group: GroupResult, result: RaceResult, runs: Sequence[Run]) -> Config:
        """Returns a group's winner as a config, with the evidence that only this job has."""

    def answer(self, runs: Sequence[Run]) -> Config:
        race, result = self.race, finished_race(self.race, runs)

        def with_evidence(group: GroupResult, shared: dict[str, Any]) -> Config:
            config = self.config(group, result, runs)
            for key, own in config["evidence"].items():
                if key == "figures":
                    own = shared[key] | own
                shared[key] = shared.get(key, []) + own if key in _JOINED else own
            return config | {"evidence": shared}

        answer = with_evidence(result.best, race_evidence(self.wording, result, runs))
        evidence = answer["evidence"]
        if self.cpu_slots:
            evidence["assumptions"] += self.cpu_slots.assumptions()
            evidence["warnings"] += self.cpu_slots.warnings()
        if race.by is not None:
            evidence[f"by_{race.by}"] = {
                name: with_evidence(group, group_evidence(self.wording, group))
                for name, group in result.groups.items()
            }
        return answer

    def workers(self, jobs: int) -> Sequence[Slot]:
        """On this machine a worker has no cores of its own: `cpu_slots` gives each trial some."""
        return self.launcher.slots(jobs) if self.launcher.remote else [Slot()] * jobs

    def close(self) -> None:
        self.launcher.close()

    def runner(self) -> Runner:
        return Runner(
            measure=self.measure, slots=self.workers, cancel=self.launcher.cancel, close=self.close
        )

    def run(self, problem: Problem, options: RunOptions) -> Config:
        sampler = RacingSampler(self.race, options.seed, options.sampler)
        return run_measured(problem, self.runner(), sampler, self.answer, options)
