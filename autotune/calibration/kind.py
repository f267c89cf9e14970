"""What scoring and fitting need to know of one kind of table, such as training runs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.costs.constants import Constants
from autotune.costs.profile import ConstantSet


@dataclass(frozen=True, kw_only=True)
class Case:
    """One row's job and layout, without its labels or its outcome."""

    subject: Any  # what the kind's `estimate` takes
    generation: str
    software: str  # the framework or engine
    kernels: str = ""  # whose compute kernels that software runs, where constants depend on it
    label: str  # a few words that tell the row from its neighbours
    # A table that alone has one of these, such as its GPU, is scored by halves and not left out.
    marks: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Estimate:
    values: Mapping[str, float]  # by quantity
    memory_share: float  # above 1 it does not fit
    range: tuple[float, float] | None = None  # of the main quantity


@dataclass(frozen=True, kw_only=True)
class Quantity:
    """Something that a row may have measured."""

    unit: str
    noise: float  # the relative error that a good model still makes; a fit heeds larger ones less
    affects: str = "time"  # or memory: the constants that it fits
    weight: float = 1.0
    # How far all of a site's runs may be off together, for reasons that no column states.
    site_noise: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Kind:
    constants: ConstantSet
    columns: Collection[str]  # that a table may have, beside the labels and status
    quantities: Mapping[str, Quantity]  # the first is the main one, which ranks a sweep
    higher_is_better: bool
    case: Callable[[Mapping[str, str]], Case]  # raises InvalidInput where there is no prediction
    measured: Callable[[Mapping[str, str]], dict[str, float]]  # of an `ok` row, by quantity
    estimate: Callable[[Any, Constants], Estimate]

    @property
    def main(self) -> str:
        return next(iter(self.quantities))
