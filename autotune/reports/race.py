"""The report on a study of `threads` or `tune`."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.reports import charts, shared_sections
from autotune.reports.figures import figure, unit_of
from autotune.reports.sections import Cell, Section, Summary, Table
from autotune.tuning.studies import Record

Config = Mapping[str, Any]

_MOST_BARS = 40


def summary(config: Config) -> Summary:
    evidence = config["evidence"]
    figures, metric = evidence["figures"], evidence["metric"]
    unit = unit_of(metric)
    if (interval := figures.get(f"{metric}_range")) and None not in interval:
        unit += " (95% interval {} to {})".format(*map(figure, interval))
    shown = [(figure(figures[metric]), unit), (str(figures["runs"]), "runs")]
    if gain := evidence["gain_over_default"]:
        shown.append((f"{gain['ratio']:.2f}x", "the default"))
    job = f"The best {unit_of(metric)} of {len(evidence['curve']):,} settings"
    if evidence["kind"] == "threads":
        engine = "" if config["command"] else f" on the {config['engine']} engine"
        job = f"{evidence['subject']}{engine}, on {evidence['topology']}"
    answer = _name(evidence.get("winner", config), _varied(evidence["curve"]))
    return Summary(job=job, answer=answer, figures=shown)


def sections(record: Record, config: Config) -> list[Section]:
    evidence = config["evidence"]
    curve, unit = evidence["curve"], unit_of(evidence["metric"])
    varied = _varied(curve)

    def name(settings: Config) -> str:
        return _name(settings, varied)

    rows = [_row(point, name(point["settings"])) for point in curve]
    better = "Higher" if evidence["direction"] == "maximize" else "Lower"
    scored = [point for point in curve if point["median"] is not None]
    return [
        Section(
            title="Thread curve" if evidence["kind"] == "threads" else "Settings",
            basis="measured",
            text=[f"Medians with their 95% intervals. {better} is better."],
            charts=[_chart(scored, varied, unit)],
            table=Table(("settings", unit, "interval", "runs", "verdict"), rows, figures=(1, 2, 3)),
        ),
        *shared_sections.losers(evidence["alternatives"], evidence["metric"], name),
        shared_sections.trials(record, name),
    ]


def _varied(curve: Sequence[Config]) -> list[str]:
    keys = list(curve[0]["settings"])
    return [key for key in keys if len({repr(p["settings"].get(key)) for p in curve}) > 1] or keys


def _name(settings: Config, keys: Sequence[str]) -> str:
    values = {key: "default" if settings.get(key) is None else settings[key] for key in keys}
    return ", ".join(f"{key} {value}" for key, value in values.items())


def _row(point: Config, name: str) -> list[str | Cell]:
    style = "best" if point["verdict"] in ("best", "tie") else ""
    median = "" if point["median"] is None else figure(point["median"])
    known = point["low"] is not None and point["high"] is not None
    interval = f"{figure(point['low'])} to {figure(point['high'])}" if known else ""
    verdict = Cell(point["verdict"], style, point["reason"])
    if point["median"] is None:
        verdict = shared_sections.status_cell(point["verdict"], point["reason"])
    return [Cell(name, style), Cell(median, style), interval, str(point["runs"]), verdict]


def _chart(scored: Sequence[Config], varied: Sequence[str], unit: str) -> Any:
    """Curves along the numeric knob with the most values, or bars where there is none."""

    def point(entry: Config, x: float = 0) -> charts.Point:
        name = _name(entry["settings"], varied)
        return charts.Point(x, entry["median"], name, entry["low"], entry["high"])

    def numbers(key: str) -> set[float]:
        return {v for entry in scored if type(v := entry["settings"].get(key)) in (int, float)}

    along = max(
        varied, key=lambda key: (key == "threads" and len(numbers(key)) > 1, len(numbers(key)))
    )
    others = [key for key in varied if key != along]
    series: dict[str, list[charts.Point]] = {}
    on_axis = [entry for entry in scored if entry["settings"].get(along) in numbers(along)]
    for entry in sorted(on_axis, key=lambda entry: entry["settings"][along]):
        series.setdefault(_name(entry["settings"], others), []).append(
            point(entry, entry["settings"][along])
        )
    if len(numbers(along)) < 2 or len(series) > len(on_axis) / 1.5:
        return charts.intervals([point(entry) for entry in scored[:_MOST_BARS]], unit)
    chart = charts.curves(series, along, unit)
    return (
        chart.update_xaxes(tickvals=sorted(numbers(along))) if len(numbers(along)) <= 16 else chart
    )
