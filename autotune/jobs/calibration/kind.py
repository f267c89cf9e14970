"""What scoring and fitting need to know of one kind of table, such as training runs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from autotune.costs.fitting.predictor import Case, Predictor


@dataclass(frozen=True, kw_only=True)
class Kind(Predictor):
    columns: Collection[str]  # that a table may have, beside the labels and status
    higher_is_better: bool
    case: Callable[[Mapping[str, str]], Case]  # raises InvalidInput where there is no prediction
    measured: Callable[[Mapping[str, str]], dict[str, float]]  # of a row, by quantity
