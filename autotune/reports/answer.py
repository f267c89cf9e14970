"""The answer of a search as a typed object, and the parts of its description that jobs share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from autotune.reports.description import Cell, Item, Note, Row, Section, Table
from autotune.reports.figures import figure
from autotune.reports.sections import status_cell, study_command
from autotune.reports.words import status_word

Values = Mapping[str, Any]
Namer = Callable[[Values], str]  # puts a layout's settings into words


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
