"""The way of `search` and `inference` from a plan to a stored answer, with or without trials."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic

from autotune.errors import InvalidInput, NothingFits
from autotune.jobs.planning.budget import price_of, with_costs
from autotune.jobs.planning.plan import BasePlan, OptionT
from autotune.reports.figures import figure
from autotune.specs.hardware.nvml import why_unavailable
from autotune.specs.settings.budget import Budget
from autotune.specs.settings.job import BaseJob
from autotune.tuning.problem import Candidate, Problem, Run, Runner, Settings
from autotune.tuning.running import Config, Predictions, RunOptions, run_measured, store_predicted
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.suggesting import ForeignSampler

_DEFAULT_TIMEOUT_SECONDS = 3600


def why_no_gpus(job: BaseJob, options: RunOptions) -> str | None:
    """For our own trials. The user's command or function, like a scheduler, finds its own GPUs."""
    return why_unavailable(job.cluster) if options.launcher == "local" and not job.on_cpu else None


@dataclass(frozen=True)
class Search(ABC, Generic[OptionT]):
    """What one job has to say for itself on that way."""

    default_trials: ClassVar[int]
    plan: BasePlan[Any, Any, OptionT]
    options: RunOptions
    budget: Budget = field(default=Budget(), kw_only=True)

    @abstractmethod
    def predictions(self, also: Sequence[OptionT] = ()) -> Predictions:
        """Returns what is stored of the plan, which has to hold `also`."""

    @abstractmethod
    def why_no_answer(self) -> str: ...

    @abstractmethod
    def measurable(self, asked: bool) -> tuple[list[OptionT], str | None]:
        """Returns the options that trials may run, or else why there are none."""

    @abstractmethod
    def candidates(self, options: Sequence[OptionT]) -> list[Candidate]: ...

    @abstractmethod
    def needs_more_memory(self, a: Settings, b: Settings) -> bool:
        """Whether `a` surely needs at least the memory of `b`, so that b's OOM implies a's."""

    @abstractmethod
    def group(self, settings: Settings) -> Hashable:
        """Returns the batch that these settings compete in. Each batch gets its own answer."""

    @abstractmethod
    def measured_problem(self, options: Sequence[OptionT]) -> Problem: ...

    @abstractmethod
    def runner(self) -> Runner: ...

    @abstractmethod
    def measured_answer(self, runs: Sequence[Run]) -> Config: ...

    def what_meets_the_deadline(self) -> str | None:
        """Names a larger cluster that does. Only training has a deadline."""
        return None

    def run(self, *, asked: bool, own_trials: bool, measure_if_able: bool) -> Config:
        """With `measure_if_able`, as on the command line, hardware at hand is used unasked."""
        job, asked = self.plan.job, asked or bool(self.options.trials)
        price_of(self.budget, job.config)  # a missing price is refused before any trial
        if self.options.sampler and not asked:
            raise InvalidInput("A sampler chooses what to measure. Add `measure` or `trials`.")
        if self.options.trials == 0 or not (asked or measure_if_able):
            return self._predict(None)
        advice = "--trials 0 only predicts"
        if refusal := why_no_gpus(job, self.options) if own_trials else None:
            advice += ", --launcher slurm runs them on a cluster, and --device cpu on CPU ranks"
        else:
            measurable, refusal = self.measurable(asked)
            if measurable:
                return self._measure(measurable)
        if asked and refusal:
            raise InvalidInput(f"Cannot run trials: {refusal}. {advice}.")
        return self._predict(refusal if job.cluster.detected else None)

    def _predict(self, refusal: str | None) -> Config:
        predictions = self.predictions()
        if predictions.config is None:
            raise NothingFits(self.why_no_answer())
        if refusal:
            predictions.config["evidence"]["warnings"].append(f"Nothing was measured: {refusal}.")
        priced = replace(predictions, config=self._priced(predictions.config))
        return store_predicted(priced, self.options)

    def _priced(self, config: Config) -> Config:
        config, deadline = with_costs(self.budget, config), self.budget.deadline
        if deadline and (days := config["evidence"]["figures"]["train_days"]) > deadline:
            enough = self.what_meets_the_deadline()
            config["evidence"]["warnings"].append(
                f"It takes {figure(days)} days, and misses the deadline of {deadline:g}. "
                + (
                    f"{enough}, is predicted to meet it."
                    if enough
                    else "No number of these GPUs meets it at this global batch."
                )
            )
        return config

    def _measure(self, measurable: list[OptionT]) -> Config:
        from autotune.tuning.samplers.guided import (
            GuidedSampler,  # SciPy, which a prediction need not load
        )

        plan, options = self.plan, self.options
        baseline = plan.baseline and plan.option(plan.settings(plan.baseline))
        observed = []
        if baseline and (logged := plan.request.logged):
            observed = [Run(number=-1, settings=plan.trial_settings(baseline), outcome=logged)]
        measurable = list(dict.fromkeys([baseline, *measurable] if baseline else measurable))
        first = plan.trial_settings(baseline) if baseline and not observed else None
        sampler: Sampler
        if options.sampler:
            likely = [each for each in measurable if each.can_win] or measurable
            settings = [plan.trial_settings(each) for each in likely]
            sampler = ForeignSampler(options.sampler, settings, first, self.needs_more_memory)
        else:
            sampler = GuidedSampler(
                self.candidates(measurable),
                "maximize",
                seed=options.seed,
                baseline=first,
                observed=observed,
                needs_more_memory=self.needs_more_memory,
                group=self.group,
            )
        # A queue's delays are not ours to bound, nor a number of trials that was asked for.
        bounded = not options.trials and options.launcher == "local"
        timeout = _DEFAULT_TIMEOUT_SECONDS if bounded else None
        return run_measured(
            self.measured_problem(measurable),
            self.runner(),
            sampler,
            lambda runs: self._priced(self.measured_answer(runs)),
            options.with_defaults(trials=self.default_trials, timeout=timeout),
            self.predictions(measurable),
        )
