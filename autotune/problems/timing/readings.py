"""Find one value in a program's output: by a regex, a JSON path or a table's column."""

import csv
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput

_GROUPED = re.compile(r"[+-]?\d{1,3}((,\d{3})+\.\d*|(,\d{3}){2,})")  # 1,234 alone is ambiguous
_JSON_START = re.compile(r"^[ \t]*(?=[{\[])", re.MULTILINE)
_SEPARATORS = ("\t", "|", ";", ",", " ")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """With no regex, JSON path or column, it is the whole text."""

    regex: str | None = None  # its first group, or else all of its match
    json: str | None = None  # keys and indices joined by dots
    column: str | None = None
    stream: str | None = None  # stdout or stderr; None for either
    file: str | None = None  # in place of the streams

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
        """The last occurrence, since earlier ones are progress or earlier runs. None if absent."""
        found: list[Any] = [text]
        if self.regex is not None:
            matches = (m for line in text.splitlines() for m in re.finditer(self.regex, line))
            found = [next(filter(None, match.groups()), match[0]) for match in matches]
        elif self.json is not None:
            found = [v for d in _documents(text) if (v := _at(d, self.json)) is not None]
        elif self.column is not None:
            found = list(_column(text, self.column))
        return found[-1] if found else None


def as_number(found: Any) -> float | None:
    if isinstance(found, str) and _GROUPED.fullmatch(found.strip()):
        found = found.replace(",", "")
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(found, bool) and math.isfinite(value := float(found)):
            return value
    return None


def _documents(text: str) -> Iterator[Any]:
    """Each JSON object or array that starts a line, whatever is logged around it."""
    decoder, end = json.JSONDecoder(), 0
    for start in _JSON_START.finditer(text):
        if start.end() >= end:
            with suppress(ValueError, RecursionError):
                document, end = decoder.raw_decode(text, start.end())
                yield document


def _at(document: Any, path: str) -> Any:
    if isinstance(document, dict) and path in document:
        return document[path]
    step, dot, rest = path.partition(".")
    if isinstance(document, list) and re.fullmatch(r"-?\d+", step):
        inner = document[int(step)] if -len(document) <= int(step) < len(document) else None
    else:
        inner = document.get(step) if isinstance(document, dict) else None
    return _at(inner, rest) if dot and inner is not None else inner


def _column(text: str, name: str) -> Iterator[str]:
    """The column's cell in each line that has as many cells as the header above it."""
    wanted = name.strip().casefold()
    separator, header = "", list[str]()
    for line in text.splitlines():
        if wanted in line.casefold():
            splits = ((each, _cells(line.casefold(), each)) for each in _SEPARATORS)
            if found := next((split for split in splits if wanted in split[1]), None):
                separator, header = found
                continue
        cells = _cells(line, separator) if header else []
        cell = cells[header.index(wanted)] if header and len(cells) == len(header) else ""
        if cell.strip("-:= "):  # nor is it a rule under the header
            yield cell


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return [cell.strip() for cell in cells]
    return []
