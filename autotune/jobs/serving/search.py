"""An inference search, from what was asked to its stored answer, on one cluster or several."""

import shlex
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.merge import with_baseline
from autotune.frameworks.engine_registry import engine_started_by
from autotune.frameworks.engines.line import flags_in, with_flags
from autotune.jobs.planning.budget import read_budget
from autotune.jobs.planning.clusters import (
    Comparison,
    Values,
    cells_of,
    refuse_trials,
    without_lists_of_one,
)
from autotune.jobs.planning.search import Search
from autotune.jobs.serving import unplanned
from autotune.jobs.serving.answer import measured_answer, predicted_answer
from autotune.jobs.serving.explain import why_no_answer
from autotune.jobs.serving.job import JOB_KEYS
from autotune.jobs.serving.layout import needs_more_memory
from autotune.jobs.serving.method import (
    BuiltIn,
    Function,
    Method,
    UserCommand,
    checked_command,
    checked_regex,
    words_of,
)
from autotune.jobs.serving.plan import (
    Option,
    Plan,
    candidate,
    likely_within_limit,
    make_plan,
    problem_for,
    worth_measuring,
)
from autotune.jobs.serving.planner import ranked
from autotune.jobs.serving.server_trials import OwnLine, Server
from autotune.jobs.serving.space import read_request
from autotune.specs.hardware.cluster import MAX_GPUS, Cluster
from autotune.specs.hardware.resolve import resolve_cluster
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given, reject_unknown
from autotune.specs.settings import job as any_job
from autotune.specs.settings.budget import Budget, Objective, Price
from autotune.specs.settings.serving import Job, Layout, Trials
from autotune.trials import command as placeholders
from autotune.tuning.problem import Candidate, Problem, Proposal, Run, Runner, Settings, Stop
from autotune.tuning.running import RUN_KEYS, Config, Predictions, RunOptions, run_options
from autotune.tuning.sampler import Sampler
from autotune.tuning.storage.studies import Record

KEYS = (
    *JOB_KEYS,
    *declared(Layout, any_job.Scope, any_job.Profile, any_job.Comparison, Trials, Price, Objective),
    *RUN_KEYS,
)
_MOST_STORED = 300


class ServingComparison(Comparison):
    speed = "output_tokens_per_second"

    def plan(self, values: Values) -> Plan:
        return make_plan(read_request(values, detect=False))

    def predictions(self, plan: Plan) -> Predictions:  # type: ignore[override]
        return Predictions(problem_for(plan), (), predicted_answer(plan))

    def sizes(self, cluster: Cluster) -> Sequence[int]:
        return range(1, MAX_GPUS + 1)


def comparison_of(values: Values, budget: Budget) -> Comparison:
    """Without `gpus`, each kind of GPU gets the fewest that hold the request rate."""
    if "gpus" not in values and "request_rate" not in values:
        raise InvalidInput(
            "Say how many GPUs to compare, as in --gpus 4,8, or give --request-rate."
        )
    objective = budget.objective or ("cost" if "request_rate" in values else "speed")
    return ServingComparison(values, replace(budget, objective=objective))


def run(
    values: Mapping[str, Any],
    *,
    measure: Callable[[Any], Any] | None = None,
    command: str | Sequence[str] | None = None,
    measure_if_able: bool = False,
) -> Config:
    reject_unknown(values, (*KEYS, *IGNORED_KEYS))
    values = given(values)
    options, argv = run_options(values), words_of(command) if command else []
    local, theirs = options.launcher == "local", bool(argv) or measure is not None
    if sum([bool(argv), measure is not None, _trials(values).benchmark != "auto"]) > 1:
        raise InvalidInput("Give only one of a command, `measure` and `benchmark`.")
    if "url" in values and measure is not None:
        raise InvalidInput("Give only one of `url` and `measure`.")
    if "url" in values or ("port" in placeholders.names_in(argv) and not engine_started_by(argv)):
        return unplanned.run(unplanned.read_target(values, argv), options)
    if engine_started_by(argv):
        return _tune_line(values, argv, options)
    values = without_lists_of_one(with_baseline(values, "inference", detect=local))
    budget, asked = read_budget(values), theirs or "benchmark" in values
    if places := cells_of(values) or _fleet_to_size(values, local):
        refuse_trials(options.trials or asked or "set" in values)
        return comparison_of(values, budget).run(places, options)
    plan = make_plan(read_request(values, detect=local))
    method = _method(plan, values, argv, measure, asked or bool(options.trials))
    return _Search(plan, options, method, budget=budget).run(
        asked=asked or _has_knobs_to_try(plan, options), measure_if_able=measure_if_able
    )


def _tune_line(values: Mapping[str, Any], argv: Sequence[str], options: RunOptions) -> Config:
    """Tunes the user's own server line: its layout if that can be planned, and its knobs.

    With knobs, the layout stays as it is unless a setting of it is given too.
    """
    if other := next((key for key in ("baseline", "metric_regex") if key in values), None):
        raise InvalidInput(f"A server's line is loaded as the baseline, so leave out {other}.")
    names, layout = placeholders.names_in(argv), declared(Layout).keys()
    has_layout = bool((values.keys() | names) & layout - {"concurrency"})
    plan = None
    if has_layout or not ("set" in values or "port" in names):
        try:
            plan, argv = _plan_of_line(values, argv, options)
        except InvalidInput as error:
            if has_layout or options.trials == 0:
                raise
            return unplanned.run(unplanned.read_target(values, argv, str(error)), options)
    if plan is None:
        return unplanned.run(unplanned.read_target(values, argv), options)
    _has_knobs_to_try(plan, options)
    search = _Search(plan, options, OwnLine(plan, argv), budget=read_budget(values))
    return search.run(asked=True, measure_if_able=True)


def _plan_of_line(
    values: Mapping[str, Any], argv: Sequence[str], options: RunOptions
) -> tuple[Plan, list[str]]:
    """Also returns the line without its placeholders for a layout, whose flags we write anyway."""
    ours = {f"{{{key}}}" for key in (*declared(Layout), "port")}
    line = with_flags(argv, {k: None for k, value in flags_in(argv).items() if value in ours}, None)
    line = placeholders.fill_all(line, {key: values[key] for key in values.keys() & {"model"}})
    if stated(Job, values).get("engine") not in (None, engine_started_by(argv)):
        raise InvalidInput(f"Your line starts {engine_started_by(argv)}, so leave out engine.")
    local, values = options.launcher == "local", {**values, "baseline": shlex.join(line)}
    values = without_lists_of_one(with_baseline(values, "inference", detect=local))
    refuse_trials(cells_of(values))
    return make_plan(read_request(values, detect=local)), line


def _trials(values: Mapping[str, Any]) -> Trials:
    return Trials(**stated(Trials, values))


def _has_knobs_to_try(plan: Plan, options: RunOptions) -> bool:
    listed = [name for name, values in plan.request.knobs.items() if len(values) > 1]
    if listed and options.trials == 0:
        raise InvalidInput(f"No formula knows {listed[0]}, so trials have to choose its value.")
    return bool(listed)


def _method(
    plan: Plan, values: Mapping[str, Any], argv: Sequence[str], measure: Any, asked: bool
) -> Method:
    """Returns the user's own function or command, or else the job's engine.

    The built-in decoder stands in only on request, or where no engine was named.
    """
    trials, engine, knobs = _trials(values), plan.job.engine, plan.request.knobs
    if (regex := trials.metric_regex) is not None and not argv:
        raise InvalidInput("metric_regex reads a command's output. Add the command after --.")
    if measure is not None:
        return Function(plan, measure)
    is_default = engine == "vllm" and "engine" not in values and trials.benchmark == "auto"
    stands_in = asked and is_default and not knobs and Server(plan).why_unable("local")
    is_builtin = engine == "builtin" or trials.benchmark == "builtin" or stands_in
    if knobs and (argv or is_builtin):
        raise InvalidInput(
            "set changes an engine's flags. Name one with --engine, or give its line."
        )
    if argv:
        return UserCommand(plan, checked_command(plan, argv), regex and checked_regex(regex))
    return BuiltIn(plan) if is_builtin and trials.benchmark != "engine" else Server(plan)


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
    if job["measured_by"] == unplanned.NAME:
        return unplanned.runner_for(job, config, options)
    # The answer for a request rate may be a smaller fleet than the one that its trial stood for.
    tried = config["evidence"].get("measured_layout", config)
    values = {key: config[key] for key in (*JOB_KEYS, "set") if key in config}
    values |= {"gpus": job["gpus"], "layouts": [stated(Layout, tried)]}
    argv = job.get("command", ())
    method: Method
    if job["measured_by"] == OwnLine.name:
        plan, argv = _plan_of_line(values, argv, options)
        method = OwnLine(plan, argv)
    else:
        plan = make_plan(read_request(values, detect=local))
        how = {"metric_regex": job["metric_regex"]} if argv else {"benchmark": job["measured_by"]}
        method = _method(plan, how, argv, None, True)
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
        candidates = [candidate(plan, each) for each in stored]
        return Predictions(problem_for(plan), candidates, predicted_answer(plan, self.method))

    def why_no_answer(self) -> str:
        return why_no_answer(self.plan)

    def measurable(self, asked: bool) -> tuple[list[Option], str | None]:
        if refusal := self.method.why_unable(self.options.launcher):
            return [], refusal
        return worth_measuring(self.plan, lambda o: not self.method.refusal(o)), None

    def candidates(self, options: Sequence[Option]) -> list[Candidate]:
        return [candidate(self.plan, option) for option in options]

    def needs_more_memory(self, a: Settings, b: Settings) -> bool:
        return needs_more_memory(a, b)

    def group(self, settings: Settings) -> Hashable:
        return self.plan.group(self.plan.option(settings))

    def problem(self, options: Sequence[Option]) -> Problem:
        return problem_for(self.plan)

    def sampler(self, measurable: Sequence[Option]) -> Sampler:
        build, job = super().sampler, self.plan.job
        if self.options.sampler or job.request_rate or not job.max_tpot_ms:
            return build(measurable)
        return _Rebuilt(lambda runs: build(likely_within_limit(self.plan, measurable, runs)))

    def measured_answer(self, runs: Sequence[Run]) -> Config:
        return measured_answer(self.plan, runs, self.method)


class _Rebuilt(Sampler):
    """Asks a sampler that is built anew from the runs so far."""

    def __init__(self, build: Callable[[Sequence[Run]], Sampler]) -> None:
        self._build = build

    def propose(self, runs: Sequence[Run], runs_left: int | None) -> Proposal | Stop:
        return self._build(runs).propose(runs, runs_left)
