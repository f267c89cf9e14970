"""One self-contained HTML page for a stored study."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources

import jinja2
from markupsafe import Markup
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from autotune.reports import description as kinds
from autotune.reports.charts import legend_of, plot, visible_parts
from autotune.reports.description import Breakdowns, Description, Headline, Row, Table
from autotune.reports.words import figure
from autotune.tuning.storage.studies import Record


@dataclass(frozen=True)
class Launch:
    """How to start a config, from its export."""

    lines: Sequence[str] = ()
    notes: Sequence[str] = ()
    cautions: Sequence[str] = ()  # that the line alone is not enough, as on several nodes
    files: Mapping[str, str] = field(default_factory=dict)


def html_page(
    description: Description, record: Record, launch: Launch, others: Mapping[str, Launch]
) -> str:
    """`others` start the best of each batch or cluster, named as in "at batch 8"."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"plot": plot, "legend": legend_of, "drawn": _drawn}
    environment.filters |= {"figures": _figures_of, "flags": _flags}
    environment.tests["a"] = isinstance
    environment.globals.update(vars(kinds))
    items = (item for section in description.sections for item in section.items)
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        description=description,
        headline=next(item for item in items if isinstance(item, Headline)),
        record=record,
        launch=launch,
        others=others,
        plotly=Markup(get_plotlyjs()),
    )


def _drawn(drawn: Figure) -> Markup:
    # Plotly writes <, > and / in its JSON as escapes, so no label can end the script.
    options = {"displayModeBar": False, "responsive": True, "doubleClick": False}
    height = f"{drawn.layout.height}px"
    return Markup(
        drawn.to_html(
            full_html=False, include_plotlyjs=False, config=options, default_height=height
        )
    )


def _figures_of(chart: Breakdowns) -> Table:
    parts = visible_parts(chart)
    rows = [Row([name, *(figure(own.get(p, 0)) for p in parts)]) for name, own in chart.bars]
    return Table([chart.unit, *parts], rows)


def _flags(line: str) -> list[str]:
    """Cuts a command before each flag. The page wraps it only there."""
    return re.split(r"(?<= )(?=--?[a-zA-Z]|[A-Z_]+=)", line)
