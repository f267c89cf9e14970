"""Learn one site from its runs: its software settings, its constants, and how far to trust them.

benchmarks/few_runs.py measures what this gains on the runs that it was not given.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import exp, log, sqrt
from statistics import median
from typing import Any

import numpy as np
from scipy.special import expit

from autotune.costs.constants import DEFAULT, Constants, Values
from autotune.costs.fitting.predictor import Case, Measurement, Predictor, grouped_by
from autotune.costs.fitting.solver import Array, solve

MAX_LAYOUTS = 24  # of a table, for each quantity; more add time and little else
# An OOM that the predictions miss by more than this factor has a cause of its own. Raising every
# layout's memory that far would rule out many that run.
MAX_OOM_MISS = 1.15
_SITE_SPREAD = 2.0  # a site may lie this many times further from a constant than its prior allows
OUTLIER_NOISES = 2.0  # an error beyond this many times a quantity's noise counts less and less
_BOUND_NOISE, _BOUND_MARGIN = 0.02, 0.01
_SUCCESS_WEIGHT = 3.0  # a run that ended surely fits, where an OOM may have many causes
_LEAST_EFFECT = 0.01  # a factor or a setting that moves no run by this much is left alone
_LEAST_ODDS = 3  # on which a setting is inferred, since it goes on into exports
# A range narrows or widens towards the errors that remain.
_RANGE_AFTER_RUNS = 0.85  # of the stated one, before those errors are looked at
_RANGE_PRIOR_RUNS = 4  # how many runs that expectation is worth
_RANGE_DEVIATIONS = 1.44  # holds 85% of a normal distribution


@dataclass(frozen=True)
class Inference:
    software: str  # the framework
    setting: str
    value: Any
    chance: float  # against the default


@dataclass(frozen=True)
class Learned:
    constants: Constants  # with the inferred settings
    inferred: tuple[Inference, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One figure of one layout, or a bound on it."""

    case: Case
    table: str
    quantity: str | None  # None is the share of the memory that the layout needs
    value: float
    side: int = 0  # 1: the truth is above `value`; -1: it is below; 0: it is `value`
    affects: str = "memory"  # or time: the constants that it fits
    noise: float = _BOUND_NOISE
    weight: float = 1.0


@dataclass(frozen=True)
class Factor:
    """Multiplies a constant, in one scope or in all."""

    constant: str
    scope: str | None
    spread: float


def learn_site(
    predictor: Predictor,
    runs: Sequence[Measurement],
    start: Constants,
    weights: Mapping[str, float] | None = None,
    max_oom_miss: float = MAX_OOM_MISS,
) -> Learned:
    """`weights` scale whole tables, and one of weight 0 is ignored."""
    weights = weights or {}
    runs = [run for run in runs if weights.get(run.table) != 0]
    seen = [
        replace(each, weight=each.weight * weights.get(each.table, 1.0))
        for each in observe(predictor, runs, start)
    ]
    memory, times = ([e for e in seen if e.affects == sort] for sort in ("memory", "time"))
    constants, inferred = _with_software(predictor, memory, start, max_oom_miss)
    constants = _fitted(predictor, times, constants)[0]
    ranges = _range_factors(predictor, seen, constants)
    return Learned(constants.updated(ranges, fitted_on(runs)), inferred)


def fitted_on(runs: Sequence[Measurement]) -> frozenset[str]:
    return frozenset(
        f"{r.case.generation}/{r.case.software}" for r in runs if r.case and r.measured
    )


def observe(
    predictor: Predictor, runs: Sequence[Measurement], constants: Constants
) -> list[Observation]:
    """Repeats of a layout count once, and a long table is thinned evenly."""
    layouts = grouped_by(runs, lambda r: r if r.repeats is None else (r.table, r.status, r.repeats))
    found = [
        each for repeats in layouts.values() for each in _of_layout(predictor, repeats, constants)
    ]
    kept = []
    for alike in grouped_by(found, lambda each: (each.table, each.quantity, each.side)).values():
        count = min(len(alike), MAX_LAYOUTS)
        kept += [alike[(2 * index + 1) * len(alike) // (2 * count)] for index in range(count)]
    return kept


def log_errors(predictor: Predictor, seen: Sequence[Observation], constants: Constants) -> Array:
    """Returns the logarithm of each prediction over its observation, or 0 where a bound holds."""
    cases = {id(each.case): each.case for each in seen}
    estimates = {key: predictor.estimate_case(case, constants) for key, case in cases.items()}
    errors = []
    for each in seen:
        estimate = estimates[id(each.case)]
        predicted = estimate.values[each.quantity] if each.quantity else estimate.memory_share
        error = log(predicted / each.value)
        errors.append(each.side * min(0, each.side * error - _BOUND_MARGIN) if each.side else error)
    return np.array(errors)


def scaled(
    predictor: Predictor, constants: Constants, factors: Sequence[Factor], logs: Array
) -> Constants:
    """Returns the constants times the factors, each held to its limit."""
    values: Values = {}
    for factor, size in zip(factors, logs, strict=True):
        own = values.setdefault(factor.constant, dict(constants.values[factor.constant]))
        for scope in [factor.scope] if factor.scope else list(own):
            own[scope] = own.get(scope, own[DEFAULT]) * exp(size)
    priors = predictor.constants.priors
    return constants.updated(
        {
            name: {scope: min(value, priors[name].most_for(scope)) for scope, value in own.items()}
            for name, own in values.items()
        }
    )


def _of_layout(
    predictor: Predictor, repeats: Sequence[Measurement], constants: Constants
) -> Iterator[Observation]:
    run = repeats[0]
    if not run.case or run.status == "failed":
        return
    estimate = predictor.estimate_case(run.case, constants)
    side, weight = (-1, _SUCCESS_WEIGHT) if run.status == "ok" else (1, 1.0)
    verdict = Observation(
        case=run.case, table=run.table, quantity=None, value=1.0, side=side, weight=weight
    )
    if estimate.memory_share**side < 1.5:  # otherwise it agrees by too much to tell anything
        yield verdict
    for name, quantity in predictor.quantities.items():
        if not 0 < estimate.values.get(name, 0) < float("inf"):
            continue
        own = replace(verdict, quantity=name, affects=quantity.affects, weight=quantity.weight)
        if values := [each.measured[name] for each in repeats if name in each.measured]:
            yield replace(own, value=median(values), side=0, noise=quantity.noise)
        if bounds := [each.at_least[name] for each in repeats if name in each.at_least]:
            yield replace(own, value=max(bounds), side=1)


def _factors(predictor: Predictor, seen: Sequence[Observation]) -> Iterator[Factor]:
    """What is learned of one GPU or framework carries over to the others, unless they ran too."""
    for name, prior in predictor.constants.priors.items():
        spread = prior.site_spread or _SITE_SPREAD * max(prior.spread, prior.scope_spread)
        if spread and prior.affects == seen[0].affects:
            yield Factor(name, None, spread)
            scopes = sorted({getattr(each.case, prior.by or "", "") for each in seen} - {""})
            if len(scopes) > 1 and (prior.site_spread or prior.scope_spread):
                yield from (Factor(name, scope, spread / 2) for scope in scopes)


def _fitted(
    predictor: Predictor,
    seen: Sequence[Observation],
    start: Constants,
    max_oom_miss: float = MAX_OOM_MISS,
) -> tuple[Constants, float]:
    """Returns the constants that best explain observations of one sort, and the fit's cost."""
    here = log_errors(predictor, seen, start)
    if not here.any():
        return start, 0.0
    is_oom = np.array([each.quantity is None and each.side == 1 for each in seen])
    unexplained = is_oom & (-here > log(max_oom_miss) + _BOUND_MARGIN)

    def matters(factor: Factor) -> bool:
        moved = (scaled(predictor, start, [factor], np.array([s * factor.spread])) for s in (-1, 1))
        return any(abs(log_errors(predictor, seen, c) - here).max() > _LEAST_EFFECT for c in moved)

    def errors(logs: Array) -> Array:
        found = log_errors(predictor, seen, scaled(predictor, start, factors, logs))
        return np.where(unexplained, noise, found)  # which no factor moves, though software may

    factors = list(filter(matters, _factors(predictor, seen)))
    spreads = np.array([factor.spread for factor in factors])
    noise = OUTLIER_NOISES * np.array([each.noise for each in seen])
    weights = OUTLIER_NOISES**2 * np.array([each.weight for each in seen])
    # The first pass takes nothing for an outlier, or a site that is far off would be all outliers.
    wider = max(1.0, float(np.median(abs((here / noise)[here != 0]))))
    logs = None
    for scale in dict.fromkeys((wider, 1.0)):
        logs, cost = solve(
            errors, spreads, noise=noise * scale, weights=weights * scale**2, start=logs
        )
    assert logs is not None
    return scaled(predictor, start, factors, logs), cost


def _with_software(
    predictor: Predictor, memory: Sequence[Observation], start: Constants, max_oom_miss: float
) -> tuple[Constants, tuple[Inference, ...]]:
    """Fits the memory, on other software wherever that explains it clearly better.

    Times are not asked, since a faster kernel looks much like a faster GPU.
    """
    odds = {
        (each.case.software, setting, value): odds
        for each in memory
        for setting, values in predictor.alternatives(
            predictor.subject_of(each.case, start)
        ).items()
        for value, odds in values.items()
    }
    (constants, cost), inferred = _fitted(predictor, memory, start, max_oom_miss), []
    while odds:
        assumed = {key: start.updated({}, software={key[0]: {key[1]: key[2]}}) for key in odds}
        fits = {
            key: _fitted(predictor, memory, each, max_oom_miss) for key, each in assumed.items()
        }
        gains = {key: cost - fits[key][1] + log(odds[key]) for key in odds}
        best = max(gains, key=gains.__getitem__)
        if gains[best] < log(_LEAST_ODDS):
            break
        inferred.append(Inference(*best, float(expit(gains[best]))))
        start, (constants, cost) = assumed[best], fits[best]
        odds = {key: each for key, each in odds.items() if key[:2] != best[:2]}
    return constants, tuple(inferred)


def _range_factors(
    predictor: Predictor, seen: Sequence[Observation], constants: Constants
) -> Values:
    """Returns the factors on the stated ranges, for each framework that ran."""
    sizes: dict[tuple[str, str], list[float]] = {}
    for each, error in zip(seen, log_errors(predictor, seen, constants), strict=True):
        name, software = f"{each.affects}_range_factor", each.case.software
        estimate = predictor.estimate_case(each.case, constants)
        stated = estimate.range if each.affects == "time" else estimate.memory_range
        if stated and not each.side and name in constants.values:
            width = log(stated[1] / stated[0]) / 2 / constants.get(name, software)
            sizes.setdefault((name, software), []).append(abs(error) / max(width, 1e-3))
    factors: Values = {}
    for (name, software), own in sizes.items():
        expected = _RANGE_AFTER_RUNS + (1 - _RANGE_AFTER_RUNS) / (1 + len(own))
        unseen = _RANGE_DEVIATIONS * (1 + 2 / len(own))  # a fit flatters the few runs that it saw
        squares = sum(min(unseen * size, 2.0) ** 2 for size in own)
        variance = (_RANGE_PRIOR_RUNS * expected**2 + squares) / (_RANGE_PRIOR_RUNS + len(own))
        factors.setdefault(name, {})[software] = sqrt(variance)
    return factors
