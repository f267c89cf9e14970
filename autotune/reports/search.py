"""The report on a training search."""

from collections.abc import Mapping
from typing import Any

from autotune.reports import shared_sections
from autotune.reports.figures import count, figure
from autotune.reports.layout_words import (
    ABBREVIATIONS,
    describe_layout,
    job_in_words,
    layout_in_words,
)
from autotune.reports.sections import Cell, Section, Summary, Table
from autotune.tuning.studies import Record

Config = Mapping[str, Any]


def summary(config: Config) -> Summary:
    evidence = config["evidence"]
    figures = evidence["figures"]
    step = "s a step"
    if "step_seconds_range" in figures:
        step += " (likely {} to {})".format(*map(figure, figures["step_seconds_range"]))
    shown = [
        (figure(figures["samples_per_second"]), "samples/s"),
        (count(figures["tokens_per_second"]), "tokens/s"),
        (figure(figures["step_seconds"]), step),
        (figure(figures["tflops_per_gpu"]), f"TFLOP/s per GPU, MFU {figures['mfu']:.0%}"),
    ]
    if figures["peak_memory_gib"] is not None:
        shown.append((figure(figures["peak_memory_gib"]), "GiB per GPU"))
    if gain := evidence.get("baseline", {}).get("gain"):
        shown.append((f"{gain:.2f}x", "the baseline"))
    return Summary(job=job_in_words(config), answer=layout_in_words(config), figures=shown)


def sections(record: Record, config: Config) -> list[Section]:
    evidence = config["evidence"]
    return [
        _comparison(config),
        _breakdowns(config),
        *shared_sections.predicted_against_measured(record, describe_layout),
        *shared_sections.losers(evidence["alternatives"], record.metric, describe_layout),
        _ruled_out(evidence["layouts"]),
        shared_sections.trials(record, describe_layout),
    ]


def _comparison(config: Config) -> Section:
    evidence = config["evidence"]
    rows = evidence["comparison"]
    batches = list(rows[0]["cells"])
    winners = evidence.get("by_batch", {batches[0]: config})
    lines: list[list[str | Cell]] = []
    for row in rows:
        cells = row["cells"]
        lines.append(
            [row["strategy"], *(_cell(cells[batch], winners.get(batch, {})) for batch in batches)]
        )
        if len(batches) == 1:
            lines[-1].append(_detail(cells[batches[0]]))
    columns = ["strategy", *(f"batch {batch}" for batch in batches)] + [""] * (len(batches) == 1)
    legend = ", ".join(f"{word} {meaning}" for word, meaning in ABBREVIATIONS.items())
    return Section(
        title="Strategies",
        basis="predicted",
        text=[
            "Samples/s (TFLOP/s per GPU) of each strategy's best layout. Grey ones are not "
            f"recommended: they are unmaintained or need porting. In layouts: {legend}."
        ],
        table=Table(columns, lines, figures=range(1, len(batches) + 1)),
    )


def _detail(cell: Config) -> str:
    return describe_layout(cell["settings"]) if cell["status"] == "ok" else cell["reason"]


def _cell(cell: Config, winner: Config) -> Cell:
    if cell["status"] != "ok":
        return shared_sections.status_cell(cell["status"], _detail(cell))
    speed, tflops = (cell["figures"][key] for key in ("samples_per_second", "tflops_per_gpu"))
    wins = cell["settings"].items() <= winner.items()
    style = "muted" if cell["objection"] else "best" if wins else ""
    tight = "tight, " * cell["figures"]["tight"]
    return Cell(f"{tight}{figure(speed)} ({figure(tflops)})", style, _detail(cell))


def _breakdowns(config: Config) -> Section:
    evidence = config["evidence"]
    shown = [(describe_layout(config), evidence.get("predicted", evidence["figures"]))]
    shown += [
        (describe_layout(entry["settings"]), entry["figures"])
        for entry in evidence["alternatives"]
        if entry["basis"] == "predicted"
    ]
    return shared_sections.breakdowns(shown, "seconds a step")


def _ruled_out(counts: Config) -> Section:
    rows = [(f"{number:,}", reason) for reason, number in counts["invalid_reasons"].items()]
    return Section(
        title=f"Ruled out: {counts['oom']:,} layouts predicted OOM, {counts['invalid']:,} invalid",
        text=["The commonest reasons why a layout, or a whole branch of them, was invalid."],
        table=Table(("times", "reason"), rows, figures=(0,)),
        folded=True,
    )
