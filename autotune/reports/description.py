"""One description of an answer. The terminal and the HTML report both draw from it.

The report shows all of it. The terminal leaves out the charts, the captions and whatever is
marked as detail. Every string here is plain text, which each of them escapes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["", "good", "warning", "bad"]


@dataclass(frozen=True)
class Headline:
    """The answer itself."""

    answer: str
    remark: str  # how fast it is
    basis: str  # predicted, projected or measured
    figures: Sequence[tuple[str, str]]  # each with its unit, for the report's tiles
    one_line: bool = False  # the terminal puts the remark beside the answer


@dataclass(frozen=True)
class Note:
    """A paragraph beside its label. Without a sentence it is not drawn."""

    label: str
    sentences: Sequence[str]
    tone: Tone = ""


@dataclass(frozen=True)
class Caption:
    """A paragraph that explains its section in the report."""

    text: str


@dataclass(frozen=True)
class Paste:
    """Lines to copy, which are never wrapped."""

    label: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""  # best, tie, oom, invalid or muted
    hint: str = ""  # the report shows it under the text
    short: str = ""  # what the terminal prints, where it lacks room for the text


@dataclass(frozen=True)
class Bar:
    """A cell of a table's last column, filled to a share of its width."""

    share: float
    wide: bool = False  # the terminal gives it the room that the other columns leave


@dataclass(frozen=True)
class Row:
    cells: Sequence[str | Cell | Bar]
    best: bool = False
    remark: str = ""  # the report adds it after the cells
    below: str = ""  # a second line, as wide as the table
    detail: bool = False


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Row]
    left: Sequence[int] = (0,)  # the columns of words; the others hold figures
    legend: str = ""
    abridged: str = ""  # what the terminal says of the rows that it leaves out


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str
    low: float | None = None
    high: float | None = None
    mark: Literal["", "best", "tie"] = ""


@dataclass(frozen=True)
class Breakdowns:
    """A stacked bar for each name."""

    bars: Sequence[tuple[str, Mapping[str, float]]]
    unit: str
    capacity: float | None = None  # drawn as a line


@dataclass(frozen=True)
class Curves:
    series: Mapping[str, Sequence[Point]]
    x_title: str
    y_title: str
    ticks: Sequence[float] = ()


@dataclass(frozen=True)
class Intervals:
    """A bar for each point's y, with its interval."""

    points: Sequence[Point]
    unit: str


@dataclass(frozen=True)
class Agreement:
    """Measured values (y) against their predictions (x)."""

    points: Sequence[Point]
    unit: str


@dataclass(frozen=True)
class Tradeoff:
    """Named points, of which less is better on both axes. A line joins their frontier."""

    points: Sequence[Point]
    x_title: str
    y_title: str
    x_limit: float | None = None


Chart = Breakdowns | Curves | Intervals | Agreement | Tradeoff
Item = Headline | Note | Caption | Paste | Table | Chart


@dataclass(frozen=True)
class Section:
    items: Sequence[Item]
    title: str = ""
    basis: str = ""  # predicted, projected or measured
    detail: bool = False
    folded: bool = False  # the report shows only its title, until it is opened


@dataclass(frozen=True)
class Description:
    title: str
    sections: Sequence[Section]  # the terminal prints the first right under the title
    tone: Tone = ""  # of the title
