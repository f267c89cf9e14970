"""The sections that the answers of several jobs share."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.reports.description import (
    Agreement,
    Breakdowns,
    Caption,
    Cell,
    Item,
    Paste,
    Point,
    Row,
    Section,
    Table,
)
from autotune.reports.figures import figure, unit_of
from autotune.reports.words import part_name, status_word
from autotune.specs.inputs.shell import shell_line
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Run, settings_key
from autotune.tuning.storage.studies import Record, default_address

Entry = Mapping[str, Any]
Namer = Callable[[Entry], str]

_MOST_TRIALS_LISTED = 500
_STYLES = {"oom": "oom", "failed": "oom", "hung": "oom", "invalid": "invalid"}


def status_cell(status: str, hint: str = "") -> Cell:
    return Cell(status_word(status), _STYLES.get(status, "muted"), hint)


def study_command(label: str, verb: str, evidence: Entry, *more: str) -> Paste:
    """As in `autotune export NAME`, with --storage where that is not the default one."""
    words = ["autotune", verb, evidence["study"], *more]
    if evidence["storage"] != str(default_address(evidence["study"]).absolute()):
        words += ["--storage", evidence["storage"]]
    return Paste(label, [shell_line(words)])


def breakdowns(
    figures_by_name: Sequence[tuple[str, Entry]],
    time_unit: str,
    capacity_gib: float | None = None,
    measured: Entry | None = None,
) -> Section:
    """Takes predicted figures, the winner's first. `measured` are the winner's, if trials ran."""

    def chart(key: str, unit: str, capacity: float | None = None) -> Breakdowns:
        bars = [
            (name, {part_name(part): size for part, size in figures[key].items()})
            for name, figures in figures_by_name
        ]
        return Breakdowns(bars, unit, capacity)

    items: list[Item] = [
        chart("time", time_unit),
        chart("memory", "GiB on the fullest GPU", capacity_gib),
    ]
    if measured is not None:
        text = "Trials measure only totals, so these parts are predictions."
        if peak := measured.get("peak_memory_gib"):
            predicted = figure(figures_by_name[0][1]["peak_memory_gib"])
            text += (
                f" The winner's peak was {figure(peak)} GiB measured, and {predicted} predicted."
            )
        items.insert(0, Caption(text))
    return Section(items, "Where time and memory go", "predicted", detail=True)


def study_sections(record: Record | None, evidence: Entry, name: Namer) -> list[Section]:
    """Returns what a report says of the whole study, or nothing without its record."""
    if record is None:
        return []
    return [
        *_predicted_against_measured(record, name),
        *_losers(evidence["alternatives"], record.metric, name),
        _trials(record, name),
        _environment(record),
    ]


def _predicted_against_measured(record: Record, name: Namer) -> list[Section]:
    predicted = {settings_key(run.settings): run.outcome for run in record.predictions}
    points, rows = [], []
    for run in record.runs:
        guess, result = predicted.get(settings_key(run.settings)), run.outcome
        if guess is None or result is None:
            continue
        error = ""
        if guess.value and result.value and result.status is Status.OK:
            points.append(Point(guess.value, result.value, name(run.settings)))
            error = f"{guess.value / result.value - 1:+.0%}"
        rows.append(Row((name(run.settings), _outcome(guess), _outcome(result), error)))
    unit = unit_of(record.metric)
    charts = [Agreement(points, unit)] if points else []
    table = Table(("settings", f"predicted {unit}", f"measured {unit}", "error"), rows)
    return [Section([*charts, table], "Predicted against measured", detail=True)] if rows else []


def _outcome(outcome: Outcome) -> str | Cell:
    if outcome.status is Status.OK and outcome.value is not None:
        return figure(outcome.value)
    return _ended(outcome.status, outcome.value)


def _ended(status: str, reached: float | None) -> Cell:
    """A trial that was stopped shows the speed that it had reached."""
    cell = status_cell(status)
    return replace(cell, text=f"{figure(reached)} ({cell.text})") if reached else cell


def _losers(entries: Sequence[Entry], metric: str, name: Namer) -> list[Section]:
    rows = [Row((name(e["settings"]), _result(e, metric), e["basis"], e["why"])) for e in entries]
    table = Table(("settings", unit_of(metric), "basis", "why it lost"), rows, left=(0, 2, 3))
    return [Section([table], "Why the others lost", detail=True)] if rows else []


def _result(entry: Entry, metric: str) -> str | Cell:
    status, value = entry.get("status", "ok"), entry["figures"].get(metric)
    if status != "ok":
        return _ended(status, value if entry["basis"] == "measured" else None)
    return "" if value is None else figure(value)


def _trials(record: Record, name: Namer) -> Section:
    runs = record.runs[:_MOST_TRIALS_LISTED]
    rows = [Row((name(run.settings), str(run.number), *_ending(run))) for run in runs]
    table = Table(("settings", "trial", unit_of(record.metric), "note"), rows, left=(0, 3))
    more = len(record.runs) - len(runs)
    caption = Caption(f"{more:,} more are left out here: `autotune show --csv` prints them.")
    title = f"All {len(record.runs):,} trials"
    items: Sequence[Caption | Table] = [caption, table] if more else [table]
    return Section(items, title, record.basis, detail=True, folded=True)


def _ending(run: Run) -> tuple[str | Cell, str]:
    if (outcome := run.outcome) is None:
        return status_cell("running"), ""
    ran = outcome.status is Status.OK
    return _outcome(outcome), run.purpose if ran else outcome.reason.partition("\n")[0]


def _environment(record: Record) -> Section:
    where = "measured" if record.basis == "measured" else "planned"
    facts = {key: value for key, value in record.hardware.items() if value is not None}
    rows = [
        Row((key, value if isinstance(value, str) else json.dumps(value)))
        for key, value in (facts | record.environment).items()
    ]
    caption = Caption(f"The hardware of the job, and then the machine from which it was {where}.")
    return Section([caption, Table((), rows, left=(0, 1))], "Environment", detail=True)
