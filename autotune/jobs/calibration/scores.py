"""Score predictions against measured runs. A run with no prediction counts as wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from statistics import median

from autotune.costs.constants import Constants
from autotune.costs.fitting.predictor import Estimate
from autotune.jobs.calibration.runs import Run, grouped

Estimates = Mapping[Run, Estimate]

LEAST_SWEEP_ROWS = 5
LEAST_SWEEP_SUCCESSES = 2
GOOD_PICK_MARGIN = 0.05


@dataclass(frozen=True)
class Count:
    hits: int
    of: int


@dataclass(frozen=True, kw_only=True)
class Scores:
    rows: int
    unpredicted: int
    errors: dict[str, float]  # median of |predicted / measured - 1|, by quantity
    missed_oom: Count  # `oom` rows predicted to fit
    false_oom: Count  # `ok` rows predicted not to
    failed_fit: Count  # `failed` rows predicted to fit; some sources hide their OOMs among these
    good_picks: Count
    in_range: Count


def estimate_all(runs: Sequence[Run], constants: Constants) -> dict[Run, Estimate]:
    return {run: run.kind.estimate_case(run.case, constants) for run in runs if run.case}


def error(run: Run, estimates: Estimates, quantity: str) -> float:
    """Signed: above 0 where the prediction is too high."""
    predicted = estimates[run].values.get(quantity, inf) if run in estimates else inf
    return predicted / run.measured[quantity] - 1


def score(runs: Sequence[Run], estimates: Estimates) -> Scores:
    """Of runs of one kind."""
    kind = runs[0].kind
    errors = {
        quantity: median(sizes)
        for quantity in kind.quantities
        if (sizes := [abs(error(r, estimates, quantity)) for r in runs if quantity in r.measured])
    }

    def wrong_verdicts(status: str) -> Count:
        rows = [run for run in runs if run.status == status]
        wrong = [r not in estimates or _fits(r, estimates) != (status == "ok") for r in rows]
        return _count(wrong)

    sweeps = [sweep for sweep in grouped(runs, "sweep").values() if _is_contest(sweep)]
    return Scores(
        rows=len(runs),
        unpredicted=sum(run not in estimates for run in runs),
        errors=errors,
        missed_oom=wrong_verdicts("oom"),
        false_oom=wrong_verdicts("ok"),
        failed_fit=wrong_verdicts("failed"),
        good_picks=_count([_picks_well(sweep, estimates) for sweep in sweeps]),
        in_range=_count([_in_range(run, estimates) for run in runs if kind.main in run.measured]),
    )


def _count(outcomes: Sequence[bool]) -> Count:
    return Count(sum(outcomes), len(outcomes))


def _fits(run: Run, estimates: Estimates) -> bool:
    return run in estimates and estimates[run].memory_share <= 1


def _in_range(run: Run, estimates: Estimates) -> bool:
    bounds = estimates[run].range if run in estimates else None
    return bounds is not None and bounds[0] <= run.measured[run.kind.main] <= bounds[1]


def _is_contest(sweep: Sequence[Run]) -> bool:
    successes = sum(run.kind.main in run.measured for run in sweep)
    decided = successes + sum(run.status == "oom" for run in sweep)
    return decided >= LEAST_SWEEP_ROWS and successes >= LEAST_SWEEP_SUCCESSES


def _picks_well(sweep: Sequence[Run], estimates: Estimates) -> bool:
    main, power = sweep[0].kind.main, -1 if sweep[0].kind.higher_is_better else 1
    costs = {run: run.measured[main] ** power for run in sweep if main in run.measured}
    offered = [run for run in sweep if run.status != "failed" and _fits(run, estimates)]
    if not offered:
        return False
    pick = min(offered, key=lambda run: estimates[run].values[main] ** power)
    return costs.get(pick, inf) <= min(costs.values()) * (1 + GOOD_PICK_MARGIN)
