"""The settings that turn a speed into days and money, and choose among clusters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from autotune.errors import InvalidInput
from autotune.specs.inputs.settings import setting
from autotune.specs.inputs.values import fold, integer, number, several

ANY_GPU = ""  # the key of a price that names no GPU
_QUANTITY = re.compile(r"([\d.]+(?:e\+?\d+)?)\s*([a-z]*)")
_TOKENS = {
    **dict.fromkeys(("k", "thousand"), 1e3),
    **dict.fromkeys(("m", "million"), 1e6),
    **dict.fromkeys(("b", "bn", "g", "billion"), 1e9),
    **dict.fromkeys(("t", "trillion"), 1e12),
}
_DAYS = {
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 1 / 24),
    **dict.fromkeys(("d", "day", "days"), 1),
    **dict.fromkeys(("w", "wk", "week", "weeks"), 7),
    **dict.fromkeys(("mo", "month", "months"), 30),
}


def _with_unit(name: str, value: Any, units: Mapping[str, float], example: str) -> float:
    if not isinstance(value, str):
        return number(name, value)
    found = _QUANTITY.fullmatch(re.sub(r"(?<=\d)[,_](?=\d{3})", "", value.strip().lower()))
    if not found or (found[2] and found[2] not in units):
        raise InvalidInput(f"{name} must be a number such as {example}, not {value!r:.60}.")
    return number(name, found[1]) * units.get(found[2], 1)


def _tokens(value: Any) -> int:
    tokens = _with_unit("train_tokens", value, _TOKENS, "300B or 1.5T")
    return integer("train_tokens", round(min(tokens, 1e18)), high=1e17)


def _days(value: Any) -> float:
    return number("deadline", _with_unit("deadline", value, _DAYS, "36h, 90d or 6w"), high=1e6)


def _prices(value: Any) -> dict[str, float]:
    if not isinstance(value, Mapping):
        words = (str(word).rpartition("=") for word in several(value))
        pairs = [(gpu, price) for gpu, _, price in words]
        gpus = {fold(gpu) for gpu, _ in pairs}
        # A bare number after a GPU's price may be its decimals, as in h100=2,2.
        if len(pairs) != len(gpus) or not pairs or any(gpu == ANY_GPU for gpu, _ in pairs[1:]):
            raise InvalidInput(
                "price takes one number, as in 2.5, or one for each GPU, as in h100=2.5,b200=4. "
                "Write decimals with a point, and a price for all other GPUs first."
            )
        value = {gpu: price.strip().strip("$\N{EURO SIGN}\N{POUND SIGN}") for gpu, price in pairs}
    return {str(gpu).strip(): number("price", price, high=1e9) for gpu, price in value.items()}


@dataclass(frozen=True, kw_only=True)
class Price:
    price: Mapping[str, float] | None = setting(
        None,
        help="Of a GPU-hour, as in 2.5 or h100=2.5,b200=4. Without it, cost is in GPU-hours.",
        read=_prices,
        accepts="float | str | Mapping[str, float]",
        metavar="PRICE",
    )


@dataclass(frozen=True, kw_only=True)
class Tokens:
    train_tokens: int | None = setting(
        None, help="Tokens of the whole run, as in 300B or 1T.", read=_tokens
    )


@dataclass(frozen=True, kw_only=True)
class Deadline:
    deadline: float | None = setting(
        None, help="Time for the whole run, as in 36h or 90d.", read=_days, metavar="TIME"
    )


@dataclass(frozen=True, kw_only=True)
class Objective:
    objective: Literal["speed", "cost"] | None = setting(
        None, help="What chooses among clusters. Default: speed, or cost for a request rate."
    )


@dataclass(frozen=True, kw_only=True)
class Budget(Objective, Deadline, Tokens, Price):
    pass
