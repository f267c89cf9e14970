"""Every combination of some knobs' values, less those that a constraint forbids."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.tuning.problem import Settings

MOST_LISTED = 20_000


@dataclass(frozen=True)
class Grid:
    knobs: Mapping[str, Sequence[Any]]
    allows: Callable[[Settings], bool] = lambda settings: True

    @cached_property
    def listed(self) -> list[Settings] | None:
        """The allowed settings, or None where there are too many to go through."""
        if math.prod(map(len, self.knobs.values())) > MOST_LISTED:
            return None
        combinations = itertools.product(*self.knobs.values())
        every = (dict(zip(self.knobs, values, strict=True)) for values in combinations)
        return list(filter(self.allows, every))

    def shuffled(self, rng: random.Random) -> Iterator[Settings]:
        """Allowed settings in random order. Those of a grid too large to list may repeat."""
        if self.listed is not None:
            yield from rng.sample(self.listed, len(self.listed))
            return
        for _ in range(MOST_LISTED):
            settings = {name: rng.choice(values) for name, values in self.knobs.items()}
            if self.allows(settings):
                yield settings
