"""The direction and the tolerance by which raced runs are judged."""

from dataclasses import dataclass
from typing import Any, Literal

from autotune.errors import InvalidInput
from autotune.specs.inputs.settings import setting
from autotune.specs.inputs.values import choice, number

Direction = Literal["minimize", "maximize"]
TOLERANCE = 0.02
_MAXIMIZE = {"maximize": True, "maximise": True, "minimize": False, "minimise": False}


def direction_from(given: Any) -> Direction:
    return "maximize" if _MAXIMIZE[choice("direction", given, _MAXIMIZE)] else "minimize"


def tolerance_from(given: Any, default: float = TOLERANCE) -> float:
    """Reads a share, written as 0.02 or 2%."""
    if given is None:
        return default
    amount, percent = amount_from("tolerance", given)
    if amount >= 1 and not percent:
        raise InvalidInput(f"tolerance is a share: write {amount / 100:g} or {amount:g}%.")
    return amount


def amount_from(name: str, given: Any) -> tuple[float, bool]:
    """Returns the number, and whether it was a percentage, which is returned as a share."""
    percent = isinstance(given, str) and given.strip().endswith("%")
    amount = number(name, given.strip()[:-1] if percent else given, low=0)
    return amount / 100 if percent else amount, percent


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    tolerance: float = setting(
        TOLERANCE,
        help="Settings shown to be this close are equal. Default: 2%.",
        read=tolerance_from,
        accepts="float | str",
        metavar="SHARE",
    )
