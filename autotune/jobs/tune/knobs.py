"""The knobs of a space: their values, and how each reaches a command."""

import json
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.tune.ranges import RANGE_KEYS, range_values
from autotune.specs.inputs.secrets import without_secrets
from autotune.specs.inputs.spans import span
from autotune.specs.inputs.values import reject_unknown
from autotune.specs.settings.threads import variable_name
from autotune.trials.placeholders import as_text

MAX_KNOBS, MAX_VALUES = 64, 4096
_NAME = re.compile(r"[A-Za-z_]\w*(-\w+)*", re.ASCII)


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
