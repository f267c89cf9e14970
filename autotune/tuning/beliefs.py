"""What the trials so far say about the candidates that have not run.

Each belief starts from the prediction and is a Gaussian process over its error, in which
candidates that share settings share errors. The spreads below were chosen on replays of published
sweeps (benchmarks/search_replay.py).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtr

from autotune.tuning.problem import Candidate

Array = NDArray[np.float64]

# Speed, in logarithms. The prediction may be off as a whole, in the size of one cause (links
# slower than their label), and in ways that follow the settings, by a little or by a lot.
_OFFSET_SPREAD = 0.7
_CAUSE_SPREAD = 0.9
_SETTINGS_SPREADS = (0.02, 0.06, 0.2)
_SETTINGS_SPREAD_ODDS = (0.25, 0.5, 0.25)
_OWN_SHARE = 0.15  # of that last variance belongs to one candidate alone
_RUN_NOISE = 0.01
_DRAWS = 192

# Memory, in logarithms of the share of the limit.
_MEMORY_OFFSET_SPREAD = 0.12
_MEMORY_SETTINGS_SPREAD = 0.12
_MEMORY_OWN_SPREAD = 0.04
_MEMORY_READING_NOISE = 0.08  # what a trial reports is seldom all that the device holds

# Other faults, on a probit scale: about one setting in ten fails, and its neighbours with it.
_FAULT_MEAN = -1.6
_FAULT_OWN_SPREAD = 0.6


class Likeness:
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


class SpeedBelief:
    """Over the logarithm of each candidate's cost, where lower is better."""

    def __init__(
        self, candidates: Sequence[Candidate], costs: Array, likeness: Likeness, seed: int
    ) -> None:
        causes = sorted({cause for candidate in candidates for cause in candidate.time_shares})
        shares = np.array([[c.time_shares.get(cause, 0.0) for cause in causes] for c in candidates])
        draws = np.random.default_rng(seed).normal(0, _CAUSE_SPREAD, (_DRAWS // 2, len(causes)))
        factors = np.exp(np.concatenate([draws, -draws]))
        unexplained = np.clip(1 - shares.sum(axis=1), 0, None)
        # One row for each guess at how far off every cause is. Scaling them by the best
        # candidate's makes the offset the only common error, and the prediction their median.
        scaled = np.log(factors @ shares.T + unexplained)
        scaled -= scaled[:, [int(costs.argmin())]]
        self._guesses = costs + scaled - np.median(scaled, axis=0)
        self._likeness = likeness

    def chance_below(
        self, bounds: Array, indices: Sequence[int], costs: Array, noise: Array
    ) -> Array:
        """For each candidate, the chance that its cost is under its bound, given those measured."""
        shared = np.stack([self._likeness.to(index) for index in indices]) * (1 - _OWN_SHARE)
        shared[np.arange(len(indices)), indices] += _OWN_SHARE
        residuals = costs - self._guesses[:, indices]
        evidence, chances = [], []
        for spread, odds in zip(_SETTINGS_SPREADS, _SETTINGS_SPREAD_ODDS, strict=True):
            across = _OFFSET_SPREAD**2 + spread**2 * shared
            among = across[:, indices] + np.diag(_RUN_NOISE**2 + noise**2)
            inverse = np.linalg.inv(among)
            means = self._guesses + residuals @ inverse @ across
            variances = _OFFSET_SPREAD**2 + spread**2 - ((inverse @ across) * across).sum(axis=0)
            chances.append(ndtr((bounds - means) / np.sqrt(variances.clip(1e-8))))
            misfit = ((residuals @ inverse) * residuals).sum(axis=1)
            evidence.append(np.log(odds) - (misfit + np.linalg.slogdet(among)[1]) / 2)
        weights = np.exp(np.concatenate(evidence) - np.max(evidence))
        return weights @ np.concatenate(chances) / weights.sum()


class _Threshold:
    """A hidden level for each candidate, which does not run if its level is above zero."""

    def __init__(
        self, means: Array, likeness: Likeness, *, offset: float, settings: float, own: float
    ) -> None:
        self._means = means.copy()
        self._likeness = likeness
        self._offset, self._settings = offset**2, settings**2
        self._variances = np.full(len(means), offset**2 + settings**2 + own**2)
        self._updates: list[tuple[Array, float]] = []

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
        covariances = self._offset + self._settings * self._likeness.to(index)
        for earlier, weight in self._updates:
            covariances -= weight * earlier[index] * earlier
        self._means += slope * covariances
        self._variances = (self._variances - curvature * covariances**2).clip(1e-6)
        self._updates.append((covariances, curvature))


class RunBelief:
    """Over whether each candidate runs: it may be out of memory, or fail for another reason."""

    def __init__(self, candidates: Sequence[Candidate], likeness: Likeness) -> None:
        self._memory = _Threshold(
            np.log([max(candidate.memory_share, 0.01) for candidate in candidates]),
            likeness,
            offset=_MEMORY_OFFSET_SPREAD,
            settings=_MEMORY_SETTINGS_SPREAD,
            own=_MEMORY_OWN_SPREAD,
        )
        self._fault = _Threshold(
            np.full(len(candidates), _FAULT_MEAN),
            likeness,
            offset=0.0,
            settings=1.0,
            own=_FAULT_OWN_SPREAD,
        )

    def ran(self, index: int, memory_share: float | None) -> None:
        if memory_share:
            self._memory.observe_level(index, np.log(memory_share), _MEMORY_READING_NOISE)
        self._memory.observe_side(index, above=False)
        self._fault.observe_side(index, above=False)

    def ran_out_of_memory(self, index: int) -> None:
        self._memory.observe_side(index, above=True)

    def failed(self, index: int) -> None:
        """Many a failure is an OOM that did not say so."""
        too_big = ndtr(-self._memory.margins()[index])
        faulty = ndtr(-self._fault.margins()[index])
        self._memory.observe_side(index, above=True, explained=faulty)
        self._fault.observe_side(index, above=True, explained=too_big)

    def chances(self) -> Array:
        return ndtr(self._memory.margins()) * ndtr(self._fault.margins())
