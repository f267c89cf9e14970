"""Find the likeliest factors on the constants, given their priors and the observations.

The formulas are slow beside the solver, so it works on a stand-in for them that is made from their
slopes. Its callers evaluate the formulas again at the solution, and let it correct the difference.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import exp, log

import numpy as np
from scipy.special import expit

from autotune.costs.constants import DEFAULT, Constants
from autotune.costs.fitting.observations import Observation
from autotune.costs.fitting.predictor import Predictor
from autotune.costs.fitting.slopes import Array, log_ratios, slopes

OUTLIER_NOISES = 2.0  # the scale of a Cauchy loss: errors beyond this many count less and less
_MOST_STEPS = 30
_SETTLED = 0.01  # a step that gains less than this is the last


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """How firmly a fit holds to what is known only as a bound, such as an OOM."""

    noise: float = 0.025  # the scale of the logistic error of a run's memory
    margin: float = 0.0  # how far beyond its bound a run is taken to be
    unexplained: float = 0.02  # the chance that a bound has a cause outside the formulas


@dataclass(frozen=True)
class Factor:
    """Multiplies a constant, in one scope or in all. Its prior is log-normal around 1."""

    constant: str | None  # None multiplies the predictions themselves, and is never kept
    scope: str | None
    spread: float
    rows: tuple[bool, ...]  # the observations that feel it


def scopes_of(observations: Sequence[Observation], by: str | None) -> dict[str, tuple[bool, ...]]:
    """Returns which observations lie in each scope of a constant."""
    own = [getattr(each.case, by or "", "") for each in observations]
    return {scope: tuple(each == scope for each in own) for scope in sorted(set(own) - {""})}


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A fit in progress. Each method that changes it returns a new one."""

    predictor: Predictor
    start: Constants
    observations: Sequence[Observation]
    factors: Sequence[Factor]
    names: Sequence[str]  # of the constants that have a factor
    say: Array  # each observation's weight
    spreads: Array  # of each factor's prior
    logs: Array  # of each factor
    reach: float = OUTLIER_NOISES
    bounds: Bounds = field(default_factory=Bounds)
    # The stand-in. A last column, after those of `names`, is for the factors on no constant.
    slopes: Array
    slopes_at: Array  # the moves at which the slopes were taken
    offsets: Array  # what the stand-in adds to its curves
    felt: Array  # 1 where an observation feels a factor
    columns: Array  # 1 where a factor is on a constant
    headroom: Array  # how far each constant may rise for each observation
    noise: Array  # of each observation
    sides: Array  # of each observation

    @property
    def constants(self) -> Constants:
        priors, start = self.predictor.constants.priors, self.start.values
        values = {name: dict(start[name]) for name in self.names}
        moved = [(f, size) for f, size in zip(self.factors, self.logs, strict=True) if size]
        for factor, size in sorted(moved, key=lambda each: each[0].scope is not None):
            if factor.constant:
                own = values[factor.constant]
                for scope in [factor.scope] if factor.scope else list(own):
                    own[scope] = own.get(scope, own[DEFAULT]) * exp(size)
        return self.start.updated(
            {
                name: {scope: min(v, priors[name].most_for(scope)) for scope, v in own.items()}
                for name, own in values.items()
            }
        )

    @property
    def errors(self) -> Array:
        """The logarithm of each prediction over what was observed, as the stand-in has it."""
        return self.offsets + self._curves(self._moves(self.logs))[0]

    @property
    def cost(self) -> float:
        """Minus the logarithm of the posterior, up to a constant."""
        return self._cost(self.logs)

    def anchored(self) -> "Fit":
        """Makes the stand-in agree with the formulas at the present factors."""
        moves = self._moves(self.logs)
        exact = log_ratios(self.predictor, self.observations, self.constants) + moves[:, -1]
        return replace(self, offsets=exact - self._curves(moves)[0])

    def linearised(self) -> "Fit":
        """Takes the slopes afresh too, which costs a pass over the runs for each constant."""
        found = slopes(self.predictor, self.observations, self.constants, self.names)
        found = np.column_stack([found, np.ones(len(found))])
        return replace(self, slopes=found, slopes_at=self._moves(self.logs)).anchored()

    def solved(self) -> "Fit":
        """Takes Gauss-Newton steps, halving any that does not lower the cost."""
        logs, cost = self.logs, self.cost
        for _ in range(_MOST_STEPS):
            design, pull, stiffness = self._local(logs)
            gradient = design.T @ pull + logs / self.spreads
            step = self.spreads * np.linalg.solve(_precision(design, stiffness), -gradient)
            step /= max(1.0, np.abs(step).max(initial=0))
            tried = ((each, self._cost(each)) for each in (logs + step / 2**n for n in range(6)))
            before = cost
            logs, cost = next((each for each in tried if each[1] < before), (logs, cost))
            if before - cost < _SETTLED:
                break
        return replace(self, logs=logs)

    def information(self) -> Array:
        """Returns how much each observation tells of each factor, in units of its prior."""
        precision = self.say / self.noise**2 * (self.sides == 0)
        return precision[:, None] * self._design(self.logs) ** 2

    def errors_left_out(self) -> Array:
        """Returns what each error would be in a fit without its observation."""
        design, _, stiffness = self._local(self.logs)
        spread = (design * np.linalg.solve(_precision(design, stiffness), design.T).T).sum(axis=1)
        return self.errors / (1 - stiffness * spread).clip(0.02)

    def _moves(self, logs: Array) -> Array:
        """Returns the logarithm by which each constant has moved, for each observation."""
        return np.minimum((self.felt * logs) @ self.columns, self.headroom)

    def _curves(self, moves: Array) -> tuple[Array, Array]:
        """Returns the change in each log prediction, and its slopes there.

        A slope is the share of the whole that follows a constant, in proportion or in inverse
        proportion. The rest of the whole stays, so a network 10 times slower is no surprise.
        """
        size, sign = np.abs(self.slopes), np.sign(self.slopes)
        share, power = size.clip(max=1), size.clip(min=1)
        grown = share * np.exp(sign * (moves - self.slopes_at))
        whole = 1 - share + grown
        return (power * np.log(whole)).sum(axis=1), sign * power * grown / whole

    def _design(self, logs: Array) -> Array:
        moves = self._moves(logs)
        local = self._curves(moves)[1] * (moves < self.headroom)
        return local[:, self.columns.argmax(axis=1)] * self.felt * self.spreads

    def _local(self, logs: Array) -> tuple[Array, Array, Array]:
        _, pull, stiffness = self._losses(logs)
        return self._design(logs), pull, stiffness

    def _cost(self, logs: Array) -> float:
        return float(self._losses(logs)[0].sum() + ((logs / self.spreads) ** 2).sum() / 2)

    def _losses(self, logs: Array) -> tuple[Array, Array, Array]:
        """Returns each observation's loss, its derivative by the error, and a curvature."""
        errors = self.offsets + self._curves(self._moves(logs))[0]
        excess = (errors / self.noise / self.reach) ** 2
        stiffness = 1 / (1 + excess) / self.noise**2
        of_values = self.reach**2 * np.log1p(excess) / 2, stiffness * errors, stiffness
        noise, beyond = self.bounds.noise, self.sides * errors - self.bounds.margin
        holds = expit(beyond / noise)
        # A fit that takes no error for an outlier gives up no bound either.
        chance = holds + (self.bounds.unexplained if self.reach <= OUTLIER_NOISES else 1e-200)
        pull = holds * (1 - holds) / chance / noise
        curvature = pull / np.abs(beyond).clip(2 * noise)
        of_bounds = -np.log(chance), -self.sides * pull, curvature
        loss, slope, stiffness = self.say * np.where(self.sides == 0, of_values, of_bounds)
        return loss, slope, stiffness


def begin(
    predictor: Predictor,
    start: Constants,
    observations: Sequence[Observation],
    factors: Sequence[Factor],
    say: Sequence[float],
) -> Fit:
    """Returns a fit in which nothing has moved yet."""
    priors, quantities = predictor.constants.priors, predictor.quantities
    names = list(dict.fromkeys(factor.constant for factor in factors if factor.constant))

    def headroom(observation: Observation, name: str) -> float:
        scope = getattr(observation.case, priors[name].by or "", DEFAULT)
        return max(1e-9, log(priors[name].most_for(scope) / max(start.get(name, scope), 1e-300)))

    shape = len(observations), len(names) + 1
    return Fit(
        predictor=predictor,
        start=start,
        observations=observations,
        factors=factors,
        names=names,
        say=np.array(say),
        spreads=np.array([factor.spread for factor in factors]),
        logs=np.zeros(len(factors)),
        slopes=np.zeros(shape),
        slopes_at=np.zeros(shape),
        offsets=np.zeros(len(observations)),
        felt=np.array([factor.rows for factor in factors], dtype=float).T,
        columns=np.eye(shape[1])[[[*names, None].index(factor.constant) for factor in factors]],
        headroom=np.array([[*(headroom(e, name) for name in names), np.inf] for e in observations]),
        noise=np.array([quantities[e.quantity].noise if e.quantity else 1 for e in observations]),
        sides=np.array([float(each.side) for each in observations]),
    ).linearised()


def _precision(design: Array, stiffness: Array) -> Array:
    return np.eye(design.shape[1]) + design.T @ (stiffness[:, None] * design)
