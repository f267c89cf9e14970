"""The thread counts that are worth a first run, and those to try next around a leader."""

import math
from collections.abc import Collection

from autotune.specs.hardware.topology import Topology

EVERY_COUNT_UP_TO = 8
FINEST_STEP = 1.05  # counts closer together than this are not told apart


def first_counts(topology: Topology, instances: int = 1) -> list[int]:
    """1, the powers of two, and each count at which the machine changes character."""
    cpus, cores, fast = len(topology.cpus), len(topology.cores), topology.performance_cores
    node = topology.nodes[0]
    marks = {cpus, cores, cores // 2, len(fast), sum(len(core.cpus) for core in fast), len(node)}
    marks |= {len(node) * count for count in range(1, len(topology.nodes))}
    most = topology.usable
    if most < cpus:
        # Throttling punishes more threads than the quota, so just one such count is tried.
        marks = {mark for mark in marks if mark < most}
        marks |= {math.floor(topology.quota or most), most, min(2 * most, cpus)}
    most //= instances
    counts = {mark // instances for mark in marks} | {2**n for n in range(most.bit_length())}
    if most <= EVERY_COUNT_UP_TO:
        counts |= set(range(1, most + 1))
    return sorted((counts | {1}) - {0})


def counts_around(leader: int, tried: Collection[int], most: int) -> list[int]:
    """One count in each gap beside the leader, up to `most`.

    Work divides evenly among round counts: an EPYC 7773X gives 1.9, 3.6 and 2.1 tokens/s at 63, 64
    and 65 threads. So each is the count near the middle of its gap that has most factors of two.
    """
    below = max((count for count in tried if count < leader), default=leader)
    above = min((count for count in tried if leader < count <= most), default=leader)
    found = []
    for low, high in ((below, leader), (leader, above)):
        quarter = (high - low) // 4
        inside = range(low + max(quarter, 1), high - max(quarter, 1) + 1)
        if inside and high / low > FINEST_STEP**2:
            found.append(max(inside, key=lambda n: (n & -n, -abs(2 * n - low - high))))
    return found
