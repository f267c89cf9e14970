"""One layout's memory and step time, with how far to trust them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from autotune.costs.constants import Constants
from autotune.jobs.training.confidence import memory_range, time_spread, unvalidated
from autotune.jobs.training.constants import costs_for
from autotune.jobs.training.memory import Memory, memory_of
from autotune.jobs.training.stages import adapter_parameters
from autotune.jobs.training.timing import time_of
from autotune.specs.models.architecture import weighted
from autotune.specs.models.execution import Execution, Tokens
from autotune.specs.operations import Attention
from autotune.specs.settings.training import Job, Layout

TIGHT_SHARE = 0.9  # of the host's memory, which has no range of its own


@dataclass(frozen=True, kw_only=True, slots=True)
class Prediction:
    fits: bool
    tight: bool  # fits, but so narrowly that our error could undo it
    tightness: float  # from 0 where the memory's range just reaches the limit, to 1 at the limit
    reason: str | None  # why it does not fit
    memory_share: float  # of the GPU or of the host, whichever is fuller; above 1 it does not fit
    step_seconds: float
    step_seconds_range: tuple[float, float]
    peak_memory_gib: float
    peak_memory_gib_range: tuple[float, float]
    tensor_memory_gib: float
    host_memory_gib: float  # of one node
    time: dict[str, float]  # seconds, summing to step_seconds
    memory: dict[str, float]  # GiB, summing to peak_memory_gib
    unvalidated: tuple[str, ...]


def predict(job: Job, layout: Layout, constants: Constants) -> Prediction:
    costs = costs_for(job, layout.framework, constants, layout.implementation)
    memory = memory_of(job, layout, costs.rates)
    time = time_of(job, layout, costs, memory)
    seconds = sum(time.values())
    capacity = job.cluster.gpu.memory_gib
    host_share = memory.host_gib / job.cluster.node_memory_gib
    share = max(memory.least_gib / capacity, host_share)
    unchecked = unvalidated(job, layout, constants)
    faster, slower = time_spread(job, layout, time, bool(unchecked), costs.rates)
    low, high = memory_range(job, layout, memory, costs.rates)
    tightness = max(
        (high - capacity) / (high - memory.least_gib),
        (host_share - TIGHT_SHARE) / (1 - TIGHT_SHARE),
    )
    return Prediction(
        fits=share <= 1,
        tight=share <= 1 and tightness > 0,
        tightness=min(1.0, max(0.0, tightness)),
        reason=_shortage(job, memory) if share > 1 else None,
        memory_share=share,
        step_seconds=seconds,
        step_seconds_range=(seconds / faster, seconds * slower),
        peak_memory_gib=memory.peak_gib,
        peak_memory_gib_range=(low, high),
        tensor_memory_gib=memory.tensor_gib,
        host_memory_gib=memory.host_gib,
        time=time,
        memory=memory.parts,
        unvalidated=unchecked,
    )


def figures(job: Job, layout: Layout, prediction: Prediction) -> dict[str, Any]:
    """JSON-ready."""
    own = {key: getattr(prediction, key) for key in Prediction.__slots__ if key != "tightness"}
    lists = {key: list(value) for key, value in own.items() if isinstance(value, tuple)}
    model = job.architecture
    return {
        "parameters": model.parameters,
        "trained_parameters": weighted(model.counts, adapter_parameters(job)) or model.parameters,
        **own,
        **lists,
        **throughput(job, prediction.step_seconds),
    }


def throughput(job: Job, step_seconds: float) -> dict[str, float]:
    """Of a predicted or a measured step."""
    tokens_per_second = job.global_batch * job.seq_len / step_seconds
    tflops = tokens_per_second * model_flops_per_token(job) / job.cluster.gpus / 1e12
    return {
        "samples_per_second": job.global_batch / step_seconds,
        "tokens_per_second": tokens_per_second,
        "tflops_per_gpu": tflops,
        "mfu": tflops / job.cluster.gpu.tflops,
    }


@lru_cache(maxsize=64)
def model_flops_per_token(job: Job) -> float:
    """Forward and backward, without recomputation or the masked half of causal attention."""
    model = job.architecture.with_prediction_layers(job.mtp_layers)
    token = Tokens(1, 0, job.seq_len)
    operations = (block.operations(Execution(), token) for block in model.kinds)
    attention = (sum(e.flops for e in each if isinstance(e, Attention)) for each in operations)
    parts = ([part for part in block.parts if part.linears] for block in model.kinds)
    multiplied = weighted(model.counts, (sum(p.active_parameters for p in each) for each in parts))
    multiplied += (1 + job.mtp_layers) * model.table_parameters
    return (4 if job.lora_rank else 6) * multiplied + 3 * weighted(model.counts, attention)


def _shortage(job: Job, memory: Memory) -> str:
    cluster = job.cluster
    if memory.least_gib > cluster.gpu.memory_gib:
        place, digits = ("rank", 2) if job.on_cpu else ("GPU", 1)
        return (
            f"needs {memory.peak_gib:,.{digits}f} GiB of a {place}'s {cluster.gpu.memory_gib:.4g}"
        )
    return f"needs {memory.host_gib:,.0f} GiB of a node's {cluster.node_memory_gib:,.0f} GiB of RAM"
