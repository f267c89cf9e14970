"""Expand a shell word from the script's own variables. Nothing is run, and no environment read."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.user_files.shell_syntax import closing
from autotune.frameworks.user_files.text import UNKNOWN, Text

Variables = dict[str, list[Text]]  # a plain variable is an array of one

MAX_WORD_CHARACTERS = 50_000
_REFERENCE = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!])")
_BRACED = re.compile(r"(#?)(\w+|[@*])(?:\[([@*]|\d+)\])?(:?[-=+?]|$)")
_CONTINUATION = re.compile(r"\\\r?\n")
_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: base ** min(abs(power), 64),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}


def fields(word: Text, variables: Variables) -> list[Text]:
    """Returns the arguments that a word becomes."""
    found: list[list[Text]] = [[]]
    for piece in _pieces(word, variables, quoted=False):
        if piece is None:
            found.append([])
        else:
            found[-1].append(piece)
    return [_bounded(pieces) for pieces in found if pieces]


def whole(word: Text, variables: Variables, *, document: bool = False) -> Text:
    """Returns a word as it is assigned, unsplit, or else the text of a here-document."""
    pieces = _pieces(word, variables, quoted=document, splits=False)
    return _bounded([Text(" ", ((),)) if piece is None else piece for piece in pieces])


def arithmetic(expression: str, variables: Variables) -> int | None:
    def value(node: Any) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return int(variables[name][0].string)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                if abs(result := _OPERATIONS[type(sign)](value(left), value(right))) < 2**63:
                    return int(result)
            case ast.Call(func=ast.Name(id="int"), args=[argument]):
                return value(argument)
        raise ValueError(expression)

    try:
        return value(ast.parse(expression.strip()[:1000], mode="eval").body)
    except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
        return None


def _bounded(pieces: list[Text]) -> Text:
    if sum(map(len, pieces)) > MAX_WORD_CHARACTERS:
        raise InvalidInput(f"a word of it grows past {MAX_WORD_CHARACTERS:,} characters.")
    return Text.joined(pieces)


def _pieces(
    word: Text, variables: Variables, *, quoted: bool, splits: bool = True
) -> Iterator[Text | None]:
    """Yields the parts of a word's value, with None where one argument ends and another begins."""
    source, at = word.string, 0
    while at < len(source):
        start, character = at, source[at]
        if skipped := _CONTINUATION.match(source, at):
            at = skipped.end()
        elif character == "\\" and (not quoted or source[at + 1 : at + 2] in '$`"\\'):
            at += 2
            yield word[start + 1 : at]
        elif character == "'" and not quoted:
            at = closing(source, at)
            yield word[start + 1 : at - 1]
        elif character == '"' and not quoted:
            at = closing(source, at)
            inner = word[start + 1 : at - 1]
            if "@" not in inner.string:
                yield Text()  # "" is an argument too
            yield from _pieces(inner, variables, quoted=True)
        elif end := _reference_end(source, at):
            at = end
            for index, item in enumerate(_value(word[start:at], variables)):
                if index:
                    yield None
                yield from _split(item) if splits and not quoted else [item]
        else:
            at += 1
            yield word[start:at]


def _reference_end(source: str, at: int) -> int | None:
    if source[at] == "`":
        return closing(source, at)
    if source.startswith(("${", "$("), at):
        return closing(source, at + 1)
    match = _REFERENCE.match(source, at)
    return match.end() if match else None


def _split(value: Text) -> Iterator[Text | None]:
    for match in re.finditer(r"(\s+)|\S+", value.string):
        yield None if match[1] else value[match.start() : match.end()]


def _value(reference: Text, variables: Variables) -> list[Text]:
    source = reference.string
    if source.startswith(("$(", "`")):
        return [_computed(reference, variables)]
    inner = reference[2:-1] if source.startswith("${") else reference[1:]
    if not (match := _BRACED.match(inner.string)):
        return [reference.unknown("$" + re.split(r"\W", inner.string)[0])]
    counts, name, index, sign = match.groups()
    items = variables.get(name)
    if items is not None and index not in ("@", "*") and name not in "@*":
        items = items[int(index or 0) :][:1]
    is_set = items is not None and (":" not in sign or any(items))
    if sign.endswith("+") and not is_set:
        return []
    if sign.endswith("+") or (sign.endswith(("-", "=")) and not is_set):
        items = [whole(inner[match.end() :], variables)]
        if sign.endswith("="):
            variables[name] = items
    if items is None or (counts and not index):
        return [] if name in "@*" else [reference.unknown(f"${name}")]
    if counts:
        return [reference.giving(str(len(items)))]
    return [item.through(reference) for item in items]


def _computed(reference: Text, variables: Variables) -> Text:
    """Works out arithmetic, `expr` included. Any other command's output is unknown."""
    inner = reference[1:-1] if reference.string[0] == "`" else reference[2:-1]
    is_sum = inner.string.startswith(("(", "expr "))
    expression = whole(inner, variables).string.removeprefix("expr ") if is_sum else ""
    if (result := arithmetic(expression, variables)) is not None:
        return reference.giving(str(result))
    if not is_sum:
        return reference.unknown(f"$({re.split(r'[^-a-z_]', inner.string.strip())[0]})")
    for name in re.findall(r"\b[A-Za-z_]\w*", UNKNOWN.sub("", expression)):
        known = variables.get(name)
        expression += known[0].string if known else reference.unknown(f"${name}").string
    cause = UNKNOWN.search(expression)
    return reference.unknown(cause[1] if cause else "$((...))")
