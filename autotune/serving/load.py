"""Whether a stream of requests is held, and how few GPUs would hold it."""

from bisect import bisect_left
from math import ceil

from autotune.serving.layout import batched, gpus_for
from autotune.serving.planner import Option, Planner, best
from autotune.serving.space import Space, Split, splits

LARGEST_REPLICA = 64  # GPUs, for a plan that needs more of them than there are


def holds(option: Option, request_rate: float) -> bool:
    return not option.refusal and option.prediction.requests_per_second >= request_rate


def at_load(planner: Planner, option: Option, request_rate: float) -> Option:
    """The layout as it runs at that rate: just enough sequences are in flight to keep up."""
    layout = option.layout

    def with_in_flight(count: int) -> Option:
        return planner.option(
            batched(layout.tp, layout.pp, layout.replicas, layout.max_batch, count)
        )

    def keeps_up(count: int) -> bool:
        return with_in_flight(count).prediction.requests_per_second >= request_rate

    return with_in_flight(1 + bisect_left(range(1, layout.concurrency), True, key=keeps_up))


def fewest_gpus(
    planner: Planner, space: Space, concurrency: int | None, request_rate: float
) -> tuple[int, Option] | None:
    """The smallest cluster of these GPUs that holds the rate within the limits, and its layout."""
    job = planner.job
    plans = []
    for split in {
        *splits(job, space, job.cluster.gpus)[0],
        *splits(job, space, LARGEST_REPLICA)[0],
    }:
        if option := _fewest_replicas(planner, space, split, concurrency, request_rate):
            layout = option.layout
            plans.append((gpus_for(job.cluster, layout.replica_gpus, layout.replicas), option))
    return min(plans, key=lambda plan: (plan[0], -plan[1].value), default=None)


def _fewest_replicas(
    planner: Planner, space: Space, split: Split, concurrency: int | None, request_rate: float
) -> Option | None:
    def with_replicas(count: int) -> Option:
        return best(planner.batches(split, count, concurrency, space))

    if concurrency:  # more replicas then mean smaller batches, so the gain is less than linear
        counts = range(1, concurrency)
        count = 1 + bisect_left(counts, True, key=lambda n: holds(with_replicas(n), request_rate))
    else:
        count = ceil(request_rate / with_replicas(1).prediction.requests_per_second)
    option = with_replicas(max(1, count))
    return option if holds(option, request_rate * (1 - 1e-9)) else None
