"""Learn one site from its runs: its software settings, its constants, and how far to trust them.

The settings are discrete and the constants continuous, and either may explain a run. So each
alternative is judged by the best fit of the constants that it allows, and by its prior odds.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import log, sqrt
from typing import Any

import numpy as np
from scipy.special import expit

from autotune.costs.constants import Constants, Values
from autotune.costs.fitting.observations import Observation, grouped_by, observe, say_of
from autotune.costs.fitting.predictor import Measurement, Predictor
from autotune.costs.fitting.slopes import affects, log_ratios
from autotune.costs.fitting.solver import OUTLIER_NOISES, Bounds, Factor, Fit, begin, scopes_of

MOST_LAYOUTS = 40  # of a table; more add time and little else
LOOSENED = 2.0  # how much further one site may lie from the shipped constants than priors allow
# A site's own OOM must not be predicted to fit afterwards, unless its other runs deny it.
_OWN_BOUNDS = Bounds(noise=0.012, margin=0.01, unexplained=0.001)
_LEAST_EFFECT = 0.01  # a setting that moves no run by this much cannot be told from the runs
# With so few runs, one that errs by itself must not pass for the site (benchmarks/few_runs.py).
_NOISIER_TIMES = 1.4
_LEAST_ODDS = 3  # on which a setting is inferred, since it goes on into exports
_MOST_LINEARISATIONS = 4  # they end once the solver's stand-in agrees with the formulas
# A range narrows towards the errors that the runs would have had if each had been left out.
_RANGE_AFTER_RUNS = 0.7  # of the stated one, before those errors are looked at
_RANGE_PRIOR_RUNS = 4  # how many runs that expectation is worth
_RANGE_DEVIATIONS = 1.44  # holds 85% of a normal distribution


@dataclass(frozen=True)
class Inference:
    software: str  # the framework
    setting: str
    value: Any
    chance: float  # against the next likeliest value of the same setting, or its default


@dataclass(frozen=True)
class Learned:
    constants: Constants  # with the inferred settings
    inferred: tuple[Inference, ...] = ()


def learn_site(
    predictor: Predictor,
    runs: Sequence[Measurement],
    start: Constants,
    weights: Mapping[str, float] | None = None,
) -> Learned:
    """`weights` scale the say of whole tables, and one of weight 0 is ignored."""
    weights = weights or {}
    runs = [run for run in runs if weights.get(run.table) != 0]
    fit = _begin(predictor, runs, start, weights, MOST_LAYOUTS)
    if not fit:
        return Learned(start)
    timed = [affects(predictor, each) == "time" for each in fit.observations]
    fit = replace(fit, noise=fit.noise * np.where(timed, _NOISIER_TIMES, 1))
    fit, inferred = _with_software(fit)
    for _ in range(_MOST_LINEARISATIONS):
        expected, fit = fit.errors, fit.anchored()
        if np.abs(fit.errors - expected).max() < _LEAST_EFFECT:
            break
        fit = _settled(fit.linearised())
    constants = fit.constants.updated(_ranges(fit), fitted_on(runs), by_software(inferred))
    return Learned(constants, inferred)


def infer_software(
    predictor: Predictor, runs: Sequence[Measurement], start: Constants, most: int
) -> tuple[Inference, ...]:
    """Returns the settings alone, judged on at most `most` layouts."""
    if not any(run.case and predictor.alternatives(run.case.subject) for run in runs):
        return ()
    fit = _begin(predictor, runs, start, {}, most)
    if not fit:
        return ()
    # No constant is kept from this fit, so memory that is far off has to be put down to software.
    priors = predictor.constants.priors
    of_memory = [priors[factor.constant or ""].affects == "memory" for factor in fit.factors]
    return _with_software(replace(fit, spreads=fit.spreads / np.where(of_memory, 2, 1)))[1]


def by_software(inferred: Sequence[Inference]) -> dict[str, dict[str, Any]]:
    groups = grouped_by(inferred, lambda each: each.software)
    return {name: {each.setting: each.value for each in own} for name, own in groups.items()}


def fitted_on(runs: Sequence[Measurement]) -> frozenset[str]:
    return frozenset(
        f"{r.case.generation}/{r.case.software}" for r in runs if r.case and r.measured
    )


def _begin(
    predictor: Predictor,
    runs: Sequence[Measurement],
    start: Constants,
    weights: Mapping[str, float],
    most: int,
) -> Fit | None:
    observations = observe(predictor, runs, start, most)
    factors = list(_factors(predictor, observations))
    if not observations or not factors:
        return None
    say = say_of(observations, {each.table: "" for each in observations}, weights)
    return replace(begin(predictor, start, observations, factors, say), bounds=_OWN_BOUNDS)


def _factors(predictor: Predictor, observations: Sequence[Observation]) -> Iterator[Factor]:
    """What is learned of one GPU or framework carries over to the others, unless they ran too."""
    for name, prior in predictor.constants.priors.items():
        if spread := prior.site_spread or LOOSENED * prior.spread:
            yield Factor(name, None, spread, (True,) * len(observations))
        scopes = scopes_of(observations, prior.by)
        apart = LOOSENED * prior.scope_spread or (len(scopes) > 1) * prior.site_spread / 2
        yield from (Factor(name, scope, apart, rows) for scope, rows in scopes.items() if apart)


def _settled(fit: Fit) -> Fit:
    """A run that is far off may be an outlier, or the truth about its site. Both are tried."""
    trusting = replace(fit, reach=10 * OUTLIER_NOISES).solved()
    both = (replace(each, reach=OUTLIER_NOISES).solved() for each in (trusting, fit))
    return min(both, key=lambda each: each.cost)


def _with_software(fit: Fit) -> tuple[Fit, tuple[Inference, ...]]:
    """Takes the alternative that gains most, again and again, while one is clearly likelier."""
    predictor, inferred = fit.predictor, []
    odds = {
        (each.case.software, setting, value): odds
        for each in fit.observations
        for setting, values in predictor.alternatives(each.subject).items()
        for value, odds in values.items()
    }
    fit = _settled(fit)
    while odds:
        here = log_ratios(predictor, fit.observations, constants := fit.constants)
        tried = {}
        for choice in list(odds):
            observations = [_assuming(predictor, each, *choice) for each in fit.observations]
            change = log_ratios(predictor, observations, constants) - here
            if np.abs(change).max() < _LEAST_EFFECT:
                del odds[choice]
            else:
                other = replace(fit, observations=observations, offsets=fit.offsets + change)
                tried[choice] = _settled(other)
        gains = {c: fit.cost - other.cost + log(odds[c]) for c, other in tried.items()}
        if not gains or gains[best := max(gains, key=gains.__getitem__)] < log(_LEAST_ODDS):
            break
        rivals = [choice for choice in gains if choice[:2] == best[:2]]
        runner_up = max([0, *(gains[choice] for choice in rivals if choice != best)])
        inferred.append(Inference(*best, float(expit(gains[best] - runner_up))))
        fit = _settled(tried[best].anchored())
        odds = {choice: each for choice, each in odds.items() if choice not in rivals}
    return fit, tuple(inferred)


def _assuming(
    predictor: Predictor, observation: Observation, software: str, setting: str, value: Any
) -> Observation:
    if observation.case.software != software:
        return observation
    return replace(observation, subject=predictor.assume(observation.subject, {setting: value}))


def _ranges(fit: Fit) -> Values:
    """Returns the factors on the stated ranges, for each framework that ran."""
    predictor, constants, errors = fit.predictor, fit.constants, fit.errors_left_out()
    sizes: dict[tuple[str, str], list[float]] = {}
    for each, error in zip(fit.observations, errors, strict=True):
        sort = affects(predictor, each)
        name, software = f"{sort}_range_factor", each.case.software
        if each.side or name not in constants.values:
            continue
        estimate = predictor.estimate(each.subject, constants)
        if stated := estimate.range if sort == "time" else estimate.memory_range:
            width = log(stated[1] / stated[0]) / 2 / constants.get(name, software)
            sizes.setdefault((name, software), []).append(abs(error) / max(width, 1e-3))
    factors: Values = {}
    for (name, software), own in sizes.items():
        expected = _RANGE_AFTER_RUNS + (1 - _RANGE_AFTER_RUNS) / (1 + len(own))
        seen = sum(min(_RANGE_DEVIATIONS * size, 2.0) ** 2 for size in own)
        variance = (_RANGE_PRIOR_RUNS * expected**2 + seen) / (_RANGE_PRIOR_RUNS + len(own))
        factors.setdefault(name, {})[software] = sqrt(variance)
    return factors
