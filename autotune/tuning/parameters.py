"""Express settings as Optuna parameters, so that its dashboard plots the real dimensions."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

Distributions = dict[str, BaseDistribution]


def distributions(dimensions: Mapping[str, Sequence[Any]]) -> Distributions:
    return {name: _distribution(values) for name, values in dimensions.items()}


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    kinds = set(map(type, values))
    if kinds == {int}:
        return IntDistribution(min(values), max(values), log=min(values) > 0)
    if kinds <= {int, float}:
        return FloatDistribution(min(values), max(values))
    return CategoricalDistribution(list(dict.fromkeys(map(_scalar, values))))


def _scalar(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def parameters(settings: Mapping[str, Any], known: Distributions) -> dict[str, Any]:
    """The settings that `known` can express. A trial's `settings` attribute holds them all."""
    return {
        name: _scalar(settings[name])
        for name, distribution in known.items()
        if name in settings and _holds(distribution, _scalar(settings[name]))
    }


def _holds(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    return type(value) in (int, float) and distribution.low <= value <= distribution.high
