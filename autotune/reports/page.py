"""One self-contained HTML page for a stored study."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from autotune.reports import inference, race, search, shared_sections
from autotune.tuning.studies import Record

_KINDS = {"search": search, "inference": inference, "threads": race, "tune": race}


def html_page(
    record: Record,
    config: Mapping[str, Any],
    *,
    launch: Sequence[str],
    notes: Sequence[str],
    files: Mapping[str, str],
) -> str:
    kind = _KINDS[record.kind]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["drawn"] = _drawn
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        record=record,
        evidence=config["evidence"],
        summary=kind.summary(config),
        launch=launch,
        notes=notes,
        files=files,
        sections=[*kind.sections(record, config), shared_sections.environment(record)],
        plotly=Markup(get_plotlyjs()),
    )


def _drawn(chart: go.Figure) -> Markup:
    # Plotly writes <, > and / in its JSON as escapes, so no label can end the script.
    options = {"displayModeBar": False, "responsive": True}
    height = f"{chart.layout.height}px"
    return Markup(
        chart.to_html(
            full_html=False, include_plotlyjs=False, config=options, default_height=height
        )
    )
