"""The one training search. A source says what is trained, and a method says how it is timed."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from autotune.errors import InvalidInput
from autotune.frameworks.export import Export
from autotune.frameworks.profile import framework
from autotune.frameworks.targets import targets
from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.planning.ranking import Ranking, by_measurement, by_prediction
from autotune.jobs.planning.search import Search
from autotune.jobs.training import answer, problem
from autotune.jobs.training.layout import needs_more_memory
from autotune.jobs.training.method import Method, UserFunction, read_method
from autotune.jobs.training.plan import Option, Plan
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.values import given
from autotune.specs.settings.budget import Budget
from autotune.tuning.problem import Candidate, Problem, Run, Runner, Settings
from autotune.tuning.running import Config, Predictions, RunOptions
from autotune.tuning.storage.studies import Record

Values = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Query:
    """A call of `search`, parsed."""

    values: Values  # as given. Only the source knows how to read the job and its pins from them
    method: Method
    options: RunOptions
    budget: Budget
    trace: bool | None
    log: AnyPath | None  # of the baseline's run
    measure_if_able: bool  # as on the command line, where hardware at hand is used unasked


class Source(ABC):
    """What is trained. It supplies the layouts of a search, and any predictions of them."""

    name: ClassVar[str]  # under which an answer stores it

    @abstractmethod
    def plan(self, query: Query) -> Plan: ...

    def plan_of_winner(self, config: Values, settings: Settings, detect: bool) -> Plan:
        """Returns a plan that holds the winner of a stored study, for the usual `runner_for`."""
        raise NotImplementedError

    @abstractmethod
    def identity(self, plan: Plan) -> problem.Identity:
        """Returns what must be the same for a study to resume."""

    @abstractmethod
    def evidence(self, ranking: Ranking[Option]) -> dict[str, Any]:
        """Returns its own keys of an answer's evidence, with any assumptions and warnings."""

    @abstractmethod
    def export(self, config: Values, target: str | None) -> Export: ...

    def search(self, query: Query) -> Config:
        method = self.method_for(query.method)
        plan = self.plan(replace(query, method=method))
        search = TrainingSearch(plan, query.options, method, self, budget=query.budget)
        return search.run(asked=method.ran != "builtin", measure_if_able=query.measure_if_able)

    def runner_for(self, record: Record, options: RunOptions) -> tuple[Runner, Settings]:
        """Returns the way to time a stored study's winner again, and that winner's settings."""
        if record.job["measured_by"] == UserFunction.name:
            raise InvalidInput(
                f"The study {record.name} measured a Python function, which it cannot hold."
            )
        config = given(record.config or {})
        # The trial's own settings, since the config also names the software that was only assumed.
        ran = (run.settings for run in record.runs if given(run.settings).items() <= config.items())
        if (settings := next(ran, None)) is None:
            raise InvalidInput(f"{record.name} kept your baseline by its log, and never timed it.")
        plan = self.plan_of_winner(config, settings, detect=options.launcher == "local")
        method = self.method_for(read_method(record.job["trial"], None, record.job["command"]))
        return TrainingSearch(plan, options, method, self).runner_to_check(), settings

    def method_for(self, asked: Method) -> Method:
        """Returns the method that was asked for, or this source's own form of it."""
        return asked

    def predictions(self, plan: Plan, also: Sequence[Option] = ()) -> Predictions | None:
        """Returns what a study stores of the plan, which has to hold `also`."""
        stored, ranking = problem.worth_storing(plan, also), by_prediction(plan)
        config = None
        if ranking:
            config = answer.predicted(ranking, source=self.name, **self.evidence(ranking))
        return Predictions(
            problem.problem_for(plan, stored, self.identity(plan)),
            problem.stored_candidates(plan, stored),
            config,
        )

    def candidates(self, plan: Plan, options: Sequence[Option], method: Method) -> list[Candidate]:
        """Returns the predictions that guide the choice of trials."""
        return [problem.candidate(plan, option) for option in options]

    def needs_more_memory(self, plan: Plan, a: Settings, b: Settings) -> bool:
        same_job = all(a.get(key) == b.get(key) for key in plan.varied_job_keys)
        return same_job and needs_more_memory(a, b)

    def why_no_answer(self, plan: Plan) -> str:
        return f"No layout runs. The nearest {plan.options[0].prediction.reason}."

    def what_meets_the_deadline(self, plan: Plan, budget: Budget) -> str | None:
        return None


@dataclass(frozen=True)
class TrainingSearch(Search[Option]):
    default_trials = 8
    plan: Plan
    method: Method
    source: Source

    def predictions(self, also: Sequence[Option] = ()) -> Predictions | None:
        return self.source.predictions(self.plan, also)

    def why_no_answer(self) -> str:
        return self.source.why_no_answer(self.plan)

    def what_meets_the_deadline(self) -> str | None:
        return self.source.what_meets_the_deadline(self.plan, self.budget)

    def measurable(self, asked: bool) -> tuple[list[Option], str | None]:
        plan = self.plan
        if not plan.has_predictions:
            return list(plan.options), None
        own = [option for option in plan.options if not self._is_left_to_a_command(option)]
        found = problem.worth_measuring(
            plan, own, lambda option: not (option in plan.dropped or self.method.refusal(option))
        )
        if found or not plan.winner():
            return found, None
        able = best_of_each((o for o in own if o.can_win), lambda o: o.layout.framework)
        reasons = dict.fromkeys(filter(None, map(self.method.refusal, able)))
        return [], "; ".join(reasons) or "no trial can run its layouts"

    def why_untried(self, option: Option) -> str | None:
        name, reason = option.layout.framework, super().why_untried(option)
        if self._is_left_to_a_command(option):
            reason = f"the built-in workload does not run {framework(name).title}."
        if not reason or self.method.ran != "builtin":
            return reason
        target = targets()[framework(name).targets[0]]
        placeholder = target.flags_placeholder or target.file_placeholder
        return (
            f"{reason} To try it, add --framework {name} and your own command, as in "
            f"`-- torchrun train.py {{{placeholder}}}`."
        )

    def _is_left_to_a_command(self, option: Option) -> bool:
        """Our workload stands in for another framework only where the pins leave nothing else."""
        has_choice = self.method.ran == "builtin" and not self.plan.request.listed
        is_foreign = not framework(option.layout.framework).runs_transformers_models
        return has_choice and is_foreign and self._has_own_frameworks

    @cached_property
    def _has_own_frameworks(self) -> bool:
        return any(
            framework(o.layout.framework).runs_transformers_models for o in self.plan.options
        )

    def candidates(self, options: Sequence[Option]) -> list[Candidate]:
        return self.source.candidates(self.plan, options, self.method)

    def needs_more_memory(self, a: Settings, b: Settings) -> bool:
        return self.source.needs_more_memory(self.plan, a, b)

    def group(self, settings: Settings) -> Hashable:
        return settings.get("global_batch")

    def problem(self, options: Sequence[Option]) -> Problem:
        return problem.problem_for(self.plan, options, self.source.identity(self.plan))

    def measured_answer(self, runs: Sequence[Run]) -> Config:
        ranking = by_measurement(self.plan, runs, problem.METRIC, answer.measured_figures)
        own = self.source.evidence(ranking)
        return answer.measured(ranking, self.method, source=self.source.name, **own)
