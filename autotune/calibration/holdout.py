"""Predict each table with constants that were fitted, from the priors, without it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.calibration.fit import fit
from autotune.calibration.kind import Estimate, Kind
from autotune.calibration.runs import Run, grouped
from autotune.calibration.scores import estimate_all
from autotune.costs.constants import unfitted


@dataclass(frozen=True)
class HeldOut:
    estimates: dict[Run, Estimate]
    halved: dict[str, list[str]]  # tables left out half at a time, and what only they have


def hold_out(
    kind: Kind,
    runs: Sequence[Run],
    weights: Mapping[str, float],
) -> HeldOut:
    tables = grouped(runs, "table")
    start = unfitted(kind.constants.priors)
    held = HeldOut({}, {})
    fitted_to_all = None
    for name, rows in tables.items():
        if weights.get(name) == 0:  # it is in no fit
            fitted_to_all = fitted_to_all or fit(kind, runs, start, weights)
            held.estimates.update(estimate_all(rows, fitted_to_all))
            continue
        others = [run for run in runs if run.table != name and weights.get(run.table) != 0]
        if own := _marks(rows) - _marks(others):
            held.halved[name] = sorted(own)
        for part in _halves(rows) if own else [rows]:
            scored = set(part)
            rest = [run for run in runs if run not in scored]
            held.estimates.update(estimate_all(part, fit(kind, rest, start, weights)))
    return held


def _marks(runs: Sequence[Run]) -> set[str]:
    return {mark for run in runs if run.case for mark in run.case.marks}


def _halves(runs: Sequence[Run]) -> list[list[Run]]:
    """Alternate sweeps. A run outside any sweep is one by itself."""
    sweeps = [*grouped(runs, "sweep").values(), *([run] for run in runs if run.sweep is None)]
    halves = [[run for sweep in sweeps[start::2] for run in sweep] for start in (0, 1)]
    return [half for half in halves if half]
