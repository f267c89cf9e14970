"""Fit the constants that every site shares, with any site left out.

Each constant gets one factor for all runs, and one for each GPU generation or framework among
them. Every factor has a log-normal prior around 1, so what the runs say little about stays where
physics put it. A table may be fast or slow as a whole: that offset is fitted and thrown away. A
site's weight grows with its layouts, but never past that of `MAX_SITE_WEIGHT` independent runs.
"""

from collections import Counter

import numpy as np

from autotune.costs.constants import unfitted
from autotune.costs.fitting.predictor import grouped_by
from autotune.costs.fitting.site import (
    OUTLIER_NOISES,
    Factor,
    fitted_on,
    log_errors,
    observe,
    scaled,
)
from autotune.costs.fitting.solver import solve

MAX_SITE_WEIGHT = 30
STEP = 0.05


class SharedFit:
    """The formulas are slow, so their slopes are taken once, at the priors, for all the fits.

    Args:
        weights: The weight of whole tables. One of weight 0 is ignored.
        sites: The site of each table that shares one with others.
    """

    def __init__(self, runs, weights=None, sites=None):
        self.kind, self.runs, self.sites = runs[0].kind, runs, sites or {}
        self.priors = unfitted(self.kind.constants.priors)
        self.weights = weights or {}
        heeded = [run for run in runs if self.weights.get(run.table) != 0]
        self.seen = [each for each in observe(self.kind, heeded, self.priors) if not each.side]
        self.factors, columns = [], []
        here = log_errors(self.kind, self.seen, self.priors)
        for name, prior in self.kind.constants.priors.items():
            if not (prior.spread or prior.scope_spread):
                continue
            nudged = scaled(self.kind, self.priors, [Factor(name, None, 0)], [-STEP])
            slope = (here - log_errors(self.kind, self.seen, nudged)) / STEP
            slope *= [each.affects == prior.affects for each in self.seen]
            if prior.spread:
                self.factors.append(Factor(name, None, prior.spread))
                columns.append(slope)
            scopes = np.array([getattr(each.case, prior.by or "", "") for each in self.seen])
            for scope in sorted(set(scopes) - {""}) if prior.scope_spread else ():
                self.factors.append(Factor(name, str(scope), prior.scope_spread))
                columns.append(slope * (scopes == scope))
        self.spreads = [factor.spread for factor in self.factors]
        for table, quantity in dict.fromkeys((each.table, each.quantity) for each in self.seen):
            self.spreads.append(self.kind.quantities[quantity].site_noise)
            columns.append([(each.table, each.quantity) == (table, quantity) for each in self.seen])
        self.slopes = np.column_stack(columns)

    def site_of(self, table):
        return self.sites.get(table, table)

    def constants(self, without=None):
        """Returns the constants that the runs give, leaving out the site named `without`."""
        kept = [self.site_of(each.table) != without for each in self.seen]
        seen = [each for each, keep in zip(self.seen, kept, strict=True) if keep]
        if not seen:
            return self.priors
        slopes, count = self.slopes[kept], len(self.factors)
        rows = Counter((self.site_of(each.table), each.quantity) for each in seen)
        weights = [
            each.weight
            * self.weights.get(each.table, 1)
            / (1 + (rows[self.site_of(each.table), each.quantity] - 1) / MAX_SITE_WEIGHT)
            for each in seen
        ]

        def errors(logs):
            constants = scaled(self.kind, self.priors, self.factors, logs[:count])
            return log_errors(self.kind, seen, constants) + slopes[:, count:] @ logs[count:]

        logs, _ = solve(
            errors,
            np.array(self.spreads),
            noise=OUTLIER_NOISES * np.array([each.noise for each in seen]),
            weights=OUTLIER_NOISES**2 * np.array(weights),
            slopes=lambda logs: slopes,
        )
        used = [run for run in self.runs if self.site_of(run.table) != without]
        fitted = scaled(self.kind, self.priors, self.factors, logs[:count])
        return fitted.updated({}, fitted_on(used))

    def held_out(self, runs):
        """Returns, for each site, its runs and the constants that were fitted without it."""
        sites = grouped_by(runs, lambda run: self.site_of(run.table))
        return [(rows, self.constants(without=site)) for site, rows in sites.items()]
