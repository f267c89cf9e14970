"""Evaluate the predictions of many observations, and how each follows each constant."""

from collections.abc import Sequence
from functools import cache
from math import exp, log

import numpy as np
from numpy.typing import NDArray

from autotune.costs.constants import Constants
from autotune.costs.fitting.observations import Observation, grouped_by
from autotune.costs.fitting.predictor import Predictor

Array = NDArray[np.float64]

_STEP = 0.05  # downward, since a constant may stand at its upper limit


def log_ratios(
    predictor: Predictor, observations: Sequence[Observation], constants: Constants
) -> Array:
    """Returns the logarithm of each prediction over what was observed."""
    ratios = np.empty(len(observations))
    for rows in _by_subject(observations):
        ratios[rows] = _of_subject(predictor, [observations[row] for row in rows], constants)
    return ratios


def slopes(
    predictor: Predictor,
    observations: Sequence[Observation],
    constants: Constants,
    names: Sequence[str],
) -> Array:
    """Returns d log(prediction) / d log(constant), with a row for each observation.

    Most constants do not touch a given run, and neighbouring runs are alike. So those that left
    the last run unmoved are nudged all at once, and one by one only where that moves this run.
    """
    priors = predictor.constants.priors
    fitted_by = np.array([affects(predictor, each) for each in observations])
    found = np.zeros((len(observations), len(names)))

    @cache
    def nudged(columns: tuple[int, ...]) -> Constants:
        values = {names[column]: constants.values[names[column]] for column in columns}
        return constants.updated(
            {name: {s: v * exp(-_STEP) for s, v in each.items()} for name, each in values.items()}
        )

    idle: set[int] = set()
    for rows in _by_subject(observations):
        own, sorts = [observations[row] for row in rows], set(fitted_by[rows])
        here = _of_subject(predictor, own, constants)
        wanted = [column for column, name in enumerate(names) if priors[name].affects in sorts]
        waiting = [(each,) for each in wanted if each not in idle]
        groups = [tuple(each for each in wanted if each in idle), *waiting]
        while groups:
            if not (group := groups.pop()):
                continue
            there = _of_subject(predictor, own, nudged(group))
            if there == here:
                idle.update(group)
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
            else:
                idle.discard(group[0])
                found[rows, group[0]] = np.subtract(here, there) / _STEP
    # A step's time says little of the allocator, though a full GPU is a slower one.
    return found * np.equal.outer(fitted_by, [priors[name].affects for name in names])


def affects(predictor: Predictor, observation: Observation) -> str:
    """Returns whether an observation is of time or of memory."""
    name = observation.quantity
    return predictor.quantities[name].affects if name else "memory"


def _by_subject(observations: Sequence[Observation]) -> list[list[int]]:
    rows = range(len(observations))
    return list(grouped_by(rows, lambda row: id(observations[row].case)).values())


def _of_subject(
    predictor: Predictor, observations: Sequence[Observation], constants: Constants
) -> list[float]:
    estimate = predictor.estimate(observations[0].subject, constants)
    return [
        log((estimate.values[e.quantity] if e.quantity else estimate.memory_share) / e.value)
        for e in observations
    ]
