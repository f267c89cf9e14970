"""Declare a setting once, as a field of the frozen class that carries it.

Its flag, its validation, its line in a space file, its column in a table, its typed keyword and
its entry in the manual all follow from that declaration.
"""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import AnyPath as AnyPath
from autotune.specs.inputs.values import boolean, choice, given, integer, number, several

_METAVARS = {int: "N", float: "X", bool: "BOOL", tuple: "LIST", os.PathLike: "FILE"}


@dataclass(frozen=True, kw_only=True)
class Setting:
    name: str
    annotation: Any
    default: Any  # MISSING where it is required, or follows from other settings
    help: str
    low: float | None = None  # left out, a count starts at 1 and a number is positive
    high: float = 2**24
    names: Callable[[], Collection[str]] | None = None  # its choices, where a registry holds them
    read: Callable[[Any], Any] | None = None  # for a value with a syntax of its own
    accepts: str | None = None  # its type in Python, where that is more than the annotation
    metavar: str | None = None
    flag: bool = True  # False keeps it off the command line
    switch: bool = False  # its flag takes no value, and has a --no- form

    @property
    def kind(self) -> Any:
        """The annotation without its `| None`."""
        if get_origin(self.annotation) not in (Union, UnionType):
            return self.annotation
        return [each for each in get_args(self.annotation) if each is not NoneType][-1]

    @property
    def choices(self) -> tuple[Any, ...]:
        kind = get_args(self.kind)[0] if self.is_list else self.kind
        literal = get_args(kind) if get_origin(kind) is Literal else ()
        return tuple(self.names()) if self.names else literal

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def repeats(self) -> bool:
        """Whether its flag is given once for each item, which its own `metavar` then stands for."""
        return self.is_list and self.metavar is not None

    @property
    def placeholder(self) -> str:
        """What stands for its value in the help."""
        kind = type(self.choices[0]) if self.choices and not self.is_list else self.kind
        return self.metavar or _METAVARS.get(get_origin(kind) or kind, "NAME")

    @property
    def description(self) -> str:
        *most, last = [*map(str, self.choices)] or [""]
        listed = f" {'Any' if self.is_list else 'One'} of {', '.join(most)} or {last}."
        return self.help + listed * bool(most)

    def parse(self, value: Any) -> Any:
        """Returns the checked value, from a flag's text, a table's cell or a Python value."""
        if self.read:
            return self.read(value)
        if self.is_list:
            items = several(value.strip("[]() ") if isinstance(value, str) else value)
            return tuple(self._parse_one(get_args(self.kind)[0], item) for item in items)
        return self._parse_one(self.kind, value)

    def _parse_one(self, kind: Any, value: Any) -> Any:
        name, choices = self.name, self.choices
        if choices and isinstance(choices[0], int):
            if (parsed := integer(name, value)) not in choices:
                *most, last = choices
                raise InvalidInput(
                    f"{name} is {', '.join(map(str, most))} or {last}, not {parsed}. "
                    f"The nearest is {min(choices, key=lambda valid: abs(valid - parsed))}."
                )
            return parsed
        if choices:
            return choice(name, value, choices)
        if kind is int:
            return integer(name, value, low=1 if self.low is None else self.low, high=self.high)
        if kind is float:
            return number(name, value, low=self.low, high=self.high)
        if kind is bool:
            return boolean(name, value)
        if kind is str or get_origin(kind) is os.PathLike:
            # A number is a name too, as in partition=2 or time_limit=30.
            takes = str | os.PathLike | int if kind is str else str | os.PathLike
            if isinstance(value, bool) or not isinstance(value, takes):
                wanted = "text" if kind is str else "a name or a path"
                raise InvalidInput(f"{name} must be {wanted}, not {value!r:.60}.")
            return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        return value


def setting(default: Any = MISSING, *, help: str, **more: Any) -> Any:
    """Declares a dataclass field as a setting. `more` takes the other fields of `Setting`."""
    return field(default=default, metadata={"help": help, **more})


def declared(*classes: Any) -> dict[str, Setting]:
    """Returns the settings of these classes by name, in the order of their declaration."""
    return _declared(classes)


@cache
def _declared(classes: tuple[Any, ...]) -> dict[str, Setting]:
    return {
        each.name: Setting(
            name=each.name, annotation=each.type, default=each.default, **each.metadata
        )
        for owner in classes
        for each in fields(owner)
        if each.metadata
    }


def stated(owner: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a class's settings that `values` give, checked. Other keys are left out."""
    settings = declared(owner)
    own = given({key: value for key, value in values.items() if key in settings})
    return {key: settings[key].parse(value) for key, value in own.items()}


def plain(instance: Any) -> dict[str, Any]:
    """Returns an object's settings as they stand in a config, ready for JSON."""
    values = {key: getattr(instance, key) for key in declared(type(instance))}
    return values | {key: list(value) for key, value in values.items() if type(value) is tuple}


def defaults(*classes: type) -> dict[str, Any]:
    """Returns what a config that is older than a setting has to be read as saying of it."""
    found = {
        k: each.default for k, each in declared(*classes).items() if each.default is not MISSING
    }
    return {key: list(value) if type(value) is tuple else value for key, value in found.items()}
