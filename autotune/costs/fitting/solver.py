"""The one solver of every fit: the likeliest factors on some constants, given noisy readings."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

Array = NDArray[np.float64]

_STEP = 0.02  # in the logarithm of a factor. It is taken downward, away from any upper limit
_TOLERANCE = 2e-3
_MOST_EVALUATIONS = 15


def solve(
    errors: Callable[[Array], Array],
    spreads: Array,
    *,
    noise: Array,
    weights: Array,
    slopes: Callable[[Array], Array] | None = None,
    start: Array | None = None,
) -> tuple[Array, float]:
    """Returns the logarithm of each factor, and minus the logarithm of their posterior.

    Each factor has a log-normal prior around 1. Each reading has Cauchy's loss, so that an outlier
    counts for little.

    Args:
        errors: Takes the logarithms of the factors, and returns each reading's error.
        spreads: The standard deviation of each factor's logarithm.
        noise: For each reading, the error beyond which it is heeded less and less.
        weights: A small error costs `weight * (error / noise) ** 2 / 2`.
        slopes: The derivatives of `errors`, where the caller can find them faster.
        start: The logarithms to start from. Unless given, they are 0.
    """
    readings = len(weights)

    def residuals(scaled: Array) -> Array:
        return np.concatenate([errors(scaled * spreads) / noise, scaled])

    def jacobian(scaled: Array) -> Array:
        logs = scaled * spreads
        found = slopes(logs) if slopes else slopes_of(errors, logs)
        return np.vstack([found * spreads / noise[:, None], np.eye(len(spreads))])

    def loss(squares: Array) -> Array:
        """Returns the loss and its first derivative. Leaving out the second keeps steps stable."""
        found = np.array([squares, np.ones_like(squares), np.zeros_like(squares)])
        found[0, :readings] = weights * np.log1p(squares[:readings])
        found[1, :readings] = weights / (1 + squares[:readings])
        return found

    first = np.zeros(len(spreads)) if start is None else start / spreads
    if not len(spreads):
        return first, float(loss(residuals(first) ** 2)[0].sum() / 2)
    best = least_squares(
        residuals, first, jacobian, loss=loss, ftol=_TOLERANCE, max_nfev=_MOST_EVALUATIONS
    )
    return best.x * spreads, best.cost


def slopes_of(errors: Callable[[Array], Array], logs: Array) -> Array:
    """Returns the derivative of each error by each logarithm, by finite differences."""
    here = errors(logs)
    nudged = [errors(logs - step) for step in _STEP * np.eye(len(logs))]
    return (here - np.array(nudged)).T / _STEP
