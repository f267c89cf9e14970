"""Rank settings by their measured runs, and say which of them cannot be told apart."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Direction, Run, Settings, settings_key

TIE_TOLERANCE = 0.01  # a smaller difference is not worth changing a job for
_STANDARD_ERRORS_APART = 2.0


@dataclass(frozen=True)
class Standing:
    settings: Settings
    outcomes: tuple[Outcome, ...]  # its OK runs

    @property
    def values(self) -> list[float]:
        return [outcome.value for outcome in self.outcomes if outcome.value is not None]

    @property
    def value(self) -> float:
        return statistics.median(self.values)

    @property
    def median_outcome(self) -> Outcome:
        """The run in the middle, for figures that have to come from one run."""
        middle = statistics.median_low(self.values)
        return next(outcome for outcome in self.outcomes if outcome.value == middle)


def standings(runs: Sequence[Run], direction: Direction) -> list[Standing]:
    """Best first. Settings that also ran out of memory come last, as they may do so again."""
    ok: dict[str, list[Run]] = {}
    unsafe = set()
    for run in runs:
        if run.outcome and run.outcome.status is Status.OK:
            ok.setdefault(settings_key(run.settings), []).append(run)
        elif run.outcome and run.outcome.status is Status.OOM:
            unsafe.add(settings_key(run.settings))
    found = [
        Standing(own[0].settings, tuple(run.outcome for run in own if run.outcome))
        for own in ok.values()
    ]
    sign = -1 if direction == "maximize" else 1
    return sorted(found, key=lambda s: (settings_key(s.settings) in unsafe, sign * s.value))


def run_noise(ranked: Sequence[Standing]) -> float:
    """The relative spread of one run's result: between repeats, or else from within runs."""
    repeated = [list(map(math.log, s.values)) for s in ranked if len(s.values) > 1]
    if repeated:
        squares = sum(statistics.variance(logs) * (len(logs) - 1) for logs in repeated)
        return math.sqrt(squares / sum(len(logs) - 1 for logs in repeated))
    errors = [
        statistics.stdev(outcome.samples) / statistics.mean(outcome.samples) / math.sqrt(count)
        for standing in ranked
        for outcome in standing.outcomes
        if (count := len(outcome.samples)) > 1
    ]
    return statistics.median(errors) if errors else 0.0


def close_to(leader: Standing, other: Standing, noise: float, tolerance: float) -> bool:
    error = noise * math.sqrt(1 / len(leader.values) + 1 / len(other.values))
    gap = abs(math.log(leader.value / other.value))
    return gap <= max(tolerance, _STANDARD_ERRORS_APART * error)


def ties(ranked: Sequence[Standing]) -> list[Standing]:
    """Those that cannot be told from the first."""
    noise = run_noise(ranked)
    return [other for other in ranked[1:] if close_to(ranked[0], other, noise, TIE_TOLERANCE)]
