"""One self-contained HTML page for a stored study."""

from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from autotune.answers import description as kinds
from autotune.answers.description import Chart, Description, Headline
from autotune.reports.charts import plot
from autotune.tuning.studies import Record


def html_page(
    description: Description,
    record: Record,
    *,
    launch: Sequence[str] = (),
    notes: Sequence[str] = (),
    files: Mapping[str, str] | None = None,
) -> str:
    """`launch`, `notes` and `files` are those of the answer's export. They stand beside it."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["drawn"] = _drawn
    environment.tests["a"] = isinstance
    environment.globals.update(vars(kinds))
    items = (item for section in description.sections for item in section.items)
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        description=description,
        headline=next(item for item in items if isinstance(item, Headline)),
        record=record,
        launch=launch,
        notes=notes,
        files=files or {},
        plotly=Markup(get_plotlyjs()),
    )


def _drawn(chart: Chart) -> Markup:
    # Plotly writes <, > and / in its JSON as escapes, so no label can end the script.
    drawn = plot(chart)
    options = {"displayModeBar": False, "responsive": True}
    height = f"{drawn.layout.height}px"
    return Markup(
        drawn.to_html(
            full_html=False, include_plotlyjs=False, config=options, default_height=height
        )
    )
