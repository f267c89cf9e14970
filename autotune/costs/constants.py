"""Constants of the cost models: what a data sheet does not say and a measurement can.

Each has a prior from a named source. One may differ by GPU, by software (a framework or an engine)
or by the kind of network, never by anything else.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from autotune.specs.hardware.cluster import generations

DEFAULT = "default"  # the scope of whatever has no value of its own

GENERATIONS = tuple(generations())

Values = dict[str, dict[str, float]]  # constant -> scope -> value


@dataclass(frozen=True, kw_only=True)
class Prior:
    values: Mapping[str, float]  # by scope
    source: str
    by: str | None = None  # generation, software, kernels, engine or network
    spread: float = 0.0  # how far a fit may move it, as a deviation of its log; 0 holds it
    scope_spread: float = 0.0  # the same for one scope against the others
    site_spread: float = 0.0  # the same for a user's own site, where it is unusually wide
    most: float = float("inf")
    affects: str = "time"  # or memory
    table: str = ""  # of kernels, to which a constant of the cost model is fitted
    scales: Sequence[str] = ()  # the cost model's constants on which a site factor acts

    def most_for(self, scope: str) -> float:
        """A CPU has no data sheet here, so it may well beat its nominal figures."""
        return float("inf") if scope == "cpu" else self.most


@dataclass(frozen=True, eq=False)
class Constants:
    values: Values
    # What `autotune calibrate` was given, as "generation/software" pairs.
    fitted_on: frozenset[str] = field(default_factory=frozenset)
    kernels: "Constants | None" = None  # the kernels' constants, where a profile has its own
    # By framework, the settings that `autotune calibrate` inferred.
    software: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def get(self, name: str, scope: str = DEFAULT) -> float:
        scopes = self.values[name]
        return scopes.get(scope, scopes[DEFAULT])

    def updated(
        self,
        values: Values,
        fitted_on: frozenset[str] = frozenset(),
        software: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> "Constants":
        merged = {name: scopes | values.get(name, {}) for name, scopes in self.values.items()}
        inferred = dict(self.software)
        for name, settings in (software or {}).items():
            inferred[name] = {**inferred.get(name, {}), **settings}
        return replace(self, values=merged, fitted_on=self.fitted_on | fitted_on, software=inferred)


class Rates:
    """The value of each constant for one GPU generation and one software, as attributes."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self.__dict__.update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> float: ...


def priors_from(data: Mapping[str, Any]) -> dict[str, Prior]:
    """The entries of a data file, in which `value` is a number or a number for each scope."""
    priors = {}
    for name, entry in data.items():
        fields = dict(entry)
        value = fields.pop("value")
        scopes = value if isinstance(value, Mapping) else {DEFAULT: value}
        priors[name] = Prior(values={scope: float(v) for scope, v in scopes.items()}, **fields)
    return priors


def unfitted(priors: Mapping[str, Prior]) -> Constants:
    return Constants({name: dict(prior.values) for name, prior in priors.items()})
