"""One layout's prediction, from a trace of the code that its export launches."""

from dataclasses import dataclass, replace
from typing import Any

from autotune.costs.constants import Constants
from autotune.frameworks import builtin
from autotune.frameworks.profile import framework
from autotune.frameworks.software import software_of
from autotune.settings.training import Job, Layout
from autotune.tracing.prediction import TRACED_MICRO_BATCHES, Traced, evaluate
from autotune.tracing.pricing import Pricing
from autotune.tracing.process import Tracer
from autotune.tracing.record import NoTrace
from autotune.training.constants import costs_for
from autotune.training.plan import Option
from autotune.training.predict import Prediction, figures

_WORKLOAD = "autotune.workloads.tracing.run"
_TIGHT_SHARE = 0.95  # a trace's error reaches about this far
_NEVER_FITS = 2.0  # as a share of the memory, which ranks a layout behind all that run
# What no operation of a trace shows, so that the formulas' figure stands.
_UNTRACED_TIME = ("CPU optimizer", "overhead")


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
    job, layout = option.job, option.layout
    with Tracer() as tracer:
        result = trace_layout(tracer, job, layout, option.prediction, constants)
    if not isinstance(result, NoTrace):
        return TracedOption(job, layout, result, option.refusal, option.profile), None
    return not_starting(option, result.reason) if result.fails else option, result.reason


def not_starting(option: Option, reason: str) -> Option:
    changes: dict[str, Any] = {"fits": False, "tight": False, "memory_share": _NEVER_FITS}
    prediction = replace(option.prediction, reason=f"does not start: {reason}", **changes)
    return replace(option, prediction=prediction)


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
    # flash-attn has a stand-in, so the package need not be installed.
    return builtin.refusal(job if job.on_cpu else replace(job, attention="eager"), layout)


def trace_layout(
    tracer: Tracer, job: Job, layout: Layout, formulas: Prediction, constants: Constants
) -> TracedPrediction | NoTrace:
    if reason := why_untraceable(job, layout):
        return NoTrace(reason)
    trace = tracer.trace(_WORKLOAD, spec_for(job, layout))
    if isinstance(trace, NoTrace):
        return trace
    costs = costs_for(job, layout.framework, constants)
    pricing = Pricing(
        cluster=job.cluster,
        costs=costs,
        precision=job.precision,
        attention_kernel=software_of(job, layout).attention_kernel or "sdpa",
        tp=layout.tp,
    )
    traced = evaluate(
        trace,
        pricing,
        accumulation=layout.accumulation,
        context_gib=formulas.memory["context"],
        exposed=costs.rates.exposed_reduction,
    )
    host_gib = costs.rates.process_gib + costs.rates.host_slack * traced.memory.host_gib
    return _prediction(job, traced, formulas, host_gib)


def spec_for(job: Job, layout: Layout) -> dict[str, Any]:
    """Layouts that differ only in their threads or their many micro-batches share a trace."""
    count = min(layout.accumulation, TRACED_MICRO_BATCHES)
    short = {"accumulation": count, "global_batch": layout.dp * layout.micro_batch * count}
    hf_config = job.model.hf_config and dict(job.model.hf_config)
    config = job.config | layout.settings() | short | {"threads": 1}
    return {"config": config | {"evidence": {"hf_config": hf_config}}, "hf_config": hf_config}


def _prediction(
    job: Job, traced: Traced, formulas: Prediction, host_gib: float
) -> TracedPrediction:
    memory, cluster, context = traced.memory, job.cluster, formulas.memory["context"]
    time = traced.time | {k: v for k, v in formulas.time.items() if k in _UNTRACED_TIME}
    seconds, peak = sum(time.values()), memory.reserved_gib + context
    host_gib = cluster.ranks_per_node * (host_gib + peak * job.on_cpu)
    gpu_share = (memory.least_gib + context) / cluster.gpu.memory_gib
    share = max(gpu_share, host_gib / cluster.node_memory_gib)
    reason = f"needs {host_gib:,.0f} GiB of a node's {cluster.node_memory_gib:,.0f} GiB of RAM"
    if gpu_share > 1:
        when = " to start" * (memory.peak_phase == "start-up")
        place = "rank" if job.on_cpu else "GPU"
        reason = f"needs {peak:,.3g} GiB of a {place}'s {cluster.gpu.memory_gib:.4g}{when}"
    low, high = (each / formulas.step_seconds for each in formulas.step_seconds_range)
    compared = {key: getattr(formulas, key) for key in ("tensor_memory_gib", "step_seconds")}
    own = {key: getattr(formulas, key) for key in Prediction.__slots__}
    own |= {
        "fits": share <= 1,
        "tight": _TIGHT_SHARE < share <= 1,
        "reason": reason if share > 1 else None,
        "memory_share": share,
        "step_seconds": seconds,
        "step_seconds_range": (seconds * low, seconds * high),
        "peak_memory_gib": peak,
        "tensor_memory_gib": memory.allocated_gib,
        "host_memory_gib": host_gib,
        "time": time,
        "memory": memory.by_kind
        | {"context": context, "allocator slack": memory.reserved_gib - memory.allocated_gib},
    }
    return TracedPrediction(**own, trace=traced.summary | {"formulas": compared})
