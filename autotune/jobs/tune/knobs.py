"""The knobs of a space: their values, and how each reaches a command. Ranges are exact decimals."""

import itertools
import json
import math
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Context, Decimal, localcontext
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.secrets import without_secrets
from autotune.specs.inputs.values import boolean, number, reject_unknown, span
from autotune.specs.settings.threads import variable_name
from autotune.trials.command import as_text

MAX_KNOBS, MAX_VALUES = 64, 4096
_NAME = re.compile(r"[A-Za-z_]\w*(-\w+)*", re.ASCII)
RANGE_KEYS = ("from", "to", "step", "times", "log")
_LEAST_LINEAR_STEPS = 400  # of a real range. Its step is a power of ten, so there are under 4,000
_LOG_STEPS = 2000
_WIDE_ENOUGH = Context(prec=400)  # for the largest float, in whole


@dataclass(frozen=True, kw_only=True)
class Knob:
    values: list[Any]  # as a study records them: numbers, text, booleans and None
    # What a named value stands for, such as a build's flags. The study records the name.
    meanings: dict[str, Any] = field(default_factory=dict)
    env: list[str] = field(default_factory=list)  # variables that are set to the value
    flag: str | None = None  # added to the command, before the value

    def meaning(self, value: Any) -> Any:
        return self.meanings.get(value, value) if isinstance(value, str) else value

    def arguments(self, value: Any) -> list[str]:
        """True gives the bare flag; False and None give nothing."""
        value = self.meaning(value)
        if self.flag is None or value is None or value is False:
            return []
        if value is True:
            return [self.flag]
        text = as_text(value)
        return [self.flag + text] if self.flag.endswith("=") else [self.flag, text]

    def value_like(self, name: str, given: Any) -> Any:
        """The value that `given` spells, which for named values must be one of them."""
        same = [value for value in self.values if as_text(value) == as_text(given)]
        if self.meanings and not same:
            reject_unknown([as_text(given)], self.values, f"value of {name}")
        return same[0] if same else _plain(name, given)

    def written(self) -> dict[str, Any]:
        """In the form that `knobs_from` reads."""
        values = (
            {name: self.meanings[name] for name in self.values} if self.meanings else self.values
        )
        ways = {"env": self.env, "flag": self.flag}
        return {"values": values} | {key: way for key, way in ways.items() if way}

    def narrowed(self, name: str, given: Iterable[Any]) -> "Knob":
        """1-8 is a range, unless the knob's own values are names or such text, as CPUs 0-3 are."""
        textual = self.meanings or any(map(span, self.values))
        values: list[Any] = []
        for each in given:
            if not textual and (ends := span(each)):
                values += range_values(name, {"from": ends[0], "to": ends[1]}, MAX_VALUES)
            else:
                values.append(self.value_like(name, each))
        return replace(self, values=_distinct(name, values))


def knobs_from(given: Any) -> dict[str, Knob]:
    if not isinstance(given, Mapping) or not given:
        raise InvalidInput("Give the knobs with their values, as in {threads: [1, 2, 4]}.")
    if len(given) > MAX_KNOBS:
        raise InvalidInput(f"A space may have {MAX_KNOBS} knobs, not {len(given)}.")
    for name in given:
        if not isinstance(name, str) or not name or name == "evidence":
            raise InvalidInput(f"{name!r} cannot name a knob.")
    return {name: _knob(name, description) for name, description in given.items()}


def require_placeholder_names(knobs: Iterable[str]) -> None:
    for name in knobs:
        if not _NAME.fullmatch(name):
            raise InvalidInput(f"{name!r} cannot name a knob. Use letters, digits, _ and -.")


def _knob(name: str, description: Any) -> Knob:
    if description is None:
        raise InvalidInput(f"The knob {name} has no values.")
    if not isinstance(description, Mapping):
        description = {"values": description}
    reject_unknown(description, ("values", "env", "flag", *RANGE_KEYS), f"key of the knob {name}")
    values, env, flag = (description.get(key) for key in ("values", "env", "flag"))
    ranged = any(key in description for key in RANGE_KEYS)
    if ranged == ("values" in description):
        raise InvalidInput(f"The knob {name} needs either `values`, or `from` and `to`.")
    meanings = {as_text(k): v for k, v in values.items()} if isinstance(values, Mapping) else {}
    if ranged:
        values = range_values(name, description, MAX_VALUES)
    elif isinstance(values, Mapping):
        values = list(meanings)
    elif isinstance(values, str | bytes) or not isinstance(values, Iterable):
        values = [values]
    listed = [_plain(name, value) for value, _ in zip(values, range(MAX_VALUES + 1), strict=False)]
    return Knob(
        values=_distinct(name, listed),
        meanings=meanings,
        env=[
            variable_name(each)
            for each in (env if isinstance(env, list | tuple) else [] if env is None else [env])
        ],
        flag=None if flag is None else str(flag),
    )


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # NumPy's and torch's scalars
        value = value.item()
    if isinstance(value, str) and without_secrets(value) != value:
        raise InvalidInput(
            f"A value of {name} holds a secret, which every trial would store. Name each value, "
            "as in {values: {first: ..., second: ...}}, and only the names are stored."
        )
    if value is None or isinstance(value, str | bool):
        return value
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise InvalidInput(
        f"A value of {name} must be a finite number, text or a boolean, not {value!r:.60}. "
        "Name each of such values: {values: {small: ..., large: ...}}."
    )


def _distinct(name: str, values: list[Any]) -> list[Any]:
    if not 0 < len(values) <= MAX_VALUES:
        raise InvalidInput(f"The knob {name} needs from 1 to {MAX_VALUES:,} values.")
    return list({json.dumps(value): value for value in values}.values())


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
