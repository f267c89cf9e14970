"""Trace the finalists of a plan, predict them from their traces, and correct the others."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import exp, log
from operator import attrgetter
from typing import Any

from autotune.costs.constants import Constants
from autotune.frameworks import builtin
from autotune.frameworks.profile import framework
from autotune.frameworks.software import software_of
from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.training.constants import costs_for
from autotune.jobs.training.option import (
    Option,
    in_order_of_choice,
    predicting,
    preference,
    with_memory_times,
    with_time_times,
)
from autotune.jobs.training.plan import Plan
from autotune.jobs.training.predict import Prediction, figures
from autotune.jobs.training.tracing.memory import memory_of
from autotune.jobs.training.tracing.pricing import COMPUTING, Pricing
from autotune.jobs.training.tracing.process import Tracer
from autotune.jobs.training.tracing.record import TRACED_MICRO_BATCHES, NoTrace, Trace
from autotune.jobs.training.tracing.summary import summary
from autotune.jobs.training.words import describe_layout
from autotune.reports.words import figure
from autotune.specs.operations import Seconds
from autotune.specs.settings.training import Job, Layout

_WORKLOAD = "autotune.workloads.tracing.run"
_MEMORY_RANGE = 1.06  # the error that a trace of the very code that runs is meant to stay within
_NEVER_FITS = 2.0  # as a share of the memory, which ranks a layout behind all that run
# What no operation of a trace shows, so that the formulas' figure stands.
_UNTRACED_TIME = ("CPU optimizer", "overhead")
_UNTOLD_TIME = ("output layer", "recompute")

TraceOf = Callable[[Option], Option | NoTrace]
WhyNot = Callable[[Job, Layout], str | None]  # why a layout cannot be traced, without trying

_ACTIVITY = logging.getLogger("autotune.progress")
FINALISTS = 3  # for each global batch
MOST_TRACES = 10  # likewise, however many of them are dropped
_NEAR_MISS = 1.1  # of the memory: the formulas' error could hide that such a layout fits
# Layouts that agree on these hold the same states.
_states_of = attrgetter("framework", "tp", "pp", "zero", "dp_shard", "offload")
_start_of = attrgetter("framework", "tp", "pp", "zero", "offload", "recompute", "micro_batch")
_code_of = attrgetter("tp", "zero", "offload", "recompute", "fused_loss", "micro_batch")


@dataclass(frozen=True, kw_only=True, slots=True)
class TracedPrediction(Prediction):
    trace: dict[str, Any]


class TracedOption(Option):
    __slots__ = ()

    def figures(self) -> dict[str, Any]:
        assert isinstance(self.prediction, TracedPrediction)
        own = figures(self.job, self.layout, self.prediction)
        return own | {"traced": True, "trace": self.prediction.trace}


def traced_option(option: Option, constants: Constants) -> tuple[Option, str | None]:
    """Returns the option with a trace's figures, or else with the formulas' and the reason."""
    with Tracer() as tracer:
        result = traced_by(tracer, constants, option)
    if not isinstance(result, NoTrace):
        return result, None
    return not_starting(option, result.reason) if result.fails else option, result.reason


def not_starting(option: Option, reason: str) -> Option:
    changes = verdict(_NEVER_FITS, f"does not start: {reason}")
    return predicting(option, replace(option.prediction, **changes))


def why_untraceable(job: Job, layout: Layout) -> str | None:
    """Returns the reason, where it is known without trying."""
    software, profile = software_of(job, layout), framework(layout.framework)
    if not profile.runs_transformers_models:
        return f"{profile.title} runs only on GPUs"
    if layout.pp > 1:
        return "one rank cannot stand for the stages of a pipeline"
    if layout.ep > 1:
        return "what expert parallelism sends depends on the tokens"
    if software.compile:
        return "torch.compile makes its kernels on a GPU"
    if job.model.model_type and not builtin.runs_transformers(job, layout):
        return f"the built-in workload does not split transformers' {job.model.model_type} this way"
    if job.on_cpu:
        return builtin.refusal(job, layout)
    # flash-attn and Liger have stand-ins, so they need not be installed.
    plain = replace(layout, fused_loss=None)
    if software.attention_kernel:
        plain = replace(plain, attention_kernel="sdpa")
    return builtin.refusal(job, plain)


def traced_by(tracer: Tracer, constants: Constants, option: Option) -> Option | NoTrace:
    job, layout = option.job, option.layout
    if reason := why_untraceable(job, layout):
        return NoTrace(reason)
    trace = tracer.trace(_WORKLOAD, spec_for(job, layout))
    if isinstance(trace, NoTrace):
        return trace
    if not builtin.runs_transformers(job, layout):
        trace = replace(trace, stand_ins=["your trainer's model code", *trace.stand_ins])
    kernel = software_of(job, layout).attention_kernel or "sdpa"
    prediction = prediction_from(trace, option, constants, kernel)
    return TracedOption(job, layout, prediction, option.refusal, option.profile)


def spec_for(job: Job, layout: Layout) -> dict[str, Any]:
    hf_config = job.model.hf_config and dict(job.model.hf_config)
    config = job.config | layout.settings() | shortened(layout)
    return {"config": config | {"evidence": {"hf_config": hf_config}}, "hf_config": hf_config}


def shortened(layout: Layout) -> dict[str, int]:
    """Layouts that differ only in their threads or their many micro-batches share a trace."""
    count = min(layout.accumulation, TRACED_MICRO_BATCHES)
    return {
        "accumulation": count,
        "global_batch": layout.dp * layout.micro_batch * count,
        "threads": 1,
    }


def prediction_from(
    trace: Trace, option: Option, constants: Constants, kernel: str, *, builds_on_host: bool = False
) -> TracedPrediction:
    """What no trace shows, such as the GPU's context, is taken from the option's prediction."""
    job, layout, formulas = option.job, option.layout, option.prediction
    costs, cluster = costs_for(job, layout.framework, constants), job.cluster
    rates, context = costs.rates, formulas.memory["context"]
    pricing = Pricing(
        cluster=cluster,
        costs=costs,
        precision=job.precision,
        exposed=rates.exposed_reduction,
        attention_kernel=kernel,
        tp=layout.tp,
    )
    memory = memory_of(trace, None if job.on_cpu else cluster.gpu.memory_gib - context)
    time = _in_the_formulas_terms(pricing.step_seconds(trace, layout.accumulation), formulas.time)
    slack = memory.reserved_gib - memory.allocated_gib
    host_gib = memory.host_start_up_gib if builds_on_host else memory.host_gib
    low, high = (
        sum(time.values()) * s / formulas.step_seconds for s in formulas.step_seconds_range
    )
    fields = settled(
        job,
        least_gib=memory.least_gib + context,
        memory=memory.by_kind | {"context": context, "allocator slack": slack},
        tensor_gib=memory.allocated_gib,
        host_gib=rates.process_gib + rates.host_slack * host_gib,
        time=time,
        seconds_range=(low, high),
        unvalidated=formulas.unvalidated,
    )
    if fields["reason"] and memory.peak_phase == "start-up":
        fields["reason"] += " to start"
    compared = {key: getattr(formulas, key) for key in ("tensor_memory_gib", "step_seconds")}
    kept = summary(trace, memory, pricing.curve(trace, memory.replay))
    return TracedPrediction(**fields, trace=kept | {"formulas": compared})


def _in_the_formulas_terms(traced: Seconds, formulas: Seconds) -> Seconds:
    """A trace has the output layer and recomputation among its other operations.

    They get the share that the formulas give them, so that any two layouts compare by cause.
    """
    computing = sum(formulas.get(cause, 0.0) for cause in (*COMPUTING, *_UNTOLD_TIME))
    shares = {cause: formulas[cause] / computing for cause in _UNTOLD_TIME if cause in formulas}
    whole, rest = sum(traced.get(cause, 0.0) for cause in COMPUTING), 1 - sum(shares.values())
    return (
        {cause: s * (rest if cause in COMPUTING else 1) for cause, s in traced.items()}
        | {cause: share * whole for cause, share in shares.items()}
        | {cause: formulas[cause] for cause in _UNTRACED_TIME if cause in formulas}
    )


def settled(
    job: Job,
    *,
    least_gib: float,
    memory: dict[str, float],
    tensor_gib: float,
    host_gib: float,
    time: Seconds,
    seconds_range: tuple[float, float],
    unvalidated: tuple[str, ...],
) -> dict[str, Any]:
    """Returns the fields of a `Prediction`, from what one rank needs."""
    cluster, peak = job.cluster, sum(memory.values())
    host_gib = cluster.ranks_per_node * (host_gib + peak * job.on_cpu)
    gpu_share = least_gib / cluster.gpu.memory_gib
    share = max(gpu_share, host_gib / cluster.node_memory_gib)
    reason = f"needs {host_gib:,.0f} GiB of a node's {cluster.node_memory_gib:,.0f} GiB of RAM"
    if gpu_share > 1:
        place = "rank" if job.on_cpu else "GPU"
        reason = f"needs {figure(peak)} GiB of a {place}'s {cluster.gpu.memory_gib:.4g}"
    return verdict(share, reason) | {
        "step_seconds": sum(time.values()),
        "step_seconds_range": seconds_range,
        "peak_memory_gib": peak,
        "peak_memory_gib_range": (least_gib / _MEMORY_RANGE, peak * _MEMORY_RANGE),
        "tensor_memory_gib": tensor_gib,
        "host_memory_gib": host_gib,
        "time": time,
        "memory": memory,
        "unvalidated": unvalidated,
    }


def verdict(share: float, reason: str) -> dict[str, Any]:
    """Returns the fields of a `Prediction` that follow from its share of the memory."""
    tightness = (share * _MEMORY_RANGE - 1) / (_MEMORY_RANGE - 1)
    return {
        "fits": share <= 1,
        "tight": 0 < tightness <= 1,
        "tightness": min(1.0, max(0.0, tightness)),
        "reason": reason if share > 1 else None,
        "memory_share": share,
    }


def traced_plan(
    plan: Plan, trace: TraceOf | None = None, why_not: WhyNot = why_untraceable
) -> Plan:
    """Traces the best layouts, until the best that fit have all been traced."""
    with Tracer() as tracer:
        traces = _Traces(plan, trace or partial(traced_by, tracer, plan.request.constants), why_not)
        for job in plan.request.jobs:
            options = [o for o in plan.options if o.job.global_batch == job.global_batch]
            options = [o for o in options if not o.refusal and o.prediction.memory_share < 2]
            for _ in range(MOST_TRACES):
                if not (finalist := traces.next_finalist(options)):
                    break
                traces.add(finalist)
        if plan.baseline:
            traces.add(plan.baseline)
    return traces.corrected_plan()


class _Traces:
    """Its keys are the options as the formulas predicted them."""

    def __init__(self, plan: Plan, trace: TraceOf, why_not: WhyNot) -> None:
        self._plan, self._trace, self._why_not = plan, trace, why_not
        self._traced: dict[Option, Option] = {}
        self._untraced: dict[Option, str] = {}
        self._refused: dict[Hashable, str] = {}
        self._factors: dict[Hashable, tuple[float, float]] = {}

    def add(self, option: Option) -> None:
        if option in self._traced or option in self._untraced:
            return
        _ACTIVITY.info("Tracing %s", describe_layout(self._plan.settings(option)))
        if not isinstance(result := self._trace(option), NoTrace):
            self._traced[option] = result
            self._factors.clear()
            return
        self._untraced[option] = result.reason
        if result.fails:
            self._refused[_start_of(option.layout)] = result.reason

    def next_finalist(self, options: Sequence[Option]) -> Option | None:
        ranked = sorted(((self._corrected(o), o) for o in options), key=lambda p: preference(p[0]))
        best = max((now.value for now, _ in ranked[:1] if now.can_win), default=0.0)
        near = (p for p in ranked if 1 < p[0].prediction.memory_share < _NEAR_MISS)
        contenders = [pair for pair in ranked if pair[0].can_win]
        hopeful = max(near, key=lambda pair: pair[0].value, default=None)
        found = 0
        for now, option in [*contenders, *filter(None, [hopeful])]:
            is_hopeful = not now.can_win
            if now.value <= best if is_hopeful else found >= FINALISTS:
                continue
            if self._why_not(option.job, option.layout):
                continue
            if option not in self._traced and option not in self._untraced:
                return option
            found += 1
        return None

    def corrected_plan(self) -> Plan:
        plan = self._plan
        now = {o: self._corrected(o) for o in (*plan.options, *filter(None, [plan.baseline]))}
        before = {now[option]: option for option in plan.options}
        ranked = [before[option] for option in in_order_of_choice(before)]
        dropped = [o for o in (*self._traced, *self._untraced) if self._is_dropped(o)]
        leaders = [option for option in ranked if now[option].can_win][:FINALISTS]
        reasons = {o: self._why_not(o.job, o.layout) for o in leaders} | self._untraced
        untraced = [o for o, reason in reasons.items() if reason and o not in dropped]
        return replace(
            plan,
            options=[now[o] for o in ranked],
            baseline=plan.baseline and now[plan.baseline],
            dropped=frozenset(now[option] for option in now if self._is_dropped(option)),
            tracing={
                "traced": len(self._traced),
                "dropped": [
                    {"settings": plan.settings(o), "reason": now[o].prediction.reason}
                    for o in dropped
                ],
                "untraced": [
                    {"settings": plan.settings(o), "reason": reasons[o]}
                    for o in best_of_each(untraced, reasons.get)
                ],
            },
        )

    def _is_dropped(self, option: Option) -> bool:
        if option in self._traced:
            return not self._traced[option].prediction.fits
        return _start_of(option.layout) in self._refused

    def _corrected(self, option: Option) -> Option:
        if option in self._traced:
            return self._traced[option]
        prediction, layout = option.prediction, option.layout
        if reason := self._refused.get(_start_of(layout)):
            return not_starting(option, reason)
        key = (_states_of(layout), _code_of(layout))
        if key not in self._factors:
            self._factors[key] = self._factors_for(layout)
        if self._factors[key] == (1, 1):
            return option
        return predicting(option, _scaled(option.job, prediction, *self._factors[key]))

    def _factors_for(self, layout: Layout) -> tuple[float, float]:
        """Returns factors on its time and its memory. The most similar traces count most."""
        times, memories = [], []
        for option, traced in self._traced.items():
            other, before, after = option.layout, option.prediction, traced.prediction
            if (other.framework, other.pp) != (layout.framework, layout.pp):
                continue
            differences = zip(_code_of(other), _code_of(layout), strict=True)
            weight = exp(-sum(a != b for a, b in differences))
            times.append((weight, after.step_seconds / before.step_seconds))
            if _states_of(other) == _states_of(layout) and other.recompute == layout.recompute:
                memories.append((weight, after.memory_share / before.memory_share))
        return _geometric_mean(times), _geometric_mean(memories)


def _geometric_mean(weighted: Sequence[tuple[float, float]]) -> float:
    total = sum(weight for weight, _ in weighted)
    return exp(sum(weight * log(value) for weight, value in weighted) / total) if total else 1.0


def _scaled(job: Job, prediction: Prediction, time: float, memory: float) -> Prediction:
    share, peak = prediction.memory_share * memory, prediction.peak_memory_gib
    if share <= 1:  # the allocator's cache gives way before the GPU is full
        memory = min(memory, job.cluster.gpu.memory_gib / peak)
    reason = prediction.reason or f"needs {share:.0%} of the memory, going by traces of its like"
    changes = {} if memory == 1 else verdict(share, reason)
    return replace(with_time_times(with_memory_times(prediction, memory), time), **changes)
