"""Predict each site with constants that were fitted, from the priors, without it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.costs.constants import unfitted
from autotune.costs.fitting.observations import grouped_by
from autotune.costs.fitting.predictor import Estimate
from autotune.jobs.calibration.fit import SharedFit
from autotune.jobs.calibration.kind import Kind
from autotune.jobs.calibration.runs import Run, grouped
from autotune.jobs.calibration.scores import estimate_all


@dataclass(frozen=True)
class HeldOut:
    estimates: dict[Run, Estimate]  # made with no inferred software
    halved: dict[str, list[str]]  # tables left out half at a time, and what only they have
    fit: SharedFit


def hold_out(
    kind: Kind,
    runs: Sequence[Run],
    weights: Mapping[str, float],
    sites: Mapping[str, str] | None = None,
) -> HeldOut:
    """With `sites`, even an empty one, every site is left out whole.

    Without, each table is a site, and one that alone has its GPU is left out half at a time.
    """
    fitted = [run for run in runs if weights.get(run.table) != 0]
    halved = {
        name: sorted(own)
        for name, rows in grouped(fitted if sites is None else (), "table").items()
        if (own := _marks(rows) - _marks([run for run in fitted if run.table != name]))
    }
    start = unfitted(kind.constants.priors)
    fit = SharedFit(kind, runs, start, weights, sites, uninferred=halved)
    estimates: dict[Run, Estimate] = {}
    for name, rows in grouped_by(runs, lambda r: (sites or {}).get(r.table, r.table)).items():
        for part in _halves(rows) if name in halved else [rows]:
            estimates |= estimate_all(part, fit.constants(without=set(part)))
    return HeldOut(estimates, halved, fit)


def _marks(runs: Sequence[Run]) -> set[str]:
    return {mark for run in runs if run.case for mark in run.case.marks}


def _halves(runs: Sequence[Run]) -> list[list[Run]]:
    """Alternate sweeps. A run outside any sweep is one by itself."""
    sweeps = [*grouped(runs, "sweep").values(), *([run] for run in runs if run.sweep is None)]
    halves = [[run for sweep in sweeps[start::2] for run in sweep] for start in (0, 1)]
    return [half for half in halves if half]
