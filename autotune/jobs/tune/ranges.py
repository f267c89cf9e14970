"""The values of a knob that is given as a range. They are computed in decimal, and so are exact."""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping
from decimal import Context, Decimal, localcontext
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import boolean, number

RANGE_KEYS = ("from", "to", "step", "times", "log")
_LEAST_LINEAR_STEPS = 400  # of a real range. Its step is a power of ten, so there are under 4,000
_LOG_STEPS = 2000
_WIDE_ENOUGH = Context(prec=400)  # for the largest float, in whole


def range_values(name: str, given: Mapping[str, Any], most: int) -> list[int | float]:
    first, last = (_exact(f"{name}.{k}", given.get(k), -math.inf) for k in ("from", "to"))
    log = boolean(f"{name}.log", given.get("log", False))
    if first > last:
        raise InvalidInput(f"{name}: `from` ({first}) must not be above `to` ({last}).")
    if ("step" in given) + ("times" in given) + log > 1:
        raise InvalidInput(f"{name}: give only one of `step`, `times` and `log`.")
    if (log or "times" in given) and first <= 0:
        raise InvalidInput(f"{name}: `times` and `log` need `from` above 0.")
    # As in Python, 1.0 is a float. YAML's 1e3 arrives as text, and is a whole number.
    whole = not any(_is_real(given[key]) for key in ("from", "to"))
    with localcontext(_WIDE_ENOUGH):
        if first < last and log:
            return _logarithmic(first, last, whole)
        if first < last and not whole and not given.keys() & {"step", "times"}:
            return _linear(first, last)
        values = list(itertools.islice(_stepped(name, given, first, last), most + 1))
    if len(values) > most:
        raise InvalidInput(
            f"The knob {name} may have {most:,} values. Give a larger `step`, or `log: true`."
        )
    if len(values) == 1 and first < last:
        raise InvalidInput(f"{name}: the first step from {first} is past {last}. Make it smaller.")
    return values


def _exact(name: str, given: Any, low: float | None = None) -> Decimal:
    checked = number(name, given, low=low)
    digits = isinstance(given, str) and given.strip().lstrip("+-").isdecimal()
    return Decimal(int(given) if digits or isinstance(given, numbers.Integral) else repr(checked))


def _is_real(end: Any) -> bool:
    if isinstance(end, str):
        return "." in end or not float(end).is_integer()
    return not isinstance(end, numbers.Integral)


def _stepped(
    name: str, given: Mapping[str, Any], first: Decimal, last: Decimal
) -> Iterator[int | float]:
    step = _exact(f"{name}.step", given.get("step", 1))
    times = _exact(f"{name}.times", given.get("times", 1))
    if "times" in given and times <= 1:
        raise InvalidInput(f"{name}: `times` must be above 1.")
    whole = all(each == int(each) for each in (first, step, times))
    for index in itertools.count():
        value = first * times**index if times > 1 else first + index * step
        if not whole and len(value.normalize().as_tuple().digits) > 15:
            value = Decimal(f"{value:.12g}")  # so that three steps of 1/3 reach 1
        if times == 1 and index and abs(value) < step / 10**12:
            value = Decimal(0)
        if index and value > last:
            return
        yield int(value) if whole else float(value)


def _linear(first: Decimal, last: Decimal) -> list[int | float]:
    step = Decimal(10) ** ((last - first) / _LEAST_LINEAR_STEPS).adjusted()
    inner = (n * step for n in range(math.floor(first / step) + 1, math.ceil(last / step)))
    return [float(value) for value in (first, *inner, last)]


def _logarithmic(first: Decimal, last: Decimal, whole: bool) -> list[int | float]:
    low, decades = float(first.log10()), (last / first).log10()
    digits = max(3 - decades.adjusted(), 3)
    powers = (low + float(decades) * n / _LOG_STEPS for n in range(1, _LOG_STEPS))
    inner = (Decimal(f"{10**power:.{digits}g}") for power in powers)
    values = (first, *(value for value in inner if first < value < last), last)
    return [round(value) if whole else float(value) for value in values]
