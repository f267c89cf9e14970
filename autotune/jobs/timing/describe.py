"""Describe a race between settings, as `threads` and `tune` run one, and a check of its winner."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.reports.answer import Namer, status_cell
from autotune.reports.description import (
    Bar,
    Caption,
    Cell,
    Chart,
    Curves,
    Description,
    Headline,
    Intervals,
    Item,
    Note,
    Point,
    Row,
    Section,
    Table,
    Tone,
)
from autotune.reports.words import figure, key_values, unit_of, with_unit

Config = Mapping[str, Any]

_MOST_ROWS = 40  # beyond these, the terminal and the chart of bars show only some
_MOST_TICKS = 16
_VERDICTS: dict[str, tuple[str, Tone]] = {
    "holds": ("{} holds: no regression.", "good"),
    "regressed": ("{} has regressed.", "bad"),
    "failed": ("The winner of {} no longer passes.", "bad"),
}


def varied_keys(curve: Sequence[Config]) -> list[str]:
    """Returns the keys in which the settings differ, or all of them where there is only one."""
    keys = list(curve[0]["settings"])
    return [key for key in keys if len({repr(p["settings"].get(key)) for p in curve}) > 1] or keys


def race_sections(
    evidence: Config, best: str, name: Namer, chart_title: str, notes: Sequence[Note] = ()
) -> list[Section]:
    """The winner, a table for each group of settings, and then `notes` and the race's own.

    `name` leaves out the setting by which the groups go.
    """
    curve, by, unit = evidence["curve"], evidence["by"], unit_of(evidence["metric"])
    better = "Higher" if evidence["direction"] == "maximize" else "Lower"
    caption = f"The {unit} of {len(curve):,} settings, as medians with their 95% intervals."
    chart: list[Item] = [Caption(f"{caption} {better} is better."), _chart(curve, unit)]
    sections = [
        Section([_headline(evidence, best)]),
        Section(chart, chart_title, "measured", detail=True),
    ]
    why = Note("Why", evidence["why"])
    if by is None:
        sections.append(Section([_table(evidence, curve, name)]))
        notes = [why, *notes]
    else:
        sections += [Section([why], detail=True), *_groups(evidence, by, name)]
    warnings = [Note("Warning", [warning], "warning") for warning in evidence["warnings"]]
    return [*sections, Section([*notes, Note("Assumed", evidence["assumptions"]), *warnings])]


def _headline(evidence: Config, best: str) -> Headline:
    figures, metric = evidence["figures"], evidence["metric"]
    median, unit, interval = figure(figures[metric]), unit_of(metric), figures[f"{metric}_range"]
    spread = " to ".join(map(figure, interval)) if interval and None not in interval else ""
    tiles = [(median, f"{unit} (95% interval {spread})" if spread else unit)]
    tiles.append((str(figures["runs"]), "runs"))
    # A doubtful ratio needs its sentence, or it would seem to contradict the table.
    if (gain := evidence["gain_over_default"]) and (gain["low"] or 0) > 1:
        fresh = ", on fresh runs" if gain["fresh_runs"] else ""
        ratio = f"{gain['ratio']:.2f}x" if gain["high"] else f"at least {gain['low']:.2f}x"
        tiles.append((ratio, f"the default{fresh}"))
    score = with_unit(median, metric) + (f" ({spread})" if spread else "")
    if (free := evidence.get("free_cores")) is not None:
        score += f", with {free:g} CPUs free"
    return Headline(best, score, evidence["basis"], tiles, one_line=True)


def _groups(evidence: Config, by: str, name: Namer) -> list[Section]:
    sections = []
    for value in dict.fromkeys(str(point["settings"][by]) for point in evidence["curve"]):
        points = [point for point in evidence["curve"] if str(point["settings"][by]) == value]
        table = _table(evidence, points, name)
        if (config := evidence[f"by_{by}"].get(value)) is None:  # the warnings say why
            sections.append(Section([table], f"{by} {value}: nothing ran", detail=True))
            continue
        winner = next(point for point in points if point["verdict"] == "best")
        title = f"{by} {value}: {name(winner['settings'])}"
        sections.append(Section([table, Note("Why", config["evidence"]["why"])], title))
    return sections


def _table(evidence: Config, points: Sequence[Config], name: Namer) -> Table:
    sign, shown = 1 if evidence["direction"] == "maximize" else -1, len(points)
    if shown > _MOST_ROWS:
        shown = _MOST_ROWS // 3
        points = sorted(
            points,
            key=lambda p: (p["verdict"] != "best", p["median"] is None, -sign * (p["median"] or 0)),
        )
    medians = [point["median"] or 0 for point in points[:shown]]
    longest = max(medians) if min(medians) >= 0 else 0
    rows = []
    for index, point in enumerate(points):
        bars = [Bar(min((point["median"] or 0) / longest, 1), wide=True)] if longest else []
        rows.append(
            Row([*_cells(point, name), *bars], point["verdict"] == "best", detail=index >= shown)
        )
    columns = ["", "median", "95% interval", "runs", ""]
    if longest:
        columns.append(f"{'higher' if sign > 0 else 'lower'} is better")
    abridged = f"and {len(points) - shown} more, which --json lists" if points[shown:] else ""
    return Table(columns, rows, left=(0, 4, 5), abridged=abridged)


def _cells(point: Config, name: Namer) -> list[str | Cell]:
    median, low, high, verdict = (point[key] for key in ("median", "low", "high", "verdict"))
    label = name(point["settings"])
    style = status_cell(verdict).style if median is None else "tie" if verdict == "tie" else ""
    return [
        label + (" (default)" if point["default"] and "default" not in label else ""),
        "" if median is None else figure(median),
        "" if low is None or high is None else f"{figure(low)} to {figure(high)}",
        str(point["runs"]),
        Cell(verdict, style, point["reason"]),
    ]


def _chart(curve: Sequence[Config], unit: str) -> Chart:
    """Curves along the numeric knob with the most values, or bars where there is none."""
    varied, scored = varied_keys(curve), [entry for entry in curve if entry["median"] is not None]

    def label(entry: Config, keys: Sequence[str]) -> str:
        values = {key: entry["settings"].get(key) for key in keys}
        return ", ".join(f"{key} {'default' if v is None else v}" for key, v in values.items())

    def point(entry: Config, x: float = 0) -> Point:
        mark: Any = entry["verdict"] if entry["verdict"] in ("best", "tie") else ""
        return Point(x, entry["median"], label(entry, varied), entry["low"], entry["high"], mark)

    def numbers(key: str) -> set[float]:
        return {v for entry in scored if type(v := entry["settings"].get(key)) in (int, float)}

    along = max(
        varied, key=lambda key: (key == "threads" and len(numbers(key)) > 1, len(numbers(key)))
    )
    ticks, others = sorted(numbers(along)), [key for key in varied if key != along]
    series: dict[str, list[Point]] = {}
    on_axis = [entry for entry in scored if entry["settings"].get(along) in ticks]
    for entry in sorted(on_axis, key=lambda entry: entry["settings"][along]):
        series.setdefault(label(entry, others), []).append(point(entry, entry["settings"][along]))
    best_is_off = any(e["verdict"] == "best" and e not in on_axis for e in scored)
    if len(ticks) < 2 or len(series) > len(on_axis) / 1.5 or best_is_off:
        return Intervals([point(entry) for entry in scored[:_MOST_ROWS]], unit)
    return Curves(series, along, unit, ticks if len(ticks) <= _MOST_TICKS else ())


def describe_check(result: Config) -> Description:
    notes = [Note("Winner", [key_values(result["settings"]) or "the default"])]
    for label, key in (("Stored", "stored"), ("Now", "measured")):
        if score := result[key]:
            runs = f"the median of {score['runs']} runs" if score["runs"] > 1 else "in one run"
            text = f"{with_unit(figure(score['median']), result['metric'])}, {runs}"
            notes.append(Note(label, [text]))
    if failure := result["failure"]:
        notes.append(Note("Now", [f"{failure['status']}: {failure['reason']}"], "bad"))
        notes.append(Note("Log", [failure["log"]] if failure["log"] else []))
    else:
        notes.append(Note("Change", _on_change(result)))
    changes = "\n".join(
        f"{each['what']}: {each['before'] or 'absent'} -> {each['now'] or 'absent'}"
        for each in result["changes"]
    )
    notes.append(Note("Changed", [changes or "Nothing in the recorded environment."]))
    notes.append(Note("Warning", result["warnings"], "warning"))
    title, tone = _VERDICTS[result["verdict"]]
    return Description(title.format(result["study"]), [Section([]), Section(notes)], tone)


def _on_change(result: Config) -> list[str]:
    loss, margin, tolerance = result["loss"], result["margin"], result["tolerance"]
    noise = "" if margin is None else f", give or take {margin:.1%}"
    sentences = [
        f"{abs(loss):.1%} {'worse' if loss > 0 else 'better'}{noise}.",
        f"The tolerance is {tolerance * 100:g}%.",
    ]
    if loss > tolerance and result["passed"]:
        sentences.append("Noise can explain that much; more --trials would tell.")
    if loss > tolerance and result["warnings"]:
        sentences.append("The machine was busy, so check again when it is idle.")
    return sentences
