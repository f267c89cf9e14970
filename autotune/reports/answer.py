"""The answer of a search as a typed object, and the parts of its description that jobs share."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from autotune.reports.description import (
    Agreement,
    Breakdowns,
    Caption,
    Cell,
    Item,
    Note,
    Paste,
    Point,
    Row,
    Section,
    Table,
)
from autotune.reports.words import figure, key_values, part_name, status_word, unit_of
from autotune.specs.inputs.shell import shell_line
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Run, settings_key
from autotune.tuning.storage.studies import Record, default_address

Values = Mapping[str, Any]
Namer = Callable[[Values], str]

_MOST_TRIALS_LISTED = 500
_STYLES = {"oom": "oom", "failed": "oom", "hung": "oom", "invalid": "invalid"}


def status_cell(status: str, hint: str = "") -> Cell:
    return Cell(status_word(status), _STYLES.get(status, "muted"), hint)


def study_command(label: str, verb: str, evidence: Values, *more: str) -> Paste:
    """As in `autotune export NAME`, with --storage where that is not the default one."""
    words = ["autotune", verb, evidence["study"], *more]
    if evidence["storage"] != str(default_address(evidence["study"]).absolute()):
        words += ["--storage", evidence["storage"]]
    return Paste(label, [shell_line(words)])


def breakdowns(
    figures_by_name: Sequence[tuple[str, Values]],
    time_unit: str,
    capacity_gib: float | None = None,
    measured: Values | None = None,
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


def study_sections(record: Record | None, evidence: Values, name: Namer) -> list[Section]:
    """Returns what a report says of the whole study, or nothing without its record."""
    if record is None:
        return []
    name = telling_apart(name, [run.settings for run in (*record.runs, *record.predictions)])
    return [
        *_predicted_against_measured(record, name),
        *_losers(evidence["alternatives"], record.metric, name),
        _trials(record, name),
        _environment(record),
    ]


def telling_apart(name: Namer, every: Sequence[Values]) -> Namer:
    """Adds to a name its cluster, and the settings in which those of that name differ."""
    alike = defaultdict(list)
    for settings in every:
        alike[name(settings)].append(settings)
    places = _differing(every, ("instance", "gpu", "gpus", "seq_len"))
    named = dict.fromkeys(key for settings in every for key in settings)
    hidden = {text: _differing(group, named) for text, group in alike.items()}

    def full_name(settings: Values) -> str:
        keys = dict.fromkeys([*places, *hidden.get(text := name(settings), ())])
        more = key_values({key: settings.get(key) for key in keys})
        return f"{text} ({more})" if more else text

    return full_name


def _differing(group: Sequence[Values], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({repr(each.get(key)) for each in group}) > 1]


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
    charts = [Agreement(points, unit)] if points and record.basis == "measured" else []
    table = Table(("settings", f"predicted {unit}", f"{record.basis} {unit}", "error"), rows)
    title = f"Predicted against {record.basis}"
    return [Section([*charts, table], title, detail=True)] if rows else []


def _outcome(outcome: Outcome) -> str | Cell:
    if outcome.status is Status.OK and outcome.value is not None:
        return figure(outcome.value)
    return _ended(outcome.status, outcome.value)


def _ended(status: str, reached: float | None) -> Cell:
    """A trial that was stopped shows the speed that it had reached."""
    cell = status_cell(status)
    return replace(cell, text=f"{figure(reached)} ({cell.text})") if reached else cell


def _losers(entries: Sequence[Values], metric: str, name: Namer) -> list[Section]:
    rows = [Row((name(e["settings"]), _result(e, metric), e["basis"], e["why"])) for e in entries]
    table = Table(("settings", unit_of(metric), "basis", "why it lost"), rows, left=(0, 2, 3))
    return [Section([table], "Why the others lost", detail=True)] if rows else []


def _result(entry: Values, metric: str) -> str | Cell:
    status, value = entry.get("status", "ok"), entry["figures"].get(metric)
    if status != "ok":
        return _ended(status, None if entry["basis"] == "predicted" else value)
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
    return _outcome(outcome), outcome.reason.partition("\n")[0] or run.purpose


def _environment(record: Record) -> Section:
    where = "planned" if record.basis == "predicted" else record.basis
    facts = {key: value for key, value in record.hardware.items() if value is not None}
    rows = [
        Row((key, value if isinstance(value, str) else json.dumps(value)))
        for key, value in (facts | record.environment).items()
    ]
    caption = Caption(f"The hardware of the job, and then the machine from which it was {where}.")
    return Section([caption, Table((), rows, left=(0, 1))], "Environment", detail=True)


@dataclass(frozen=True, kw_only=True)
class Result:
    """Settings, with what was predicted or measured of them."""

    settings: Values
    basis: str
    figures: Values = field(default_factory=dict)
    status: str = "ok"
    why: str = ""  # it lost, or did not run
    predicted: Values | None = None  # the prediction beside a measurement
    unmaintained: bool = False
    objection: str | None = None  # why it could not be the answer, however fast
    gain: float | None = None  # of the answer over a baseline, or of an untried layout over ours
    kept: bool = False  # whether a baseline is the answer

    @classmethod
    def of(cls, entry: Values) -> "Result":
        return cls(**{each.name: entry[each.name] for each in fields(cls) if each.name in entry})

    @property
    def prediction(self) -> Values | None:
        return self.figures if self.basis == "predicted" else self.predicted


@dataclass(frozen=True, kw_only=True)
class Answer:
    winner: Result  # its settings are the whole config
    alternatives: Sequence[Result]
    ties: Sequence[Values]
    baseline: Result | None
    untried: Result | None  # the best prediction, if no trial could run it
    ran: str | None  # command, function, server or builtin
    evidence: Values  # all of it, for the keys that only one job has

    @classmethod
    def of(cls, config: Values) -> "Answer":
        evidence = config["evidence"]
        own = {key: evidence.get(key) for key in ("basis", "figures", "predicted")}
        baseline, untried = evidence.get("baseline"), evidence.get("untried")
        return cls(
            winner=Result(settings=config, **own),
            alternatives=[Result.of(each) for each in evidence["alternatives"]],
            ties=evidence["ties"],
            baseline=Result.of(baseline) if baseline else None,
            untried=Result.of(untried) if untried else None,
            ran=evidence.get("ran"),
            evidence=evidence,
        )

    @property
    def config(self) -> Values:
        return self.winner.settings

    @property
    def kept(self) -> bool:
        return bool(self.baseline and self.baseline.kept)

    def basis_of(self, result: Result) -> str:
        """Never lets a trial of our own workload pass for one of the user's job."""
        is_stand_in = self.ran == "builtin" and result.basis != "predicted"
        return f"{result.basis} on a stand-in" if is_stand_in else result.basis


@dataclass(frozen=True)
class Column:
    title: str
    key: str  # of the figure
    write: Callable[[float], str] = figure


def opening(answer: Answer) -> Section:
    read = answer.evidence.get("baseline_files", {}).get("read", ())
    return Section([Note("Read", read), Note("Assumed", answer.evidence["assumptions"])])


def results_table(
    answer: Answer,
    columns: Sequence[Column],
    name: Callable[[Result], str],
    memory: Callable[[Result], str],
    legend: str = "",
) -> Table:
    """Lists the winner and its alternatives, in those of the columns that the winner has.

    What is unmaintained, and was not asked for, is left to the report.
    """
    first, *rest = shown = [each for each in columns if each.key in answer.winner.figures]

    def speeds(result: Result) -> list[str | Cell]:
        if result.status == "ok":
            return [column.write(result.figures[column.key]) for column in shown]
        reached = result.basis != "predicted" and result.figures.get(first.key)
        status = status_cell(result.status, result.why)
        ending: list[str | Cell] = [first.write(reached), status] if reached else [status, ""]
        return [*ending, *("" for _ in rest[1:])]

    rows = [
        Row(
            [name(result), *speeds(result), memory(result)],
            best=result is answer.winner,
            detail=is_left_to_the_report(result),
        )
        for result in (answer.winner, *answer.alternatives)
    ]
    titles = (f"{answer.winner.basis} layout", *(column.title for column in shown), "GiB")
    return Table(titles, rows, (0,), legend)


def is_left_to_the_report(result: Result) -> bool:
    return result.unmaintained and result.objection is not None


def baseline_note(answer: Answer, name: Namer, speed: Callable[[Values], str]) -> Note:
    """`speed` puts figures into words, as in "194 samples/s"."""
    if (baseline := answer.baseline) is None:
        return Note("Baseline", [])
    named, basis = name(baseline.settings), answer.basis_of(baseline)
    if baseline.gain is None:
        return Note("Baseline", [f"{named} does not run ({basis}): {baseline.why}."])
    verb, margin = "is", "the noise"
    if answer.winner.basis == "predicted":
        verb, margin = "is predicted to be", "predictions can tell apart"
    verdict = f"The best {verb} {baseline.gain:.2f}x as fast."
    if baseline.kept:
        verdict = f"Keep what you have: no other layout gains more than {margin}."
    return Note("Baseline", [f"{named}: {speed(baseline.figures)} {basis}.", verdict])


def untried_note(answer: Answer, name: Namer) -> Note:
    if (untried := answer.untried) is None:
        return Note("Untried", [])
    lead = "the best"
    if untried.gain and untried.gain > 1.005:
        lead = f"{untried.gain - 1:.0%} faster than any that could be tried"
    return Note(
        "Untried", [f"{name(untried.settings)} is predicted to be {lead}, but {untried.why}"]
    )


def trial_sentences(answer: Answer, name: Namer) -> list[str]:
    """Says how the trials ended, and which layouts they could not tell from the best."""
    evidence = answer.evidence
    if "trials" not in evidence:
        return []
    ends = ", ".join(f"{count} {status_word(end)}" for end, count in evidence["trials"].items())
    sentences = [f"Trials: {ends}; {evidence['stopped']}."]
    if answer.ties:
        sentences.append(f"Tied with the best: {'; '.join(map(name, answer.ties))}.")
    return sentences


def closing(answer: Answer) -> list[Item]:
    """Returns the warnings, and the export to run next, unless there is nothing to change."""
    evidence, files = answer.evidence, answer.evidence.get("baseline_files", {})
    warning = Note("Warning", evidence["warnings"], "warning")
    if answer.kept and files and not files["overridden"]:
        return [warning]
    target = ["--to", "baseline"] if files.get("writable") else []
    return [warning, study_command("Next", "export", evidence, *target)]
