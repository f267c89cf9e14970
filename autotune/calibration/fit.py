"""Fit constants to measured runs.

Each constant gets one factor for all runs, and one for each GPU generation or framework among
them. Every factor has a log-normal prior around 1, so what the runs say little about stays where
physics put it, and an unseen GPU inherits only what the seen ones agree on.

A site can be fast or slow as a whole. A fit across sites allows each table such an offset and then
throws it away, so that one site's level does not pass for a property of its GPU or framework.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import copysign, exp, log1p, sqrt, tanh

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from autotune.calibration.kind import Case, Kind
from autotune.calibration.runs import Run, grouped
from autotune.costs.constants import DEFAULT, Constants, Prior

Vector = NDArray[np.float64]

MOST_ROWS_OF_A_TABLE = 80  # spread evenly; more of one cluster's runs add time and little else
# The runs of a table share a cluster and its software, so n of them count as this times sqrt(n).
INDEPENDENT_ROWS = 3
VERDICT_NOISE = 0.04  # of a memory share, where all that is known is whether the run fitted
OUTLIER_NOISES = 2.0  # the scale of a Cauchy loss: errors beyond this many count less and less
SITE_SPREAD = 3  # how much further one site may lie from the shipped constants than priors allow
VERDICTS = {"ok": 1.0, "oom": 1.0, "failed": 0.5}  # a run that failed near the limit was likely OOM
_STEP = 0.01
_MOST_EVALUATIONS = 12


@dataclass(frozen=True)
class _Factor:
    name: str
    scope: str | None  # None is every scope
    spread: float


@dataclass(frozen=True)
class _Observation:
    run: Run
    case: Case
    quantity: str | None  # None is the verdict: it fitted, or it did not
    weight: float


def fit(
    kind: Kind,
    runs: Sequence[Run],
    start: Constants,
    weights: Mapping[str, float] | None = None,
    *,
    one_site: bool = False,
) -> Constants:
    """`weights` scales the say of whole tables, and one of weight 0 is ignored.

    A fit for `one_site` follows its runs further, however unlike other sites it is.
    """
    weights = weights or {}
    runs = [run for run in runs if run.case and weights.get(run.table, 1.0) > 0]
    constants = start
    for affects in ("memory", "time"):
        priors = {name: p for name, p in kind.constants.priors.items() if p.affects == affects}
        observations = [
            observation
            for table, rows in grouped(runs, "table").items()
            for observation in _observations(kind, rows, affects, weights.get(table, 1.0))
        ]
        if observations:
            constants = _Problem(kind, priors, observations, constants, one_site).solve()
    seen = {f"{r.case.generation}/{r.case.software}" for r in runs if r.case and r.measured}
    return constants.updated({}, frozenset(seen))


def _observations(kind: Kind, runs: list[Run], affects: str, weight: float) -> list[_Observation]:
    evidence: list[tuple[str | None, float, list[Run]]] = [
        (name, quantity.weight, [run for run in runs if name in run.measured])
        for name, quantity in kind.quantities.items()
        if quantity.affects == affects
    ]
    if affects == "memory":
        evidence += [(None, say, [r for r in runs if r.status == s]) for s, say in VERDICTS.items()]
    observations = []
    for name, own_weight, rows in evidence:
        count = min(len(rows), MOST_ROWS_OF_A_TABLE)
        say = weight * own_weight * min(len(rows), INDEPENDENT_ROWS * sqrt(len(rows)))
        for index in range(count):
            run = rows[index * len(rows) // count]
            assert run.case
            observations.append(_Observation(run, run.case, name, say / count))
    return observations


class _Problem:
    def __init__(
        self,
        kind: Kind,
        priors: Mapping[str, Prior],
        observations: list[_Observation],
        start: Constants,
        one_site: bool,
    ) -> None:
        self.one_site = one_site
        self.kind, self.priors, self.observations, self.start = kind, priors, observations, start
        loosened = SITE_SPREAD if one_site else 1
        self.factors = [
            _Factor(name, None, (one_site and prior.site_spread) or prior.spread * loosened)
            for name, prior in priors.items()
            if prior.spread
        ]
        self.scopes = {
            name: np.array([getattr(each.case, prior.by) for each in observations])
            for name, prior in priors.items()
            if prior.by and prior.scope_spread
        }
        for name, scopes in self.scopes.items():
            self.factors += [
                _Factor(name, s, priors[name].scope_spread * loosened) for s in sorted(set(scopes))
            ]
        site_noise = 0.0 if one_site else kind.quantities[kind.main].site_noise
        self.tables = np.array(
            [e.run.table if e.quantity == kind.main else "" for e in observations]
        )
        self.sites = sorted(set(self.tables) - {""}) if site_noise else []
        spreads = [factor.spread for factor in self.factors] + [site_noise] * len(self.sites)
        self.spreads = np.array(spreads)
        self.reach = OUTLIER_NOISES

    def solve(self) -> Constants:
        if not self.factors:
            return self.start
        logs = np.zeros(len(self.spreads))
        if self.one_site:
            # At first all of a site's runs may be far off, and none of them is an outlier.
            self.reach = 10 * OUTLIER_NOISES
            logs = self._descend(logs)
            self.reach = OUTLIER_NOISES
        return self._constants(self._descend(logs))

    def _descend(self, logs: Vector) -> Vector:
        solution = least_squares(
            self._residuals,
            logs,
            self._jacobian,
            x_scale=self.spreads * 3,
            ftol=1e-3,
            max_nfev=_MOST_EVALUATIONS,
        )
        return np.asarray(solution.x)

    def _constants(self, logs: Vector, nudged: str | None = None) -> Constants:
        values = {name: dict(self.start.values[name]) for name in self.priors}
        for factor in self.factors:
            if factor.scope:
                values[factor.name].setdefault(str(factor.scope), values[factor.name][DEFAULT])
        for factor, size in zip(self.factors, logs, strict=False):
            for scope in [str(factor.scope)] if factor.scope else list(values[factor.name]):
                values[factor.name][scope] *= exp(size)
        for name, scopes in values.items():
            nudge = exp(-_STEP) if name == nudged else 1.0
            values[name] = {
                s: min(v, self.priors[name].most_for(s)) * nudge for s, v in scopes.items()
            }
        return self.start.updated(values)

    def _log_ratios(self, constants: Constants) -> Vector:
        """Of predicted to measured, or for a verdict, of the memory needed to the memory there."""
        cases = {each.run: each.case for each in self.observations}
        estimates = {run: self.kind.estimate(c.subject, constants) for run, c in cases.items()}
        return np.log(
            [
                estimates[each.run].values[each.quantity] / each.run.measured[each.quantity]
                if each.quantity
                else estimates[each.run].memory_share
                for each in self.observations
            ]
        )

    def _misfits(self, log_ratios: Vector, logs: Vector) -> Vector:
        offsets = dict(zip(self.sites, logs[len(self.factors) :], strict=True))
        misfits = []
        for each, table, size in zip(self.observations, self.tables, log_ratios, strict=True):
            if each.quantity is None:
                excess = size * (1 if each.run.status == "ok" else -1) / VERDICT_NOISE
                # A verdict that is far off has a cause outside the model, and is given up.
                misfit = 2 * tanh(max(0.0, excess + 0.5) / 2)
            else:
                size = (size + offsets.get(table, 0.0)) / self.kind.quantities[each.quantity].noise
                misfit = copysign(self.reach * sqrt(log1p((size / self.reach) ** 2)), size)
            misfits.append(sqrt(each.weight) * misfit)
        return np.array(misfits)

    def _residuals(self, logs: Vector) -> Vector:
        misfits = self._misfits(self._log_ratios(self._constants(logs)), logs)
        return np.concatenate([misfits, logs / self.spreads])

    def _jacobian(self, logs: Vector) -> Vector:
        log_ratios = self._log_ratios(self._constants(logs))
        here = self._misfits(log_ratios, logs)

        def slope(lowered: Vector) -> Vector:
            return (here - self._misfits(lowered, logs)) / _STEP

        # A run feels its scope's factor just as it feels the shared one, so one pass over the
        # runs gives every column of a constant.
        slopes = {
            name: slope(self._log_ratios(self._constants(logs, nudged=name)))
            for name in dict.fromkeys(factor.name for factor in self.factors)
        }
        columns = [
            slopes[f.name] * (self.scopes[f.name] == f.scope if f.scope else 1.0)
            for f in self.factors
        ]
        columns += [slope(log_ratios - _STEP) * (self.tables == site) for site in self.sites]
        return np.vstack([np.column_stack(columns), np.diag(1 / self.spreads)])
