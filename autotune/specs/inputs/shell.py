"""Write a command so that the user's shell reads back exactly its words, but for secrets."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from autotune.specs.inputs.secrets import split_at_secrets, without_secrets

_PLAIN_IN_POWERSHELL = re.compile(r"[\w+=:./\\-]+")


class Variable(str):
    """A word that the shell fills in: `$NAME`, and any plain text after it."""


def shell_line(
    argv: Sequence[str], env: Mapping[str, str] | None = None, *, windows: bool = os.name == "nt"
) -> str:
    """For a POSIX shell, or for PowerShell on Windows. A variable stands for each secret."""
    scrubbed, hidden = without_secrets([list(argv), env or {}])
    argv = [old if old == new else new for old, new in zip(argv, scrubbed, strict=True)]
    variables = hidden.items()
    if not windows:
        settings = [f"{name}={_posix_word(value)}" for name, value in variables]
        return " ".join([*settings, *map(_posix_word, argv)])
    statements = [f"$env:{name}={_powershell_text(value)}" for name, value in variables]
    words = [_powershell_word(word) for word in argv]
    if words:  # without the call operator, a quoted program is only a string
        statements.append(("& " if words[0] != argv[0] else "") + " ".join(words))
    return "; ".join(statements)


def _posix_word(word: str) -> str:
    if isinstance(word, Variable):
        return f'"{word}"'
    return _with_variables(word, "\\", "${}") or shlex.quote(word)


def _powershell_word(word: str) -> str:
    if isinstance(word, Variable):
        return '"' + re.sub(r"\$(\w+)", r"${env:\1}", word) + '"'
    return word if _PLAIN_IN_POWERSHELL.fullmatch(word) else _powershell_text(word)


def _with_variables(word: str, escape: str, variable: str) -> str | None:
    """Returns a word that names secrets' variables in double quotes, and None for any other."""
    pieces = split_at_secrets(word)
    special = re.compile(f'["${re.escape(escape)}]')
    pieces[::2] = [special.sub(lambda found: escape + found[0], each) for each in pieces[::2]]
    pieces[1::2] = map(variable.format, pieces[1::2])
    return f'"{"".join(pieces)}"' if len(pieces) > 1 else None


def _powershell_text(text: str) -> str:
    if quoted := _with_variables(text, "`", "${{env:{}}}"):
        return quoted
    # PowerShell takes typographic single quotes for plain ones.
    return "'" + re.sub("(['\u2018\u2019\u201a\u201b])", r"\1\1", text) + "'"
