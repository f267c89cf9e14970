"""Write a command so that the user's shell reads back exactly its words."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

_PLAIN_IN_POWERSHELL = re.compile(r"[\w+=:./\\-]+")


class Variable(str):
    """A word that the shell fills in: `$NAME`, and any plain text after it."""


def shell_line(
    argv: Sequence[str], env: Mapping[str, str] | None = None, *, windows: bool = os.name == "nt"
) -> str:
    """For a POSIX shell, or for PowerShell on Windows."""
    variables = (env or {}).items()
    if not windows:
        settings = [f"{name}={shlex.quote(value)}" for name, value in variables]
        return " ".join([*settings, *map(_posix_word, argv)])
    statements = [f"$env:{name}={_literal(value)}" for name, value in variables]
    words = [_powershell_word(word) for word in argv]
    if words:  # without the call operator, a quoted program is only a string
        statements.append(("& " if words[0] != argv[0] else "") + " ".join(words))
    return "; ".join(statements)


def _posix_word(word: str) -> str:
    return f'"{word}"' if isinstance(word, Variable) else shlex.quote(word)


def _powershell_word(word: str) -> str:
    if isinstance(word, Variable):
        return '"' + re.sub(r"\$(\w+)", r"${env:\1}", word) + '"'
    return word if _PLAIN_IN_POWERSHELL.fullmatch(word) else _literal(word)


def _literal(text: str) -> str:
    # PowerShell takes typographic single quotes for plain ones.
    return "'" + re.sub("(['\u2018\u2019\u201a\u201b])", r"\1\1", text) + "'"
