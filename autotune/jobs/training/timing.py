"""Seconds of one optimizer step, in named parts."""

from math import log2
from typing import NamedTuple

from autotune.costs.model import KernelCosts, overlapped, total
from autotune.frameworks.profile import framework
from autotune.jobs.training import states
from autotune.jobs.training.activations import bytes_by_stage
from autotune.jobs.training.caching import BLOCK_SOFTWARE, reads
from autotune.jobs.training.communication import (
    Reduction,
    block_communication,
    reductions_of,
    stage_sends,
)
from autotune.jobs.training.generation import Generation
from autotune.jobs.training.kernels import (
    SETTINGS,
    block_passes,
    embedding_seconds,
    graphed_share,
    launch_seconds,
    output_layer_seconds,
    recomputed,
    summing_seconds,
    waits_for_routing,
)
from autotune.jobs.training.layout import cores_per_rank
from autotune.jobs.training.lengths import mean_batch, sequences_per_sample, waiting_share
from autotune.jobs.training.memory import Memory
from autotune.jobs.training.stages import (
    Stage,
    execution_of,
    recomputed_share,
    stages_of,
    tokens_of,
)
from autotune.jobs.training.states import (
    MOMENT_BYTES,
    STATES,
    bytes_per_parameter,
    frozen_shard_bytes,
)
from autotune.jobs.training.vision import tower_seconds
from autotune.specs.models.architecture import Counts
from autotune.specs.operations import Elementwise, Matmul, Seconds
from autotune.specs.settings.training import Job, Layout

# The host runs ahead of the GPU, so a block takes little more than the slower of the two. Where the
# host stops in each block to read the router's counts, they overlap far less.
_AHEAD_ORDER, _STOPPING_ORDER = 24.0, 2.0
# A longer micro-batch than this has longer kernels, and no more blocks to free.
_LONGEST_THRASHED_SECONDS = 10.0

CROWDED_SLOWDOWN = 1.3  # when ranks share cores (DeepSpeed pull request 7474)
_NEWTON_SCHULZ_MATMULS = 15  # five steps of three, for each of Muon's matrices
_GPUS_WITH_OWN_UPLINK = 4  # in a node with more, pairs of GPUs share a PCIe switch


class Update(NamedTuple):
    """Seconds of the optimizer's update."""

    on_gpu: float
    on_host: float = 0.0  # in its place, for offloaded state
    # Copies between the host and the GPU:
    beside_pass: float = 0.0  # which run beside each micro-batch
    each_pass: float = 0.0  # which each micro-batch waits for
    each_step: float = 0.0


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


def time_of(
    job: Job, layout: Layout, costs: KernelCosts, memory: Memory, generation: Generation | None
) -> Seconds:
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
    tower = _tower_seconds(job, layout, costs) if job.image_tokens else 0.0
    paces[0] += embedding + tower
    paces[-1] += output
    pace = max(paces)
    index = paces.index(pace)
    time = {name: seconds * passes for name, seconds in layers[index][1].items()}
    time["element-wise"] += stages[index].first * embedding * passes
    time["output layer"] = stages[index].last * output * passes
    if tower:
        time["vision tower"] = stages[index].first * tower * passes
    if job.sample_lengths and layout.dp > 1:
        # Replicas meet in each pass where it reduces gradients, and else once a step.
        apart = 1 if layout.zero >= 2 and layout.pp == 1 else passes
        waiting = waiting_share(job, layout.micro_batch, layout.dp, apart)
        time["uneven batches"] = waiting * pace * passes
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
    if generation:  # a step has its share of a cycle
        steps = job.generated * (job.num_iterations or 1) / job.global_batch
        time["generation"] = generation.seconds / steps
    site = rates.site_time_factor
    return {name: site * seconds for name, seconds in time.items() if seconds > 0}


def _tower_seconds(job: Job, layout: Layout, costs: KernelCosts) -> float:
    rows = layout.micro_batch * sequences_per_sample(job)
    run, recomputes = execution_of(job, layout), layout.recompute == "full"
    return tower_seconds(job, run, recomputes, rows, costs)


@reads(*states.SETTINGS, "threads")
def _between_passes(job: Job, layout: Layout, costs: KernelCosts) -> tuple[list[Reduction], Update]:
    reductions = reductions_of(job, layout, costs) if layout.shards > 1 else []
    return reductions, update_of(job, layout, costs)


@reads(*SETTINGS, *BLOCK_SOFTWARE, *STATES, "pipelined")
def _micro_batch(
    job: Job, layout: Layout, costs: KernelCosts, recompute: str
) -> tuple[BlockTimes, float, float]:
    """Returns the seconds of its blocks, of its embedding, and of its output layer."""
    # The other settings of its state bear on a block only through these two.
    summing = summing_seconds(job, layout, costs)
    launching = launch_seconds(job, layout, costs.rates, recompute)
    blocks = _block_times(job, layout, costs, recompute, summing, launching)
    return blocks, embedding_seconds(job, layout, costs), output_layer_seconds(job, layout, costs)


@reads(*SETTINGS, *BLOCK_SOFTWARE, "zero")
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
        if job.scoring_passes:
            parts["scoring passes"] = job.scoring_passes * sum(passes.forward.values())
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
    rows = mean_batch(job, layout.micro_batch).rows
    moved = 2 * tokens_of(job, layout) * bytes_by_stage(job, layout, rows)[stage].offloaded
    seconds = moved / host_bytes_per_second(job, costs)
    in_line = framework(layout.framework).runs_transformers_models
    return seconds if in_line else _exposed(seconds, pace, costs.rates.exposed_reduction)


def host_bytes_per_second(job: Job, costs: KernelCosts) -> float:
    """Of one GPU's copies, while the others of its node copy too."""
    shared = job.cluster.ranks_per_node > _GPUS_WITH_OWN_UPLINK
    return costs.host_bytes_per_second * costs.rates.host_link_share / (1 + shared)


def update_of(job: Job, layout: Layout, costs: KernelCosts) -> Update:
    stage = max(stages_of(job, layout), key=lambda stage: stage.trained)
    rates, each = costs.rates, bytes_per_parameter(job, layout)
    updated = stage.trained_shard if layout.zero else stage.trained
    # Gradients are unscaled, clipped, read and cleared. The rest is read and written.
    state = max(each.master, each.weights) + MOMENT_BYTES[job.optimizer]
    per_parameter = 4 * max(each.gradients, each.step) + 2 * (state + each.step) + each.weights
    on_gpu = total(costs, Elementwise(updated * per_parameter, "update"))
    if job.optimizer == "muon":
        side = job.lora_rank or job.architecture.hidden
        on_gpu += _NEWTON_SCHULZ_MATMULS * total(costs, Matmul(updated / side, side, side, "bf16"))
    if layout.offload == "none":
        return Update(on_gpu=on_gpu)
    cores = cores_per_rank(job)
    threads = min(layout.threads, cores)
    node_share = rates.host_adam_node_rate * 1e9 / job.cluster.ranks_per_node
    on_host = updated / (threads * rates.host_adam_thread_rate * 1e9) + updated / node_share
    on_host *= CROWDED_SLOWDOWN if layout.threads > cores else 1.0
    speed = host_bytes_per_second(job, costs)
    beside_pass, each_pass, each_step = (size / speed for size in _copies(job, layout, stage))
    return Update(
        on_gpu=on_gpu,
        on_host=on_host,
        beside_pass=beside_pass,
        each_pass=each_pass,
        each_step=each_step,
    )


def _copies(job: Job, layout: Layout, stage: Stage) -> tuple[float, float, float]:
    """Returns the bytes of offloaded state that cross the host's link, as `Update` sorts them."""
    profile, each = framework(layout.framework), bytes_per_parameter(job, layout)
    updated = stage.trained_shard if layout.zero else stage.trained
    weights = (each.weights if profile.fsdp else job.value_bytes) * updated
    beside_pass = each_pass = each_step = 0.0
    if profile.fsdp:
        beside_pass = each.gradients * updated
    elif profile.runs_zero_engine and layout.zero >= 2:
        # DeepSpeed keeps the gradients' sum on the host, and fetches it for each micro-batch but
        # the first to add to. The optimizer then gets it in fp32.
        # Source: runtime/zero/stage3.py, partition_grads.
        each_pass, each_step = 2 * weights, 4 * updated - weights
    else:
        each_step = max(each.gradients, job.value_bytes) * updated
    if layout.offload == "full":
        beside_pass += max(1, layout.zero - 1) * (weights + frozen_shard_bytes(job, layout, stage))
    else:
        each_step += weights
    return beside_pass, each_pass, each_step
