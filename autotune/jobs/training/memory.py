"""Peak memory of the fullest GPU and of its host, in named parts."""

from typing import NamedTuple

from autotune.costs.constants import Rates
from autotune.frameworks.profile import framework
from autotune.jobs.training.activations import (
    bytes_by_stage,
    forward_bytes,
    loss_of,
    merged_bytes,
    token_bytes,
)
from autotune.jobs.training.generation import Generation
from autotune.jobs.training.lengths import longest_batch
from autotune.jobs.training.stages import execution_of, passes_in_flight, recomputed_share
from autotune.jobs.training.states import reference_bytes, states_of
from autotune.jobs.training.vision import tower_bytes
from autotune.specs.hardware.cluster import GIB
from autotune.specs.settings.training import Job, Layout

PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")
_Bytes = tuple[float, float, float, float, float, float]  # in the order of PARTS


class Memory(NamedTuple):
    parts: dict[str, float]  # GiB, summing to `peak_gib`
    tensor_gib: float
    passing_gib: float  # the most that is held in tensors which come and go
    least_gib: float  # below this the run is out of memory
    cached_gib: float  # what the allocator would keep beyond that, given the room
    peak_gib: float
    host_gib: float  # of one node
    pressure: float  # share of what the allocator would cache that there is no room for
    resident: float  # share of the offloaded state that stays on the GPU


def memory_of(job: Job, layout: Layout, rates: Rates, generation: Generation | None) -> Memory:
    moments, state_on_host, activations_on_host = _moments(job, layout)
    state, active = rates.site_state_factor, rates.site_activation_factor
    if state != 1 or active != 1:
        moments = [
            (w * state, g * state, o * state, a * active, logits * active, b * state)
            for w, g, o, a, logits, b in moments
        ]
    fullest = max(moments, key=sum)
    beside = {}  # what is neither trained nor cached by the allocator
    if generation:
        beside["generation"] = generation.held_bytes
        between_steps = moments[0][:3]
        if sum(between_steps) + generation.peak_bytes > sum(fullest) + generation.held_bytes:
            fullest, beside["generation"] = (*between_steps, 0, 0, 0), generation.peak_bytes
    if job.copies_reference and layout.offload == "full":
        state_on_host += reference_bytes(job, layout)
    elif job.copies_reference:
        beside["reference model"] = reference_bytes(job, layout)
    parts = dict(zip(PARTS, [size / GIB for size in fullest], strict=True))
    uncached = parts["weights"]
    for name, size in beside.items():
        parts[name] = size / GIB
        uncached += size / GIB
    offloaded = state_on_host / GIB
    capacity = job.cluster.gpu.memory_gib
    context = rates.context_gib + rates.group_gib * nccl_groups(layout)
    resident = 0.0
    if job.on_cpu:
        parts["optimizer"] += offloaded
        offloaded = 0.0
    elif offloaded and framework(layout.framework).fills_gpu:
        room = rates.gpu_fill * capacity - context - sum(fullest) / GIB
        resident = min(1.0, max(0.0, room / offloaded))
        parts["optimizer"] += resident * offloaded
    tensors = sum(parts.values())
    # Blocks that come and go leave holes. Torch's allocator keeps whatever it once took while the
    # GPU has room, and gives back all but the split blocks before it fails.
    passing = max([each[3] + each[4] + each[5] for each in moments]) / GIB
    least = tensors + context + rates.fragmentation * passing + rates.rounding * tensors
    cached = rates.cached_passing * passing + rates.cached_share * (tensors - uncached)
    peak = max(least, min(least + cached, capacity))
    parts["context"] = context
    parts["allocator slack"] = peak - tensors - context
    host = offloaded * (1 - resident) + activations_on_host / GIB
    host = rates.process_gib + rates.host_slack * host
    return Memory(
        parts=parts,
        tensor_gib=tensors,
        passing_gib=passing,
        least_gib=least,
        cached_gib=cached,
        peak_gib=peak,
        host_gib=job.cluster.ranks_per_node * (host + peak if job.on_cpu else host),
        pressure=min(1.0, max(0.0, least + cached - capacity) / cached) if cached else 0.0,
        resident=resident,
    )


def nccl_groups(layout: Layout) -> int:
    """NCCL keeps buffers for each group of ranks that communicates."""
    return (layout.dp > 1) + (layout.tp > 1) + (layout.pp > 1) + (layout.cp > 1) + (layout.ep > 1)


def _moments(job: Job, layout: Layout) -> tuple[list[_Bytes], float, float]:
    """Returns each rank's memory at each moment at which it can peak.

    With it come the most bytes of state, and of activations, that a rank keeps on the host.
    """
    batch = longest_batch(job, layout.micro_batch)
    rows, tokens = batch.rows, batch.tokens / layout.cp
    each, piped = token_bytes(job, layout, rows), layout.pp > 1
    working, one_layer = tokens * each.working, tokens * each.most_kept
    merged = 0.0
    if job.lora_rank:
        merged, one_block = merged_bytes(job, layout)
        # The gradient of gate and up is two thirds of a block, and down's third is freed by then.
        working += one_block * (4 / 3 if layout.recompute == "full" else 1 / 3)
    moments: list[_Bytes] = []
    state_on_host = activations_on_host = 0.0
    by_stage = bytes_by_stage(job, layout, rows)
    for states, held in zip(states_of(job, layout), by_stage, strict=True):
        in_flight = tokens * passes_in_flight(layout, states.stage.rank)
        kept = in_flight * held.kept
        if merged:
            dropped = recomputed_share(layout, states.stage) if layout.recompute == "full" else 0
            kept += merged * (1 - dropped)
        weights, gradients, optimizer = states.weights, states.gradients, states.optimizer
        early = 0.0 if states.lazy_gradients and layout.accumulation == 1 else gradients
        if job.image_tokens and states.stage.first:
            tower = tower_bytes(job, execution_of(job, layout), layout.recompute == "full")
            images = batch.tokens / rows.document
            kept += images * tower.kept * in_flight / tokens
            in_tower = images * sum(tower) + piped * kept
            moments.append((weights, gradients, optimizer, in_tower, 0.0, states.at_last_layer))
        # In a pipeline the next forward pass takes the place of each one that is done.
        others = kept if piped else 0.0
        # Each layer's backward pass frees its activations and leaves a gradient to reduce.
        casts = 0.0 if layout.recompute == "full" else states.casts
        reducing = states.reducing if piped else max(0.0, states.reducing - one_layer)
        first_layers = states.in_backward + casts + reducing
        last_layer = max(others, one_layer, tokens * held.lingering) + working
        # From the last layer's backward pass on, all the gradients are there.
        late, buffers = last_layer, states.at_last_layer
        if others + states.at_embedding > late + buffers:
            late, buffers = others, states.at_embedding
        if states.in_update > late + buffers:
            late, buffers = 0.0, states.in_update
        moments += [
            (weights, early, optimizer, kept + working, 0.0, first_layers),
            (weights, gradients, optimizer, late, 0.0, buffers),
        ]
        if states.stage.last:
            at_loss, logits = kept + tokens * each.head, loss_of(job, layout, tokens).peak_bytes
            if job.task == "dpo" and job.scoring_passes:  # the policy's activations wait meanwhile
                logits = max(logits, tokens * forward_bytes(job, layout, rows.length))
            moments.append((weights, early, optimizer, at_loss, logits, states.at_loss + casts))
        if states.host > state_on_host:
            state_on_host = states.host
        if held.offloaded:
            activations_on_host = max(activations_on_host, in_flight * held.offloaded)
    return moments, state_on_host, activations_on_host
