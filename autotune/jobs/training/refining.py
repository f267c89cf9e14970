"""Try the best layouts again in ways that would multiply the space if all were tried so."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from autotune.frameworks.targets import program
from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.training.option import Option, option_of
from autotune.jobs.training.request import Request
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.stages import balanced_stage_layers

_MOST_BALANCED, _MOST_LIGHTENED = 40, 8
_NEAR_MISS = 1.15  # of the memory: a lighter first stage may make such a layout fit


def with_balanced_stages(request: Request, ranked: Sequence[Option]) -> Iterator[Option]:
    """Yields the best pipelines with their layers shared out by cost, where that is better."""
    near = (o for o in ranked if o.layout.pp > 1 and o.prediction.memory_share < _NEAR_MISS)
    fastest = sorted((o for o in near if not o.refusal), key=lambda option: -option.value)
    for option in fastest[:_MOST_BALANCED]:
        job, split = option.job, balanced_stage_layers(option.job, option.layout.pp)
        layout = replace(option.layout, stage_layers=split)
        if layout != option.layout and not refusal(job, layout):
            found = option_of(request, job, layout)
            if found.prediction.fits and (found.merit > option.merit or not option.can_win):
                yield found


def with_fewer_recomputed(request: Request, ranked: Sequence[Option]) -> Iterator[Option]:
    """Yields the best fully recomputed layouts, each with the fewest layers that are safe."""
    full = (o for o in ranked if o.can_win and o.layout.recompute == "full")
    whole = (o for o in full if o.layout.recompute_layers is None and not o.prediction.tight)
    kinds = best_of_each(islice(whole, 20 * _MOST_LIGHTENED), _split_and_batch)
    yield from filter(None, (_fewest_recomputed(request, o) for o in kinds[:_MOST_LIGHTENED]))


def _split_and_batch(option: Option) -> Hashable:
    layout = option.layout
    return option.job, layout.framework, layout.split, layout.pp, layout.micro_batch


def _fewest_recomputed(request: Request, option: Option) -> Option | None:
    job, layout = option.job, option.layout

    def is_safe(count: int) -> bool:
        prediction = option_of(request, job, replace(layout, recompute_layers=count)).prediction
        return prediction.fits and not prediction.tight

    without = option_of(request, job, replace(layout, recompute="none")).prediction
    if without.fits and not without.tight:
        return None
    most = max(map(len, layout.chunk_layers(job.architecture.layers)))
    counts = [n for n in range(1, most) if not refusal(job, replace(layout, recompute_layers=n))]
    if counts and program(job, layout).refusal(job, replace(layout, recompute_layers=counts[0])):
        return None  # the gain is too small to give up a trainer for
    if (index := bisect_left(counts, True, key=is_safe)) == len(counts):
        return None
    return option_of(request, job, replace(layout, recompute_layers=counts[index]))
