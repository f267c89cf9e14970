"""How things are printed: plain, within 80 columns, and with users' text left as text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autotune.inputs.shell import shell_line
from autotune.tuning.studies import default_address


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
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="dim")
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
        grid = Table.grid(padding=(0, 1))
        grid.add_column(min_width=8, no_wrap=True, style=f"bold {style}")
        grid.add_column(overflow="fold")
        grid.add_row(Text(label), Text(text))
        _print_trimmed(console, grid)


def _print_trimmed(console: Console, table: Table) -> None:
    """Without the padding that Rich leaves at the end of each line."""
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def print_to_paste(console: Console, line: str, label: str = "") -> None:
    """Never wrapped, so that it can be copied whole."""
    console.print(Text.assemble((f"{label:<9}" if label else "", "bold"), line), soft_wrap=True)


def study_command(verb: str, evidence: Mapping[str, Any], *more: str) -> str:
    """As in `autotune export NAME`, with --storage where that is not the default one."""
    words = ["autotune", verb, evidence["study"], *more]
    if evidence["storage"] != str(default_address(evidence["study"]).absolute()):
        words += ["--storage", evidence["storage"]]
    return shell_line(words)


def describe(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items() if value is not None)
