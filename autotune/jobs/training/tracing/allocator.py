"""Replays a trace's allocations by the rules of torch's CUDA caching allocator.

Source: torch 2.13, c10/cuda/CUDACachingAllocator.cpp, with its default settings.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from math import inf

from autotune.jobs.training.tracing.record import EMPTY_CACHE, HOST, Trace

_MIB = 2**20
_SMALLEST_BLOCK = 512
_LARGEST_SMALL_BLOCK = _MIB
_SMALL_SEGMENT = 2 * _MIB
_SHARED_SEGMENT = 20 * _MIB  # for large blocks of less than `_OWN_SEGMENT_FROM`
_OWN_SEGMENT_FROM = 10 * _MIB
_SEGMENT_MULTIPLE = 2 * _MIB

_Pool = list[tuple[int, int, "_Piece"]]  # the free pieces, by size and then by address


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
