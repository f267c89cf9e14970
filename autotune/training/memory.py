"""Peak memory of the fullest GPU and of its host, in named parts."""

from dataclasses import dataclass

from autotune.costs.constants import Rates
from autotune.frameworks.profile import framework
from autotune.hardware.cluster import GIB
from autotune.settings.training import Job, Layout
from autotune.training.activations import TokenBytes, kept_by_stage, token_bytes
from autotune.training.stages import passes_in_flight
from autotune.training.states import States, states_of

PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")
_Bytes = tuple[float, float, float, float, float, float]  # in the order of PARTS


@dataclass(frozen=True, kw_only=True, slots=True)
class Memory:
    parts: dict[str, float]  # GiB, summing to `peak_gib`
    tensor_gib: float
    least_gib: float  # below this the run is out of memory
    peak_gib: float
    host_gib: float  # of one node
    pressure: float  # share of what the allocator would cache that there is no room for
    resident: float  # share of the offloaded state that stays on the GPU


def memory_of(job: Job, layout: Layout, rates: Rates) -> Memory:
    all_states, each_token = states_of(job, layout), token_bytes(job, layout)
    moments: list[_Bytes] = []
    for states, kept in zip(all_states, kept_by_stage(job, layout), strict=True):
        moments += _moments(job, layout, states, each_token, kept)
    fullest = max(moments, key=sum)
    parts = {name: size / GIB for name, size in zip(PARTS, fullest, strict=True)}
    offloaded = max(states.host for states in all_states) / GIB
    capacity = job.cluster.gpu.memory_gib
    context = rates.context_gib + rates.group_gib * _groups(layout)
    resident = 0.0
    if job.on_cpu:
        parts["optimizer"] += offloaded
        offloaded = 0.0
    elif framework(layout.framework).fills_gpu:
        room = rates.gpu_fill * capacity - context - sum(fullest) / GIB
        resident = min(1.0, max(0.0, room / offloaded))
        parts["optimizer"] += resident * offloaded
    tensors = sum(parts.values())
    # Blocks that come and go leave holes. Torch's allocator keeps whatever it once took while the
    # GPU has room, and gives back all but the split blocks before it fails.
    passing = max([activations + logits + rest for *_, activations, logits, rest in moments]) / GIB
    least = tensors + context + rates.fragmentation * passing + rates.rounding * tensors
    cached = rates.cached_passing * passing + rates.cached_share * tensors
    peak = max(least, min(least + cached, capacity))
    parts["context"] = context
    parts["allocator slack"] = peak - tensors - context
    host = rates.process_gib + rates.host_slack * offloaded * (1 - resident)
    return Memory(
        parts=parts,
        tensor_gib=tensors,
        least_gib=least,
        peak_gib=peak,
        host_gib=job.cluster.ranks_per_node * (host + peak if job.on_cpu else host),
        pressure=min(1.0, max(0.0, least + cached - capacity) / cached) if cached else 0.0,
        resident=resident,
    )


def _groups(layout: Layout) -> int:
    """NCCL keeps buffers for each group of ranks that communicates."""
    return (layout.dp > 1) + (layout.tp > 1) + (layout.pp > 1) + (layout.cp > 1) + (layout.ep > 1)


def _moments(
    job: Job, layout: Layout, states: States, each: TokenBytes, kept: float
) -> list[_Bytes]:
    """A rank's memory at each moment of a step at which it can peak."""
    stage = states.stage
    tokens = layout.micro_batch * job.seq_len / layout.cp
    passes = passes_in_flight(layout, stage.rank)
    kept *= tokens * passes
    weights, gradients, optimizer = states.weights, states.gradients, states.optimizer
    early = 0.0 if states.lazy_gradients and layout.accumulation == 1 else gradients
    # In a pipeline the next forward pass takes the place of each one that is done.
    working, others = tokens * each.working, kept if layout.pp > 1 else 0.0
    # Each layer's backward pass frees its activations and leaves a gradient to reduce.
    freed = tokens * each.most_kept if layout.pp == 1 else 0.0
    first_layers = states.in_backward + max(0.0, states.reducing - freed)
    last_layer = max(others, tokens * each.most_kept) + working
    moments: list[_Bytes] = [
        (weights, early, optimizer, kept + working, 0.0, first_layers),
        (weights, gradients, optimizer, last_layer, 0.0, states.at_last_layer),
        (weights, gradients, optimizer, others, 0.0, states.at_embedding),
        (weights, gradients, optimizer, 0.0, 0.0, states.in_update),
    ]
    if stage.last:
        at_loss = kept + tokens * each.head
        moments.append((weights, early, optimizer, at_loss, tokens * each.loss, states.at_loss))
    return moments
