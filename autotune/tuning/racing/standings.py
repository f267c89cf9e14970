"""Each setting's runs, and the level that they show when noise carries over from run to run.

A run's score is its setting's level plus noise, and the noise is a first-order autoregression over
the order of the runs: an idle machine shows a lag-1 correlation of 0.5 to 0.8. Generalised least
squares then takes a slow spell out of every run that fell in it. For interleaved runs that is worth
nearly twice as many of them, and the errors stay honest where a t-test's do not.
"""

import itertools
import math
import statistics
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Run, Settings, settings_key
from autotune.tuning.racing.race import SAMPLE, WARM_UP, Race

Floats = NDArray[np.float64]
Integers = NDArray[np.int_]

CORRELATIONS = (0.0, 0.2, 0.4, 0.55, 0.7, 0.85)
LEAST_NOISE = 1e-9  # for a metric that repeats exactly
# A run is a stall, and left out, this far from its setting's usual score: in robust standard
# deviations, and as a score, since a handful of runs can agree closely by luck.
STALL_DEVIATIONS, STALL_SCORE = 4.5, 0.3
STAND_INS = 3  # samples that compete in a group whose race has not begun
FARTHEST = 1e4  # a score beyond this, such as a penalty of 1e308, would drown the others' digits
FAR = math.log(1.8)  # settings this far behind, oversubscribed ones above all, have another noise
# Other processes' load is judged in runs that last this long and keep a CPU this busy.
JUDGED_SECONDS, JUDGED_CPU_SHARE = 0.05, 0.1
QUIET_RUNS = 3  # in a row, whose load is the machine's usual one
MOST_REPEATS = 3  # of one setting's disturbed runs


@dataclass(frozen=True)
class Estimates:
    levels: Floats
    covariance: Floats
    noise: float  # standard deviation of one run's score
    freedom: int  # degrees of freedom behind `noise`

    def errors_against(self, index: int) -> Floats:
        """The standard error of each level's difference from that of `index`."""
        variances = np.diag(self.covariance)
        squares = variances + variances[index] - 2 * self.covariance[index]
        return np.sqrt(np.maximum(squares, LEAST_NOISE**2))


def finite(value: float) -> float:
    return min(max(value, -sys.float_info.max), sys.float_info.max)


def median(values: Sequence[float]) -> float:
    """Unlike that of `statistics`, it does not overflow."""
    low, high = statistics.median_low(values), statistics.median_high(values)
    return low if low == high else low / 2 + high / 2


def estimate(which: Integers, times: Integers, scores: Floats) -> Estimates:
    """Levels of settings 0 to `which.max()`, each of which has a run. `times` is increasing.

    The correlation is not known, so the fits are averaged over it by their restricted likelihood.
    """
    count = int(which.max()) + 1
    freedom = len(scores) - count
    design = np.eye(count)[which]
    gaps = np.diff(times)
    levels, covariances, variances, likelihoods = [], [], [], []
    for correlation in CORRELATIONS if freedom > 1 else (0.0,):
        carried = correlation**gaps
        fresh = np.sqrt(1 - carried**2)
        table = np.column_stack([design, scores])
        table[1:] = (table[1:] - carried[:, None] * table[:-1]) / fresh[:, None]
        x, y = table[:, :-1], table[:, -1]
        information = x.T @ x
        inverse = np.linalg.inv(information)
        level = inverse @ (x.T @ y)
        variance = max(float(np.sum((y - x @ level) ** 2)) / max(freedom, 1), LEAST_NOISE**2)
        levels.append(level)
        covariances.append(variance * inverse)
        variances.append(variance)
        likelihoods.append(
            -np.log(fresh).sum()
            - np.linalg.slogdet(information)[1] / 2
            - freedom * np.log(variance) / 2
        )
    weights = np.exp(np.array(likelihoods) - max(likelihoods))
    weights /= weights.sum()
    mean = weights @ np.array(levels)
    spread = np.array(levels) - mean
    covariance = np.tensordot(weights, np.array(covariances), 1) + (weights * spread.T) @ spread
    return Estimates(mean, covariance, float(np.sqrt(weights @ variances)), freedom)


def steady(samples: Sequence[Sequence[float]]) -> list[NDArray[np.bool_]]:
    """For each setting's scores, which are not stalls. At least one of each is kept."""
    steps = np.abs(np.concatenate([np.diff(scores) for scores in samples]))
    # The median distance between two normal draws is 0.954 standard deviations.
    deviation = float(np.median(steps)) / 0.954 if len(steps) >= 3 else np.inf
    limit = max(STALL_DEVIATIONS * deviation, STALL_SCORE)
    # Of two middle scores the better one is the usual: a disturbance only ever slows a run.
    return [np.abs(np.array(s) - sorted(s)[len(s) // 2]) <= limit for s in samples]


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
    disturbed: int = 0  # runs beside a passing load. They count only if it has no others

    @property
    def raced_runs(self) -> int:
        """Without the disturbed runs that are to be made again."""
        return self.started - self.sampled - min(self.disturbed, MOST_REPEATS)

    @property
    def failed(self) -> bool:
        """A crash is forgiven in a setting that mostly works. A broken guard never is."""
        rejected = any(failure.status is Status.REJECTED for failure in self.failures)
        return rejected or len(self.failures) >= max(len(self.values), 1)

    @property
    def measured(self) -> bool:
        return not self.failed and len(self.values) > self.cut_off


def disturbed_runs(runs: Sequence[Run], cpus: int) -> set[int]:
    """Returns the numbers of the runs during which other processes took far more CPU than usual.

    A load that has met most of the runs and is still there is the usual one, and disturbs none.
    """
    judged = []  # the number, the CPUs that others used, and the error of that figure
    for run in runs:
        figures = run.outcome.figures if run.outcome else {}
        wall = figures["wall_seconds"] if "others_cpu_seconds" in figures else 0
        if wall >= JUDGED_SECONDS and figures["cpu_seconds"] >= JUDGED_CPU_SHARE * wall:
            ticks = 0.02 * math.sqrt(cpus)  # each CPU's time is counted in ticks of 10 ms
            judged.append((run, max(figures["others_cpu_seconds"] / wall, 0), ticks / wall))
    loads = [load for _, load, _ in judged]
    windows = (loads[end - QUIET_RUNS : end] for end in range(QUIET_RUNS, len(loads) + 1))
    # A steady load gets up to twice the CPU beside one thread of ours as beside many.
    limit = 2 * min(map(max, windows), default=math.inf) + max(0.4, 0.1 * cpus)
    above = [load - error > limit for _, load, error in judged]
    if all(above[-QUIET_RUNS:]) and sum(above) > len(above) / 2:
        return set()
    found = (run for run, _, _ in itertools.compress(judged, above))
    return {run.number for run in found if run.purpose not in (WARM_UP, SAMPLE)}


def entrants_of(runs: Sequence[Run], disturbed: Collection[int]) -> dict[str, Entrant]:
    entrants: dict[str, Entrant] = {}
    has_quiet_run = {
        run.key
        for run in runs
        if run.outcome and run.outcome.value is not None
        if run.purpose != WARM_UP and run.number not in disturbed
    }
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
            entrant.disturbed += run.number in disturbed
            if run.number in disturbed and run.key in has_quiet_run:
                continue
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
        self.disturbed = disturbed_runs(runs, race.cpus)
        self.entrants = entrants_of(runs, self.disturbed)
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
