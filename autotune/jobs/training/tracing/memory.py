"""The memory that a trace comes to: its peaks, and what is alive at the highest."""

from collections import Counter
from dataclasses import dataclass

from autotune.jobs.training.tracing.allocator import Replay, replay_on_gpu, replay_plainly
from autotune.jobs.training.tracing.record import HOST, STEPS, Block, Trace
from autotune.specs.hardware.cluster import GIB

KINDS = ("weights", "gradients", "optimizer", "activations", "buffers", "temporaries")
_OWNERLESS = dict.fromkeys(("activations", "temporaries"), "(loss and top level)")


@dataclass(frozen=True, kw_only=True)
class TracedMemory:
    """Of one rank, in GiB. The peaks are those of the whole run, with its start-up."""

    allocated_gib: float
    reserved_gib: float  # with the allocator's cache
    least_gib: float  # the allocator could not make do with less
    start_up_gib: float  # allocated
    steady_gib: float  # allocated, in the last step
    host_gib: float  # offloaded, in the last step
    host_start_up_gib: float  # the same over the whole run
    peak_phase: str
    by_kind: dict[str, float]  # at the peak, summing to `allocated_gib`
    by_module: dict[str, float]  # the same, largest first
    replay: Replay


def memory_of(trace: Trace, capacity_gib: float | None) -> TracedMemory:
    """`capacity_gib` is what the GPU leaves to torch, or None for a CPU rank."""
    if capacity_gib is None:
        replay = thrifty = replay_plainly(trace)
    else:
        replay = replay_on_gpu(trace)
        thrifty = replay_on_gpu(trace, 0)
        if max(replay.reserved) > capacity_gib * GIB:
            replay = replay_on_gpu(trace, capacity_gib * GIB)
    allocated, reserved = max(replay.allocated), max(replay.reserved)
    fits = capacity_gib is None or reserved <= capacity_gib * GIB
    # The last of equal peaks, as the last step is the one whose tensors have been labelled.
    at = len(replay.allocated) - 1 - replay.allocated[::-1].index(allocated)
    alive = alive_after(trace, at)
    scale = allocated / sum(block.bytes for block in alive) / GIB  # blocks are rounded up
    by_kind, by_module = Counter[str](), Counter[str]()
    for block in alive:
        by_kind[block.kind] += block.bytes
        by_module[block.module or _OWNERLESS.get(block.kind, "(whole model)")] += block.bytes
    last_step = next(span.first_event for span in trace.spans if span.step == STEPS)
    host = replay_plainly(trace, host=True).allocated
    return TracedMemory(
        allocated_gib=allocated / GIB,
        reserved_gib=reserved / GIB,
        least_gib=(min(reserved, max(thrifty.reserved)) if fits else reserved) / GIB,
        start_up_gib=max(replay.allocated[: trace.spans[1].first_event], default=0) / GIB,
        steady_gib=max(replay.allocated[last_step:]) / GIB,
        host_gib=max(host[last_step:]) / GIB,
        host_start_up_gib=max(host) / GIB,
        peak_phase=[span.phase for span in trace.spans if span.first_event <= at][-1],
        by_kind={kind: by_kind[kind] * scale for kind in KINDS},
        by_module={name: size * scale for name, size in by_module.most_common()},
        replay=replay,
    )


def alive_after(trace: Trace, event: int) -> list[Block]:
    """Returns the blocks that the device holds once this many events and one more have happened."""
    happened = set(trace.events[: event + 1])
    blocks = (trace.blocks[n - 1] for n in sorted(happened) if n > 0 and -n not in happened)
    return [block for block in blocks if block.stream != HOST]
