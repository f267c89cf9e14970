"""What a target gives back, and how its launch line is written for a shell."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from autotune.errors import InvalidInput
from autotune.specs.inputs.shell import Variable, shell_line

HERE = "."  # as a value in `env`: the folder that holds the files
MASTER_ADDR = Variable("$MASTER_ADDR")
NODE_RANK = Variable("$NODE_RANK")


class ByHand(str):
    """A note on starting the line on several nodes or GPUs, which a batch script does itself."""


@dataclass(frozen=True, kw_only=True)
class Export:
    content: dict[str, Any] | list[Any] | str  # what the framework takes, as Python values
    files: dict[str, str] = field(default_factory=dict)  # name -> text
    argv: list[str] = field(default_factory=list)  # names each file by its bare name
    env: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what the user must still do or know

    def at(self, folder: str | Path) -> Self:
        """The same export, with a launch line that finds its files in `folder`."""
        argv = [str(Path(folder, word)) if word in self.files else word for word in self.argv]
        env = {name: str(folder) if value == HERE else value for name, value in self.env.items()}
        return replace(self, argv=argv, env=env)


class Refusal(InvalidInput):
    """A target cannot express a config."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy  # where another layout would not help


def refuse(*checks: tuple[object, str], remedy: str | None = None) -> None:
    """Raises the reason of the first (condition, reason) whose condition holds."""
    for condition, reason in checks:
        if condition:
            raise Refusal(reason, remedy)


def launch_line(export: Export, *, windows: bool = os.name == "nt") -> str:
    """One line to paste into a POSIX shell, or into PowerShell on Windows."""
    return shell_line(export.argv, export.env, windows=windows)


def flags(options: Mapping[str, Any]) -> list[str]:
    """`--name value` for each option. True gives the bare flag; False and None give nothing."""
    words: list[str] = []
    for name, value in options.items():
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"


def present(notes: Iterable[str | bool | int | None]) -> tuple[str, ...]:
    """The notes among `condition and "note"` expressions."""
    return tuple(note for note in notes if isinstance(note, str) and note)
