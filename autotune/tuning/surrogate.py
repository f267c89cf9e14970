"""What the trials so far say about the candidates that have not run.

Each surrogate starts from the prediction and is a Gaussian process over its error, in which
candidates that share settings share errors. The spreads below were chosen on replays of published
sweeps (benchmarks/search_replay.py).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtr

from autotune.tuning.problem import WHAT_IF_FACTORS, Alternative, Candidate

Array = NDArray[np.float64]

# Speed, in logarithms. The prediction may be off as a whole, in the size of one cause, in the
# rate of a link, and in ways that follow the settings, by a little or by a lot.
_CAUSE_SPREAD = 0.8
_RATE_SPREAD = 1.2
# Spreads of the whole and by settings, with their probability: a prediction that is far off as a
# whole is seldom right about the order.
_SPREADS = ((0.2, 0.025, 0.25), (0.4, 0.1, 0.43), (1.0, 0.33, 0.27), (2.0, 1.0, 0.05))
_OWN_SHARE = 0.15  # of that last variance belongs to one candidate alone
_RUN_NOISE = 0.01
_DISTURBANCE = 0.8
_DISTURBED_ODDS = 0.1
_MOST_DISTURBED = 2
_DISTRUSTING_SHARE = 0.08
_GUESSES = 1024
_GUESSES_KEPT = 384

# Memory, in logarithms of the share of the limit.
_MEMORY_OFFSET_SPREAD = 0.12
_MEMORY_SETTINGS_SPREAD = 0.12
_MEMORY_OWN_SPREAD = 0.04
_MEMORY_READING_NOISE = 0.08  # what a trial reports is seldom all that the device holds

# Other failures, on a probit scale: about one setting in ten fails, and its neighbours with it.
_FAILURE_MEAN = -1.6
_FAILURE_OWN_SPREAD = 0.6


class Similarity:
    """How alike two candidates are, from 0 to 1."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        names = dict.fromkeys(name for candidate in candidates for name in candidate.settings)
        columns = ([candidate.settings.get(name) for candidate in candidates] for name in names)
        varying = [axis for axis in map(_axis, columns) if np.ptp(axis) > 0]
        self._points = np.stack(varying or [np.zeros(len(candidates))], axis=1)

    def to(self, index: int) -> Array:
        """Half from each setting by itself, and half from all of them together."""
        by_setting = np.exp(-np.abs(self._points - self._points[index]) / 2)
        return (by_setting.mean(axis=1) + np.sqrt(by_setting.prod(axis=1))) / 2


def _axis(values: list[Any]) -> Array:
    """Sizes lie apart by their doublings. Other values are all equally far from each other."""
    if all(type(value) in (int, float) and value > 0 for value in values):
        return np.log2(values)
    codes: dict[str, int] = {}
    return np.array([8.0 * codes.setdefault(str(value), len(codes)) for value in values])


class SpeedSurrogate:
    """Over the logarithm of each candidate's cost, where lower is better.

    It is a weighted set of hypotheses. Each is a guess at how far off every cause and rate is,
    and at which alternatives hold, with a Gaussian process over what the guess leaves unexplained.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        cost_of: Callable[[float], float],
        similarity: Similarity,
        seed: int,
    ) -> None:
        random = np.random.default_rng(seed)
        self.predicted = np.array([cost_of(candidate.value) for candidate in candidates])
        times = _time_with_other_causes(candidates, random)
        together = random.normal(size=_GUESSES)  # links tend to be misstated alike
        for rate in sorted({rate for candidate in candidates for rate in candidate.what_ifs}):
            errors = _RATE_SPREAD * (together + random.normal(size=_GUESSES)) / np.sqrt(2)
            costs = [[cost_of(value) for value in each.what_ifs[rate]] for each in candidates]
            times += _interpolation(errors) @ np.expm1(np.array(costs).T - self.predicted)
        gaps = self.predicted + np.log(times.clip(0.1)) - self.predicted.min()
        odds, changes = _alternatives(candidates, lambda each: cost_of(each.value))
        gaps += _drawn(odds, random) @ changes
        # In a few guesses the predicted differences are overstated, or not there at all.
        trust = (random.uniform(size=(_GUESSES, 1)) / _DISTRUSTING_SHARE).clip(max=1)
        self._guesses = self.predicted.min() + trust * gaps
        self._similarity = similarity

    def chance_below(
        self, bounds: Array, indices: Sequence[int], costs: Array, noise: Array
    ) -> Array:
        """For each candidate, the chance that its cost is under its bound, given those measured."""
        parts = self._posterior(indices, costs, noise)
        return (
            sum(ndtr((bounds - means) / spreads).sum(axis=0) for means, spreads in parts)
            / _GUESSES_KEPT
        )

    def expected(self, indices: Sequence[int], costs: Array, noise: Array) -> Array:
        """Returns each candidate's likeliest cost, given those measured."""
        if not indices:
            return self.predicted
        return np.median(
            np.vstack([means for means, _ in self._posterior(indices, costs, noise)]), axis=0
        )

    def _posterior(
        self, indices: Sequence[int], costs: Array, noise: Array
    ) -> list[tuple[Array, Array]]:
        """Returns equally likely costs, a row for each kept guess, with their standard deviations."""
        shared = np.stack([self._similarity.to(index) for index in indices]) * (1 - _OWN_SHARE)
        shared[np.arange(len(indices)), indices] += _OWN_SHARE
        residuals = costs - self._guesses[:, indices]
        # Something else may have slowed a run down: a bad node, or a neighbour on the network.
        slowest_first = np.argsort(self.predicted[indices] - costs)
        evidence, processes = [], []
        for (offset, spread, odds), disturbed in product(
            _SPREADS, range(min(len(indices), _MOST_DISTURBED + 1))
        ):
            variance = _RUN_NOISE**2 + noise**2
            variance[slowest_first[:disturbed]] += _DISTURBANCE**2
            across = offset**2 + spread**2 * shared
            among = across[:, indices] + np.diag(variance)
            inverse = np.linalg.inv(among)
            misfit = ((residuals @ inverse) * residuals).sum(axis=1)
            prior = np.log(odds * _DISTURBED_ODDS**disturbed)
            evidence.append(prior - (misfit + np.linalg.slogdet(among)[1]) / 2)
            gains = inverse @ across
            left = offset**2 + spread**2 - (gains * across).sum(axis=0)
            processes.append((gains, np.sqrt(left.clip(1e-8))))
        return [
            (self._guesses[kept] + residuals[kept] @ gains, spreads)
            for (gains, spreads), kept in zip(
                processes, _resampled(np.array(evidence)), strict=True
            )
        ]


def _time_with_other_causes(candidates: Sequence[Candidate], random: np.random.Generator) -> Array:
    """For each guess and candidate, its time as a multiple of the predicted one."""
    causes = sorted({cause for candidate in candidates for cause in candidate.time_shares})
    shares = np.array([[c.time_shares.get(cause, 0.0) for cause in causes] for c in candidates])
    errors = random.normal(0, _CAUSE_SPREAD, (_GUESSES, len(causes)))
    # An error that every cause shares is the offset's, so the largest cause sets the scale.
    if causes:
        errors[:, shares.sum(axis=0).argmax()] = 0
    return 1 + np.expm1(errors) @ shares.T


def _alternatives(
    candidates: Sequence[Candidate], figure: Callable[[Candidate | Alternative], float]
) -> tuple[dict[tuple[str, str], float], Array]:
    """Returns the odds of each alternative, and how it changes a figure of each candidate."""
    odds = {key: each.odds for c in candidates for key, each in c.alternatives.items()}
    changes = [
        [
            figure(c.alternatives[key]) - figure(c) if key in c.alternatives else 0
            for c in candidates
        ]
        for key in odds
    ]
    return odds, np.array(changes).reshape(len(odds), len(candidates))


def _chances(odds: Mapping[tuple[str, str], float]) -> Array:
    totals: dict[str, float] = defaultdict(float)
    for (assumption, _), each in odds.items():
        totals[assumption] += each
    return np.array([each / (1 + totals[assumption]) for (assumption, _), each in odds.items()])


def _drawn(odds: Mapping[tuple[str, str], float], random: np.random.Generator) -> Array:
    """For each guess, which alternatives hold: at most one of each assumption."""
    chances, holds = _chances(odds), np.zeros((_GUESSES, len(odds)))
    for assumption in dict.fromkeys(name for name, _ in odds):
        own = [column for column, (name, _) in enumerate(odds) if name == assumption]
        picks = np.searchsorted(chances[own].cumsum(), random.uniform(size=_GUESSES))
        holds[:, own] = np.equal.outer(picks, range(len(own)))
    return holds


def _interpolation(errors: Array) -> Array:
    """Weights over WHAT_IF_FACTORS for rates that are off by these logarithms.

    A transfer's time is linear in the inverse of its rate, and is unchanged at a factor of 1.
    """
    slowness = 1 / np.array([*WHAT_IF_FACTORS, 1])
    order = slowness.argsort()
    units = np.eye(len(slowness))[:-1, order]
    return np.stack([np.interp(np.exp(errors), slowness[order], unit) for unit in units], axis=1)


def _resampled(evidence: Array) -> list[NDArray[np.intp]]:
    """For each row, the columns that an evenly spaced draw by weight lands on."""
    total = np.cumsum(np.exp(evidence - evidence.max()))
    picks = np.searchsorted(total, (np.arange(_GUESSES_KEPT) + 0.5) * total[-1] / _GUESSES_KEPT)
    rows, columns = np.unravel_index(picks, evidence.shape)
    return [columns[rows == row] for row in range(len(evidence))]


class _Threshold:
    """A hidden level for each candidate, which does not run if its level is above zero.

    Each row of `patterns` is one standard deviation of an error that has a known shape.
    """

    def __init__(
        self,
        means: Array,
        similarity: Similarity,
        *,
        offset: float,
        settings: float,
        own: float,
        patterns: Iterable[Array] = (),
    ) -> None:
        self._means = means.copy()
        self._similarity = similarity
        self._offset, self._settings = offset**2, settings**2
        self._variances = np.full(len(means), offset**2 + settings**2 + own**2)
        self._updates: list[tuple[Array, float]] = [(pattern, -1.0) for pattern in patterns]
        self._variances += sum(pattern**2 for pattern, _ in self._updates)

    def margins(self) -> Array:
        """How many standard deviations each level is below zero."""
        return -self._means / np.sqrt(self._variances)

    def observe_level(self, index: int, level: float, noise: float) -> None:
        variance = self._variances[index] + noise**2
        self._update(index, (level - self._means[index]) / variance, 1 / variance)

    def observe_side(self, index: int, *, above: bool, explained: float = 0.0) -> None:
        """`explained` is the chance that something else would have caused what was seen.

        The update matches the posterior's first two moments (assumed-density filtering).
        """
        sign, spread = (1 if above else -1), np.sqrt(self._variances[index])
        z = sign * self._means[index] / spread
        floor = explained / max(1 - explained, 1e-9)
        log_evidence = np.logaddexp(log_ndtr(z), np.log(max(floor, 1e-300)))
        ratio = np.exp(-(z**2) / 2 - log_evidence) / np.sqrt(2 * np.pi)
        self._update(index, sign * ratio / spread, max(ratio * (ratio + z), 0) / spread**2)

    def _update(self, index: int, slope: float, curvature: float) -> None:
        covariances = self._offset + self._settings * self._similarity.to(index)
        for earlier, weight in self._updates:
            covariances -= weight * earlier[index] * earlier
        self._means += slope * covariances
        self._variances = (self._variances - curvature * covariances**2).clip(1e-6)
        self._updates.append((covariances, curvature))


class FeasibilitySurrogate:
    """Over whether each candidate runs: it may be out of memory, or fail for another reason."""

    def __init__(self, candidates: Sequence[Candidate], similarity: Similarity) -> None:
        def level(each: Candidate | Alternative) -> float:
            return math.log(max(each.memory_share, 0.01))

        odds, changes = _alternatives(candidates, level)
        chances = _chances(odds)
        self._memory = _Threshold(
            np.array([level(candidate) for candidate in candidates]),
            similarity,
            offset=_MEMORY_OFFSET_SPREAD,
            settings=_MEMORY_SETTINGS_SPREAD,
            own=_MEMORY_OWN_SPREAD,
            patterns=np.sqrt(chances * (1 - chances))[:, None] * changes,
        )
        self._failure = _Threshold(
            np.full(len(candidates), _FAILURE_MEAN),
            similarity,
            offset=0.0,
            settings=1.0,
            own=_FAILURE_OWN_SPREAD,
        )

    def ran(self, index: int, memory_share: float | None) -> None:
        if memory_share:
            self._memory.observe_level(index, np.log(memory_share), _MEMORY_READING_NOISE)
        self._memory.observe_side(index, above=False)
        self._failure.observe_side(index, above=False)

    def ran_out_of_memory(self, index: int) -> None:
        self._memory.observe_side(index, above=True)

    def failed(self, index: int) -> None:
        """Many a failure is an OOM that did not say so."""
        too_big = ndtr(-self._memory.margins()[index])
        broken = ndtr(-self._failure.margins()[index])
        self._memory.observe_side(index, above=True, explained=broken)
        self._failure.observe_side(index, above=True, explained=too_big)

    def chances(self) -> Array:
        return ndtr(self._memory.margins()) * ndtr(self._failure.margins())
