"""What each layout of a measured search would do if its site's software were not as assumed.

The settings and their odds are those that `calibrate` infers from.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.costs.constants import Constants
from autotune.jobs.training.learning import alternatives, assume
from autotune.jobs.training.option import Option
from autotune.jobs.training.predict import predict
from autotune.tuning.problem import Alternative

_MOST_PREDICTED = 60


def on_other_software(
    options: Sequence[Option], constants: Constants
) -> dict[Option, dict[tuple[str, str], Alternative]]:
    """Among many layouts only some are predicted again, which are as unlike as can be.

    Each of the rest gains or loses as much as the one whose time and memory divide most like its.
    """
    frameworks = np.array([option.layout.framework for option in options])
    models = _nearest_models(
        np.column_stack([_shares(options), np.equal.outer(frameworks, np.unique(frameworks))])
    )
    effects = {index: _effects(options[index], constants) for index in set(models)}
    return {
        option: {
            key: Alternative(
                odds=odds,
                value=option.value * speed,
                memory_share=option.prediction.memory_share * memory,
            )
            for key, (odds, speed, memory) in effects[model].items()
        }
        for option, model in zip(options, models, strict=True)
    }


def _effects(
    option: Option, constants: Constants
) -> dict[tuple[str, str], tuple[float, float, float]]:
    """Returns each alternative's odds, and its factors on speed and on memory."""
    subject = option.job, option.layout
    assumed, found = predict(*subject, constants), {}
    for setting, values in alternatives(subject).items():
        for value, odds in values.items():
            other = predict(*assume(subject, {setting: value}), constants)
            found[f"{setting} of {option.layout.framework}", str(value)] = (
                odds,
                assumed.step_seconds / other.step_seconds,
                other.memory_share / assumed.memory_share,
            )
    return found


def _shares(options: Sequence[Option]) -> NDArray[np.float64]:
    """Returns how each option's time divides, and beside it how its memory does."""
    blocks = []
    for parts in ([o.prediction.time for o in options], [o.prediction.memory for o in options]):
        names = dict.fromkeys(name for each in parts for name in each)
        sizes = np.array([[each.get(name, 0.0) for name in names] for each in parts])
        blocks.append(sizes / sizes.sum(axis=1, keepdims=True))
    return np.hstack(blocks)


def _nearest_models(points: NDArray[np.float64]) -> list[int]:
    """Chooses models, each the point farthest from those before, and returns every point's."""
    nearest, distances = np.zeros(len(points), dtype=int), np.full(len(points), np.inf)
    for _ in range(min(len(points), _MOST_PREDICTED)):
        model = distances.argmax()
        to_model = np.abs(points - points[model]).sum(axis=1)
        nearest[to_model < distances] = model
        distances = np.minimum(distances, to_model)
    return list(map(int, nearest))
