"""How few GPUs would hold a stream of requests."""

from math import ceil

from autotune.jobs.planning.clusters import fewest_gpus as fewest
from autotune.jobs.serving.layout import gpus_for, uses_host
from autotune.jobs.serving.planner import Option, Planner, best
from autotune.jobs.serving.space import Space, shardings
from autotune.specs.hardware.cluster import MAX_GPUS
from autotune.specs.settings.serving import Sharding

LARGEST_REPLICA = 64  # GPUs, for a plan that needs more of them than there are


def fewest_gpus(
    planner: Planner, space: Space, concurrency: int | None
) -> tuple[int, Option] | None:
    """Returns the smallest cluster of these GPUs on which a layout can win, and that layout."""
    job, found = planner.job, list[tuple[int, Option]]()
    sizes = (job.cluster.gpus, LARGEST_REPLICA)
    candidates = dict.fromkeys(each for gpus in sizes for each in shardings(job, space, gpus)[0])
    for sharding in sorted(candidates, key=lambda each: (each.gpus, each[:4])):
        if any(gpus < sharding.gpus for gpus, _ in found):
            break
        if option := _fewest_replicas(planner, space, sharding, concurrency):
            found.append((gpus_for(job.cluster, sharding.gpus, option.layout.replicas), option))
    found = [plan for plan in found if plan[0] <= MAX_GPUS]
    return min(found, key=lambda plan: (plan[0], -plan[1].value), default=None)


def _fewest_replicas(
    planner: Planner, space: Space, sharding: Sharding, concurrency: int | None
) -> Option | None:
    def with_replicas(count: int) -> Option:
        return best(planner.batches(sharding, count, concurrency, space))

    one = with_replicas(1)
    if one.can_win or not one.prediction.fits or uses_host(planner.job, sharding):
        return one if one.can_win else None
    count: int | None = ceil((planner.rate or 1) / one.prediction.requests_per_second)
    if concurrency:  # more replicas then mean smaller batches, so the gain is less than linear
        count = fewest(range(1, concurrency + 1), lambda each: with_replicas(each).can_win)
    return option if count and (option := with_replicas(count)).can_win else None
