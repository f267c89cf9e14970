"""What a training job and a serving job have in common."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import AnyPath, plain, setting
from autotune.specs.inputs.values import several
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.shape import Model, Shape


# Jobs compare by identity, so that the formulas can cache by job at no cost.
@dataclass(frozen=True, kw_only=True, eq=False)
class BaseJob:
    """Everything that is the user's choice. A search never changes it."""

    model: Model
    cluster: Cluster
    precision: str
    notes: tuple[str, ...] = ()  # the defaults that were taken, for the user to see

    @cached_property
    def shape(self) -> Shape:
        return self.model.shape

    @cached_property
    def architecture(self) -> Architecture:
        return self.model.architecture

    @cached_property
    def on_cpu(self) -> bool:
        return self.cluster.device == "cpu"

    @cached_property
    def value_bytes(self) -> int:
        """Of one activation or unquantised weight. Narrower precisions keep both in 16 bits."""
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its part of a config. Do not change it."""
        return self.model.config() | self.cluster.config() | plain(self)


@dataclass(frozen=True, kw_only=True, slots=True)
class BaseLayout:
    """The settings that a search chooses."""

    def settings(self) -> dict[str, Any]:
        return plain(self)


@dataclass(frozen=True, kw_only=True)
class Profile:
    profile: AnyPath | None = setting(None, help="Constants from `autotune calibrate`.")


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Which layouts a search looks at, beside the pins."""

    space: AnyPath | None = setting(None, help="A search space in place of the default one.")
    layouts: Any = setting(
        None,
        help="The only layouts to look at. They are taken as given.",
        accepts="Sequence[Mapping[str, Any]]",
        flag=False,
    )


@dataclass(frozen=True, kw_only=True)
class Comparison:
    baseline: tuple[Any, ...] | None = setting(
        None,
        help="Your present run: a config file, a launch script or line, or settings as in "
        "tp=2,pp=2. Repeat it for each file.",
        read=lambda given: given,  # baselines/merge.py tells them apart
        accepts="AnyPath | Mapping[str, Any] | Sequence[AnyPath | Mapping[str, Any]]",
        metavar="FILE|SETTINGS",
    )


@dataclass(frozen=True, kw_only=True)
class BaselineLog:
    baseline_log: AnyPath | None = setting(
        None, help="A log of that run, as a measurement that costs no trial."
    )


def _knobs(given: Any) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """Reads `{name: values}`, or texts such as `name=1,2`, as each name with its values."""
    pairs = given.items() if isinstance(given, Mapping) else map(_name_and_values, _items(given))
    knobs: dict[str, tuple[Any, ...]] = {}
    for spelt, listed in pairs:
        name = str(spelt).strip().lstrip("-")
        values = _knob_values(listed) if isinstance(listed, str) else several(listed)
        if not re.fullmatch(r"[A-Za-z][\w.-]*", name) or not values or name in knobs:
            raise InvalidInput("set takes each name once, with its values, as in --set name=1,2.")
        values = [json.dumps(each) if isinstance(each, Mapping) else each for each in values]
        if not all(isinstance(each, str | int | float | None) for each in values):
            raise InvalidInput(f"The values of {name} must be numbers, text, true or false.")
        knobs[name] = tuple(dict.fromkeys(values))
    return tuple(knobs.items())


def _items(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _name_and_values(item: Any) -> tuple[str, Any]:
    name, equals, values = str(item).partition("=")
    return name, values if equals else ()


def _knob_values(text: str) -> list[Any]:
    """Splits at the commas that lie outside JSON. An empty value or `null` is None."""
    words, depth = [""], 0
    for piece in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (piece in "{[") - (piece in "}]")
        if piece == "," and not depth:
            words.append("")
        else:
            words[-1] += piece
    plain_value = r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?"
    words = [word.strip() or "null" for word in words]
    return [json.loads(w.lower()) if re.fullmatch(plain_value, w, re.I) else w for w in words]


@dataclass(frozen=True, kw_only=True)
class Knobs:
    set: tuple[Any, ...] | None = setting(
        None,
        help="Values to try for any flag of the program, as in name=1,2. Repeat it for each flag.",
        read=_knobs,
        accepts="Mapping[str, Any] | Sequence[str]",
        metavar="NAME=A,B",
    )
