"""The throughput, latency and memory of one layout."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from autotune.costs.constants import Constants
from autotune.frameworks.engines.memory import Memory
from autotune.frameworks.engines.profile import engine
from autotune.frameworks.llamacpp.placement import PlacedMemory, placed_memory
from autotune.jobs.serving.constants import likely_range, unvalidated
from autotune.jobs.serving.local.passes import PlacedReplica, prompt_tokens_per_second
from autotune.jobs.serving.memory import replica_memory
from autotune.jobs.serving.passes import Replica
from autotune.jobs.serving.timing import Timing, first_token_at, time_request
from autotune.jobs.serving.workload import traffic_of
from autotune.specs.settings.serving import Job, Layout, Sharding


@lru_cache(maxsize=512)
def replica_of(job: Job, sharding: Sharding, constants: Constants) -> Replica:
    return (PlacedReplica if engine(job.engine).offloads else Replica)(job, sharding, constants)


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Under a stream, the throughput is the most within the limits. The rest is at its rate."""

    reason: str  # why it does not fit; empty if it does
    memory: Memory
    memory_share: float  # the least memory that it can run in, over the GPU's
    running: float  # sequences in one replica's batch; the others in flight wait
    timing: Timing
    requests_per_second: float
    served_per_second: float  # less than that where fewer requests arrive
    busy_batch: float  # the sequences that run at `requests_per_second`

    @property
    def fits(self) -> bool:
        return not self.reason

    @property
    def latencies(self) -> dict[str, float]:
        timing = self.timing
        return {"ttft_ms": 1e3 * timing.first_token_seconds, "tpot_ms": 1e3 * timing.token_seconds}


def memory_of(job: Job, sharding: Sharding, max_batch: int, constants: Constants) -> Memory:
    if engine(job.engine).offloads:
        return placed_memory(job, sharding, max_batch)
    runtime_gib = replica_of(job, sharding, constants).rates.runtime_gib
    return replica_memory(job, sharding, max_batch, runtime_gib)


def predict(
    job: Job, layout: Layout, constants: Constants, rate: float | None = None
) -> Prediction:
    """Requests arrive at random at this `rate`, or without one `concurrency` stay in flight.

    A layout that does not fit is timed as if it did.
    """
    replica = replica_of(job, layout.sharding, constants)
    memory = memory_of(job, layout.sharding, layout.max_batch, constants)
    needed = 1 if engine(job.engine).paged else layout.max_batch
    share = memory.share_with(needed)
    replicas = min(layout.replicas, layout.concurrency)
    offered = layout.concurrency / replicas
    running = min(offered, layout.max_batch)
    if share <= 1:
        running = min(running, memory.kv_capacity)

    timing = time_request(replica, running, offered)
    per_second = layout.concurrency / sum(timing.parts.values())
    reason = "" if share <= 1 else _lack(job, memory, needed)
    if not reason and layout.max_batch > memory.most_batch:
        share = layout.max_batch / max(1.0, memory.most_batch)
        reason = (
            f"vLLM starts only with a Mamba cache block for each of max_batch "
            f"{layout.max_batch:,}, and there is room for {memory.most_batch:,.0f}"
        )
    prediction = Prediction(
        reason=reason,
        memory=memory,
        memory_share=share,
        running=running,
        timing=timing,
        requests_per_second=per_second,
        served_per_second=per_second,
        busy_batch=running,
    )
    if rate and prediction.fits:
        return _under_stream(prediction, replica, replicas, rate)
    if job.percentile:
        first = first_token_at(replica, running, timing.first_token_seconds, job.percentile)
        return replace(prediction, timing=replace(timing, first_token_seconds=first))
    return prediction


def _under_stream(full: Prediction, replica: Replica, replicas: int, rate: float) -> Prediction:
    """Each request goes to a replica at random. A router that looks at their load does better."""
    from autotune.jobs.serving.queueing import (
        stream_of,  # NumPy, which a steady load need not import
    )

    stream = stream_of(replica, int(full.running))
    # Where even a lone request breaks a limit, the throughput is that without the limits.
    most = stream.capacity or stream.saturation
    _, outcome = stream.nearest(min(rate / replicas, most) if stream.capacity else 0.0)
    return replace(
        full,
        running=outcome.running,
        timing=stream.timing(outcome),
        requests_per_second=replicas * most,
        served_per_second=min(rate, replicas * most),
        busy_batch=stream.nearest(most)[1].running,
    )


def figures(
    job: Job, layout: Layout, prediction: Prediction, constants: Constants
) -> dict[str, Any]:
    """JSON-ready. `time` sums to request_seconds, and `memory` to peak_memory_gib."""
    memory, parts = prediction.memory, prediction.memory.parts(prediction.running)
    throughput = prediction.requests_per_second * job.output_tokens
    unchecked = unvalidated(job, layout, constants)
    sequences = memory.copies * memory.kv_pool_gib / memory.sequence_gib
    return {
        "fits": prediction.fits,
        "output_tokens_per_second": throughput,
        "output_tokens_per_second_per_gpu": throughput / layout.gpus,
        "output_tokens_per_second_range": list(
            likely_range(job, constants, throughput, len(unchecked))
        ),
        "served_output_tokens_per_second": prediction.served_per_second * job.output_tokens,
        "requests_per_second": prediction.requests_per_second,
        **prediction.latencies,
        "request_seconds": sum(prediction.timing.parts.values()),
        "running_batch": int(prediction.running + 1e-9),
        "kv_capacity": memory.kv_capacity,
        "kv_tokens": int(sequences * traffic_of(job).decode_span[1]),
        "kv_pool_gib": memory.kv_pool_gib,
        "peak_memory_gib": sum(parts.values()),
        "memory_limit_gib": memory.limit_gib,
        "gpus_used": layout.gpus,
        "parameters": job.architecture.parameters,
        "time": dict(prediction.timing.parts),
        "memory": parts,
        "unvalidated": unchecked,
    } | placed_figures(job, layout, prediction, constants)


def placed_figures(
    job: Job, layout: Layout, prediction: Prediction, constants: Constants
) -> dict[str, Any]:
    """Returns those that only llama.cpp has."""
    if not isinstance(memory := prediction.memory, PlacedMemory):
        return {}
    prompt = prompt_tokens_per_second(replica_of(job, layout.sharding, constants))
    return memory.figures() | {"prompt_tokens_per_second": prompt}


def _lack(job: Job, memory: Memory, sequences: int) -> str:
    if isinstance(memory, PlacedMemory):
        return memory.lack()
    limit, weights = f"{memory.limit_gib:.3g} GiB", memory.held.weights
    if weights > memory.limit_gib:
        return f"the weights alone take {weights:,.3g} GiB of each GPU's {limit}"
    batch = f"{sequences:,} sequences"
    if sequences == 1:
        batch = f"one sequence of {job.longest_tokens:,} tokens"
    needed = (memory.share_with(sequences) - 1) * memory.limit_gib + memory.room_gib
    return (
        f"the KV cache of {batch} needs {needed:,.3g} GiB, and beside {weights:,.3g} GiB of "
        f"weights it gets {memory.kv_pool_gib:.3g} of each GPU's {limit}"
    )
