"""How things are printed: plain, within 80 columns, and with users' text left as text."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich import table as rich_table
from rich.console import Console
from rich.text import Text

from autotune.reports.description import (
    Bar,
    Cell,
    Description,
    Headline,
    Item,
    Note,
    Paste,
    Row,
    Table,
)

_COLOURS = {"": "", "good": "green", "warning": "yellow", "bad": "red"}
_BAR_WIDTH = 16
_SHORTEST_WIDE_BAR, _LONGEST_WIDE_BAR = 8, 28


def open_console(*, stderr: bool = False) -> Console:
    """It reads no markup in strings, so style is given through `Text`."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def heading(console: Console, text: str) -> None:
    console.print()
    console.print(Text(text, style="bold"))


def print_table(
    console: Console,
    columns: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    left: Sequence[int] = (0,),
    bold_row: int | None = None,
) -> None:
    """Columns are figures, set right and never broken, except those that `left` lists."""
    table = rich_table.Table(box=None, pad_edge=False, padding=(0, 1), header_style="dim")
    for index, column in enumerate(columns):
        if index in left:
            table.add_column(Text(column), overflow="fold")
        else:
            table.add_column(Text(column), justify="right", no_wrap=True)
    for index, row in enumerate(rows):
        table.add_row(*map(Text, row), style="bold" if index == bold_row else None)
    _print_trimmed(console, table)


def print_labelled(console: Console, label: str, sentences: Iterable[str], style: str = "") -> None:
    """A paragraph that hangs beside its label. Nothing is printed without a sentence."""
    if text := " ".join(sentences):
        grid = rich_table.Table.grid(padding=(0, 1))
        grid.add_column(min_width=8, no_wrap=True, style=f"bold {style}")
        grid.add_column(overflow="fold")
        grid.add_row(Text(label), Text(text))
        _print_trimmed(console, grid)


def _print_trimmed(console: Console, table: rich_table.Table) -> None:
    """Without the padding that Rich leaves at the end of each line."""
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def print_to_paste(console: Console, line: str, label: str = "") -> None:
    """Never wrapped, so that it can be copied whole."""
    console.print(Text.assemble((f"{label:<9}" if label else "", "bold"), line), soft_wrap=True)


def draw(description: Description, console: Console) -> None:
    if description.title:
        console.print(Text(description.title, style=f"bold {_COLOURS[description.tone]}"))
    for index, section in enumerate(each for each in description.sections if not each.detail):
        if section.title:
            heading(console, section.title + (f" ({section.basis})" if section.basis else ""))
        elif index:
            console.print()
        for item in section.items:
            _draw_item(item, console)


def _draw_item(item: Item, console: Console) -> None:
    match item:
        case Headline(one_line=True):
            console.print(Text(f"Best: {item.answer}, at {item.remark}", style="bold"))
        case Headline():
            print_labelled(console, "Best", [item.answer], _COLOURS["good"])
            print_labelled(console, "", [item.remark])
        case Note():
            print_labelled(console, item.label, item.sentences, _COLOURS[item.tone])
        case Paste():
            for index, line in enumerate(item.lines):
                print_to_paste(console, line, item.label if item.label and not index else " ")
        case Table():
            _draw_table(item, console)


def _draw_table(table: Table, console: Console) -> None:
    shown = [row for row in table.rows if not row.detail]
    if table.rows and not shown:
        return
    columns, rows = list(table.columns), [list(map(_text, row.cells)) for row in shown]
    bars = [bar for row in shown if isinstance(bar := row.cells[-1], Bar) and bar.wide]
    if bars:
        widths = [max(map(len, column)) + 2 for column in zip(columns, *rows, strict=True)]
        room = min(max(console.width - sum(widths[:-1]), _SHORTEST_WIDE_BAR), _LONGEST_WIDE_BAR)
        columns[-1] = columns[-1] if room >= len(columns[-1]) else ""
        full = "#" if console.options.ascii_only else "\N{FULL BLOCK}"
        for cells, bar in zip(rows, bars, strict=True):
            cells[-1] = full * round(bar.share * room)
    best = next((index for index, row in enumerate(shown) if row.best), None)
    if any(row.below for row in shown):
        _print_with_second_lines(console, table, shown)
    else:
        print_table(console, columns, rows, left=table.left, bold_row=best)
    for line in filter(None, (table.legend, table.abridged)):
        console.print(line, style="dim")


def _print_with_second_lines(console: Console, table: Table, rows: Sequence[Row]) -> None:
    """Rich has no cell that spans columns."""
    header, *cells = [table.columns, *([*map(_text, row.cells)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]

    def show(texts: Sequence[str], style: str) -> None:
        sides = [str.ljust if index in table.left else str.rjust for index in range(len(texts))]
        padded = (side(text, width) for side, text, width in zip(sides, texts, widths, strict=True))
        console.print("  ".join(padded).rstrip(), style=style, soft_wrap=True)

    show(header, "dim")
    for row, texts in zip(rows, cells, strict=True):
        show(texts, "bold" * row.best)
        console.print(f"  {row.below}", style="dim")


def _text(cell: str | Cell | Bar) -> str:
    if isinstance(cell, Bar):
        return "#" * round(cell.share * _BAR_WIDTH)
    return cell if isinstance(cell, str) else cell.short or cell.text
