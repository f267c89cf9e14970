"""One layout's prediction, from a trace of the code that its export launches."""

from dataclasses import dataclass, replace
from typing import Any

from autotune.costs.constants import Constants
from autotune.frameworks import builtin
from autotune.frameworks.profile import framework
from autotune.frameworks.software import software_of
from autotune.jobs.training.constants import costs_for
from autotune.jobs.training.option import Option, predicting
from autotune.jobs.training.predict import Prediction, figures
from autotune.jobs.training.tracing.memory import memory_of
from autotune.jobs.training.tracing.pricing import COMPUTING, Pricing
from autotune.jobs.training.tracing.process import Tracer
from autotune.jobs.training.tracing.record import TRACED_MICRO_BATCHES, NoTrace, Trace
from autotune.jobs.training.tracing.summary import summary
from autotune.reports.figures import figure
from autotune.specs.operations import Seconds
from autotune.specs.settings.training import Job, Layout

_WORKLOAD = "autotune.workloads.tracing.run"
_MEMORY_RANGE = 1.06  # the error that a trace of the very code that runs is meant to stay within
_NEVER_FITS = 2.0  # as a share of the memory, which ranks a layout behind all that run
# What no operation of a trace shows, so that the formulas' figure stands.
_UNTRACED_TIME = ("CPU optimizer", "overhead")
_UNTOLD_TIME = ("output layer", "recompute")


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
    if not profile.runs_unported:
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
    plain = replace(layout, attention_kernel=None, fused_loss=None)
    return builtin.refusal(replace(job, attention="eager"), plain)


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
