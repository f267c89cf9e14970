"""Draw the settings of a race as bars, with their medians and intervals."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.console import Console

from autotune.cli.terminal import heading, print_labelled, print_table, print_to_paste
from autotune.reports.figures import figure, unit_of

Point = Mapping[str, Any]
Namer = Callable[[Mapping[str, Any]], str]
MOST_ROWS = 40  # of one group; beyond these, only the best are drawn
_LONGEST_BAR, _SHORTEST_BAR = 28, 8


def score(evidence: Mapping[str, Any], metric: str) -> str:
    figures = evidence["figures"]
    median, interval = figures[metric], figures[f"{metric}_range"]
    spread = f" ({' to '.join(map(figure, interval))})" if interval else ""
    return f"{figure(median)} {unit_of(metric)}{spread}"


def print_curves(console: Console, evidence: Mapping[str, Any], name: Namer) -> None:
    """One for each group, with what it showed. `name` leaves out the setting that they go by."""
    by = evidence["by"]
    if by is None:
        console.print()
        _print_curve(console, evidence, evidence["curve"], name)
        console.print()
        print_labelled(console, "Why", evidence["why"])
        return
    configs = evidence[f"by_{by}"]
    for value in dict.fromkeys(str(point["settings"][by]) for point in evidence["curve"]):
        if (config := configs.get(value)) is None:
            continue  # nothing ran there, as the warnings say
        points = [point for point in evidence["curve"] if str(point["settings"][by]) == value]
        winner = next(point for point in points if point["verdict"] == "best")
        heading(console, f"{by} {value}: {name(winner['settings'])}")
        _print_curve(console, evidence, points, name)
        print_labelled(console, "Why", config["evidence"]["why"])
    console.print()


def _print_curve(
    console: Console, evidence: Mapping[str, Any], points: Sequence[Point], name: Namer
) -> None:
    sign = 1 if evidence["direction"] == "maximize" else -1
    ranked = sorted(
        points,
        key=lambda p: (p["verdict"] != "best", p["median"] is None, -sign * (p["median"] or 0)),
    )
    hidden = len(points) - MOST_ROWS
    if hidden > 0:
        points = ranked[: MOST_ROWS // 3]
        hidden = len(ranked) - len(points)
    better = "higher" if sign > 0 else "lower"
    columns = ["", "median", "95% interval", "runs", "", f"{better} is better"]
    rows = [_row(point, name) for point in points]
    taken = sum(
        max(len(cell) for cell in column) + 2 for column in zip(columns, *rows, strict=False)
    )
    room = min(max(console.width - taken, _SHORTEST_BAR), _LONGEST_BAR)
    medians = [point["median"] for point in points if point["median"] is not None]
    if min(medians) >= 0 and max(medians) > 0:
        columns[-1] = columns[-1] if room >= len(columns[-1]) else ""
        full = "#" if console.options.ascii_only else "\N{FULL BLOCK}"
        for row, point in zip(rows, points, strict=True):
            row.append(full * round((point["median"] or 0) / max(medians) * room))
    else:
        columns.pop()
    best = next(index for index, point in enumerate(points) if point["verdict"] == "best")
    print_table(console, columns, rows, left=(0, 4, 5), bold_row=best)
    if hidden > 0:
        console.print(f"and {hidden} more, which --json lists", style="dim")


def _row(point: Point, name: Namer) -> list[str]:
    median, low, high = point["median"], point["low"], point["high"]
    label = name(point["settings"])
    return [
        label + " (default)" * (point["default"] and "default" not in label),
        "" if median is None else figure(median),
        "" if low is None else f"{figure(low)} to {figure(high)}",
        str(point["runs"]),
        point["verdict"],
    ]


def print_notes(console: Console, evidence: Mapping[str, Any]) -> None:
    print_labelled(console, "Assumed", evidence["assumptions"])
    for warning in evidence["warnings"]:
        print_labelled(console, "Warning", [warning], style="yellow")


def print_lines(console: Console, label: str, lines: Sequence[str]) -> None:
    for index, line in enumerate(lines):
        print_to_paste(console, line, " " if index else label)
