"""Read a CSV file as a spreadsheet saves it or a person types it."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import AnyPath, read_text

MAX_ROWS = 50_000
_SEPARATORS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 30
_EMPTY_CELLS = {"na", "n/a", "#n/a", "nan", "null", "-"}
# In these a comma parts a list or belongs to a name, so it is never a decimal mark.
_TEXT_COLUMNS = {"source", "sweep", "model", "stage_layers", "lora_targets"}
# How a number looks under each decimal mark. 1,024 and 1.024 fit both.
_NUMBER_WITH_MARK = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}([,'\u2019\s]\d{3})+|\d*)(\.\d+)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}([.'\u2019\s]\d{3})+|\d*)(,\d+)?([eE][+-]?\d+)?"),
}
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # a spreadsheet's #N/A or #DIV/0! is not one


class Row(dict[str, str]):
    """The filled cells of one line, by column."""

    def __init__(self, cells: dict[str, str], where: str) -> None:
        super().__init__(cells)
        self.where = where

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this line in any complaint about bad input."""
        try:
            yield
        except InvalidInput as error:
            raise InvalidInput(f"{self.where}: {error}") from None


def read_table(path: AnyPath, known_columns: Collection[str]) -> list[Row]:
    """The rows under the header: the line that names most of `known_columns`.

    Columns are named in lower case with underscores, and unknown ones are kept. Numbers are
    rewritten in Python's form.
    """
    text = read_text(path)
    try:
        separator, header_line, columns = _find_header(path, text, known_columns)
        rows = list(
            itertools.islice(_rows(path, text, separator, header_line, columns), MAX_ROWS + 1)
        )
    except csv.Error as error:
        raise InvalidInput(f"{path} is not valid CSV: {error}. Check its quotes.") from None
    if len(rows) > MAX_ROWS:
        raise InvalidInput(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
    if not rows:
        raise InvalidInput(f"{path} has a header but no rows.")
    _rewrite_numbers(rows, set(known_columns) - _TEXT_COLUMNS, separator)
    return rows


def _records(text: str, separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip("\ufeff\u200b").lower())


def _find_header(path: AnyPath, text: str, known: Collection[str]) -> tuple[str, int, list[str]]:
    lines = [
        (separator, line, [_column_name(cell) for cell in cells])
        for separator in _SEPARATORS
        for line, cells in itertools.islice(
            _records(text, separator, strict=False), _LINES_SEARCHED_FOR_HEADER
        )
    ]
    header = max(lines, key=lambda line: len(set(line[2]) & set(known)), default=None)
    if header is None or not set(header[2]) & set(known):
        examples = ", ".join(list(known)[:6])
        raise InvalidInput(f"{path} has no header line with columns such as {examples}.")
    for column in known:
        if header[2].count(column) > 1:
            raise InvalidInput(f"{path} has two columns named {column}. Remove one.")
    return header


def _rows(
    path: AnyPath, text: str, separator: str, header_line: int, columns: list[str]
) -> Iterator[Row]:
    for line, cells in _records(text, separator, strict=True):
        if line <= header_line or not any(cells) or _COMMENT.match(cells[0]):
            continue
        if _column_name(cells[0]) == columns[0] and list(map(_column_name, cells)) == columns:
            continue  # the header again, where two files were joined
        where = f"{path}, line {line}"
        if any(cells[len(columns) :]):
            raise InvalidInput(
                f"{where} has {len(cells)} cells under {len(columns)} columns. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        filled = {
            column: cell
            for column, cell in zip(columns, cells, strict=False)
            if column and cell and cell.lower() not in _EMPTY_CELLS
        }
        yield Row(filled, where)


def _rewrite_numbers(rows: list[Row], columns: set[str], separator: str) -> None:
    """Drops thousands separators and makes the decimal mark a point, which the file must settle."""
    cells = [
        (row, column, marks)
        for row in rows
        for column in row
        if column in columns and not row[column].isdigit() and (marks := _marks(row[column]))
    ]
    settled = {marks for _, _, marks in cells if len(marks) == 1}
    if not settled and (separator == "," or not any("," in row[c] for row, c, _ in cells)):
        settled = {"."}
    for row, column, marks in cells:
        readings = {_with_point(row[column], m) for m in marks if len(marks) == 1 or {m} == settled}
        readings = readings or {_with_point(row[column], mark) for mark in marks}
        if len(readings) > 1:
            raise InvalidInput(
                f"{row.where}: {column} {row[column]} could be {' or '.join(sorted(readings))}. "
                "Write numbers with a decimal point and no thousands separator."
            )
        row[column] = readings.pop()


def _marks(cell: str) -> str:
    """The decimal marks under which the cell is a number."""
    return "".join(mark for mark, form in _NUMBER_WITH_MARK.items() if form.fullmatch(cell))


def _with_point(cell: str, mark: str) -> str:
    return re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", ".")
