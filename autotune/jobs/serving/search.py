"""An inference search, from what was asked to its stored answer."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.merge import with_baseline
from autotune.jobs.planning.budget import read_budget
from autotune.jobs.planning.clusters import cells_of, refuse_trials, without_lists_of_one
from autotune.jobs.planning.search import Search
from autotune.jobs.serving import problem
from autotune.jobs.serving.advice import why_no_answer
from autotune.jobs.serving.answer import measured_answer, predicted_answer
from autotune.jobs.serving.clusters import comparison_of
from autotune.jobs.serving.job import JOB_KEYS
from autotune.jobs.serving.layout import needs_more_memory
from autotune.jobs.serving.method import Method
from autotune.jobs.serving.plan import Option, Plan, make_plan
from autotune.jobs.serving.planner import ranked
from autotune.jobs.serving.request import read_request
from autotune.jobs.serving.trials import choose_method
from autotune.specs.hardware.resolve import resolve_cluster
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import given, reject_unknown
from autotune.specs.settings.budget import Objective, Price
from autotune.specs.settings.job import Comparison, Profile, Scope
from autotune.specs.settings.serving import Layout, Trials
from autotune.tuning.problem import Candidate, Problem, Run, Runner, Settings
from autotune.tuning.running import RUN_KEYS, Config, Predictions, RunOptions, run_options
from autotune.tuning.storage.studies import Record

KEYS = (
    *JOB_KEYS,
    *declared(Layout, Scope, Profile, Comparison, Trials, Price, Objective),
    *RUN_KEYS,
)
_MOST_STORED = 300


def run(
    values: Mapping[str, Any],
    *,
    measure: Callable[[Any], Any] | None = None,
    command: str | Sequence[str] | None = None,
    measure_if_able: bool = False,
) -> Config:
    reject_unknown(values, (*KEYS, *IGNORED_KEYS))
    options = run_options(given(values))
    local, theirs = options.launcher == "local", bool(command) or measure is not None
    values = without_lists_of_one(with_baseline(values, "inference", detect=local))
    budget = read_budget(values)
    if places := cells_of(values) or _fleet_to_size(values, local):
        refuse_trials(options.trials or theirs or "benchmark" in values)
        return comparison_of(values, budget).run(places, options)
    plan = make_plan(read_request(values, detect=local))
    method = choose_method(plan, values, command, measure, remote=not local)
    search = _Search(plan, options, method, budget=budget)
    return search.run(asked=theirs or "benchmark" in values, measure_if_able=measure_if_able)


def _fleet_to_size(values: Mapping[str, Any], detect: bool) -> list[dict[str, Any]]:
    """A rate and a kind of GPU, without their number, ask how many it takes."""
    kind = {key: values[key] for key in ("gpu", "instance") if key in values}
    if not kind or "gpus" in values or "request_rate" not in values:
        return []
    return [] if resolve_cluster({**values, "gpus": 1}, detect=detect).detected else [kind]


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """Returns the way to measure a stored study's winner again, and its settings."""
    job, config, local = record.job, given(record.config or {}), options.launcher == "local"
    if job["measured_by"] == "function":
        raise InvalidInput(f"{record.name} measured a Python function, which only you can call.")
    values = {key: config[key] for key in JOB_KEYS if key in config}
    layouts = [{key: config[key] for key in declared(Layout) if key in config}]
    plan = make_plan(read_request(values | {"layouts": layouts}, detect=local))
    command = job.get("command")
    how = {"metric_regex": job["metric_regex"]} if command else {"benchmark": job["measured_by"]}
    method = choose_method(plan, how, command, None, remote=not local)
    return _Search(plan, options, method).runner_to_check(), plan.trial_settings(plan.options[0])


@dataclass(frozen=True)
class _Search(Search[Option]):
    default_trials = 6
    plan: Plan
    method: Method

    def predictions(self, also: Sequence[Option] = ()) -> Predictions:
        plan = self.plan.answerable
        shown = (*also, *filter(None, [plan.baseline]), *plan.options[:_MOST_STORED])
        by_layout = {option.layout: option for option in shown}
        stored = ranked(by_layout.values())
        candidates = [problem.candidate(plan, each, eligible=each.can_win) for each in stored]
        return Predictions(problem.problem_for(plan), candidates, predicted_answer(plan))

    def why_no_answer(self) -> str:
        return why_no_answer(self.plan)

    def measurable(self, asked: bool) -> tuple[list[Option], str | None]:
        if not asked and (refusal := self.method.stands_in_because):
            return [], refusal
        if refusal := self.method.cannot_run_because:
            return [], refusal
        return problem.worth_measuring(self.plan, lambda o: not self.method.refusal(o)), None

    def candidates(self, options: Sequence[Option]) -> list[Candidate]:
        return [problem.candidate(self.plan, option) for option in options]

    def needs_more_memory(self, a: Settings, b: Settings) -> bool:
        return needs_more_memory(a, b)

    def group(self, settings: Settings) -> Hashable:
        return self.plan.group(self.plan.option(settings))

    def problem(self, options: Sequence[Option]) -> Problem:
        return problem.problem_for(self.plan)

    def measured_answer(self, runs: Sequence[Run]) -> Config:
        return measured_answer(self.plan, runs, self.method.title, self.method.notes)
