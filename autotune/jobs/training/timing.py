"""Seconds of one optimizer step, in named parts."""

from math import log2

from autotune.costs.model import KernelCosts, overlapped
from autotune.frameworks.profile import framework
from autotune.jobs.training import states
from autotune.jobs.training.activations import bytes_by_stage
from autotune.jobs.training.caching import reads
from autotune.jobs.training.communication import (
    Reduction,
    block_communication,
    reductions_of,
    stage_sends,
)
from autotune.jobs.training.host import graphed_share, launch_seconds, waits_for_routing
from autotune.jobs.training.kernels import (
    SETTINGS,
    block_passes,
    embedding_seconds,
    output_layer_seconds,
    recomputed,
    summing_seconds,
)
from autotune.jobs.training.memory import Memory
from autotune.jobs.training.stages import Stage, recomputed_share, stages_of, tokens_of
from autotune.jobs.training.states import STATES
from autotune.jobs.training.update import Update, host_bytes_per_second, update_of
from autotune.specs.models.architecture import Counts
from autotune.specs.operations import Seconds
from autotune.specs.settings.training import Job, Layout

# The host runs ahead of the GPU, so a block takes little more than the slower of the two. Where the
# host stops in each block to read the router's counts, they overlap far less.
_AHEAD_ORDER, _STOPPING_ORDER = 24.0, 2.0
_LONGEST_THRASHED_SECONDS = (
    10.0  # a longer micro-batch has longer kernels, and no more blocks to free
)


class BlockTimes:
    """Seconds for one micro-batch, by cause, of a block of each kind."""

    __slots__ = ("_summed", "kinds")

    def __init__(self, kinds: list[Seconds]) -> None:
        self.kinds = kinds
        self._summed: dict[Counts, tuple[float, Seconds]] = {}

    def of(self, counts: Counts) -> tuple[float, Seconds]:
        """Returns the seconds of a stage with so many blocks of each kind, and their causes."""
        found = self._summed.get(counts)
        if found is None:
            parts = dict.fromkeys(self.kinds[0], 0.0)
            for count, kind in zip(counts, self.kinds, strict=True):
                for name, seconds in kind.items():
                    parts[name] += count * seconds
            found = self._summed[counts] = sum(parts.values()), parts
        return found


def time_of(job: Job, layout: Layout, costs: KernelCosts, memory: Memory) -> Seconds:
    rates, stages, passes = costs.rates, stages_of(job, layout), layout.accumulation
    blocks, embedding, output = _micro_batch(job, layout, costs, layout.recompute)
    layers = [blocks.of(stage.counts) for stage in stages]
    if layout.recompute_layers is not None:
        plain = _micro_batch(job, layout, costs, "none")[0]
        layers = [
            _mixed(each[1], plain.of(stage.counts)[1], recomputed_share(layout, stage))
            for each, stage in zip(layers, stages, strict=True)
        ]
    paces = [seconds for seconds, _ in layers]
    paces[0] += embedding
    paces[-1] += output
    pace = max(paces)
    index = paces.index(pace)
    time = {name: seconds * passes for name, seconds in layers[index][1].items()}
    time["element-wise"] += stages[index].first * embedding * passes
    time["output layer"] = stages[index].last * output * passes
    if layout.pp > 1:
        time["pipeline bubble"], time["pp communication"] = _pipeline(
            job, layout, costs, stages, paces
        )
    reductions, update = _between_passes(job, layout, costs)
    if reductions:
        time["dp communication"] = _exposed_reduction(layout, reductions, pace)
    if layout.offload == "none":
        time["optimizer"] = update.on_gpu
    else:
        copies = _exposed(update.beside_pass, pace, rates.exposed_reduction) + update.each_pass
        time["optimizer"] = memory.resident * update.on_gpu
        time["CPU optimizer"] = (1 - memory.resident) * update.on_host
        time["PCIe"] = (1 - memory.resident) * (passes * copies + update.each_step)
    if layout.activation_offload:
        moving = _offloading_seconds(job, layout, costs, index, pace)
        time["PCIe"] = time.get("PCIe", 0.0) + passes * moving
    # Short of room, torch's allocator stops the GPU to hand blocks back and ask for new ones.
    seconds = sum(time.values())
    lost = rates.thrashing * memory.pressure * min(seconds, passes * _LONGEST_THRASHED_SECONDS)
    lost += rates.straggling * log2(job.cluster.nodes) * seconds
    time["overhead"] = lost + rates.step_overhead_ms * 1e-3
    site = rates.site_time_factor
    return {name: site * seconds for name, seconds in time.items() if seconds > 0}


@reads(*states.SETTINGS, "threads")
def _between_passes(job: Job, layout: Layout, costs: KernelCosts) -> tuple[list[Reduction], Update]:
    reductions = reductions_of(job, layout, costs) if layout.shards > 1 else []
    return reductions, update_of(job, layout, costs)


@reads(*SETTINGS, *STATES, "pipelined")
def _micro_batch(
    job: Job, layout: Layout, costs: KernelCosts, recompute: str
) -> tuple[BlockTimes, float, float]:
    """Returns the seconds of its blocks, of its embedding, and of its output layer."""
    # The other settings of its state bear on a block only through these two.
    summing = summing_seconds(job, layout, costs)
    launching = launch_seconds(job, layout, costs.rates, recompute)
    blocks = _block_times(job, layout, costs, recompute, summing, launching)
    return blocks, embedding_seconds(job, layout, costs), output_layer_seconds(job, layout, costs)


@reads(*SETTINGS, "zero")
def _block_times(
    job: Job,
    layout: Layout,
    costs: KernelCosts,
    recompute: str,
    all_summing: tuple[float, ...],
    all_launching: tuple[float, ...],
) -> BlockTimes:
    rates, kinds, beside = costs.rates, [], costs.rates.exposed_exchange
    call_seconds = 1e-6 * rates.collective_call_us * graphed_share(job, layout)
    # Ranks that meet in every block all wait for the slowest of their hosts.
    jitter = 1 + rates.launch_jitter * min(1, (layout.tp - 1) / 7) ** 2
    for block, passes, summing, sent, again, launching in zip(
        job.architecture.kinds,
        block_passes(job, layout, costs),
        all_summing,
        block_communication(job, layout, costs, recompute),
        recomputed(job, layout, recompute),
        all_launching,
        strict=True,
    ):
        parts = {name: each + passes.backward[name] for name, each in passes.forward.items()}
        parts["element-wise"] += summing
        parts["recompute"] = sum(again[name] * each for name, each in passes.forward.items())
        computing, matmuls, attention = sum(parts.values()), parts["matmuls"], parts["attention"]
        if layout.tp > 1 or layout.expert_tp:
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
    return BlockTimes(kinds)


def _mixed(a: Seconds, b: Seconds, share: float) -> tuple[float, Seconds]:
    """Returns the seconds of a stage where this share of the blocks run as in `a`."""
    parts = {name: share * seconds + (1 - share) * b[name] for name, seconds in a.items()}
    return sum(parts.values()), parts


def _exposed(transfer: float, cover: float, share: float) -> float:
    """What is left of a transfer that runs beside `cover` seconds of computation."""
    return transfer - (1 - share) * (transfer if transfer < cover else cover)


def _pipeline(
    job: Job, layout: Layout, costs: KernelCosts, stages: list[Stage], paces: list[float]
) -> tuple[float, float]:
    """Returns the seconds of the bubble, and of the sends that nothing hides."""
    rates, chunks, pace = costs.rates, layout.virtual_stages, max(paces)
    # Every other stage's work lies before the slowest one's first pass or after its last.
    others = sum([each * stage.ranks for each, stage in zip(paces, stages, strict=True)]) - pace
    send, tied_table = stage_sends(job, layout, costs)
    steady = 2 * chunks * send
    if chunks > 1:  # an interleaved schedule has another chunk to compute meanwhile
        steady = _exposed(steady, pace, rates.exposed_exchange)
    sending = rates.exposed_send * (layout.accumulation * steady + 2 * (layout.pp - 1) * send)
    return others / chunks, sending + tied_table


def _exposed_reduction(layout: Layout, reductions: list[Reduction], pace: float) -> float:
    forward = pace / (4 if layout.recompute == "full" else 3)
    backward = pace - forward
    # An interleaved schedule ends with a round of pp micro-batches for each chunk in turn.
    rounds = 1 + (layout.pp - 1) * (1 - 1 / layout.virtual_stages)
    longest = 0.0
    for each in reductions:
        seconds, share = each.alone, each.exposed
        if each.each_backward:
            both = _exposed(each.each_forward, forward, share)
            seconds += layout.accumulation * (both + _exposed(each.each_backward, backward, share))
        if each.first_forward:
            seconds += _exposed(each.first_forward, rounds * forward, share)
        if each.last_backward:
            seconds += _exposed(each.last_backward, rounds * backward, share)
        if seconds > longest:
            longest = seconds
    return longest


def _offloading_seconds(
    job: Job, layout: Layout, costs: KernelCosts, stage: int, pace: float
) -> float:
    """Checkpoints are copied in line with the layers. Transformer Engine copies beside them."""
    moved = 2 * tokens_of(job, layout).count * bytes_by_stage(job, layout)[stage].offloaded
    seconds = moved / host_bytes_per_second(job, costs)
    in_line = framework(layout.framework).runs_unported
    return seconds if in_line else _exposed(seconds, pace, costs.rates.exposed_reduction)
