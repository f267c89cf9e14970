"""Whether fresh runs of one setting are really worse than its stored ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from autotune.tuning.racing.estimates import finite, median

# Runs made one after another share their noise, so each counts for less: (1 + r) / (1 - r) at the
# lag-1 correlation of 0.55 that an idle machine shows. No interleaving can help across two days.
CONSECUTIVE_RUNS_AS_ONE = 3.4
CONFIDENCE = 0.975


@dataclass(frozen=True, kw_only=True)
class Change:
    stored: float  # the medians
    fresh: float
    loss: float  # as a share of the stored one; negative for a gain
    margin: float | None  # half the width of the loss's 95% interval; None without a repeat

    def is_regression(self, tolerance: float) -> bool:
        """The loss is over the tolerance, and over half of it at the least."""
        if self.margin is None:
            return False
        return self.loss > tolerance and self.loss - self.margin > tolerance / 2

    def is_settled(self, tolerance: float) -> bool:
        """Whether more runs are unlikely to change the verdict."""
        if self.margin is None:
            return False
        return self.loss - self.margin > tolerance or self.loss + self.margin / 2 < tolerance


def change(stored: Sequence[float], fresh: Sequence[float], sign: int) -> Change:
    """`sign` is 1 where more is better, and else -1."""
    before, now = median(stored), median(fresh)
    unit = abs(before) or abs(now) or 1.0
    freedom = len(stored) + len(fresh) - 2
    margin = None
    if freedom:
        squares = sum(_squares([finite(v / unit) for v in values]) for values in (stored, fresh))
        runs = 1 / len(stored) + min(CONSECUTIVE_RUNS_AS_ONE / len(fresh), 1)
        margin = finite(float(stdtrit(freedom, CONFIDENCE)) * math.sqrt(squares / freedom * runs))
    loss = finite(sign * (before / unit - now / unit))
    return Change(stored=before, fresh=now, loss=loss, margin=margin)


def _squares(values: Sequence[float]) -> float:
    """The sum of squared deviations, with a stall counted as no more than a wide one."""
    middle = median(values)
    distances = [abs(value - middle) for value in values]
    limit = 4.5 * median(distances) if len(values) > 3 else math.inf
    return sum(min(distance, limit, 1e100) ** 2 for distance in distances)
