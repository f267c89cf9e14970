"""A training search, from what was asked to its stored answer."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.profile import framework
from autotune.frameworks.targets import targets_in
from autotune.jobs.planning.budget import read_budget
from autotune.jobs.planning.clusters import cells_of, completed, refuse_trials, without_lists_of_one
from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.planning.search import Search, why_no_gpus
from autotune.jobs.training import problem
from autotune.jobs.training.advice import nothing_fits
from autotune.jobs.training.answer import measured_answer, predictions_of
from autotune.jobs.training.clusters import comparison_of
from autotune.jobs.training.job import JOB_KEYS
from autotune.jobs.training.layout import needs_more_memory
from autotune.jobs.training.method import Method, read_method
from autotune.jobs.training.narrowing import narrowed
from autotune.jobs.training.plan import (
    MOST_PREDICTED_WHOLE,
    MOST_TO_CHOOSE_FROM,
    Option,
    Plan,
    make_plan,
)
from autotune.jobs.training.request import PLAN_KEYS, read_request
from autotune.jobs.training.space import UNSEARCHED
from autotune.jobs.training.synonyms import in_our_words
from autotune.jobs.training.tracing.settings import Tracing
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given, reject_unknown
from autotune.specs.settings.budget import Budget
from autotune.specs.settings.job import BaselineLog, Comparison
from autotune.specs.settings.training import Layout, Trials
from autotune.tuning.problem import Candidate, Problem, Run, Runner, Settings
from autotune.tuning.running import RUN_KEYS, Config, Predictions, RunOptions, run_options
from autotune.tuning.storage.studies import Record

KEYS = (*PLAN_KEYS, *declared(Comparison, BaselineLog, Tracing, Trials, Budget), *RUN_KEYS)


def run(
    values: Mapping[str, Any],
    *,
    measure: Callable[[Any], float] | None = None,
    command: str | Sequence[str] | None = None,
    measure_if_able: bool = False,
) -> Config:
    reject_unknown(values, (*KEYS, *IGNORED_KEYS))
    values = in_our_words(without_lists_of_one(given(values)))
    options, method = run_options(values), read_method(values, measure, command)
    if "baseline" in values:
        from autotune.frameworks.baseline.merge import (
            with_baseline,  # with the reader of every tool
        )

        values = with_baseline(values, "search", detect=options.launcher == "local")
    if method.command:
        from autotune.jobs.training import command_only

        if command_only.has_no_model(values):
            return command_only.run(values, method, options)
    budget = read_budget(values)
    if places := cells_of(values):
        refuse_trials(options.trials or not method.is_built_in)
        if stated(Tracing, values).get("trace"):
            raise InvalidInput("Clusters are compared by formulas. To trace, name just one.")
        if "baseline_log" in values:
            raise InvalidInput("A log is of one cluster and one length. Name just those.")
        places = completed(places, values, sized=bool(budget.deadline))
        return comparison_of(values, budget, places).run(places, options)
    request = read_request(values, detect=options.launcher == "local")
    if method.command:
        request = narrowed(request, method.placeholders)
        if not targets_in(method.placeholders):
            held = {k: v for k, v in UNSEARCHED.items() if k not in method.placeholders}
            request = replace(request, held=held)
    if log := stated(BaselineLog, values).get("baseline_log"):
        from autotune.jobs.training.logged import with_log

        request = with_log(request, log, method.trials)
    tries = options.trials != 0 and bool(options.trials or measure_if_able)
    own_trials = tries and method.is_built_in and not why_no_gpus(request.job, options)
    # A trace runs our own code, so unasked it spares only our own trials, and only a GPU's time.
    traces = stated(Tracing, values).get("trace", own_trials and not request.job.on_cpu)
    corrected = traces or own_trials or not method.is_built_in
    plan = make_plan(request, most_whole=MOST_TO_CHOOSE_FROM if corrected else MOST_PREDICTED_WHOLE)
    if traces:
        from autotune.jobs.training.traced import traced_plan

        plan = traced_plan(plan)
    return _Search(plan, options, method, budget=budget).run(
        asked=not method.is_built_in, own_trials=method.is_built_in, measure_if_able=measure_if_able
    )


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """Returns the way to measure a stored study's winner again, and its settings."""
    if record.job["measured_by"] == "function":
        raise InvalidInput(
            f"The study {record.name} measured a Python function, which it cannot hold."
        )
    config = given(record.config or {})
    values = {key: config[key] for key in JOB_KEYS if key in config}
    # The trial's own settings, since the config also names the software that was only assumed.
    settings = next(r.settings for r in record.runs if given(r.settings).items() <= config.items())
    layouts = [{key: settings[key] for key in declared(Layout) if key in settings}]
    plan = make_plan(read_request(values | {"layouts": layouts}, options.launcher == "local"))
    method = read_method(record.job["trial"], None, record.job["command"])
    if method.is_built_in and (refusal := why_no_gpus(plan.job, options)):
        raise InvalidInput(f"Cannot run trials: {refusal}.")
    return _Search(plan, options, method).runner(), settings


@dataclass(frozen=True)
class _Search(Search[Option]):
    default_trials = 8
    plan: Plan
    method: Method

    def predictions(self, also: Sequence[Option] = ()) -> Predictions:
        return predictions_of(self.plan, also)

    def why_no_answer(self) -> str:
        return nothing_fits(self.plan)

    def what_meets_the_deadline(self) -> str | None:
        job = self.plan.job
        values = {**self.plan.request.values, "global_batch": job.global_batch}
        place = {"gpu": job.cluster.gpu.name, "gpus": job.cluster.gpus}
        return comparison_of(values, self.budget, [place]).what_would_do(place)

    def measurable(self, asked: bool) -> tuple[list[Option], str | None]:
        plan = self.plan

        def refusal(option: Option) -> str | None:
            return self.method.refusal(option.job, option.layout)

        if plan.baseline and not plan.request.logged and (reason := refusal(plan.baseline)):
            raise InvalidInput(f"Cannot measure the baseline: {reason}.")
        if self.method.is_built_in and not plan.request.listed:
            # A stand-in for another framework runs only where the pins leave nothing else.
            real = [o for o in plan.options if framework(o.layout.framework).runs_unported]
            plan = replace(plan, options=real or plan.options)
        found = problem.worth_measuring(plan, lambda o: not (refusal(o) or o in plan.dropped))
        if found or not self.plan.winner():
            return found, None
        able = (option for option in self.plan.options if option.can_win)
        reasons = map(refusal, best_of_each(able, lambda option: option.layout.framework))
        return [], "; ".join(dict.fromkeys(filter(None, reasons))) or "no trial can run its layouts"

    def candidates(self, options: Sequence[Option]) -> list[Candidate]:
        return problem.guiding_candidates(self.plan, options, self.method.is_built_in)

    def needs_more_memory(self, a: Settings, b: Settings) -> bool:
        return all(
            a.get(key) == b.get(key) for key in self.plan.varied_job_keys
        ) and needs_more_memory(a, b)

    def group(self, settings: Settings) -> Hashable:
        return settings.get("global_batch")

    def measured_problem(self, options: Sequence[Option]) -> Problem:
        how = self.method.identity() | {"launcher": self.options.launcher}
        return problem.problem_for(self.plan, options, **how)

    def runner(self) -> Runner:
        plan, options = self.plan, self.options
        runner = self.method.runner(
            plan.option, plan.job, options.open_launcher(), options.trial_timeout
        )
        return problem.in_samples_per_second(
            runner, lambda each: plan.option(each).job.global_batch
        )

    def measured_answer(self, runs: Sequence[Run]) -> Config:
        return measured_answer(self.plan, runs, self.method)
