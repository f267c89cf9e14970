"""What the trials so far say about whether each candidate would run at all."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import log_ndtr, ndtr

from autotune.tuning.problem import Alternative, Candidate
from autotune.tuning.samplers.surrogate import Array, Similarity, alternatives_of, chances_of

# Memory, in logarithms of the share of the limit.
_MEMORY_OFFSET_SPREAD = 0.12
_MEMORY_SETTINGS_SPREAD = 0.12
_MEMORY_OWN_SPREAD = 0.04
_MEMORY_READING_NOISE = 0.08  # what a trial reports is seldom all that the device holds

# Other failures, on a probit scale: about one setting in ten fails, and its neighbours with it.
_FAILURE_MEAN = -1.6
_FAILURE_OWN_SPREAD = 0.6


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

        odds, changes = alternatives_of(candidates, level)
        chances = chances_of(odds)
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
