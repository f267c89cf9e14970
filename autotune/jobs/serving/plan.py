"""The predicted layouts of a request in order of choice, and as a problem for the search loop."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from operator import sub
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engines.memory import default_vllm_batch
from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning.plan import BasePlan, commonest
from autotune.jobs.planning.request import digest, job_identity, without_later_defaults
from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.layout import (
    batched,
    describe,
    knobs_in,
    layout_from,
    replicas_on,
    sharding_of,
)
from autotune.jobs.serving.local.space import as_launched
from autotune.jobs.serving.planner import Option, Planner, best, ranked
from autotune.jobs.serving.predict import predict
from autotune.jobs.serving.space import Request, shardings
from autotune.specs.inputs.settings import declared, plain, stated
from autotune.specs.settings.serving import Job, Layout
from autotune.tuning.problem import Candidate, Problem, Run, Settings

METRIC = "output_tokens_per_second"
_MOST_WITH_KNOBS = 600

_MOST_MEASURABLE = 1000
_NEAR_MISSES = 6
_NEARLY_FITS = 1.3


@dataclass(frozen=True, kw_only=True)
class Plan(BasePlan[Job, Layout, Option]):
    request: Request
    planner: Planner
    failing_baseline: Option | None = None  # in place of `baseline`, for a line that cannot start

    @property
    def may_keep_baseline(self) -> bool:
        return self.baseline is not None and self._may_keep(self.baseline)

    @property
    def sizes_fleet(self) -> bool:
        """Whether the answer takes only as many replicas as its request rate needs."""
        job, request = self.job, self.request
        is_fixed = request.listed or request.space.keys() & {"replicas", "concurrency"}
        return bool(job.request_rate and not job.on_cpu and not is_fixed)

    def settings(self, option: Option) -> Settings:
        config = option.config()
        return {key: config[key] for key in option.layout.settings()}

    def trial_settings(self, option: Option) -> Settings:
        """Each knob is a parameter of its own, under its flag."""
        settings = without_later_defaults(plain(option.layout), Layout)
        return settings | {f"--{name}": value for name, value in option.layout.knobs}

    def find(self, settings: Mapping[str, Any]) -> Option:
        """Any layout will do, since the batches that are tried move with the predictions."""
        return self.planner.option(Layout(**stated(Layout, settings), knobs=knobs_in(settings)))

    @cached_property
    def answerable(self) -> "Plan":
        """The plan that the answer comes from. If no layout holds the rate, the nearest may win."""
        if self.winner() or not self.options[0].overloaded:
            return self
        options = [replace(o, refusal=None) if o.overloaded else o for o in self.options]
        return replace(self, options=options)

    def group(self, option: Option) -> int | None:
        """Returns the concurrency, where the user has set it. Each gets its own answer."""
        return option.layout.concurrency if "concurrency" in self.request.space else None


def make_plan(request: Request) -> Plan:
    planner = Planner(request.job, request.constants, request.profile, request.job.request_rate)
    options, invalid = (
        ([planner.option(layout) for _, layout in request.listed], Counter[str]())
        if request.listed
        else planner.options(request.space)
    )
    if not options:
        why = commonest(invalid) or "no tp that fits these GPUs divides by that ep and attention_dp"
        raise InvalidInput(f"No layout is valid: {why}. {_nearest_valid(request)}")
    if not request.listed:
        options += planner.other_steps(options, request.space)
    options = ranked(options)
    if knobs := request.knobs:  # no formula knows them, so trials alone tell them apart
        choices = [tuple(zip(knobs, each, strict=True)) for each in product(*knobs.values())]
        layouts = [option.layout for option in options[: max(2, _MOST_WITH_KNOBS // len(choices))]]
        options = [planner.option(replace(each, knobs=own)) for each in layouts for own in choices]
    plan = Plan(request=request, planner=planner, options=options, invalid=invalid)
    if request.baseline is None:
        return plan
    baseline = _baseline(request, planner, options[0])
    if failing := _failing_to_start(request, baseline):
        return replace(plan, failing_baseline=failing)
    return replace(plan, baseline=baseline)


def _baseline(request: Request, planner: Planner, winner: Option) -> Option:
    """It gets the winner's load. Without a batch of its own, it gets the one that suits it best.

    A line of vLLM that leaves the batch out runs no more than vLLM's default.
    """
    load = {"concurrency": winner.layout.concurrency} if "concurrency" in request.space else {}
    values = {**(request.baseline or {}), **load}
    try:
        if request.baseline_files and engine(request.job.engine).offloads:
            values = as_launched(request.job, values)
        layout = layout_from({"max_batch": 1} | values, request.job)
    except InvalidInput as error:
        raise InvalidInput(f"baseline: {error}") from None
    job, space, concurrency = request.job, request.space, values.get("concurrency")
    if "max_batch" in values:
        return planner.option(layout)
    if not (job.engine == "vllm" and request.baseline_files):
        return best(planner.batches(layout.sharding, layout.replicas, concurrency, space))
    most = default_vllm_batch(job) * layout.attention_dp
    if concurrency or job.request_rate:
        return planner.option(batched(layout.sharding, layout.replicas, most, concurrency))
    options = planner.batches(layout.sharding, layout.replicas, None, {})
    return best(option for option in options if option.layout.max_batch <= most)


def _failing_to_start(request: Request, baseline: Option) -> Option | None:
    """A line of vLLM has to start as it stands, with the defaults for all that it leaves out."""
    job, layout = request.job, baseline.layout
    if job.engine != "vllm" or not request.baseline_files:
        return None
    if request.baseline_asks_full_length and job.model.max_seq_len:
        job = replace(job, max_model_len=job.model.max_seq_len)
    if "max_batch" not in (request.baseline or {}):
        layout = replace(layout, max_batch=default_vllm_batch(job) * layout.attention_dp)
    found = predict(job, layout, request.constants)
    return None if found.fits else replace(baseline, prediction=found, refusal=found.reason)


def _nearest_valid(request: Request) -> str:
    job, cluster = request.job, request.job.cluster
    valid = [s for s in shardings(job, {}, cluster.gpus)[0] if replicas_on(cluster, s.gpus)]
    asked = sharding_of({key: values[0] for key, values in request.space.items()})
    near = min(valid, key=lambda s: (sum(map(abs, map(sub, s[:4], asked[:4]))), -s.gpus))
    if near[:4] == asked[:4]:
        return f"There is room for {replicas_on(cluster, asked.gpus)} such replicas."
    return f"The nearest valid split is {describe(near._asdict())}."


def problem_for(plan: Plan) -> Problem:
    options = [*plan.options, *filter(None, [plan.baseline])]
    request, stored = plan.request, [plan.trial_settings(option) for option in options]
    listed = stored[: len(plan.options)]
    whole = [plan.settings(option) for option in options]
    asked: dict[str, Any] = {
        "space": request.pins,
        "layouts": sorted(list(each.values()) for each in listed) if request.listed else None,
    }
    # These enter a study only where they are in use, so that older studies still resume.
    if request.baseline is not None:
        asked["baseline"] = dict(request.baseline)
    if request.knobs:
        asked["set"] = {name: list(values) for name, values in request.knobs.items()}
    if plan.job.workload:
        asked["workload_digest"] = digest(plan.job.lengths)
    return Problem(
        kind="inference",
        name=plan.job.model.short_name,
        job=job_identity(request, CONSTANTS.section) | asked,
        metric=METRIC,
        direction="maximize",
        dimensions={
            key: sorted({each[key] for each in whole} - {None})
            for key in declared(Layout)
            if any(key in each for each in stored)
        }
        | {f"--{name}": values for name, values in request.knobs.items()},
    )


def candidate(plan: Plan, option: Option) -> Candidate:
    figures = option.figures()
    return Candidate(
        settings=plan.trial_settings(option),
        value=option.value,
        memory_share=option.prediction.memory_share,
        time_shares={name: s / figures["request_seconds"] for name, s in figures["time"].items()},
        figures=figures,
        reason=option.refusal or "",
    )


def worth_measuring(plan: Plan, can_run: Callable[[Option], bool]) -> list[Option]:
    """A near miss of memory or of a limit gets its chance too."""
    able = [option for option in plan.options if can_run(option)]
    if not able:
        raise InvalidInput(
            "No layout can be measured in this way. A command needs {tp} and {pp}, or those "
            "pinned, and a server needs a replica that fits in one node."
        )
    if plan.request.listed and min(o.prediction.memory_share for o in able) < _NEARLY_FITS:
        return able
    within = [option for option in able if option.can_win or option.overloaded][:_MOST_MEASURABLE]
    too_slow = [option for option in able if option.refusal and option.prediction.fits]
    too_big = [o for o in able if 1 < o.prediction.memory_share < _NEARLY_FITS]
    return (within or too_slow[:_NEAR_MISSES]) + too_big[:_NEAR_MISSES]


def likely_within_limit(plan: Plan, options: Sequence[Option], runs: Sequence[Run]) -> list[Option]:
    """Leaves out those whose time for a token would break its limit, going by the nearest trial."""
    figures = {plan.option(run.settings): run.outcome.figures for run in runs if run.outcome}
    measured = {option: each["tpot_ms"] for option, each in figures.items() if each.get("tpot_ms")}

    def likely_ms(option: Option) -> float:
        own = option.prediction.latencies["tpot_ms"]
        setting = (option.layout.sharding[:4], option.layout.knobs)
        kin = [o for o in measured if (o.layout.sharding[:4], o.layout.knobs) == setting]
        near = min(kin, key=lambda o: abs(o.prediction.latencies["tpot_ms"] - own), default=None)
        return own * measured[near] / near.prediction.latencies["tpot_ms"] if near else 0.0

    limit = max(plan.job.max_tpot_ms or 0, min(map(likely_ms, options)))
    return [o for o in options if o in figures or o is plan.baseline or likely_ms(o) <= limit]
