"""Each setting's runs, and the level that they show."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Run, Settings, settings_key
from autotune.tuning.racing.estimates import Estimates, estimate, median, steady
from autotune.tuning.racing.race import SAMPLE, WARM_UP, Race

STAND_INS = 3  # samples that compete in a group whose race has not begun
FARTHEST = 1e4  # a score beyond this, such as a penalty of 1e308, would drown the others' digits
FAR = math.log(1.8)  # settings this far behind, oversubscribed ones above all, have another noise


@dataclass(eq=False)
class Entrant:
    """One setting and its runs."""

    settings: Settings
    started: int = 0  # warm-ups aside
    running: int = 0
    sampled: bool = False
    raced: bool = False  # as against only sampled
    times: list[int] = field(default_factory=list)  # places in the order of all runs
    values: list[float] = field(default_factory=list)  # for a run cut off, the best it could be
    cut_off: int = 0  # how many of those were
    stopped: str = ""  # why the last run that was cut off was
    failures: list[Outcome] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        """A crash is forgiven in a setting that mostly works. A broken guard never is."""
        rejected = any(failure.status is Status.REJECTED for failure in self.failures)
        return rejected or len(self.failures) >= max(len(self.values), 1)

    @property
    def measured(self) -> bool:
        return not self.failed and len(self.values) > self.cut_off


def entrants_of(runs: Sequence[Run]) -> dict[str, Entrant]:
    entrants: dict[str, Entrant] = {}
    for time, run in enumerate(runs):
        entrant = entrants.get(run.key) or entrants.setdefault(run.key, Entrant(run.settings))
        outcome, counts = run.outcome, run.purpose != WARM_UP
        entrant.sampled |= run.purpose == SAMPLE
        entrant.raced |= counts and run.purpose != SAMPLE
        if outcome is None:
            entrant.started += counts
            entrant.running += counts
        elif outcome.status not in (Status.OK, Status.SLOW):
            entrant.started += counts
            entrant.failures.append(outcome)
        elif counts:
            entrant.started += 1
            entrant.stopped = outcome.reason or entrant.stopped
            if outcome.value is not None:
                entrant.times.append(time)
                entrant.values.append(outcome.value)
                entrant.cut_off += outcome.status is Status.SLOW
    for entrant in entrants.values():
        # A sample earned its place partly by luck, so it counts only until there are fresh runs.
        if entrant.sampled and len(entrant.values) > 2 and not entrant.cut_off:
            del entrant.times[0], entrant.values[0]
    return entrants


class Standings:
    """Scores are log metrics, higher being better, so that a difference of 0.02 is 2%."""

    def __init__(self, race: Race, runs: Sequence[Run]) -> None:
        self.race = race
        self.entrants = entrants_of(runs)
        stand_ins = self._stand_ins()
        self.measured = [
            entrant
            for entrant in self.entrants.values()
            if entrant.measured and (entrant.raced or entrant in stand_ins)
        ]
        self._index = {entrant: index for index, entrant in enumerate(self.measured)}
        self.logarithmic = all(min(entrant.values) > 0 for entrant in self.measured)

    def _stand_ins(self) -> list[Entrant]:
        """The best samples of each group in which fewer than two have been run again."""
        sampled: dict[str, list[Entrant]] = {}
        for entrant in self.entrants.values():
            if entrant.sampled and entrant.measured:
                sampled.setdefault(self.race.group(entrant.settings), []).append(entrant)
        return [
            entrant
            for group in sampled.values()
            if sum(len(entrant.values) > 1 for entrant in group) < 2
            for entrant in sorted(group, key=lambda e: -self.race.sign * e.values[0])[:STAND_INS]
        ]

    def of(self, settings: Settings) -> Entrant:
        return self.entrants.get(settings_key(settings)) or Entrant(settings)

    @cached_property
    def unit(self) -> float:
        """Where a metric reaches zero it has no logarithm: scores are shares of the best one."""
        medians = [median(entrant.values) for entrant in self.measured]
        best = max(medians, key=lambda each: self.race.sign * each)
        return abs(best) or min((abs(each) for each in medians if each), default=1.0)

    def scores(self, entrant: Entrant) -> list[float]:
        if self.logarithmic:
            return [self.race.sign * math.log(value) for value in entrant.values]
        shares = (self.race.sign * value / self.unit for value in entrant.values)
        return [min(max(share, -FARTHEST), FARTHEST) for share in shares]

    @cached_property
    def groups(self) -> dict[str, list[Entrant]]:
        groups: dict[str, list[Entrant]] = {}
        for entrant in self.measured:
            if self.race.default_may_win or not self.race.is_default(entrant.settings):
                groups.setdefault(self.race.group(entrant.settings), []).append(entrant)
        return groups

    @cached_property
    def _steady_runs(self) -> dict[Entrant, list[tuple[int, float]]]:
        scores = [self.scores(entrant) for entrant in self.measured]
        masks = steady(scores) if self.logarithmic else [np.ones(len(s), bool) for s in scores]
        return {
            entrant: list(itertools.compress(zip(entrant.times, own, strict=True), mask))
            for entrant, own, mask in zip(self.measured, scores, masks, strict=True)
        }

    def steady_runs(self, entrant: Entrant) -> int:
        return len(self._steady_runs[entrant])

    def _fit(self, entrants: Sequence[Entrant]) -> Estimates:
        rows = sorted(
            (time, index, score)
            for index, entrant in enumerate(entrants)
            for time, score in self._steady_runs[entrant]
        )
        times, which, scores = map(np.array, zip(*rows, strict=True))
        return estimate(which, times, scores)

    @cached_property
    def estimates(self) -> Estimates:
        means = {e: statistics.fmean(s for _, s in runs) for e, runs in self._steady_runs.items()}
        leads = {name: max(map(means.__getitem__, group)) for name, group in self.groups.items()}
        near = [
            e for e in means if leads.get(self.race.group(e.settings), -math.inf) - means[e] < FAR
        ]
        if not self.logarithmic or sum(self.steady_runs(entrant) - 1 for entrant in near) < 3:
            return self._fit(self.measured)
        fit, places = self._fit(near), self.places(near)
        levels = np.array([means[entrant] for entrant in self.measured])
        covariance = np.diag([fit.noise**2 / self.steady_runs(e) for e in self.measured])
        levels[places] = fit.levels
        covariance[np.ix_(places, places)] = fit.covariance
        return Estimates(levels, covariance, fit.noise, fit.freedom)

    def places(self, entrants: Iterable[Entrant]) -> list[int]:
        return [self._index[entrant] for entrant in entrants]

    def level(self, entrant: Entrant) -> float:
        return float(self.estimates.levels[self._index[entrant]])

    def margin(self, confidence: float) -> float:
        """In standard errors. Nothing is certain until some setting has been repeated."""
        freedom = self.estimates.freedom
        return float(stdtrit(freedom, confidence)) if freedom else math.inf
