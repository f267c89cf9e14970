"""Find the fewest GPUs that are enough: to fit a model, hold a rate or meet a deadline."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

from autotune.specs.hardware.cluster import MAX_GPUS, Cluster

_MOST_GPUS_TIMES = 256  # more than this many times the GPUs at hand is no advice


def usual_sizes(cluster: Cluster) -> list[int]:
    """Returns the sizes that split well: powers of two, and three, five or seven times one."""
    node = cluster.gpus_per_node
    small = [2**power for power in range(node.bit_length()) if 2**power < node]
    nodes = sorted({count * 2**power for count in (1, 3, 5, 7) for power in range(15)})
    most = min(MAX_GPUS, cluster.gpus * _MOST_GPUS_TIMES)
    return [size for size in small + [node * count for count in nodes] if size <= most]


def fewest_gpus(sizes: Sequence[int], enough: Callable[[int], bool], above: int = 0) -> int | None:
    """Returns the smallest of these ascending sizes that is enough, where `above` was not.

    It doubles the size until one is, and then halves the gap to the last that was not. So where
    more GPUs can be worse, because they do not divide a model, its answer may not be the least.
    """
    while (first := bisect_right(sizes, above)) < len(sizes):
        doubled = max(first, min(bisect_left(sizes, 2 * above), len(sizes) - 1))
        if enough(above := sizes[doubled]):
            return sizes[bisect_left(sizes, True, first, doubled, key=enough)]
    return None
