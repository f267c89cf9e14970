"""The memory that a trace comes to: its peaks, and what is alive at the highest.

The caching allocator is replayed. Source: torch 2.13, c10/cuda/CUDACachingAllocator.cpp, with
its default settings.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from dataclasses import dataclass
from math import inf

from autotune.jobs.training.tracing.record import EMPTY_CACHE, HOST, STEPS, Block, Trace
from autotune.specs.hardware.cluster import GIB

_MIB = 2**20
_SMALLEST_BLOCK = 512
_LARGEST_SMALL_BLOCK = _MIB
_SMALL_SEGMENT = 2 * _MIB
_SHARED_SEGMENT = 20 * _MIB  # for large blocks of less than `_OWN_SEGMENT_FROM`
_OWN_SEGMENT_FROM = 10 * _MIB
_SEGMENT_MULTIPLE = 2 * _MIB

_Pool = list[tuple[int, int, "_Piece"]]  # the free pieces, by size and then by address

KINDS = ("weights", "gradients", "optimizer", "activations", "buffers", "temporaries")
_OWNERLESS = dict.fromkeys(("activations", "temporaries"), "(loss and top level)")


@dataclass(slots=True, eq=False)
class _Piece:
    """A stretch of a segment, which is what one cudaMalloc returned."""

    size: int
    address: int
    pool: _Pool
    before: "_Piece | None" = None
    after: "_Piece | None" = None
    in_use: bool = False


class CachingAllocator:
    """Past its capacity it frees what it can and goes on, so that a run's whole need is seen."""

    def __init__(self, capacity_bytes: float = inf) -> None:
        self.capacity_bytes = capacity_bytes
        self.allocated = self.reserved = self.retries = 0
        self._pools: dict[tuple[int, bool], _Pool] = defaultdict(list)
        self._next_address = 0

    def allocate(self, size: int, stream: int = 0) -> _Piece:
        size = _rounded(size, _SMALLEST_BLOCK)
        is_small = size <= _LARGEST_SMALL_BLOCK
        pool = self._pools[stream, is_small]
        at = bisect_left(pool, (size,))
        piece = pool.pop(at)[2] if at < len(pool) else self._new_segment(size, pool)
        spare = piece.size - size
        if spare >= _SMALLEST_BLOCK if is_small else spare > _LARGEST_SMALL_BLOCK:
            rest = _Piece(spare, piece.address + size, pool, piece, piece.after)
            if piece.after:
                piece.after.before = rest
            piece.size, piece.after = size, rest
            insort(pool, (rest.size, rest.address, rest))
        piece.in_use = True
        self.allocated += piece.size
        return piece

    def free(self, piece: _Piece) -> None:
        self.allocated -= piece.size
        piece.in_use, pool = False, piece.pool
        for other in (piece.before, piece.after):
            if other and not other.in_use:
                del pool[bisect_left(pool, (other.size, other.address))]
                first, second = (other, piece) if other is piece.before else (piece, other)
                first.size, first.after = first.size + second.size, second.after
                if second.after:
                    second.after.before = first
                piece = first
        insort(pool, (piece.size, piece.address, piece))

    def empty_cache(self) -> None:
        """Only a segment with nothing in use can go back to the driver."""
        for pool in self._pools.values():
            self.reserved -= sum(size for size, _, p in pool if not (p.before or p.after))
            pool[:] = [each for each in pool if each[2].before or each[2].after]

    def _new_segment(self, size: int, pool: _Pool) -> _Piece:
        if size <= _LARGEST_SMALL_BLOCK:
            size = _SMALL_SEGMENT
        else:
            size = (
                _SHARED_SEGMENT if size < _OWN_SEGMENT_FROM else _rounded(size, _SEGMENT_MULTIPLE)
            )
        if self.reserved + size > self.capacity_bytes:
            self.retries += 1
            self.empty_cache()
        self.reserved += size
        self._next_address += size
        return _Piece(size, self._next_address - size, pool)


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Replay:
    """Bytes after each event of a trace."""

    allocated: list[int]
    reserved: list[int]


def replay_on_gpu(trace: Trace, capacity_bytes: float = inf) -> Replay:
    allocator, pieces, replay = CachingAllocator(capacity_bytes), {}, Replay([], [])
    for event in trace.events:
        if event == EMPTY_CACHE:
            allocator.empty_cache()
        elif (block := trace.blocks[abs(event) - 1]).stream == HOST:
            pass
        elif event > 0:
            pieces[event] = allocator.allocate(block.bytes, block.stream)
        else:
            allocator.free(pieces.pop(-event))
        replay.allocated.append(allocator.allocated)
        replay.reserved.append(allocator.reserved)
    return replay


def replay_plainly(trace: Trace, *, host: bool = False) -> Replay:
    """With no cache and no rounding, as malloc treats large blocks."""
    sizes = [0, *(block.bytes * ((block.stream == HOST) == host) for block in trace.blocks)]
    live, total = [], 0
    for event in trace.events:
        total += sizes[event] if event > 0 else -sizes[-event]
        live.append(total)
    return Replay(live, live)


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
        by_module[block.module or _OWNERLESS.get(block.kind, "(shared flat buffers)")] += (
            block.bytes
        )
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
