"""Seconds of one optimizer step, in named parts."""

from dataclasses import dataclass
from math import log2

from autotune.training.exchanges import (
    boundary_send_seconds,
    layer_exchanges,
    sharing_of,
    tied_table_seconds,
)
from autotune.training.frameworks import frameworks
from autotune.training.job import Job
from autotune.training.kernels import (
    SETTINGS,
    embedding_seconds,
    layer_attention,
    layer_matmuls,
    layer_traffic,
    output_layer_seconds,
    recomputed,
)
from autotune.training.layout import Layout, cores_per_rank
from autotune.training.memo import reads
from autotune.training.memory import Memory
from autotune.training.rates import Rates
from autotune.training.stages import Stage, stages_of
from autotune.training.states import MOMENT_BYTES, bytes_per_parameter, frozen_bytes

CROWDED_SLOWDOWN = 1.3  # when ranks share cores (DeepSpeed pull request 7474)
BACKWARD_SHARE = 2 / 3  # of a micro-batch's time
# Shares of a GPT layer's host time. benchmarks/host_time.py measures the first two.
GATED_LAUNCHES = 0.35  # rotary positions and the gate
ADAPTER_LAUNCHES = 0.15
EXPERT_LAUNCHES = 0.1
ATTENTION_LAUNCHES = 0.3


@dataclass(frozen=True, slots=True)
class LayerTime:
    parts: tuple[tuple[str, float], ...]
    seconds: float


def time_of(job: Job, layout: Layout, rates: Rates, memory: Memory) -> dict[str, float]:
    layer, stages = _layer_time(job, layout, rates), stages_of(job, layout)
    output = output_layer_seconds(job, layout, rates)
    embedding = embedding_seconds(job, layout, rates)
    costs = [s.layers * layer.seconds + s.last * output + s.first * embedding for s in stages]
    pace = max(costs)
    slowest, passes = stages[costs.index(pace)], layout.accumulation
    time = {name: seconds * slowest.layers * passes for name, seconds in layer.parts}
    time["element-wise"] += slowest.first * embedding * passes
    time["output layer"] = slowest.last * output * passes
    if layout.pp > 1:
        # Every other stage's work lies before the slowest one's first pass or after its last.
        others = sum(cost * stage.count for cost, stage in zip(costs, stages, strict=True)) - pace
        time["pipeline bubble"] = others / layout.virtual_stages
        sends = 2 * (passes * layout.virtual_stages + layout.pp - 1)
        send = boundary_send_seconds(job, layout, rates) + rates.collective_call_seconds
        time["pp communication"] = sends * send * rates.exposed_send
        time["pp communication"] += tied_table_seconds(job, layout, rates)
    if layout.shards > 1:
        time["dp communication"] = _exposed_sharing(job, layout, rates, pace)
    largest = max(stages, key=lambda stage: stage.trained)
    time |= _update(job, layout, rates, largest, pace, memory.resident)
    # Short of room, torch's allocator stops the GPU to hand blocks back and ask for new ones.
    lost = rates.straggling * log2(job.cluster.nodes) + rates.thrashing * memory.pressure
    time["overhead"] = lost * sum(time.values()) + rates.step_overhead_seconds
    return {name: seconds for name, seconds in time.items() if seconds > 0}


@reads(*SETTINGS, "zero", "offload", "accumulates", "recompute")
def _layer_time(job: Job, layout: Layout, rates: Rates) -> LayerTime:
    matmuls = layer_matmuls(job, layout, rates)
    attention = layer_attention(job, layout, rates)
    traffic = layer_traffic(job, layout, rates)
    exchanges = layer_exchanges(job, layout, rates)
    again = recomputed(job, layout)
    parts = {
        "matmuls": matmuls.total(0),
        "attention": attention.total(0),
        "element-wise": traffic.total(0),
        "recompute": again[0] * matmuls.forward
        + again[1] * attention.forward
        + again[2] * traffic.forward,
        "tp communication": exchanges.tensor,
        "cp communication": _exposed(exchanges.context, attention.total(0), rates.exposed_exchange),
        "ep communication": exchanges.expert,
    }
    busy = sum(parts.values())
    repeated_launches = max(again[2], ATTENTION_LAUNCHES * again[1])
    operators = 1 + GATED_LAUNCHES * job.shape.gated + ADAPTER_LAUNCHES * len(job.lora_targets)
    if job.shape.is_moe:
        operators += 1 + EXPERT_LAUNCHES * job.shape.experts / layout.ep
    # torch's non-reentrant checkpoint runs a Python hook for every tensor that it drops.
    hooks = frameworks()[layout.framework].stops_recomputing_early
    launching = rates.launch_seconds * operators * (3 + repeated_launches * (1 + hooks))
    launching += exchanges.calls * rates.collective_call_seconds
    launching *= 1 + rates.launch_jitter * min(1, (layout.tp - 1) / 7) ** 2
    # The host runs ahead of the GPU, so the slower of the two sets the pace. A CPU does both.
    seconds = busy + launching if job.on_cpu else max(busy, launching)
    parts["kernel launches"] = seconds - busy
    return LayerTime(tuple(parts.items()), seconds)


def _exposed(transfer: float, cover: float, share: float) -> float:
    """What is left of a transfer that runs beside `cover` seconds of computation."""
    return transfer - (1 - share) * min(transfer, cover)


def _exposed_sharing(job: Job, layout: Layout, rates: Rates, pace: float) -> float:
    share = rates.exposed_reduction
    return max(
        layout.accumulation * _exposed(sharing.each_pass, pace, share)
        + _exposed(sharing.each_step, BACKWARD_SHARE * pace, share)
        + sharing.after_step
        for sharing in sharing_of(job, layout, rates)
    )


def _update(
    job: Job, layout: Layout, rates: Rates, stage: Stage, pace: float, resident: float
) -> dict[str, float]:
    each, value = bytes_per_parameter(job, layout), job.value_bytes
    updated = stage.trained_shard if layout.zero else stage.trained
    # Gradients are unscaled, clipped, read and cleared. The rest is read and written.
    per_parameter = 16 + 2 * (4 + MOMENT_BYTES[job.optimizer]) + each.weights + 2 * each.step
    on_gpu = updated * per_parameter * rates.update_traffic_factor / rates.bytes_per_second
    if layout.offload == "none":
        return {"optimizer": on_gpu}
    cores = cores_per_rank(job)
    threads = min(layout.threads, cores)
    node_share = rates.host_node_parameters_per_second / job.cluster.ranks_per_node
    on_host = updated / (threads * rates.host_thread_parameters_per_second) + updated / node_share
    on_host *= CROWDED_SLOWDOWN if layout.threads > cores else 1.0
    fsdp = frameworks()[layout.framework].fsdp
    each_pass = (4 if fsdp else value) * updated if layout.zero >= 2 else 0.0
    each_step = 0.0 if layout.zero >= 2 else each.gradients * updated
    if layout.offload == "full":
        frozen = frozen_bytes(job, stage.parameters - stage.tables, stage.tables) / layout.shards
        each_pass += (layout.zero - 1) * ((4 if fsdp else value) * updated + frozen)
    else:
        each_step += value * updated
    speed = rates.pcie_bytes_per_second
    copies = layout.accumulation * _exposed(each_pass / speed, pace, rates.exposed_reduction)
    return {
        "optimizer": resident * on_gpu,
        "CPU optimizer": (1 - resident) * on_host,
        "PCIe": (1 - resident) * (copies + each_step / speed),
    }
