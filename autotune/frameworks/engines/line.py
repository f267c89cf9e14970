"""Read and change the flags among the words of a server's line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune.frameworks.user_files.keys import Key, Tool

_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_Place = tuple[int, int, str, str | bool]  # where a flag starts and ends, its spelling, its value
_TRUTH = re.compile(r"true|false|on|off|[01]", re.IGNORECASE)


def key_named(tool: Tool | None, name: str) -> Key | None:
    """Returns the entry of the tool's table that has this spelling."""
    return next(
        (key for key in (tool.keys if tool else ()) if _plain(name) in key.names.split()), None
    )


def flags_in(argv: Sequence[str]) -> dict[str, str | bool]:
    """Returns each flag's value by the flag's name, or True for a flag without one."""
    return {flag.lstrip("-"): value for _, _, flag, value in _places(argv)}


def value_in(argv: Sequence[str], name: str, tool: Tool | None) -> str | bool | None:
    """Returns what a line gives a flag, under any of its spellings."""
    return next((value for *_, value in reversed(_places_of(argv, name, tool))), None)


def with_flags(argv: Sequence[str], values: Mapping[str, Any], tool: Tool | None) -> list[str]:
    """Sets each flag where it stands, under any of its spellings, or else at the end.

    True gives the bare flag, and None or False takes it away.
    """
    words = list(argv)
    for name, value in values.items():
        at, flag = len(words), f"-{name}" if len(name) == 1 else f"--{name}"
        for at, end, flag, old in reversed(_places_of(words, name, tool)):  # noqa: B007
            # The word after a switch is not its value, but perhaps the model.
            is_switch = isinstance(value, bool) and not _TRUTH.fullmatch(str(old))
            del words[at : at + 1 if is_switch else end]
        if value is not None and value is not False:
            words[at:at] = [flag] if value is True else [flag, str(value)]
    return words


def _places_of(argv: Sequence[str], name: str, tool: Tool | None) -> list[_Place]:
    key = key_named(tool, name)
    names = key.names.split() if key else [_plain(name)]
    return [place for place in _places(argv) if _plain(place[2]) in names]


def _places(argv: Sequence[str]) -> Iterator[_Place]:
    for index, word in enumerate(argv):
        if not (match := _FLAG.fullmatch(word)):
            continue
        if match[2] is not None:
            yield index, index + 1, match[1], match[2]
        elif index + 1 < len(argv) and not _FLAG.fullmatch(argv[index + 1]):
            yield index, index + 2, word, argv[index + 1]
        else:
            yield index, index + 1, word, True


def _plain(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
