"""What is raced, and by which rules: a list of settings, or a grid of knobs with constraints."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autotune.specs.settings.criteria import TOLERANCE
from autotune.tuning.problem import Direction, Settings

Box = Mapping[str, Sequence[Any]]  # some values of each knob, in all their combinations

MOST_LISTED = 20_000
MOST_CHECKED = 2**22  # settings gone through one by one, where few are allowed
MOST_SPLITS = 2**14
MOST_DRAWS = 100_000
_PROBES, _ENOUGH_HITS = 400, 8  # random settings, and how many must be allowed for draws to serve
WARM_UP, SAMPLE, ROUND, CONFIRM = "warm-up", "sample", "round", "confirm"  # a run's purposes


@dataclass(frozen=True)
class Grid:
    knobs: Box
    allows: Callable[[Settings], bool] = lambda settings: True
    # The knobs on which it still depends whether a setting in the box is allowed, as far as bounds
    # can tell. None if no setting in it is.
    undecided: Callable[[Box], Sequence[str] | None] = lambda box: ()

    def pinned(self, name: str, value: Any) -> "Grid":
        return replace(self, knobs={**self.knobs, name: [value]})

    @cached_property
    def listed(self) -> list[Settings] | None:
        """The allowed settings, or None where there are too many to go through."""
        boxes = [self.knobs] if _size(self.knobs) <= MOST_LISTED else self._cover
        size = sum(map(_size, boxes))
        if size > MOST_LISTED and (size > MOST_CHECKED or self._mostly_allowed(boxes)):
            return None
        every = (
            dict(zip(box, values, strict=True))
            for box in boxes
            for values in itertools.product(*box.values())
        )
        allowed = list(itertools.islice(filter(self.allows, every), MOST_LISTED + 1))
        return allowed if len(allowed) <= MOST_LISTED else None

    def shuffled(self, rng: random.Random, draws: int = MOST_DRAWS) -> Iterator[Settings]:
        """Allowed settings in random order. Those of a grid too large to list may repeat."""
        if self.listed is not None:
            return iter(rng.sample(self.listed, min(len(self.listed), draws)))
        return filter(self.allows, _drawn(self._cover, rng, draws))

    @cached_property
    def _cover(self) -> list[Box]:
        """Boxes that hold every allowed setting, and few enough others to list or draw from.

        The largest box is halved again and again, and a half is dropped if bounds rule it out.
        """
        settled: list[Box] = []
        waiting: list[tuple[int, int, Box, str]] = []
        order = itertools.count()

        def add(box: Box) -> None:
            if (names := self.undecided(box)) is None:
                return
            widest = max(names, key=lambda name: len(box[name]), default=None)
            if widest is None or len(box[widest]) == 1:
                settled.append(box)
            else:
                heapq.heappush(waiting, (-_size(box), next(order), box, widest))

        def cover() -> list[Box]:
            return settled + [box for _, _, box, _ in waiting]

        add({name: ordered(values) for name, values in self.knobs.items()})
        for splits in range(MOST_SPLITS):
            if not waiting or (splits.bit_count() == 1 and self._mostly_allowed(cover())):
                break
            _, _, box, name = heapq.heappop(waiting)
            half = len(box[name]) // 2
            add({**box, name: box[name][:half]})
            add({**box, name: box[name][half:]})
        return cover()

    def _mostly_allowed(self, boxes: Sequence[Box]) -> bool:
        """Whether random draws find allowed settings, and these are too many to list."""
        hits = sum(map(self.allows, _drawn(boxes, random.Random(0), _PROBES)))
        return hits >= _ENOUGH_HITS and hits * sum(map(_size, boxes)) > MOST_LISTED * _PROBES


def is_numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def ordered(values: Sequence[Any]) -> list[Any]:
    return sorted(values) if is_numeric(values) else list(values)


def _size(box: Box) -> int:
    return math.prod(map(len, box.values()))


def _drawn(boxes: Sequence[Box], rng: random.Random, count: int) -> Iterator[Settings]:
    ends = list(itertools.accumulate(map(_size, boxes)))
    for _ in range(count):
        (box,) = rng.choices(boxes, cum_weights=ends)
        yield {name: rng.choice(values) for name, values in box.items()}


@dataclass(frozen=True, kw_only=True)
class Race:
    direction: Direction
    entrants: Sequence[Settings] | Grid  # a grid too large to race is sampled first
    default: Settings | None = None  # the winner is confirmed against it, on fresh runs
    default_may_win: bool = True  # not where the user has narrowed the settings to others
    # Run first and not counted: one for each thing that has to be loaded, such as a build.
    warm_ups: Sequence[Settings] = ()
    # A setting for each of whose values a winner is wanted, such as the batch size.
    by: str | None = None
    # Where the groups' metrics cannot be compared, the value of `by` whose winner is the answer.
    headline: str | None = None
    # Settings shown to be this close are equal, and the cheapest of them wins.
    tolerance: float = TOLERANCE
    cost: Callable[[Settings], float] = lambda settings: 0
    # Settings that are a bother to apply, and so win only when shown to be better.
    must_prove: Callable[[Settings], bool] = lambda settings: False
    # Further entrants near a leader, given those that have been tried.
    refine: Callable[[Settings, Sequence[Settings]], Sequence[Settings]] = lambda leader, tried: ()
    cpus: int = 1  # of the machine, against which other processes' load is judged

    @property
    def sign(self) -> int:
        return 1 if self.direction == "maximize" else -1

    def group(self, settings: Settings) -> str:
        return "" if self.by is None else str(settings[self.by])

    def is_default(self, settings: Settings) -> bool:
        return settings == self.default_for(settings)

    def default_for(self, settings: Settings) -> Settings | None:
        """The default of the group that `settings` is in."""
        if self.default is None or self.by is None:
            return self.default
        return self.default | {self.by: settings[self.by]}
