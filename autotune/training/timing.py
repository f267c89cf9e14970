"""Seconds of one optimizer step, in named parts."""

from dataclasses import dataclass
from math import log2

from autotune.costs.operations import Costs, Elementwise, total
from autotune.frameworks.profile import framework
from autotune.models.architecture import weighted
from autotune.settings.training import Job, Layout
from autotune.training.caching import reads
from autotune.training.communication import (
    block_communication,
    boundary_send_seconds,
    reductions_of,
    tied_table_seconds,
)
from autotune.training.kernels import (
    SETTINGS,
    block_passes,
    embedding_seconds,
    output_layer_seconds,
    recomputed,
    summing_seconds,
)
from autotune.training.layout import cores_per_rank
from autotune.training.memory import Memory
from autotune.training.stages import GRID, Stage, execution_of, stages_of
from autotune.training.states import MOMENT_BYTES, STATES, bytes_per_parameter, frozen_bytes

CROWDED_SLOWDOWN = 1.3  # when ranks share cores (DeepSpeed pull request 7474)
BACKWARD_SHARE = 2 / 3  # of a micro-batch's time
ATTENTION_LAUNCHES = 0.3  # of a block's host time


@dataclass(frozen=True, slots=True)
class BlockTimes:
    """Seconds for one micro-batch, with an entry for each kind of block."""

    parts: dict[str, list[float]]
    seconds: list[float]


def time_of(job: Job, layout: Layout, costs: Costs, memory: Memory) -> dict[str, float]:
    rates, blocks, stages = costs.rates, _block_times(job, layout, costs), stages_of(job, layout)
    output = output_layer_seconds(job, layout, costs)
    embedding = embedding_seconds(job, layout, costs)
    paces = [
        weighted(s.counts, blocks.seconds) + s.last * output + s.first * embedding for s in stages
    ]
    pace = max(paces)
    slowest, passes = stages[paces.index(pace)], layout.accumulation
    time = {name: weighted(slowest.counts, each) * passes for name, each in blocks.parts.items()}
    time["element-wise"] += slowest.first * embedding * passes
    time["output layer"] = slowest.last * output * passes
    if layout.pp > 1:
        # Every other stage's work lies before the slowest one's first pass or after its last.
        others = sum(each * stage.ranks for each, stage in zip(paces, stages, strict=True)) - pace
        time["pipeline bubble"] = others / layout.virtual_stages
        sends = 2 * (passes * layout.virtual_stages + layout.pp - 1)
        send = boundary_send_seconds(job, layout, costs) + rates.collective_call_us * 1e-6
        time["pp communication"] = sends * send * rates.exposed_send
        time["pp communication"] += tied_table_seconds(job, layout, costs)
    if layout.shards > 1:
        time["dp communication"] = _exposed_reduction(job, layout, costs, pace)
    largest = max(stages, key=lambda stage: stage.trained)
    time |= _update(job, layout, costs, largest, pace, memory.resident)
    # Short of room, torch's allocator stops the GPU to hand blocks back and ask for new ones.
    lost = rates.straggling * log2(job.cluster.nodes) + rates.thrashing * memory.pressure
    time["overhead"] = lost * sum(time.values()) + rates.step_overhead_ms * 1e-3
    return {name: seconds for name, seconds in time.items() if seconds > 0}


@reads(*SETTINGS, *STATES, "recompute")
def _block_times(job: Job, layout: Layout, costs: Costs) -> BlockTimes:
    rates, kinds = costs.rates, []
    for passes, summing, sent, again, operators in zip(
        block_passes(job, layout, costs),
        summing_seconds(job, layout, costs),
        block_communication(job, layout, costs),
        recomputed(job, layout),
        _launches(job, layout),
        strict=True,
    ):
        parts = {name: each + passes.backward[name] for name, each in passes.forward.items()}
        parts["element-wise"] += summing
        parts["recompute"] = sum(again[name] * each for name, each in passes.forward.items())
        parts["tp communication"] = sent.tensor
        cover = parts["attention"]
        parts["cp communication"] = _exposed(sent.context, cover, rates.exposed_exchange)
        parts["ep communication"] = sent.expert
        repeated = max(again["element-wise"], ATTENTION_LAUNCHES * again["attention"])
        # torch's non-reentrant checkpoint runs a Python hook for every tensor that it drops.
        hooks = framework(layout.framework).stops_recomputing_early
        launching = rates.launch_us * operators * (3 + repeated * (1 + hooks))
        launching += sent.calls * rates.collective_call_us
        launching *= 1e-6 * (1 + rates.launch_jitter * min(1, (layout.tp - 1) / 7) ** 2)
        # The host runs ahead of the GPU, so the slower of the two sets the pace. A CPU does both.
        busy = sum(parts.values())
        parts["kernel launches"] = launching if job.on_cpu else max(0.0, launching - busy)
        kinds.append(parts)
    by_cause = {name: [parts[name] for parts in kinds] for name in kinds[0]}
    return BlockTimes(by_cause, [sum(parts.values()) for parts in kinds])


@reads(*GRID)
def _launches(job: Job, layout: Layout) -> list[float]:
    run = execution_of(job, layout)
    return [sum(part.launches(run) for part in block.parts) for block in job.architecture.kinds]


def _exposed(transfer: float, cover: float, share: float) -> float:
    """What is left of a transfer that runs beside `cover` seconds of computation."""
    return transfer - (1 - share) * min(transfer, cover)


def _exposed_reduction(job: Job, layout: Layout, costs: Costs, pace: float) -> float:
    share = costs.rates.exposed_reduction
    return max(
        layout.accumulation * _exposed(traffic.each_pass, pace, share)
        + _exposed(traffic.each_step, BACKWARD_SHARE * pace, share)
        + traffic.after_step
        for traffic in reductions_of(job, layout, costs)
    )


def _update(
    job: Job, layout: Layout, costs: Costs, stage: Stage, pace: float, resident: float
) -> dict[str, float]:
    rates, each, value = costs.rates, bytes_per_parameter(job, layout), job.value_bytes
    updated = stage.trained_shard if layout.zero else stage.trained
    # Gradients are unscaled, clipped, read and cleared. The rest is read and written.
    per_parameter = 16 + 2 * (4 + MOMENT_BYTES[job.optimizer]) + each.weights + 2 * each.step
    on_gpu = total(costs, Elementwise(updated * per_parameter, "update"))
    if layout.offload == "none":
        return {"optimizer": on_gpu}
    cores = cores_per_rank(job)
    threads = min(layout.threads, cores)
    node_share = rates.host_adam_node_rate * 1e9 / job.cluster.ranks_per_node
    on_host = updated / (threads * rates.host_adam_thread_rate * 1e9) + updated / node_share
    on_host *= CROWDED_SLOWDOWN if layout.threads > cores else 1.0
    fsdp = framework(layout.framework).fsdp
    each_pass = (4 if fsdp else value) * updated if layout.zero >= 2 else 0.0
    each_step = 0.0 if layout.zero >= 2 else each.gradients * updated
    if layout.offload == "full":
        frozen = frozen_bytes(job, stage.blocks, stage.tables) / layout.shards
        each_pass += (layout.zero - 1) * ((4 if fsdp else value) * updated + frozen)
    else:
        each_step += value * updated
    speed = job.cluster.gpu.pcie_gb_per_second * 1e9 * rates.pcie_efficiency
    copies = layout.accumulation * _exposed(each_pass / speed, pace, rates.exposed_reduction)
    return {
        "optimizer": resident * on_gpu,
        "CPU optimizer": (1 - resident) * on_host,
        "PCIe": (1 - resident) * (copies + each_step / speed),
    }
