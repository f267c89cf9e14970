"""Check one value, whether it came from Python, a flag or a cell of a table."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from autotune.errors import InvalidInput

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0", "0.0"), False),
}
_MOST_CHOICES_LISTED = 12


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the entries that mean "not given": None, an empty cell, and pandas' NaN."""
    return {
        key: value
        for key, value in values.items()
        if value is not None
        and not (isinstance(value, str) and not value.strip())
        and not (isinstance(value, float) and math.isnan(value))
    }


def number(name: str, value: Any, *, low: float | None = None, high: float = math.inf) -> float:
    """A finite number from `low` to `high`. Without `low`, any positive one."""
    parsed = _finite(name, value, "a number")
    if low is None and parsed <= 0:
        raise InvalidInput(f"{name} must be above 0, not {parsed:g}.")
    if low is not None and parsed < low:
        raise InvalidInput(f"{name} must be at least {low:g}, not {parsed:g}.")
    if parsed > high:
        raise InvalidInput(f"{name} may be at most {high:,g}, not {parsed:,g}.")
    return parsed


def integer(name: str, value: Any, *, low: int = 1, high: int = 2**53) -> int:
    """A whole number from `low` to `high`. A spreadsheet's 8.0 counts as 8."""
    parsed = _finite(name, value, "a whole number")
    if not parsed.is_integer():
        raise InvalidInput(
            f"{name} must be a whole number, not {value}. The nearest is {max(low, round(parsed))}."
        )
    if parsed < low:
        raise InvalidInput(f"{name} must be at least {low}, not {int(parsed)}.")
    if parsed > high:
        raise InvalidInput(f"{name} may be at most {high:,}, not {int(parsed):,}.")
    return int(parsed)


def _finite(name: str, value: Any, expected: str) -> float:
    parsed = math.nan
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            parsed = float(value)
        except (ValueError, OverflowError):
            parsed = math.nan
    if not math.isfinite(parsed):
        raise InvalidInput(f"{name} must be {expected}, not {_shown(value)}.")
    return parsed


def boolean(name: str, value: Any) -> bool:
    parsed = _BOOLEANS.get(str(value).strip().lower())
    if parsed is None:
        raise InvalidInput(f"{name} must be true or false, not {_shown(value)}.")
    return parsed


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
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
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
    matches = difflib.get_close_matches(fold(value[:200]), by_folded, n=1, cutoff=0.5)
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
