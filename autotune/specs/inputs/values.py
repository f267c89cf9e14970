"""Check one value, whether it came from Python, a flag or a cell of a table."""

import difflib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Annotated, Any

from autotune.errors import InvalidInput

AnyPath = str | os.PathLike[str]

_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}
_BOUNDS = {
    "greater_than": "must be above",
    "greater_than_equal": "must be at least",
    "less_than_equal": "may be at most",
}
_MOST_CHOICES_LISTED = 12
_TYPO_LIKENESS = 0.7  # below it, a suggestion is more often another thing than a misspelling
_MOST_EXACT = 2**53  # of the whole numbers that a float holds
_DIGITS = re.compile("[0-9]{1,15}")
_SHORT_COUNT = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([km])")

_END = r"(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)"
_SPAN = re.compile(rf"{_END}\s*(?:-|\.\.)\s*{_END}")


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the entries that mean "not given": None, an empty cell, and pandas' NaN."""
    return {
        key: value
        for key, value in values.items()
        if value is not None
        and not (isinstance(value, str) and not value.strip())
        and not (isinstance(value, float) and math.isnan(value))
    }


def python_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns them with NumPy's and pandas' scalars and arrays as Python's numbers and lists."""
    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in values.items()}


def number(name: str, value: Any, *, low: float | None = None, high: float = math.inf) -> float:
    """Returns a finite number from `low` to `high`. Without `low`, it must be positive."""
    return float(_validated(name, value, float, low, high))


def integer(name: str, value: Any, *, low: float = 1, high: float = _MOST_EXACT) -> int:
    """Returns a whole number from `low` to `high`. A spreadsheet's 8.0 counts as 8.

    As in the lengths of sequences and batches, 8k is 8,192 and 1M is 1,048,576.
    """
    if isinstance(value, str) and (short := _SHORT_COUNT.fullmatch(value.strip().lower())):
        value = float(short[1]) * 1024 ** (1 + (short[2] == "m"))
    return int(_validated(name, value, int, low, high))


def boolean(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    return bool(_validated(name, str(value).strip().removesuffix(".0"), bool, None, None))


def _validated(name: str, value: Any, kind: type, low: float | None, high: float | None) -> Any:
    # Importing pydantic takes a tenth of a search, so a plain number in its range does without.
    plain = int(value) if isinstance(value, str) and _DIGITS.fullmatch(value) else value
    if type(plain) in (int, kind) and high is not None:
        is_high_enough = plain > 0 if low is None else plain >= low
        if is_high_enough and abs(plain) < _MOST_EXACT and plain <= high:
            return plain
    from pydantic import ValidationError

    try:
        return _adapter(kind, low, high).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
    if first["type"] == "int_from_float":
        nearest = max(low or 0, round(float(value)))
        raise InvalidInput(f"{name} must be a whole number, not {value}. The nearest is {nearest}.")
    if first["type"] in _BOUNDS:
        (bound,) = first["ctx"].values()
        limit, found = (f"{float(each):,.15g}" for each in (bound, value))
        raise InvalidInput(f"{name} {_BOUNDS[first['type']]} {limit}, not {found}.")
    raise InvalidInput(f"{name} must be {_KINDS[kind]}, not {_shown(value)}.")


@cache
def _adapter(kind: Any, low: float | None, high: float | None) -> Any:
    from pydantic import BeforeValidator, Field, TypeAdapter

    if kind is bool:
        return TypeAdapter(bool)
    as_number = TypeAdapter(Annotated[float, Field(allow_inf_nan=False)]).validate_python
    bounds = Field(gt=0, le=high) if low is None else Field(ge=low, le=high)
    # Text such as "1e3" is a number before it is a whole one. True and b"8" are no numbers at all.
    first = BeforeValidator(lambda v: as_number(None if isinstance(v, bool | bytes) else v))
    return TypeAdapter(Annotated[kind, bounds, first])


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """One of `choices`, in its own spelling, whatever the letter case or the kind of dash."""
    wanted = fold(str(value))
    for candidate in choices:
        if fold(candidate) == wanted:
            return candidate
    raise InvalidInput(f"Unknown {name} {_shown(value)}. {suggestion(str(value), choices)}")


def several(value: Any) -> list[Any]:
    """The values in a scalar, a collection, or text such as "1,2,4"."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        return list(value)
    return [value]


def reject_unknown(keys: Iterable[str], known: Collection[str], what: str = "setting") -> None:
    for key in keys:
        if key not in known:
            raise InvalidInput(f"Unknown {what} {_shown(key)}. {suggestion(str(key), known)}")


def fold(text: str) -> str:
    """The form in which two spellings of one name are equal."""
    return "-".join(text.lower().replace("_", " ").replace("-", " ").split())


def nearest(value: str, choices: Collection[str]) -> str | None:
    by_folded = {fold(candidate): candidate for candidate in choices}
    wanted = fold(value[:200])
    matches = difflib.get_close_matches(wanted, by_folded, n=1, cutoff=_TYPO_LIKENESS)
    # One that starts alike is likely meant too, as maximize for maximum.
    matches += [name for name in by_folded if len(wanted) > 3 and name.startswith(wanted[:5])]
    return by_folded[matches[0]] if matches else None


def suggestion(value: str, choices: Collection[str]) -> str:
    """A sentence or two that lead from a wrong name to a right one."""
    closest = nearest(value, choices)
    sentences = [f"Did you mean {closest}?"] if closest else []
    if len(choices) <= _MOST_CHOICES_LISTED or not closest:
        sentences.append(f"The choices are {', '.join(choices)}.")
    return " ".join(sentences)


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def span(given: Any) -> list[str] | None:
    """The two ends, the lower first. None for anything but a span."""
    match = _SPAN.fullmatch(given.strip()) if isinstance(given, str) else None
    return sorted(match.groups(), key=float) if match else None
