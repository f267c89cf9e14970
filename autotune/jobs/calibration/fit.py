"""Fit the constants that every site shares, as the shipped ones were.

Each constant gets one factor for all runs, and one for each GPU generation or framework among
them. Every factor has a log-normal prior around 1, so what the runs say little about stays where
physics put it, and an unseen GPU inherits only what the seen ones agree on.

Three things keep one site's ways out of the constants. A table may be fast or slow as a whole, and
that offset is thrown away. The software that a table leaves unknown is inferred once, from that
table alone. And a factor that only one site informs is held near its prior.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from autotune.costs.constants import Constants
from autotune.costs.fitting.observations import Observation, observe, say_of
from autotune.costs.fitting.site import by_software, fitted_on, infer_software
from autotune.costs.fitting.slopes import Array
from autotune.costs.fitting.solver import Factor, Fit, begin, scopes_of
from autotune.jobs.calibration.kind import Kind
from autotune.jobs.calibration.runs import Run, grouped

MOST_LAYOUTS = 40  # of a table; more of one cluster's runs add time and little else
_LAYOUTS_TO_INFER = 12
_SECOND_OPINION = 0.5  # what other sites must know of a factor, in units of what its prior knows
_LONE_SITE_PULL = 0.25  # without that, its one site knows at most this much


class SharedFit:
    """Fits to any choice of these runs, all from one pass over their slopes at `start`.

    Args:
        weights: The say of whole tables. One of weight 0 is ignored.
        sites: The site of each table that shares one with others.
        uninferred: The tables whose software is not to be inferred.
    """

    def __init__(
        self,
        kind: Kind,
        runs: Sequence[Run],
        start: Constants,
        weights: Mapping[str, float] | None = None,
        sites: Mapping[str, str] | None = None,
        uninferred: Collection[str] = (),
    ) -> None:
        self._start, self._weights, self._sites = start, weights or {}, sites or {}
        self._runs = [run for run in runs if run.case and self._weights.get(run.table, 1.0) > 0]
        tables = grouped(self._runs, "table")
        self.inferred = {
            name: () if name in uninferred else infer_software(kind, rows, start, _LAYOUTS_TO_INFER)
            for name, rows in tables.items()
        }
        self._observations = [
            observation
            for name, rows in tables.items()
            for observation in observe(
                kind,
                rows,
                start.updated({}, software=by_software(self.inferred[name])),
                MOST_LAYOUTS,
            )
        ]
        factors = list(_factors(kind, self._observations))
        say = say_of(self._observations, self._sites, self._weights)
        self._fit = begin(kind, start, self._observations, factors, say) if say else None

    def constants(self, without: Collection[Run] = ()) -> Constants:
        """Returns the constants that the other runs give."""
        if not self._fit:
            return self._start
        fitted = self._without(self._fit, without).solved().anchored().solved()
        seen = fitted_on([run for run in self._runs if run not in without])
        return fitted.constants.updated({}, seen)

    def informed_by_one_site(self) -> dict[str, list[str]]:
        """Returns, for each site, the constants that are held because it alone informs them."""
        found: dict[str, list[str]] = {}
        if self._fit:
            sites, known = self._knowledge(self._fit)
            for factor, own in zip(self._fit.factors, known.T, strict=True):
                if factor.constant and own.sum() - own.max() < _SECOND_OPINION < own.max():
                    name = factor.constant + f" ({factor.scope})" * bool(factor.scope)
                    found.setdefault(sites[own.argmax()], []).append(name)
        return found

    def _without(self, fit: Fit, runs: Collection[Run]) -> Fit:
        cases = {id(run.case) for run in runs}
        kept = [id(each.case) not in cases for each in self._observations]
        rest = [each for each, keep in zip(self._observations, kept, strict=True) if keep]
        say = np.zeros(len(kept))
        say[kept] = say_of(rest, self._sites, self._weights)
        fit = replace(fit, say=say)
        known = self._knowledge(fit)[1]
        most = known.max(axis=0)
        lone = (known.sum(axis=0) - most < _SECOND_OPINION) & [
            bool(f.constant) for f in fit.factors
        ]
        held = np.sqrt(_LONE_SITE_PULL / most.clip(_LONE_SITE_PULL))
        return replace(fit, spreads=fit.spreads * np.where(lone, held, 1))

    def _knowledge(self, fit: Fit) -> tuple[list[str], Array]:
        """Returns the sites, and how much each tells of each factor."""
        own = [self._sites.get(each.table, each.table) for each in self._observations]
        sites = list(dict.fromkeys(own))
        return sites, np.equal.outer(sites, own) @ fit.information()


def fit(
    kind: Kind,
    runs: Sequence[Run],
    start: Constants,
    weights: Mapping[str, float] | None = None,
    sites: Mapping[str, str] | None = None,
) -> Constants:
    return SharedFit(kind, runs, start, weights, sites).constants()


def _factors(kind: Kind, observations: Sequence[Observation]) -> Iterator[Factor]:
    for name, prior in kind.constants.priors.items():
        if prior.spread:
            yield Factor(name, None, prior.spread, (True,) * len(observations))
        if prior.scope_spread:
            for scope, rows in scopes_of(observations, prior.by).items():
                yield Factor(name, scope, prior.scope_spread, rows)
    groups = [(each.table, each.quantity) for each in observations]
    for table, quantity in dict.fromkeys(groups):
        if quantity and (spread := kind.quantities[quantity].site_noise):
            yield Factor(None, table, spread, tuple(each == (table, quantity) for each in groups))
