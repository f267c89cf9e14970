"""The report's charts. Plotly reads tags in every label, so all text passes through `_label`."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative

from autotune.answers.description import Agreement, Breakdowns, Chart, Curves, Intervals, Point
from autotune.answers.figures import figure

_COLOURS = qualitative.D3
_ROW_PIXELS = 30
_SMALLEST_SHARE = 0.005
_LONGEST_LABEL = 60


def plot(chart: Chart) -> go.Figure:
    match chart:
        case Breakdowns():
            return _breakdowns(chart.bars, chart.unit)
        case Intervals():
            return _intervals(chart.points, chart.unit)
        case Agreement():
            return _agreement(chart.points, chart.unit)
        case Curves():
            drawn = _curves(chart.series, chart.x_title, chart.y_title)
            return drawn.update_xaxes(tickvals=list(chart.ticks) or None)


def _label(text: str) -> str:
    short = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "\u2026"
    return html.escape(short, quote=False)


def _styled(chart: go.Figure, x: str, y: str, height: int) -> go.Figure:
    chart.update_layout(
        template="simple_white",
        colorway=_COLOURS,
        height=height,
        margin={"l": 10, "r": 20, "t": 30, "b": 50},
        font={"family": "system-ui, sans-serif", "size": 13},
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
    )
    chart.update_xaxes(title=_label(x), automargin=True, showgrid=True)
    return chart.update_yaxes(title=_label(y), automargin=True, showgrid=bool(y))


def _by_row(chart: go.Figure, names: Sequence[str], unit: str) -> go.Figure:
    """Rows are numbered and then named, so that two with one name stay apart."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": list(map(_label, names))}
    chart.update_yaxes(autorange="reversed", **ticks)
    return _styled(chart, unit, "", 130 + _ROW_PIXELS * len(names))


def _breakdowns(rows: Sequence[tuple[str, Mapping[str, float]]], unit: str) -> go.Figure:
    """Parts too small to see anywhere are left out."""
    parts = dict.fromkeys(
        part
        for _, sizes in rows
        for part, size in sizes.items()
        if size > _SMALLEST_SHARE * sum(sizes.values())
    )
    colours = (*_COLOURS, *qualitative.Pastel)
    chart = go.Figure(layout={"barmode": "stack"})
    for index, part in enumerate(parts):
        sizes = [own.get(part, 0) for _, own in rows]
        chart.add_bar(
            name=_label(part),
            x=sizes,
            y=list(range(len(rows))),
            orientation="h",
            marker_color=colours[index % len(colours)],
            hovertext=[_label(f"{part}: {figure(size)} {unit}") for size in sizes],
            hoverinfo="text",
        )
    return _by_row(chart, [name for name, _ in rows], unit)


def _intervals(points: Sequence[Point], unit: str) -> go.Figure:
    bars = go.Bar(
        x=[point.y for point in points],
        y=list(range(len(points))),
        orientation="h",
        error_x=_error_bars(points),
        hovertext=[_label(f"{point.label}: {figure(point.y)}") for point in points],
        hoverinfo="text",
    )
    return _by_row(go.Figure(bars), [point.label for point in points], unit)


def _curves(
    series: Mapping[str, Sequence[Point]], x: str, y: str, *, joined: bool = True
) -> go.Figure:
    chart = go.Figure(layout={"showlegend": any(series)})
    for name, points in series.items():
        chart.add_scatter(
            name=_label(name),
            x=[point.x for point in points],
            y=[point.y for point in points],
            error_y=_error_bars(points),
            mode="lines+markers" if joined else "markers",
            marker_size=8,
            hovertext=[f"{_label(point.label)}<br>{figure(point.y)}" for point in points],
            hoverinfo="text",
        )
    return _styled(chart, x, y, 380).update_yaxes(rangemode="tozero")


def _agreement(points: Sequence[Point], unit: str) -> go.Figure:
    """A point on the diagonal was predicted exactly."""
    chart = _curves({"": points}, f"predicted {unit}", f"measured {unit}", joined=False)
    most = 1.05 * max(value for point in points for value in (point.x, point.y))
    chart.add_shape(
        type="line", x0=0, y0=0, x1=most, y1=most, line={"dash": "dot", "width": 1}, opacity=1
    )
    return chart.update_xaxes(range=[0, most]).update_yaxes(range=[0, most])


def _error_bars(points: Sequence[Point]) -> dict[str, Any]:
    return {
        "visible": any(point.low is not None for point in points),
        "array": [0 if point.high is None else point.high - point.y for point in points],
        "arrayminus": [0 if point.low is None else point.y - point.low for point in points],
        "thickness": 1,
    }
