"""The sections that more than one kind of study has."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from autotune.reports import charts
from autotune.reports.figures import figure, unit_of
from autotune.reports.layout_words import part_name, status_word
from autotune.reports.sections import Cell, Section, Table
from autotune.trials.outcome import Status
from autotune.tuning.problem import Run, settings_key
from autotune.tuning.studies import Record

Namer = Callable[[Mapping[str, Any]], str]
Entry = Mapping[str, Any]

_MOST_TRIALS_LISTED = 500
_STYLES = {"oom": "oom", "failed": "oom", "hung": "oom", "invalid": "invalid"}


def status_cell(status: str, hint: str = "") -> Cell:
    return Cell(status_word(status), _STYLES.get(status, "muted"), hint)


def breakdowns(figures_by_name: Sequence[tuple[str, Entry]], time_unit: str) -> Section:
    def chart(key: str, unit: str) -> go.Figure:
        rows = [
            (name, {part_name(part): size for part, size in figures[key].items()})
            for name, figures in figures_by_name
        ]
        return charts.breakdowns(rows, unit)

    return Section(
        title="Where time and memory go",
        basis="predicted",
        charts=[chart("time", time_unit), chart("memory", "GiB on the fullest GPU")],
    )


def losers(entries: Sequence[Entry], metric: str, name: Namer) -> list[Section]:
    rows = [
        (name(entry["settings"]), _result(entry, metric), entry["basis"], entry["why"])
        for entry in entries
    ]
    table = Table(("settings", unit_of(metric), "basis", "why it lost"), rows, figures=(1,))
    return [Section(title="Why the others lost", table=table)] if rows else []


def _result(entry: Entry, metric: str) -> str | Cell:
    status, value = entry.get("status", "ok"), entry["figures"].get(metric)
    if status != "ok":
        return status_cell(status)
    return "" if value is None else figure(value)


def predicted_against_measured(record: Record, name: Namer) -> list[Section]:
    if record.basis != "measured":
        return []
    predicted = {settings_key(run.settings): run.outcome for run in record.predictions}
    points, rows = [], []
    for run in record.runs:
        guess, result = predicted.get(settings_key(run.settings)), run.outcome
        if guess is None or result is None:
            continue
        error = ""
        if guess.value and result.value and result.status is Status.OK:
            points.append(charts.Point(guess.value, result.value, name(run.settings)))
            error = f"{guess.value / result.value - 1:+.0%}"
        cells = (
            figure(o.value)
            if o.value and o.status is Status.OK
            else status_cell(o.status, o.reason)
            for o in (guess, result)
        )
        rows.append((name(run.settings), *cells, error))
    unit = unit_of(record.metric)
    columns = ("settings", f"predicted {unit}", f"measured {unit}", "error")
    return [
        Section(
            title="Predicted against measured",
            charts=[charts.against_prediction(points, unit)] if points else [],
            table=Table(columns, rows, figures=(1, 2, 3)),
        )
    ]


def trials(record: Record, name: Namer) -> Section:
    runs = record.runs[:_MOST_TRIALS_LISTED]
    rows = [(str(run.number), name(run.settings), *_ending(run)) for run in runs]
    more = len(record.runs) - len(runs)
    return Section(
        title=f"All {len(record.runs):,} trials",
        basis=record.basis,
        text=[f"{more:,} more are left out here: `autotune show --csv` prints them."] * bool(more),
        table=Table(("trial", "settings", unit_of(record.metric), "note"), rows, figures=(0, 2)),
        folded=True,
    )


def _ending(run: Run) -> tuple[str | Cell, str]:
    outcome = run.outcome
    if outcome is None:
        return status_cell("running"), ""
    if outcome.status is Status.OK and outcome.value is not None:
        return figure(outcome.value), run.purpose
    return status_cell(outcome.status), outcome.reason.partition("\n")[0]


def environment(record: Record) -> Section:
    where = "measured" if record.basis == "measured" else "planned"
    facts = {key: value for key, value in record.hardware.items() if value is not None}
    rows = [
        (key, value if isinstance(value, str) else json.dumps(value))
        for key, value in (facts | record.environment).items()
    ]
    return Section(
        title="Environment",
        text=[f"The hardware of the job, and then the machine from which it was {where}."],
        table=Table((), rows),
    )
