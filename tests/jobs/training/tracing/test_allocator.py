"""The rules of c10/cuda/CUDACachingAllocator.cpp, each with a figure worked out by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.jobs.training.tracing.memory import CachingAllocator

MIB = 2**20


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # what is left is too small to split off
    ],
)
def test_first_block_is_rounded_and_gets_the_segment_of_its_size(size, allocated, reserved):
    allocator = CachingAllocator()

    allocator.allocate(size)

    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_freed_block_serves_only_its_own_stream():
    allocator = CachingAllocator()
    allocator.free(allocator.allocate(100 * MIB))

    allocator.allocate(100 * MIB, stream=1)
    allocator.allocate(60 * MIB)

    assert allocator.reserved == 200 * MIB


def test_cache_gives_way_at_the_capacity_unless_a_block_pins_its_segment():
    unpinned, pinned = CachingAllocator(250 * MIB), CachingAllocator(250 * MIB)
    for allocator in (unpinned, pinned):
        allocator.free(allocator.allocate(100 * MIB))
    pinned.allocate(2 * MIB)

    for allocator in (unpinned, pinned):
        allocator.allocate(200 * MIB)

    assert (unpinned.reserved, pinned.reserved) == (200 * MIB, 300 * MIB)


@given(st.lists(st.integers(1, 40 * MIB), min_size=1, max_size=30), st.randoms())
def test_blocks_freed_in_any_order_merge_back_into_whole_segments(sizes, random):
    allocator = CachingAllocator()
    pieces = [allocator.allocate(size) for size in sizes]
    assert sum(sizes) <= allocator.allocated <= allocator.reserved
    random.shuffle(pieces)

    for piece in pieces:
        allocator.free(piece)
    allocator.empty_cache()

    assert (allocator.allocated, allocator.reserved) == (0, 0)
