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
from optuna.trial import FrozenTrial

Distributions = dict[str, BaseDistribution]

_LINEAR_UP_TO = 256  # times the least value


def distributions(dimensions: Mapping[str, Sequence[Any]]) -> Distributions:
    return {name: _distribution(values) for name, values in dimensions.items()}


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    kinds = set(map(type, values))
    if kinds == {int}:
        # The dashboard marks a logarithmic axis only at powers of ten, which hides tp 2 from tp 4.
        wide = 0 < _LINEAR_UP_TO * min(values) < max(values)
        return IntDistribution(min(values), max(values), log=wide)
    if kinds <= {int, float}:
        low, middle, high = min(values), sorted(values)[len(values) // 2], max(values)
        return FloatDistribution(low, high, log=low > 0 and middle < high / 4)
    return CategoricalDistribution(list(dict.fromkeys(map(_scalar, values))))


def as_before(known: Distributions, trials: Sequence[FrozenTrial]) -> Distributions:
    """Optuna refuses a parameter whose choices or kind differ from an earlier trial's."""
    kept = dict(known)
    for name, now in known.items():
        before = next((t.distributions[name] for t in trials if name in t.distributions), now)
        same_scale = getattr(before, "log", None) == getattr(now, "log", None)
        if (
            isinstance(now, CategoricalDistribution)
            or type(before) is not type(now)
            or not same_scale
        ):
            kept[name] = before
    return kept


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
    if type(value) is int and abs(value) > 2**53:  # Optuna holds every number as a float
        return False
    return type(value) in (int, float) and distribution.low <= value <= distribution.high
