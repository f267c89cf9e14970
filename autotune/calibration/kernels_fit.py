"""Fit the cost model's constants to timed kernels, and score it on them."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from math import exp

import numpy as np
from numpy.typing import NDArray

from autotune.calibration.kernels import Collective, Timing
from autotune.costs.constants import DEFAULT, Constants, Prior, Values
from autotune.costs.families import family_of, nearest_value, network_scopes, scopes_of
from autotune.costs.model import KernelCosts
from autotune.costs.profile import KERNELS
from autotune.hardware.catalogue import catalogue

Array = NDArray[np.float64]
Chain = tuple[str, ...]  # scopes, the nearest first

# Later tables build on the constants of earlier ones.
TABLES = (
    "elementwise",
    "transfers",
    "matmul",
    "experts",
    "attention",
    "decode",
    "latent",
    "collectives",
    "dispatch",
)
_NOISE = 0.08  # the error of a row beyond which the fit heeds it less and less
_ROWS_PER_READING = 4  # neighbouring shapes err alike, so that this many count as one
_DOUBT = 0.3  # how far all of a doubted source's rows may be off together
_DOUBTED_WEIGHT = 0.3
_SITE_SPREAD = 0.5
_LEAST_SPREAD = 1e-4
_STEP = 1e-3
_LONGEST_MOVE = 0.7
_ROUNDS = 12


def predictions(timings: Sequence[Timing], kernels: Constants) -> Array:
    costs: dict[tuple[int, str], KernelCosts] = {}
    carrier, seconds = Constants({}, kernels=kernels), []
    for each in timings:
        key = id(each.gpu), each.engine
        if key not in costs:
            costs[key] = KernelCosts(each.gpu, carrier, engine=each.engine)
        seconds.append(each.predicted(costs[key]))
    return np.array(seconds)


def fit_kernels(
    timings: Sequence[Timing],
    start: Constants,
    *,
    one_site: bool,
    doubted: Collection[str] = (),
    tables: Sequence[str] = TABLES,
) -> Constants:
    """Returns the constants that best explain the timings, without straying far from `start`.

    For `one_site`, only the values of the GPUs measured move. Otherwise each constant moves for all
    GPUs together, and for each family and engine against the rest. `doubted` sources inform how
    time varies with the shape, but hardly its level.
    """
    for table in tables:
        if own := [each for each in timings if each.table == table and each.fitted]:
            start = _Fit(table, own, start, one_site, doubted).solve()
    seen = {f"{each.gpu.name}/{each.table}" for each in timings} if one_site else set()
    return start.updated({}, frozenset(seen))


class _Fit:
    """Gauss-Newton steps on the logs of the constants, under Cauchy's loss and normal priors."""

    def __init__(
        self,
        table: str,
        timings: Sequence[Timing],
        start: Constants,
        one_site: bool,
        doubted: Collection[str],
    ) -> None:
        self.timings, self.start, self.one_site = timings, start, one_site
        self.measured = np.log([each.seconds for each in timings])
        self.spreads: dict[Hashable, float] = {}  # of each unknown
        self.rows: dict[str, dict[Chain, list[int]]] = {}  # of each constant, by their scopes
        chains: dict[str | None, dict[Chain, list[int]]] = {}
        for name, prior in KERNELS.priors.items():
            if prior.table == table:
                if prior.by not in chains:
                    chains[prior.by] = defaultdict(list)
                    for index, each in enumerate(timings):
                        chains[prior.by][self._chain(prior, each)].append(index)
                self.rows[name] = chains[prior.by]
                for chain in self.rows[name]:
                    self.spreads |= self._unknowns(name, chain[0])
        self.sources: dict[Hashable, list[int]] = defaultdict(list)
        self.weights = np.full(len(timings), 1.0 if one_site else 1 / _ROWS_PER_READING)
        for index, each in enumerate(timings):
            if each.source in doubted:
                self.sources[None, each.source, each.gpu.name].append(index)
                self.weights[index] *= _DOUBTED_WEIGHT
        self.spreads |= dict.fromkeys(self.sources, _DOUBT)
        self.columns = {key: column for column, key in enumerate(self.spreads)}

    def solve(self) -> Constants:
        stiffness = 1 / np.maximum(list(self.spreads.values()), _LEAST_SPREAD) ** 2
        moves = np.zeros(len(stiffness))
        errors = self._errors(moves)
        for turn in range(_ROUNDS):
            # The loss starts wide, so that a machine far from the start is not taken for outliers.
            noise = max(_NOISE, float(np.median(abs(errors))))
            weights = self.weights / (noise**2 + errors**2)
            slopes = self._slopes(moves)
            curvature = slopes.T @ (slopes * weights[:, None]) + np.diag(stiffness)
            step = -np.linalg.solve(curvature, slopes.T @ (weights * errors) + stiffness * moves)
            step = np.clip(step, -_LONGEST_MOVE, _LONGEST_MOVE)
            for share in (1.5, 1.0, 0.4, 0.1) if turn else (1.0, 0.4, 0.1):
                tried = moves + share * step
                after = self._errors(tried)
                gain = self.weights @ np.log((noise**2 + errors**2) / (noise**2 + after**2))
                if gain > stiffness @ (tried**2 - moves**2):
                    moves, errors = tried, after
                    break
            else:
                break
        return self._constants(moves)

    def _chain(self, prior: Prior, timing: Timing) -> Chain:
        gpu = timing.gpu
        if prior.by == "network":
            network = timing.work.cluster.network if isinstance(timing.work, Collective) else None
            scopes = network_scopes(gpu, network)
            own = scopes[1]
        else:
            scopes = scopes_of(gpu, timing.engine if prior.by == "engine" else "")
            own = next(scope for scope in scopes if scope.startswith(family_of(gpu)))
        if self.one_site and (gpu.name in catalogue() or gpu.generation == "cpu"):
            own = scopes[0]
        return (own, *scopes)

    def _unknowns(self, name: str, scope: str) -> dict[Hashable, float]:
        """Returns those whose sum is the log of the constant's move in this scope."""
        prior, (place, _, engine) = KERNELS.priors[name], scope.partition("/")
        spread = prior.scope_spread
        if self.one_site:
            spread = prior.site_spread or _SITE_SPREAD
            return {(name, place): spread} | ({(name, scope): spread / 3} if engine else {})
        found: dict[Hashable, float] = {(name, None): prior.spread}
        if spread and place != DEFAULT:
            found[name, place] = spread
        return found | ({(name, f"/{engine}"): spread, (name, scope): spread} if engine else {})

    def _constants(self, moves: Array) -> Constants:
        values: Values = {}
        for name, chains in self.rows.items():
            prior, scopes = KERNELS.priors[name], {}
            if not self.one_site:
                scopes = {scope: (scope,) for scope in prior.values if scope not in _ESTIMATED}
            for own, *chain in chains:
                if self.one_site or prior.scope_spread:
                    scopes[own.partition("/")[0]] = tuple(s for s in chain if "/" not in s)
                    scopes[own] = tuple(chain)
            values[name] = {}
            for scope, nearest in scopes.items():
                columns = [self.columns.get(key) for key in self._unknowns(name, scope)]
                move = sum(moves[column] for column in columns if column is not None)
                value = nearest_value(self.start, name, nearest) * exp(move)
                values[name][scope] = min(value, prior.most_for(scope))
        return self.start.updated(values)

    def _errors(self, moves: Array) -> Array:
        errors = np.log(predictions(self.timings, self._constants(moves))) - self.measured
        for key, rows in self.sources.items():
            errors[rows] += moves[self.columns[key]]
        return errors

    def _slopes(self, moves: Array) -> Array:
        """A row takes each constant from one scope, so that one nudge gives every scope's slope."""
        constants = self._constants(moves)
        here = np.log(predictions(self.timings, constants))
        slopes = np.zeros((len(here), len(moves)))
        for name, chains in self.rows.items():
            nudged = {scope: value * exp(_STEP) for scope, value in constants.values[name].items()}
            there = predictions(
                self.timings, replace(constants, values=constants.values | {name: nudged})
            )
            slope = (np.log(there) - here) / _STEP
            for (own, *chain), rows in chains.items():
                for key in self._unknowns(name, own):
                    slopes[rows, self.columns[key]] = slope[rows]
        for key, rows in self.sources.items():
            slopes[rows, self.columns[key]] = 1
        return slopes


_ESTIMATED = ("cpu", "unthrottled")
