"""`{name}` in the user's command line.

Only a plain name in braces is a placeholder, so JSON, `${VARIABLE}` and `{}` need no escaping.
`{{name}}` gives a literal `{name}`. A value is never split, quoted or filled in turn.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import nearest

_NAME = r"[A-Za-z_][A-Za-z0-9_]*(?:-[A-Za-z0-9_]+)*"
_BRACES = re.compile(rf"\{{\{{(?P<literal>{_NAME})\}}\}}|(?<!\$)\{{(?P<name>{_NAME})\}}")


def names_in(texts: Iterable[str]) -> set[str]:
    return {match["name"] for text in texts for match in _BRACES.finditer(text) if match["name"]}


def check(texts: Iterable[str], known: Collection[str]) -> None:
    for name in sorted(names_in(texts) - set(known)):
        closest = nearest(name, known)
        advice = (
            f"Did you mean {{{closest}}}?"
            if closest
            else f"The placeholders are: {', '.join(sorted(known)) or 'none'}."
        )
        raise InvalidInput(
            f"The command has an unknown placeholder, {{{name}}}. {advice} "
            f"For literal braces, write {{{{{name}}}}}."
        )


def fill(text: str, values: Mapping[str, Any]) -> str:
    check([text], values)

    def replacement(match: re.Match[str]) -> str:
        return as_text(values[match["name"]]) if match["name"] else f"{{{match['literal']}}}"

    return _BRACES.sub(replacement, text)


def fill_all(argv: Iterable[str], values: Mapping[str, Any]) -> list[str]:
    return [fill(argument, values) for argument in argv]


def as_text(value: Any) -> str:
    """A setting as command lines spell it: true, false, 1,2,3, and nothing for None."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return "" if value is None else str(value)
