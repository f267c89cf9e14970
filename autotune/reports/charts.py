"""The report's charts. Plotly reads tags in every label, so all text passes through `_label`.

They have to work on a phone: names stand above their bars, the page draws the legends, and a swipe
scrolls the page.
"""

import html
import textwrap
from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative

from autotune.reports.description import (
    Agreement,
    Breakdowns,
    Chart,
    Curves,
    Intervals,
    Point,
    Tradeoff,
)
from autotune.reports.words import count, figure

_COLOURS = (*qualitative.D3, *qualitative.Pastel)
_MARKS = {"best": "#1a7f37", "tie": "#d4a72c", "": "#7f9db9"}
_DASHED = {"dash": "dash", "width": 1.5, "color": "#a32020"}
_BAR_PIXELS, _LINE_PIXELS, _GAP_PIXELS = 16, 16, 10
_MARGINS = {"l": 10, "r": 20, "t": 20, "b": 50}
_SMALLEST_SHARE = 0.005
_LINE_CHARACTERS, _MOST_LINES = 46, 4


def plot(chart: Chart) -> go.Figure:
    match chart:
        case Breakdowns():
            return _breakdowns(chart)
        case Intervals():
            return _intervals(chart.points, chart.unit)
        case Agreement():
            return _agreement(chart.points, chart.unit)
        case Tradeoff():
            return _tradeoff(chart)
        case Curves():
            drawn = _curves(chart.series, chart.x_title, chart.y_title)
            return drawn.update_xaxes(tickvals=list(chart.ticks) or None)


def legend_of(chart: go.Figure) -> list[tuple[str, str]]:
    """Returns each named trace's colour and name."""
    return [(trace.marker.color, html.unescape(trace.name)) for trace in chart.data if trace.name]


def _label(text: str) -> str:
    return html.escape(text, quote=False)


def _lines(text: str) -> list[str]:
    return [*map(_label, textwrap.wrap(text, _LINE_CHARACTERS, max_lines=_MOST_LINES))] or [""]


def _styled(chart: go.Figure, x: str, y: str, height: int) -> go.Figure:
    chart.update_layout(
        template="simple_white",
        height=height,
        margin=_MARGINS,
        font={"family": "system-ui, sans-serif", "size": 12},
        showlegend=False,
        dragmode=False,
    )
    chart.update_xaxes(title=_label(x), automargin=True, showgrid=True, fixedrange=True)
    return chart.update_yaxes(title=_label(y), automargin=True, showgrid=bool(y), fixedrange=True)


def _named_rows(names: Sequence[str], unit: str) -> tuple[go.Figure, list[int]]:
    """Returns a chart that holds the names, and where each bar belongs. Its y is in pixels."""
    lines = [_lines(name) for name in names]
    ends = list(accumulate(len(each) * _LINE_PIXELS + _BAR_PIXELS + _GAP_PIXELS for each in lines))
    middles = [end - _GAP_PIXELS - _BAR_PIXELS // 2 for end in ends]
    place = {"x": 0, "xref": "paper", "xanchor": "left", "yanchor": "bottom", "align": "left"}
    labels = [
        {"text": "<br>".join(each), "y": y - _BAR_PIXELS / 2, "showarrow": False, **place}
        for each, y in zip(lines, middles, strict=True)
    ]
    chart = go.Figure(layout={"annotations": labels, "barmode": "stack"})
    _styled(chart, unit, "", ends[-1] + _MARGINS["t"] + _MARGINS["b"])
    return chart.update_yaxes(range=[ends[-1], 0], visible=False), middles


def _breakdowns(data: Breakdowns) -> go.Figure:
    """Parts too small to see anywhere are left out."""
    names = [f"{name}: {figure(sum(sizes.values()))}" for name, sizes in data.bars]
    chart, middles = _named_rows(names, data.unit)
    for part, colour in zip(visible_parts(data), cycle(_COLOURS)):
        sizes = [own.get(part, 0) for _, own in data.bars]
        chart.add_bar(
            name=_label(part),
            x=sizes,
            y=middles,
            width=_BAR_PIXELS,
            orientation="h",
            marker_color=colour,
            hovertext=[_label(f"{part}: {figure(size)} {data.unit}") for size in sizes],
            hoverinfo="text",
        )
    if not data.capacity:
        return chart
    longest = max(sum(sizes.values()) for _, sizes in data.bars)
    if longest < data.capacity / 2:  # a line so far out would flatten the bars
        return chart.update_xaxes(title=_label(f"{data.unit}, of {figure(data.capacity)}"))
    _mark_limit(chart, data.capacity, f"capacity, {figure(data.capacity)}")
    return chart.update_xaxes(range=[0, 1.03 * max(longest, data.capacity)])


def visible_parts(data: Breakdowns) -> list[str]:
    parts = (
        part
        for _, sizes in data.bars
        for part, size in sizes.items()
        if size > _SMALLEST_SHARE * sum(sizes.values())
    )
    return list(dict.fromkeys(parts))


def _mark_limit(chart: go.Figure, x: float, text: str) -> None:
    chart.add_shape(type="line", x0=x, x1=x, y0=0, y1=1, yref="paper", line=_DASHED, opacity=1)
    place = {"x": x, "y": 1, "yref": "paper", "xanchor": "right", "yanchor": "bottom"}
    chart.add_annotation(text=text, showarrow=False, font_color=_DASHED["color"], **place)


def _intervals(points: Sequence[Point], unit: str) -> go.Figure:
    names = [f"{p.label}: {figure(p.y)}" + (f" ({p.mark})" if p.mark else "") for p in points]
    chart, middles = _named_rows(names, unit)
    return chart.add_bar(
        x=[point.y for point in points],
        y=middles,
        width=_BAR_PIXELS,
        orientation="h",
        marker_color=[_MARKS[point.mark] for point in points],
        error_x=_error_bars(points),
        hoverinfo="skip",
    )


def _curves(
    series: Mapping[str, Sequence[Point]], x: str, y: str, *, joined: bool = True
) -> go.Figure:
    chart = go.Figure()
    for (name, points), colour in zip(series.items(), cycle(_COLOURS)):
        hints = (f"{p.label}: {figure(p.y)} {y} at {p.x:,.3g} {x}" for p in points)
        chart.add_scatter(
            name=_label(name),
            x=[point.x for point in points],
            y=[point.y for point in points],
            error_y=_error_bars(points),
            mode="lines+markers" if joined else "markers",
            marker={"size": 8, "color": colour},
            hovertext=["<br>".join(_lines(hint)) for hint in hints],
            hoverinfo="text",
        )
    every = [point for points in series.values() for point in points]
    for mark, symbol in (("tie", "circle-open"), ("best", "star")):
        if marked := [point for point in every if point.mark == mark]:
            chart.add_scatter(
                name=mark,
                x=[point.x for point in marked],
                y=[point.y for point in marked],
                mode="markers",
                marker={"size": 16, "symbol": symbol, "color": _MARKS[mark], "line_width": 2},
                hoverinfo="skip",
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


def _tradeoff(data: Tradeoff) -> go.Figure:
    frontier: list[Point] = []
    for point in sorted(data.points, key=lambda each: (each.x, each.y)):
        if not frontier or point.y < frontier[-1].y:
            frontier.append(point)
    others = [point for point in data.points if point not in frontier]
    series = {"frontier": frontier} | ({"beaten": others} if others else {})
    chart = _curves(series, data.x_title, data.y_title)
    chart.update_traces(mode="markers", selector={"name": "beaten"})
    chart.update_traces(error_y={"color": "#c9ced6"})
    longest = max(data.x_limit or 0, *(point.x for point in data.points))
    for point in data.points:
        side = "right" if point.x > 0.6 * longest else "left"
        chart.add_annotation(
            text=_label(point.label),
            x=point.x,
            y=point.y,
            xanchor=side,
            yanchor="top" if point in frontier else "bottom",
            showarrow=False,
            font_size=11,
        )
    if data.x_limit:
        _mark_limit(chart, data.x_limit, f"deadline, {count(data.x_limit)}")
    return chart.update_xaxes(range=[0, 1.05 * longest]).update_yaxes(rangemode="normal")


def _error_bars(points: Sequence[Point]) -> dict[str, Any]:
    return {
        "visible": any(point.low is not None for point in points),
        "array": [0 if point.high is None else point.high - point.y for point in points],
        "arrayminus": [0 if point.low is None else point.y - point.low for point in points],
        "thickness": 1,
    }
