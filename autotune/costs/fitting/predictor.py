"""What a fit needs to know of a job's predictions, and of the runs that were measured."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from autotune.costs.constants import Constants
from autotune.costs.profile import ConstantSet

_Item = TypeVar("_Item")


@dataclass(frozen=True, kw_only=True)
class Case:
    """One run's job and layout, without its labels or its outcome."""

    subject: Any  # what the predictor's `estimate` takes
    generation: str
    software: str  # the framework or engine
    kernels: str = ""  # whose compute kernels that software runs, where constants depend on it
    label: str  # a few words that tell the run from its neighbours


@dataclass(frozen=True, kw_only=True)
class Estimate:
    values: Mapping[str, float]  # by quantity
    memory_share: float  # above 1 it does not fit
    range: tuple[float, float] | None = None  # of the main quantity
    memory_range: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Quantity:
    """Something that a run may have measured."""

    unit: str
    noise: float  # the relative error that a good model still makes; a fit heeds larger ones less
    affects: str = "time"  # or memory: the constants that it fits
    weight: float = 1.0
    # How far all of a table's runs may be off together, for reasons that no column states.
    site_noise: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Predictor:
    constants: ConstantSet
    quantities: Mapping[str, Quantity]  # the first is the main one, which ranks a sweep
    estimate: Callable[[Any, Constants], Estimate]
    # For each software setting that a subject leaves unknown, the values that it may have other
    # than its default, with their odds against the default.
    alternatives: Callable[[Any], Mapping[str, Mapping[Any, float]]] = lambda subject: {}
    # The subject with these settings in place of those that it leaves unknown.
    assume: Callable[[Any, Mapping[str, Any]], Any] = lambda subject, settings: subject

    @property
    def main(self) -> str:
        return next(iter(self.quantities))

    def subject_of(self, case: Case, constants: Constants) -> Any:
        """Returns the case's subject, with the software that a profile has inferred."""
        inferred = constants.software.get(case.software)
        return self.assume(case.subject, inferred) if inferred else case.subject

    def estimate_case(self, case: Case, constants: Constants) -> Estimate:
        return self.estimate(self.subject_of(case, constants), constants)


@dataclass(frozen=True, kw_only=True, eq=False)
class Measurement:
    """How one run ended."""

    case: Case | None  # None where there is no prediction for it
    status: str  # ok, oom or failed
    measured: Mapping[str, float] = field(default_factory=dict)  # by quantity
    at_least: Mapping[str, float] = field(default_factory=dict)  # what it had asked for at its OOM
    table: str = ""
    repeats: Hashable = None  # equal for runs of the same job and layout


def grouped_by(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    groups: dict[Any, list[_Item]] = {}
    for each in items:
        groups.setdefault(key(each), []).append(each)
    return groups
