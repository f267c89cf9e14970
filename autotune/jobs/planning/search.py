"""How `search` and `inference` get from a plan to a stored answer, with or without trials."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic

from autotune.errors import InvalidInput, NothingFits
from autotune.jobs.planning.budget import price_of, with_costs
from autotune.jobs.planning.method import Method
from autotune.jobs.planning.plan import BasePlan, OptionT
from autotune.reports.words import figure
from autotune.specs.settings.budget import Budget
from autotune.tuning.problem import Candidate, Problem, Run, Runner, Settings
from autotune.tuning.running import Config, Predictions, RunOptions, run_measured, store_predicted
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.suggesting import ForeignSampler

_DEFAULT_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Search(ABC, Generic[OptionT]):
    """The steps that each job implements for a search, and the order in which they run."""

    default_trials: ClassVar[int]
    plan: BasePlan[Any, Any, OptionT]
    options: RunOptions
    method: Method[OptionT]
    budget: Budget = field(default=Budget(), kw_only=True)

    @abstractmethod
    def predictions(self, also: Sequence[OptionT] = ()) -> Predictions | None:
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
    def problem(self, options: Sequence[OptionT]) -> Problem:
        """Returns the problem of choosing among these, whatever the method that times them."""

    @abstractmethod
    def measured_answer(self, runs: Sequence[Run]) -> Config: ...

    def what_meets_the_deadline(self) -> str | None:
        """Names a larger cluster that does. Only training has a deadline."""
        return None

    def own_sampler(self) -> Sampler | None:
        """Returns what chooses the trials, where predictions cannot."""
        return None

    def why_untried(self, option: OptionT) -> str | None:
        """Says why trials cannot run this layout, and how to try it, where there is a way."""
        reason = self.method.refusal(option)
        return reason and f"{reason}."

    def run(self, *, asked: bool, measure_if_able: bool) -> Config:
        """With `measure_if_able`, as on the command line, hardware at hand is used unasked."""
        try:
            return self._run(asked, measure_if_able)
        except NothingFits as error:
            if not (files := self.plan.request.baseline_files):
                raise
            read = " ".join([*files["read"], *files["warnings"]])
            raise NothingFits(f"{error}\nRead: {read}") from None

    def _run(self, asked: bool, measure_if_able: bool) -> Config:
        job, asked = self.plan.job, asked or bool(self.options.trials)
        asked, offer = asked or self.method.basis == "projected", ""
        price_of(self.budget, job.config)  # a missing price is refused before any trial
        if self.options.sampler and not asked:
            raise InvalidInput("A sampler chooses what to measure. Add `measure` or `trials`.")
        if self.options.trials == 0 or not (asked or measure_if_able):
            return self._predict(None)
        advice = "--trials 0 only predicts"
        if refusal := self.method.why_no_gpus(job.cluster, self.options):
            advice += ", --launcher slurm runs them on a cluster, and --device cpu on CPU ranks"
            offer = self.method.offer(job.cluster)
        elif self._times_baseline and (reason := self.method.refusal(self._times_baseline)):
            if asked:
                raise InvalidInput(f"Cannot measure the baseline: {reason}.")
            refusal = f"the baseline cannot be measured, as {reason}"
        else:
            measurable, refusal = self.measurable(asked)
            if measurable:
                return self._measure(measurable)
        if asked and refusal:
            raise InvalidInput(f"Cannot run trials: {refusal}. {advice}. {offer}".rstrip())
        if refusal and (job.cluster.detected or offer):
            return self._predict(f"Nothing was measured: {refusal}. {offer}".rstrip())
        return self._predict(None)

    @property
    def _times_baseline(self) -> OptionT | None:
        """The baseline, if a trial must time it. A log is no yardstick for our own workload."""
        logged = self.plan.request.logged
        is_the_job = self.method.ran != "builtin" and self.method.basis == "measured"
        is_known = logged and (is_the_job or not logged.value)
        return None if is_known else self.plan.baseline

    def runner_to_check(self) -> Runner:
        """Returns the way to time a stored winner again."""
        if refusal := self.method.why_no_gpus(self.plan.job.cluster, self.options):
            raise InvalidInput(f"Cannot run trials: {refusal}.")
        return self.method.runner(self.plan, self.options)

    def _predict(self, warning: str | None) -> Config:
        predictions = self.predictions()
        if predictions is None or predictions.config is None:
            raise NothingFits(self.why_no_answer())
        if warning:
            predictions.config["evidence"]["warnings"].append(warning)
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

    def sampler(self, measurable: Sequence[OptionT]) -> Sampler:
        plan, options = self.plan, self.options
        baseline, logged = plan.baseline, plan.request.logged
        first = plan.trial_settings(baseline) if baseline and self._times_baseline else None
        if options.sampler:
            likely = [each for each in measurable if each.can_win] or measurable
            settings = [plan.trial_settings(each) for each in likely]
            return ForeignSampler(options.sampler, settings, first, self.needs_more_memory)
        if own := self.own_sampler():
            return own
        from autotune.tuning.samplers.guided import GuidedSampler  # it loads SciPy

        observed = []
        if baseline and logged and first is None:
            observed = [Run(number=-1, settings=plan.trial_settings(baseline), outcome=logged)]
        return GuidedSampler(
            self.candidates(measurable),
            "maximize",
            seed=options.seed,
            baseline=first,
            observed=observed,
            needs_more_memory=self.needs_more_memory,
            group=self.group,
        )

    def _measured(self, runs: Sequence[Run]) -> Config:
        config = self.measured_answer(runs)
        config["evidence"] |= {"ran": self.method.ran, **self._untried()}
        return self._priced(config)

    def _untried(self) -> Config:
        """Returns the best predicted layout under its key, if no trial could run it."""
        able = [option for option in self.plan.options if option.can_win]
        if not able or able[0] is self.plan.baseline or not (why := self.why_untried(able[0])):
            return {}
        tried = next((option for option in able if not self.why_untried(option)), None)
        untried = {
            "settings": self.plan.settings(able[0]),
            "basis": "predicted",
            "figures": able[0].figures(),
            "gain": tried and able[0].value / tried.value,
            "why": why,
        }
        return {"untried": untried}

    def _measure(self, measurable: list[OptionT]) -> Config:
        plan, options = self.plan, self.options
        measurable = list(dict.fromkeys(filter(None, [plan.baseline, *measurable])))
        # A queue's delays are not ours to bound, nor a number of trials that was asked for.
        bounded = not options.trials and options.launcher == "local"
        timeout = _DEFAULT_TIMEOUT_SECONDS if bounded else None
        problem = self.problem(measurable)
        how = self.method.identity() | {"launcher": options.launcher}
        return run_measured(
            replace(problem, job=problem.job | how, basis=self.method.basis),
            self.method.runner(plan, options),
            self.sampler(measurable),
            self._measured,
            options.with_defaults(trials=self.default_trials, timeout=timeout),
            self.predictions(measurable),
        )
