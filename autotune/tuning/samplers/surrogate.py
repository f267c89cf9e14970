"""What the trials so far say about the speed of the candidates that have not run.

The surrogate starts from the prediction and is a Gaussian process over its error, in which
candidates that share settings share errors. The spreads below were chosen on replays of published
sweeps (benchmarks/search_replay.py).
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from autotune.tuning.problem import WHAT_IF_FACTORS, Alternative, Candidate

Array = NDArray[np.float64]

# Speed, in logarithms. The prediction may be off as a whole, in the size of one cause, in the
# rate of a link, and in ways that follow the settings, by a little or by a lot.
_CAUSE_SPREAD = 0.8
_RATE_SPREAD = 1.2
# Spreads of the whole and by settings, with their probability: a prediction that is far off as a
# whole is seldom right about the order.
_SPREADS = ((0.2, 0.025, 0.25), (0.4, 0.1, 0.43), (1.0, 0.33, 0.27), (2.0, 1.0, 0.05))
_OWN_SHARE = 0.3  # of that last variance belongs to one candidate alone
_RUN_NOISE = 0.01
_DISTURBANCE = 0.8
_DISTURBED_ODDS = 0.1
_MOST_DISTURBED = 2
_DISTRUSTING_SHARE = 0.08
_GUESSES = 1024
_GUESSES_KEPT = 384
_DRAWS_OF_A_GUESS = 6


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
        odds, changes = alternatives_of(candidates, lambda each: cost_of(each.value))
        gaps += _drawn(odds, random) @ changes
        # In a few guesses the predicted differences are overstated, or not there at all.
        trust = (random.uniform(size=(_GUESSES, 1)) / _DISTRUSTING_SHARE).clip(max=1)
        self._guesses = self.predicted.min() + trust * gaps
        self._similarity, self._seed = similarity, seed

    def given(self, indices: Sequence[int], costs: Array, noise: Array) -> "Posterior":
        """Returns what is likely once these candidates have been measured."""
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
            processes.append((offset, spread, across, inverse @ across))
        parts = [
            _Process(self._guesses[kept] + residuals[kept] @ process[-1], *process)
            for process, kept in zip(processes, _resampled(np.array(evidence)), strict=True)
            if len(kept)
        ]
        return Posterior(parts, self._similarity, self._seed)


class _Process(NamedTuple):
    """One Gaussian process, under each of the guesses that were kept for it."""

    means: Array  # a row for each guess
    offset: float
    spread: float
    across: Array  # the covariances of the measured candidates with all of them
    gains: Array


@dataclass(frozen=True)
class Posterior:
    """Equally likely guesses at every candidate's cost, each with what it leaves uncertain."""

    parts: Sequence[_Process]
    similarity: Similarity
    seed: int

    def likeliest(self) -> Array:
        return np.median(np.vstack([part.means for part in self.parts]), axis=0)

    def chance_below(self, bounds: Array) -> Array:
        chances = np.zeros(len(bounds))
        for means, offset, spread, across, gains in self.parts:
            left = offset**2 + spread**2 - (gains * across).sum(axis=0)
            chances += ndtr((bounds - means) / np.sqrt(left.clip(1e-8))).sum(axis=0)
        return chances / _GUESSES_KEPT

    def draws(self, among: NDArray[np.intp], chances_of_running: Array) -> Array:
        """Returns joint draws of these candidates' costs, infinite where one does not run."""
        random, own = np.random.default_rng(self.seed), np.eye(len(among))
        shared = np.stack([self.similarity.to(index)[among] for index in among])
        shared = shared * (1 - _OWN_SHARE) + own * _OWN_SHARE
        drawn = []
        for means, offset, spread, across, gains in self.parts:
            left = offset**2 + spread**2 * shared - across[:, among].T @ gains[:, among]
            centres = np.tile(means[:, among], (_DRAWS_OF_A_GUESS, 1))
            errors = random.normal(size=centres.shape) @ np.linalg.cholesky(left + own * 1e-9).T
            drawn.append(centres + errors)
        costs = np.vstack(drawn)
        # Memory tends to be misjudged for all of them alike.
        luck = (random.normal(size=(len(costs), 1)) + random.normal(size=costs.shape)) / np.sqrt(2)
        return np.where(ndtr(luck) < chances_of_running[among], costs, np.inf)


def _time_with_other_causes(candidates: Sequence[Candidate], random: np.random.Generator) -> Array:
    """For each guess and candidate, its time as a multiple of the predicted one."""
    causes = sorted({cause for candidate in candidates for cause in candidate.time_shares})
    shares = np.array([[c.time_shares.get(cause, 0.0) for cause in causes] for c in candidates])
    errors = random.normal(0, _CAUSE_SPREAD, (_GUESSES, len(causes)))
    # An error that every cause shares is the offset's, so the largest cause sets the scale.
    if causes:
        errors[:, shares.sum(axis=0).argmax()] = 0
    return 1 + np.expm1(errors) @ shares.T


def alternatives_of(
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


def chances_of(odds: Mapping[tuple[str, str], float]) -> Array:
    """Returns the chance of each alternative, which competes with the others of its assumption."""
    totals: dict[str, float] = defaultdict(float)
    for (assumption, _), each in odds.items():
        totals[assumption] += each
    return np.array([each / (1 + totals[assumption]) for (assumption, _), each in odds.items()])


def _drawn(odds: Mapping[tuple[str, str], float], random: np.random.Generator) -> Array:
    """For each guess, which alternatives hold: at most one of each assumption."""
    chances, holds = chances_of(odds), np.zeros((_GUESSES, len(odds)))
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
