"""Find one value in a program's output: by a regex, a JSON path or a table's column."""

import csv
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.errors import InvalidInput

_GROUPED = re.compile(r"[+-]?\d{1,3}((,\d{3})+\.\d*|(,\d{3}){2,})")  # 1,234 alone is ambiguous
_GROUP_MARKS = "'\u2019\u00a0\u202f"  # which are never a decimal mark
_NUMBER = re.compile(
    r"(?:(?<![\w.-])[-+])?(?:\d+|(?<![\w.])\.\d+)"
    rf"(?:[.,]\d+|[{_GROUP_MARKS}]\d{{3}})*(?:[eE][-+]?\d+)?"
)
_UNIT = re.compile(r" ?([^\W\d][\w/]*)")
_NEARBY = 64  # characters on each side of a match in which its number may go on
_JSON_START = re.compile(r"^[ \t]*(?=[{\[])", re.MULTILINE)
_SEPARATORS = ("\t", "|", ";", ",", " ")


class Found(NamedTuple):
    value: Any
    line: int  # the index of the line on which it ends
    unit: str = ""  # the word after a number


@dataclass(frozen=True, kw_only=True)
class Reading:
    """With no regex, JSON path or column, it is the whole text."""

    regex: str | None = None  # its first group, or else all of its match
    json: str | None = None  # keys and indices joined by dots
    column: str | None = None
    stream: str | None = None  # stdout or stderr; None for either
    file: str | None = None  # in place of the streams
    decimal: str | None = None  # the program's decimal mark: point or comma
    numeric: bool = True  # False where the text itself is compared

    def __post_init__(self) -> None:
        if sum(way is not None for way in (self.regex, self.json, self.column)) > 1:
            raise InvalidInput("Give only one of regex, json and column.")
        if self.file and self.stream:
            raise InvalidInput("Give a file or a stream, not both.")
        try:
            re.compile(self.regex or "")
        except re.error as error:
            raise InvalidInput(f"{self.regex!r} is not a regular expression: {error}.") from None

    @property
    def whole(self) -> bool:
        return self.regex is None and self.json is None and self.column is None

    def describe(self) -> str:
        if self.regex is not None:
            return f"the pattern '{self.regex}'"
        if self.json is not None:
            return f"the JSON key {self.json}"
        return "the text" if self.column is None else f"the column {self.column}"

    def find(self, text: str) -> Any:
        found = self.last(text.splitlines())
        return found and found.value

    def last(self, lines: Sequence[str]) -> Found | None:
        """The last occurrence, since earlier ones are progress or earlier runs."""
        found: list[Found] = []
        if self.regex is not None:
            for index in reversed(range(len(lines))):
                if matches := list(re.finditer(self.regex, lines[index])):
                    return self._captured(matches[-1], index)
        elif self.json is not None:
            text = "\n".join(lines)
            values = [(_at(document, self.json), end) for document, end in _documents(text)]
            for value, end in reversed(values):
                if value is not None:
                    return Found(value, text.count("\n", 0, end))
        elif self.column is not None:
            found = list(_column(lines, self.column))
        return found[-1] if found else None

    def _captured(self, match: re.Match[str], index: int) -> Found:
        """A pattern that starts or stops inside a number gets all of it: 1.2e3, and not 1.2."""
        line = match.string
        start, end = match.span(next((n for n, text in enumerate(match.groups(), 1) if text), 0))
        if self.numeric:
            for number in _NUMBER.finditer(line, max(start - _NEARBY, 0), end + _NEARBY):
                if number.start() <= start < end <= number.end():
                    start = number.start() if start == match.start() else start
                    end = number.end() if end == match.end() else end
        unit = _UNIT.match(line, end)
        return Found(line[start:end], index, unit[1] if unit else "")

    def number(self, found: Any) -> float | None:
        """One that could be misread ends the search, or a worse setting could win in its place."""
        text = found.strip().rstrip(",;") if isinstance(found, str) else ""
        if not _NUMBER.fullmatch(text):
            return as_number(found)
        text = re.sub(f"[{_GROUP_MARKS}]", "", text)
        if self.decimal == "comma":
            text = text.translate(str.maketrans(",.", ".,"))
        if self.decimal and re.fullmatch(r"[-+]?\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?", text):
            text = text.replace(",", "")
        if "," not in text or _GROUPED.fullmatch(text):
            return as_number(text)
        cause = (
            f"which is no number with a decimal {self.decimal}."
            if self.decimal
            else "where a comma may group thousands or mark decimals. Name the program's decimal "
            "mark with `decimal: point` or `decimal: comma` (for threads, --decimal)."
        )
        raise InvalidInput(
            f"The output has {found.strip()!r:.60} for {self.describe()}, {cause} "
            "If these are several numbers, put the comma between them in the pattern."
        )


def as_number(found: Any) -> float | None:
    if isinstance(found, str) and _GROUPED.fullmatch(found.strip()):
        found = found.replace(",", "")
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(found, bool) and math.isfinite(value := float(found)):
            return value
    return None


def _documents(text: str) -> Iterator[tuple[Any, int]]:
    """Each JSON object or array that starts a line, and its end, whatever is logged around it."""
    decoder, end = json.JSONDecoder(), 0
    for start in _JSON_START.finditer(text):
        if start.end() >= end:
            with suppress(ValueError, RecursionError):
                document, end = decoder.raw_decode(text, start.end())
                yield document, end


def _at(document: Any, path: str) -> Any:
    if isinstance(document, dict) and path in document:
        return document[path]
    step, dot, rest = path.partition(".")
    if isinstance(document, list) and re.fullmatch(r"-?\d+", step):
        inner = document[int(step)] if -len(document) <= int(step) < len(document) else None
    else:
        inner = document.get(step) if isinstance(document, dict) else None
    return _at(inner, rest) if dot and inner is not None else inner


def _column(lines: Sequence[str], name: str) -> Iterator[Found]:
    """The column's cell in each line that has as many cells as the header above it."""
    wanted = name.strip().casefold()
    separator, header = "", list[str]()
    for index, line in enumerate(lines):
        if wanted in line.casefold():
            splits = ((each, _cells(line.casefold(), each)) for each in _SEPARATORS)
            if found := next((split for split in splits if wanted in split[1]), None):
                separator, header = found
                continue
        cells = _cells(line, separator) if header else []
        cell = cells[header.index(wanted)] if header and len(cells) == len(header) else ""
        if cell.strip("-:= "):  # nor is it a rule under the header
            yield Found(cell, index)


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return [cell.strip() for cell in cells]
    return []
