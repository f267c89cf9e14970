"""The throughput, latency and memory of one layout."""

from dataclasses import dataclass
from typing import Any

from autotune.costs.constants import Constants
from autotune.engines.profile import engine
from autotune.serving.confidence import likely_range, unvalidated
from autotune.serving.constants import costs_for
from autotune.serving.memory import Memory, replica_memory
from autotune.serving.passes import Replica
from autotune.serving.timing import Timing, time_request
from autotune.settings.serving import Job, Layout


@dataclass(frozen=True, kw_only=True)
class Prediction:
    reason: str  # why it does not fit; empty if it does
    memory: Memory
    memory_share: float  # the least memory that it can run in, over the GPU's
    running: float  # sequences in one replica's batch; the others in flight wait
    timing: Timing
    requests_per_second: float
    output_tokens_per_second: float
    unvalidated: list[str]

    @property
    def fits(self) -> bool:
        return not self.reason

    @property
    def latencies(self) -> dict[str, float]:
        timing = self.timing
        return {"ttft_ms": 1e3 * timing.first_token_seconds, "tpot_ms": 1e3 * timing.token_seconds}


def predict(job: Job, layout: Layout, constants: Constants) -> Prediction:
    """A layout that does not fit is timed as if it did."""
    costs = costs_for(job, constants)
    memory = replica_memory(job, layout.tp, layout.pp, layout.max_batch, costs.rates)
    replicas = min(layout.replicas, layout.concurrency)
    offered = layout.concurrency / replicas
    running = min(offered, layout.max_batch)
    needed = 1 if engine(job.engine).paged else layout.max_batch
    fits = needed <= memory.kv_capacity
    if fits:
        running = min(running, memory.kv_capacity)
    timing = time_request(Replica(job, layout.tp, layout.pp, costs), running, offered)
    requests_per_second = layout.concurrency / sum(timing.parts.values())
    return Prediction(
        reason="" if fits else _lack(memory, needed),
        memory=memory,
        memory_share=memory.share_with(needed),
        running=running,
        timing=timing,
        requests_per_second=requests_per_second,
        output_tokens_per_second=requests_per_second * job.output_tokens,
        unvalidated=unvalidated(job, layout, constants),
    )


def figures(job: Job, layout: Layout, prediction: Prediction) -> dict[str, Any]:
    """JSON-ready. `time` sums to request_seconds, and `memory` to peak_memory_gib."""
    memory = prediction.memory.parts(prediction.running)
    return {
        "fits": prediction.fits,
        "output_tokens_per_second": prediction.output_tokens_per_second,
        "output_tokens_per_second_per_gpu": prediction.output_tokens_per_second / layout.gpus,
        "output_tokens_per_second_range": list(
            likely_range(prediction.output_tokens_per_second, len(prediction.unvalidated))
        ),
        "requests_per_second": prediction.requests_per_second,
        **prediction.latencies,
        "request_seconds": sum(prediction.timing.parts.values()),
        "running_batch": int(prediction.running + 1e-9),
        "kv_capacity": int(prediction.memory.kv_capacity),
        "kv_pool_gib": prediction.memory.kv_pool_gib,
        "peak_memory_gib": sum(memory.values()),
        "memory_limit_gib": prediction.memory.limit_gib,
        "gpus_used": layout.gpus,
        "parameters": job.architecture.parameters,
        "time": dict(prediction.timing.parts),
        "memory": memory,
        "unvalidated": prediction.unvalidated,
    }


def _lack(memory: Memory, sequences: int) -> str:
    limit = f"{memory.limit_gib:.3g} GiB"
    if memory.weights_gib > memory.limit_gib:
        return f"the weights alone take {memory.weights_gib:,.3g} GiB of each GPU's {limit}"
    batch = "one sequence" if sequences == 1 else f"{sequences:,} sequences"
    needed = memory.share_with(sequences) * memory.limit_gib
    return f"the weights and the KV cache of {batch} need {needed:,.4g} GiB of each GPU's {limit}"
