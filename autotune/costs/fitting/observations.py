"""Choose what a fit looks at, and weigh it by sites and distinct layouts rather than by rows."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import median
from typing import Any, TypeVar

from autotune.costs.constants import Constants
from autotune.costs.fitting.predictor import Case, Measurement, Predictor

# The runs of a site share its machines and software, so no number of them counts as more than this.
MOST_SAY_OF_A_SITE = 30
_VERDICT_SAY = {"ok": 1.0, "oom": 1.0, "failed": 0.5}  # a failure near the limit was likely an OOM
# A verdict says nothing where the prediction already agrees with it by this factor.
_CLEAR_MARGIN = 1.5

_Item = TypeVar("_Item")


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One figure of one layout, or a bound on it."""

    case: Case
    subject: Any  # the case's, with any software that is assumed for it
    table: str
    quantity: str | None  # None is the share of the memory that it needs
    value: float
    side: int = 0  # 1: the truth is above `value`; -1: it is below; 0: it is `value`
    weight: float = 1.0
    layouts: float = 1.0  # how many distinct layouts it stands for, after thinning
    status: str = "ok"
    surprising: bool = False  # a verdict that the prediction got wrong

    @property
    def sort(self) -> tuple[str | None, str]:
        return self.quantity, self.status


def observe(
    predictor: Predictor, runs: Sequence[Measurement], constants: Constants, most: int
) -> list[Observation]:
    """Returns at most `most` observations of each sort from each table, spread evenly over it.

    Surprising verdicts are thinned apart from the rest, since a few may be all that there are.
    """
    found = [
        observation
        for repeats in grouped_by(runs, _layout_of).values()
        for observation in _of_layout(predictor, repeats, constants)
    ]
    kept = []
    for alike in grouped_by(found, lambda each: (each.table, each.sort, each.surprising)).values():
        count = min(len(alike), most // 3 if alike[0].side else most)
        chosen = (alike[(2 * index + 1) * len(alike) // (2 * count)] for index in range(count))
        kept += [replace(each, layouts=len(alike) / count) for each in chosen]
    return kept


def say_of(
    observations: Sequence[Observation], sites: Mapping[str, str], weights: Mapping[str, float]
) -> list[float]:
    """Returns each observation's weight in a fit. A table that `sites` omits is its own site."""
    layouts: dict[Hashable, dict[str, float]] = {}
    for each in observations:
        tables = layouts.setdefault((sites.get(each.table, each.table), each.sort), {})
        tables[each.table] = tables.get(each.table, 0) + each.layouts

    def say(each: Observation) -> float:
        tables = layouts[sites.get(each.table, each.table), each.sort]
        count, own = sum(tables.values()), tables[each.table]
        of_site = count / (1 + (count - 1) / MOST_SAY_OF_A_SITE)
        of_table = of_site * sqrt(own) / sum(map(sqrt, tables.values()))
        return of_table * each.layouts / own * each.weight * weights.get(each.table, 1.0)

    return [say(each) for each in observations]


def grouped_by(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    groups: dict[Any, list[_Item]] = {}
    for each in items:
        groups.setdefault(key(each), []).append(each)
    return groups


def _layout_of(run: Measurement) -> Hashable:
    return run if run.repeats is None else (run.table, run.status, run.repeats)


def _of_layout(
    predictor: Predictor, repeats: Sequence[Measurement], constants: Constants
) -> list[Observation]:
    run = repeats[0]
    if not run.case:
        return []
    subject = predictor.subject_of(run.case, constants)
    estimate = predictor.estimate(subject, constants)
    verdict = Observation(
        case=run.case,
        subject=subject,
        table=run.table,
        status=run.status,
        quantity=None,
        value=1.0,
        side=-1 if run.status == "ok" else 1,
        weight=_VERDICT_SAY[run.status],
    )
    margin = estimate.memory_share**verdict.side
    found = [replace(verdict, surprising=margin < 1)] if margin < _CLEAR_MARGIN else []
    for name, quantity in predictor.quantities.items():
        if not 0 < estimate.values.get(name, 0) < float("inf"):
            continue
        own = replace(verdict, quantity=name, weight=quantity.weight)
        if values := [each.measured[name] for each in repeats if name in each.measured]:
            found.append(replace(own, value=median(values), side=0))
        if bounds := [each.at_least[name] for each in repeats if name in each.at_least]:
            found.append(replace(own, value=max(bounds), side=1))
    return found
