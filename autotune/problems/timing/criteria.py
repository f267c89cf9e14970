"""Read the direction and the tolerance by which runs are judged."""

from typing import Any

from autotune.errors import InvalidInput
from autotune.inputs.values import choice, number
from autotune.tuning.problem import Direction

_MAXIMIZE = {"maximize": True, "maximise": True, "minimize": False, "minimise": False}


def direction_from(given: Any) -> Direction:
    return "maximize" if _MAXIMIZE[choice("direction", given, _MAXIMIZE)] else "minimize"


def tolerance_from(given: Any, default: float) -> float:
    """A share, as 0.02 or 2%."""
    if given is None:
        return default
    amount, percent = amount_from("tolerance", given)
    if amount >= 1 and not percent:
        raise InvalidInput(f"tolerance is a share: write {amount / 100:g} or {amount:g}%.")
    return amount


def amount_from(name: str, given: Any) -> tuple[float, bool]:
    """The number, and whether it was a percentage, which is returned as a share."""
    percent = isinstance(given, str) and given.strip().endswith("%")
    amount = number(name, given.strip()[:-1] if percent else given, low=0)
    return amount / 100 if percent else amount, percent
