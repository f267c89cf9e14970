"""Predicted against measured, as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.subplots import make_subplots

from autotune.specs.inputs.files import AnyPath, write_outputs

BAND = 1.1
_PANEL_PIXELS = 620
_TICKS = [digit * 10.0**power for power in range(-4, 8) for digit in (1, 2, 5)]
_SYMBOLS = ("circle", "diamond", "square", "triangle-up")

Point = Mapping[str, Any]


def write_plot(points: Sequence[Point], path: AnyPath) -> Path:
    """A panel for each unit, and a colour for each table."""
    units = list(dict.fromkeys(point["unit"] for point in points))
    tables = list(dict.fromkeys(point["table"] for point in points))
    panels = [[point for point in points if point["unit"] == unit] for unit in units]
    titles = [", ".join(dict.fromkeys(p["quantity"] for p in panel)) for panel in panels]
    rows = max(1, len(panels))
    figure = make_subplots(rows=rows, subplot_titles=titles, vertical_spacing=0.2 / rows)
    in_legend: set[str] = set()
    for row, (unit, panel) in enumerate(zip(units, panels, strict=True), start=1):
        for line in _guides(panel):
            figure.add_trace(line, row=row, col=1)
        for index, table in enumerate(tables):
            if own := [point for point in panel if point["table"] == table]:
                figure.add_trace(_markers(own, index, table not in in_legend), row=row, col=1)
                in_legend.add(table)
        figure.update_xaxes(type="log", tickvals=_TICKS, title=f"measured ({unit})", row=row, col=1)
        figure.update_yaxes(
            type="log", tickvals=_TICKS, title=f"predicted ({unit})", row=row, col=1
        )
    figure.update_layout(
        title=f"Predicted against measured. The dotted lines are {BAND - 1:.0%} off.",
        template="plotly_white",
        height=_PANEL_PIXELS * rows,
        width=_PANEL_PIXELS + 280,
    )
    page = figure.to_html(include_plotlyjs=True, config={"displaylogo": False})
    return write_outputs({path: page})[0]


def _guides(points: Sequence[Point]) -> list[go.Scatter]:
    values = [point[key] for point in points for key in ("measured", "predicted")]
    ends = [min(values) / BAND, max(values) * BAND]
    return [
        go.Scatter(
            x=ends,
            y=[end * factor for end in ends],
            mode="lines",
            line={"color": "grey", "width": 1, "dash": "solid" if factor == 1 else "dot"},
            hoverinfo="skip",
            showlegend=False,
        )
        for factor in (1 / BAND, 1, BAND)
    ]


def _markers(points: Sequence[Point], index: int, in_legend: bool) -> go.Scatter:
    colours = qualitative.D3
    name = escape(points[0]["table"], quote=False)  # Plotly reads tags in every label
    return go.Scatter(
        x=[point["measured"] for point in points],
        y=[point["predicted"] for point in points],
        mode="markers",
        name=name,
        legendgroup=name,
        showlegend=in_legend,
        marker={
            "color": colours[index % len(colours)],
            "symbol": _SYMBOLS[index // len(colours) % len(_SYMBOLS)],
            "size": 6,
            "opacity": 0.7,
        },
        hovertext=[
            f"{escape(p['label'], quote=False)}: {p['error']:+.0%}<br>{escape(p['where'], False)}"
            for p in points
        ],
        hoverinfo="text",
    )
