"""How good each setting is, from runs whose noise carries over from one run to the next.

A run's score is its setting's level plus noise, and the noise is a first-order autoregression over
the order of the runs: an idle machine shows a lag-1 correlation of 0.5 to 0.8. Generalised least
squares then takes a slow spell out of every run that fell in it. For interleaved runs that is worth
nearly twice as many of them, and the errors stay honest where a t-test's do not.
"""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int_]

CORRELATIONS = (0.0, 0.2, 0.4, 0.55, 0.7, 0.85)
LEAST_NOISE = 1e-9  # for a metric that repeats exactly
# A run is a stall, and left out, this far from its setting's usual score: in robust standard
# deviations, and as a score, since a handful of runs can agree closely by luck.
STALL_DEVIATIONS, STALL_SCORE = 4.5, 0.3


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
