"""Seconds of one optimizer step, in named parts."""

from dataclasses import dataclass
from math import log2

from autotune.costs.model import KernelCosts, overlapped
from autotune.frameworks.profile import framework
from autotune.frameworks.software import software_of
from autotune.models.architecture import weighted
from autotune.settings.training import Job, Layout
from autotune.training.activations import bytes_by_stage
from autotune.training.caching import reads
from autotune.training.communication import (
    block_communication,
    boundary_send_seconds,
    reductions_of,
    tied_table_seconds,
)
from autotune.training.host import graphed_share, launch_seconds, waits_for_routing
from autotune.training.kernels import (
    SETTINGS,
    block_passes,
    embedding_seconds,
    output_layer_seconds,
    recomputed,
    summing_seconds,
)
from autotune.training.memory import Memory
from autotune.training.stages import Stage, recomputed_share, stages_of, tokens_of
from autotune.training.states import STATES
from autotune.training.update import host_bytes_per_second, update_of

# The host runs ahead of the GPU, so a block takes little more than the slower of the two. Where the
# host stops in each block to read the router's counts, they overlap far less.
_AHEAD_ORDER, _STOPPING_ORDER = 12.0, 2.0


@dataclass(frozen=True, slots=True)
class BlockTimes:
    """Seconds for one micro-batch, with an entry for each kind of block."""

    parts: dict[str, list[float]]
    seconds: list[float]


def time_of(job: Job, layout: Layout, costs: KernelCosts, memory: Memory) -> dict[str, float]:
    rates, stages, passes = costs.rates, stages_of(job, layout), layout.accumulation
    output = output_layer_seconds(job, layout, costs)
    embedding = embedding_seconds(job, layout, costs)
    blocks = [_block_times(job, layout, costs, layout.recompute)] * len(stages)
    if layout.recompute_layers is not None:
        plain = _block_times(job, layout, costs, "none")
        blocks = [_mixed(blocks[0], plain, recomputed_share(layout, stage)) for stage in stages]
    paces = [
        weighted(s.counts, each.seconds) + s.last * output + s.first * embedding
        for s, each in zip(stages, blocks, strict=True)
    ]
    pace = max(paces)
    index = paces.index(pace)
    slowest, counts = stages[index], stages[index].counts
    time = {name: weighted(counts, each) * passes for name, each in blocks[index].parts.items()}
    time["element-wise"] += slowest.first * embedding * passes
    time["output layer"] = slowest.last * output * passes
    if layout.pp > 1:
        time |= _pipeline(job, layout, costs, stages, paces)
    if layout.shards > 1:
        time["dp communication"] = _exposed_reduction(job, layout, costs, pace)
    update = update_of(job, layout, costs)
    if layout.offload == "none":
        time["optimizer"] = update.on_gpu
    else:
        copies = passes * _exposed(update.each_pass, pace, rates.exposed_reduction)
        time["optimizer"] = memory.resident * update.on_gpu
        time["CPU optimizer"] = (1 - memory.resident) * update.on_host
        time["PCIe"] = (1 - memory.resident) * (copies + update.each_step)
    if layout.activation_offload:
        moving = _offloading_seconds(job, layout, costs, index, pace)
        time["PCIe"] = time.get("PCIe", 0.0) + passes * moving
    # Short of room, torch's allocator stops the GPU to hand blocks back and ask for new ones.
    lost = rates.straggling * log2(job.cluster.nodes) + rates.thrashing * memory.pressure
    time["overhead"] = lost * sum(time.values()) + rates.step_overhead_ms * 1e-3
    site = rates.site_time_factor
    return {name: site * seconds for name, seconds in time.items() if seconds > 0}


@reads(*SETTINGS, *STATES, "pipelined")
def _block_times(job: Job, layout: Layout, costs: KernelCosts, recompute: str) -> BlockTimes:
    rates, kinds, beside = costs.rates, [], costs.rates.exposed_exchange
    call_seconds = 1e-6 * rates.collective_call_us * graphed_share(job, layout)
    # Ranks that meet in every block all wait for the slowest of their hosts.
    jitter = 1 + rates.launch_jitter * min(1, (layout.tp - 1) / 7) ** 2
    for block, passes, summing, sent, again, launching in zip(
        job.architecture.kinds,
        block_passes(job, layout, costs),
        summing_seconds(job, layout, costs),
        block_communication(job, layout, costs, recompute),
        recomputed(job, layout, recompute),
        launch_seconds(job, layout, rates, recompute),
        strict=True,
    ):
        parts = {name: each + passes.backward[name] for name, each in passes.forward.items()}
        parts["element-wise"] += summing
        parts["recompute"] = sum(again[name] * each for name, each in passes.forward.items())
        computing, matmuls, attention = sum(parts.values()), parts["matmuls"], parts["attention"]
        if layout.tp > 1 or sent.tensor:
            parts["tp communication"] = sent.tensor + _exposed(sent.tensor_beside, matmuls, beside)
        if layout.cp > 1:
            ring = _exposed(sent.context_beside, attention, beside)
            parts["cp communication"] = sent.context + ring
        if layout.ep > 1:
            parts["ep communication"] = sent.expert + _exposed(
                sent.expert_beside, computing, beside
            )
        busy, launching = sum(parts.values()), (launching + sent.calls * call_seconds) * jitter
        order = _STOPPING_ORDER if waits_for_routing(job, layout, block) else _AHEAD_ORDER
        # A CPU rank launches and computes on the same cores.
        parts["kernel launches"] = overlapped(busy, launching, 1 if job.on_cpu else order) - busy
        kinds.append(parts)
    by_cause = {name: [parts.get(name, 0.0) for parts in kinds] for name in kinds[-1]}
    return BlockTimes(by_cause, [sum(parts.values()) for parts in kinds])


def _mixed(a: BlockTimes, b: BlockTimes, share: float) -> BlockTimes:
    """Returns the mean block of a stage where this share of the blocks are like `a`."""

    def mean(first: list[float], second: list[float]) -> list[float]:
        return [share * x + (1 - share) * y for x, y in zip(first, second, strict=True)]

    parts = {name: mean(each, b.parts[name]) for name, each in a.parts.items()}
    return BlockTimes(parts, mean(a.seconds, b.seconds))


def _exposed(transfer: float, cover: float, share: float) -> float:
    """What is left of a transfer that runs beside `cover` seconds of computation."""
    return transfer - (1 - share) * min(transfer, cover)


def _pipeline(
    job: Job, layout: Layout, costs: KernelCosts, stages: list[Stage], paces: list[float]
) -> dict[str, float]:
    rates, chunks, pace = costs.rates, layout.virtual_stages, max(paces)
    # Every other stage's work lies before the slowest one's first pass or after its last.
    others = sum([each * stage.ranks for each, stage in zip(paces, stages, strict=True)]) - pace
    send = boundary_send_seconds(job, layout, costs) + rates.collective_call_us * 1e-6
    steady = 2 * chunks * send
    if chunks > 1:  # an interleaved schedule has another chunk to compute meanwhile
        steady = _exposed(steady, pace, rates.exposed_exchange)
    sending = rates.exposed_send * (layout.accumulation * steady + 2 * (layout.pp - 1) * send)
    return {
        "pipeline bubble": others / chunks,
        "pp communication": sending + tied_table_seconds(job, layout, costs),
    }


def _exposed_reduction(job: Job, layout: Layout, costs: KernelCosts, pace: float) -> float:
    share = costs.rates.exposed_reduction if _overlaps_reduction(job, layout) else 1.0
    forward = pace / (4 if layout.recompute == "full" else 3)
    backward = pace - forward
    # An interleaved schedule ends with a round of pp micro-batches for each chunk in turn.
    rounds = 1 + (layout.pp - 1) * (1 - 1 / layout.virtual_stages)
    longest = 0.0
    for each in reductions_of(job, layout, costs):
        seconds = each.after_step
        if each.each_backward:
            both = _exposed(each.each_forward, forward, share)
            seconds += layout.accumulation * (both + _exposed(each.each_backward, backward, share))
        if each.first_forward:
            seconds += _exposed(each.first_forward, rounds * forward, share)
        if each.last_backward:
            seconds += _exposed(each.last_backward, rounds * backward, share)
        longest = max(longest, seconds)
    return longest


@reads("framework", "zero")
def _overlaps_reduction(job: Job, layout: Layout) -> bool:
    return bool(software_of(job, layout).dp_overlap)


def _offloading_seconds(
    job: Job, layout: Layout, costs: KernelCosts, stage: int, pace: float
) -> float:
    """Checkpoints are copied in line with the layers. Transformer Engine copies beside them."""
    moved = 2 * tokens_of(job, layout).count * bytes_by_stage(job, layout)[stage].offloaded
    seconds = moved / host_bytes_per_second(job, costs)
    in_line = framework(layout.framework).runs_unported
    return seconds if in_line else _exposed(seconds, pace, costs.rates.exposed_reduction)
