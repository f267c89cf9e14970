"""A Gaussian process that predicts a setting's score from the noisy scores of those like it.

Its kernel adds two parts, both built from one Matern 3/2 factor for each feature: their mean, for
what each knob does alone, and their product, for what knobs do together. The first lets one run
teach something about every knob, which is what many knobs and few runs need. The principal axes of
the best points are features too, so that it can follow a valley that lies along no knob.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize

from autotune.tuning.racing.estimates import Floats

# Normal priors on logarithms, as a mean and a deviation. Features span 0 to 1, and scores have a
# variance of 1.
_LENGTH_PRIOR = (-0.7, 0.8)
_VARIANCE_PRIORS = ((-0.5, 1.5), (0.0, 1.0), (-3.0, 1.0))  # alone, together, noise
_FIT_STEPS = 15


@dataclass(frozen=True)
class Kernel:
    axes: Floats  # a column for each feature, which gives it from a point's coordinates
    unordered: NDArray[np.bool_]  # features whose values are only the same or different
    lengths: Floats
    alone: float
    together: float
    noise: float

    def __call__(self, left: Floats, right: Floats) -> Floats:
        left, right = left @ self.axes, right @ self.axes
        total, product = np.zeros((len(left), len(right))), np.ones((len(left), len(right)))
        for feature, length in enumerate(self.lengths):
            # A knob has few distinct values, so each pair of them is computed once.
            values, which = np.unique(left[:, feature], return_inverse=True)
            far = _distances(values, right[:, feature], self.unordered[feature]) / length
            factor = ((1 + far) * np.exp(-far))[which]
            total += factor
            product *= factor
        return self.alone / len(self.lengths) * total + self.together * product


def _distances(left: Floats, right: Floats, unordered: bool) -> Floats:
    gaps = np.abs(left[:, None] - right)
    return np.sqrt(3) * (np.minimum(gaps, 1) if unordered else gaps)


def fit_kernel(points: Floats, scores: Floats, unordered: NDArray[np.bool_]) -> Kernel:
    """The most probable length of each feature, and variance of each part."""
    axes = np.eye(len(unordered))
    if (~unordered).sum() > 1:
        top = points[np.argsort(-scores)[: max(len(scores) // 4, 4)]][:, ~unordered]
        principal = np.linalg.svd(top - top.mean(0))[2].T
        axes = np.hstack([axes, axes[:, ~unordered] @ principal])
        points, unordered = points @ axes, np.append(unordered, [False] * len(principal))
    count = len(unordered)
    distances = np.array([_distances(x, x, u) for x, u in zip(points.T, unordered, strict=True)])
    means, deviations = np.array([_LENGTH_PRIOR] * count + list(_VARIANCE_PRIORS)).T
    identity = np.eye(len(scores))

    def loss(logs: Floats) -> tuple[float, Floats]:
        # Rasmussen and Williams, Gaussian Processes for Machine Learning, equations 5.8 and 5.9.
        far = distances / np.exp(logs[:count, None, None])
        alone, together, noise = np.exp(logs[count:])
        decay = np.exp(-far)
        factors = (1 + far) * decay
        parts = (alone * factors.mean(0), together * factors.prod(0), noise * identity)
        root = cho_factor(sum(parts), lower=True, check_finite=False)
        inverse = cho_solve(root, identity, check_finite=False)
        weights = inverse @ scores
        pull = (inverse - np.outer(weights, weights)) / 2
        by_length = far * far * (alone / count * decay + parts[1] / (1 + far))
        slopes = [*np.tensordot(by_length, pull, 2), *(np.vdot(part, pull) for part in parts)]
        prior = (logs - means) / deviations
        value = (scores @ weights + prior @ prior) / 2 + np.log(np.diag(root[0])).sum()
        return value, np.array(slopes) + prior / deviations

    bounds = [(-4.0, 4.0)] * count + [(-8.0, 5.0)] * 3
    options = {"maxiter": _FIT_STEPS, "ftol": 1e-3}
    best = np.exp(minimize(loss, means, jac=True, bounds=bounds, options=options).x)
    return Kernel(axes, unordered, best[:count], *best[count:])


class Surrogate:
    def __init__(self, kernel: Kernel, points: Floats, scores: Floats) -> None:
        self._kernel, self._points = kernel, points
        covariance = kernel(points, points)
        self._root = np.linalg.cholesky(covariance + kernel.noise * np.eye(len(points)))
        self._weights = cho_solve((self._root, True), scores, check_finite=False)
        self.fitted: Floats = covariance @ self._weights  # the scores, with the noise taken out

    def most_promising(self, candidates: Floats, count: int, optimism: float) -> list[int]:
        """Those with the highest score at `optimism` standard deviations above the prediction.

        Each choice counts as a run, and so makes its neighbours less uncertain for the next.
        """
        kernel = self._kernel
        cross = kernel(self._points, candidates)
        means = self._weights @ cross
        known = solve_triangular(self._root, cross, lower=True, check_finite=False)
        variances = kernel.alone + kernel.together - np.square(known).sum(0)
        chosen: list[int] = []
        for _ in range(min(count, len(candidates))):
            if chosen:
                last = chosen[-1]
                row = kernel(candidates[[last]], candidates)[0] - known[:, last] @ known
                row /= np.sqrt(max(variances[last], 0) + kernel.noise)
                known, variances = np.vstack([known, row]), variances - row**2
                means[last] = -np.inf
            chosen.append(int(np.argmax(means + optimism * np.sqrt(np.maximum(variances, 0)))))
        return chosen
