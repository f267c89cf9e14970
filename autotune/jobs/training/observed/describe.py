"""Describe the answer for an observed job. It leads with before and after."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from autotune.jobs.training.observed.export import changes_in_words
from autotune.jobs.training.single_rank import projection_note, projection_sections
from autotune.jobs.training.words import settings_in_words
from autotune.reports.answer import (
    Answer,
    Result,
    status_cell,
    study_command,
    study_sections,
    trial_sentences,
)
from autotune.reports.clusters import cost_in_words
from autotune.reports.description import (
    Breakdowns,
    Description,
    Headline,
    Item,
    Note,
    Paste,
    Row,
    Section,
    Table,
)
from autotune.reports.words import count, figure
from autotune.tuning.storage.studies import Record

Config = Mapping[str, Any]

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_seconds": ("s a step", figure),
    "samples_per_second": ("samples/s", figure),
    "tokens_per_second": ("tokens/s", count),
    "padding_share": ("padding", "{:.0%}".format),
    "data_wait_share": ("data wait", "{:.0%}".format),
    "peak_memory_gib": ("GiB", figure),
}


def describe(config: Config, record: Record | None = None) -> Description:
    answer, evidence = Answer.of(config), config["evidence"]
    observed = evidence["observed"]
    name = partial(_name, usual=observed["first"], is_baseline=answer.baseline is not None)
    changes = changes_in_words(config)
    notes: list[Item] = [
        Paste("Change", changes) if changes else Note("Change", []),
        Note("Why", [*evidence["why"], *observed["proof"]]),
        Note("Cost", cost_in_words(evidence.get("budget"), evidence["figures"])),
        projection_note(config),
        Note("Also", observed["advice"]),
        Note("Assumed", evidence["assumptions"]),
        Note("Trials", [s.removeprefix("Trials: ") for s in trial_sentences(answer, name)]),
        Note("Warning", evidence["warnings"], "warning"),
    ]
    if not answer.kept:
        target = ["--to", "baseline"] if answer.baseline else []
        notes.append(study_command("Next", "export", evidence, *target))
    sections = [
        Section([]),
        Section([_headline(answer, name)]),
        Section([_before_and_after(answer)]),
        *(
            projection_sections([answer.winner, *answer.alternatives], name)
            or [_where_time_goes(answer)]
        ),
        Section(_others(answer, name)),
        Section(notes),
        *study_sections(record, evidence, name),
    ]
    return Description(_title(config), [s for s in sections if s.items or s is sections[0]])


def _name(settings: Config, usual: Config, is_baseline: bool) -> str:
    own = {key: settings[key] for key in usual if key in settings}
    if not is_baseline:
        return settings_in_words(own)
    changed = {key: value for key, value in own.items() if value != usual[key]}
    return settings_in_words(changed, every=True)


def _title(config: Config) -> str:
    observed, gpus = config["evidence"]["observed"], config["gpus"]
    job, plural = observed["job"], "s" if gpus > 1 else ""
    ranks = f"{gpus} CPU rank{plural}" if config["device"] == "cpu" else f"{gpus} x {config['gpu']}"
    is_placed = job or "gpus" in observed["asked"]
    words = [f"Your {observed['tool']}" + (f" on {ranks}" if is_placed else "")]
    if job.get("parameters"):
        words.append(f"{job['model_class']} ({count(job['parameters'])})")
    if config.get("task", "lm") != "lm":
        words.append(config["task"].upper())
    if job.get("lora_rank"):
        words.append(f"LoRA rank {job['lora_rank']}")
    words += [f"batch {config['global_batch']:,}"] if "global_batch" in config else []
    return ", ".join([*words, *([job["precision"]] if "precision" in job else [])])


def _headline(answer: Answer, name: Callable[[Config], str]) -> Headline:
    figures, basis, baseline = answer.winner.figures, answer.winner.basis, answer.baseline
    speed = f"{figure(figures['step_seconds'])} s a step, "
    speed += f"{figure(figures['samples_per_second'])} samples/s, {basis}"
    tiles = [(write(figures[key]), title) for key, (title, write) in _shown(answer).items()]
    if answer.kept:
        return Headline("Keep what you have", speed, basis, tiles)
    if baseline and baseline.gain:
        speed = f"{baseline.gain:.2f}x as fast as your job, {basis}"
        before = (figure(baseline.figures["step_seconds"]), "s a step before")
        after = (figure(figures["step_seconds"]), "s a step after")
        tiles = [before, after, (f"{baseline.gain:.2f}x", "as fast"), *tiles[1:]]
    return Headline(name(answer.config), speed, basis, tiles)


def _shown(answer: Answer) -> dict[str, tuple[str, Callable[[float], str]]]:
    return {k: each for k, each in _FIGURES.items() if answer.winner.figures.get(k) is not None}


def _compared(answer: Answer) -> dict[str, Result]:
    if answer.baseline is None or answer.kept:
        return {"your job" if answer.kept else "best": answer.winner}
    return {"before": answer.baseline, "after": answer.winner}


def _before_and_after(answer: Answer) -> Table:
    shown = _shown(answer)

    def row(label: str, result: Result) -> Row:
        if result.status != "ok":
            return Row([label, status_cell(result.status, result.why), *[""] * (len(shown) - 1)])
        figures = result.figures
        cells = [write(figures[k]) if k in figures else "" for k, (_, write) in shown.items()]
        return Row([label, *cells], best=result is answer.winner)

    titles = [title for title, _ in shown.values()]
    return Table([answer.winner.basis, *titles], [row(*each) for each in _compared(answer).items()])


def _where_time_goes(answer: Answer) -> Section:
    """The padding's part is its share of the tokens, which is all that a trial can show."""
    bars = []
    for label, result in _compared(answer).items():
        if result.status == "ok" and "data_wait_share" in (figures := result.figures):
            waited = figures["step_seconds"] * figures["data_wait_share"]
            work = figures["step_seconds"] - waited
            padding = work * figures.get("padding_share", 0.0)
            parts = {"real samples": work - padding, "padding, by its share of the tokens": padding}
            bars.append((label, parts | {"waiting for data": waited}))
    chart: list[Item] = [Breakdowns(bars, "seconds a step")] if bars else []
    return Section(chart, "Where a step goes", answer.winner.basis, detail=True)


def _others(answer: Answer, name: Callable[[Config], str]) -> list[Item]:
    rows = []
    for each in answer.alternatives:
        if answer.baseline is None or each.settings != answer.baseline.settings:
            speed = each.figures.get("samples_per_second")
            is_explained = each.status not in ("ok", "slow")
            end = "" if each.status == "ok" else status_cell(each.status)
            cells = [name(each.settings), figure(speed) if speed else "", end]
            rows.append(Row(cells, below=each.why if is_explained else ""))
    compared = answer.evidence["observed"]["confirmation"]
    is_confirmed = compared and len(compared["challenger"]) > 1
    legend = "Only the baseline and the fastest were run again, in turns." if is_confirmed else ""
    return [Table(["also tried", "samples/s", ""], rows, (0, 2), legend)] if rows else []
