"""What a report is made of. Every string here is plain text, which the template escapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""  # best, oom, invalid or muted
    hint: str = ""  # shown on hover


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    figures: Sequence[int] = ()  # the columns to set right


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    basis: str = ""  # predicted or measured, shown beside the title
    text: Sequence[str] = ()
    charts: Sequence[go.Figure] = ()
    table: Table | None = None
    folded: bool = False


@dataclass(frozen=True, kw_only=True)
class Summary:
    job: str
    answer: str
    figures: Sequence[tuple[str, str]]  # each with its unit
