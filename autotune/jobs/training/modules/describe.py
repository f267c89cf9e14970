"""Describes the answer for a user's own module, with no figure that needs tokens."""

from collections.abc import Mapping
from typing import Any

from autotune.jobs.training.tracing.summary import trace_sections, tracing_notes
from autotune.jobs.training.words import describe_layout, describe_split, layout_in_words
from autotune.reports.description import (
    Cell,
    Description,
    Headline,
    Item,
    Note,
    Row,
    Section,
    Table,
)
from autotune.reports.figures import count, figure
from autotune.reports.sections import breakdowns, status_cell, study_command, study_sections
from autotune.reports.words import model_and_hardware, status_word
from autotune.tuning.storage.studies import Record

Config = Mapping[str, Any]

_LEGEND = "GiB per rank, mb micro-batch, rc recompute, off offload, ~ scaled from other traces"


def describe(config: Config, record: Record | None = None) -> Description:
    evidence, figures = config["evidence"], config["evidence"]["figures"]
    predicted = evidence.get("predicted", figures)
    winner = {"settings": config, "status": "ok", "basis": evidence["basis"], "figures": figures}
    rows = [Row(_cells(each), each is winner) for each in (winner, *evidence["alternatives"])]
    columns = (evidence["basis"], "layout", "samples/s", "s a step", "GiB")
    tiles = [(figure(figures["samples_per_second"]), "samples/s")]
    tiles.append((figure(figures["step_seconds"]), "s a step"))
    remark = _speed(figures, evidence["basis"])
    notes: list[Item] = [
        Note("Baseline", _baseline(evidence.get("baseline"))),
        Note("Layouts", _tally(evidence)),
        *tracing_notes(evidence, describe_layout),
        Note("Warning", evidence["warnings"], "warning"),
        study_command("Next", "export", evidence),
    ]
    sections = [
        Section([_module(evidence["module"]), Note("Assumed", evidence["assumptions"])]),
        Section([Headline(_layout(config), remark, evidence["basis"], tiles)]),
        Section([Table(columns, rows, (0, 1), _LEGEND)]),
        *trace_sections(predicted),
        Section(notes),
        breakdowns([(describe_layout(config), predicted)], "seconds a step"),
        *study_sections(record, evidence, describe_layout),
    ]
    return Description(_title(config), sections)


def describe_estimate(estimate: Config) -> Description:
    used = f"{figure(estimate['peak_memory_gib'])} of {figure(estimate['memory_limit_gib'])} GiB"
    verdict = f"Predicted to fit{', but tight,' * estimate['tight']} in {used}."
    if not estimate["fits"]:
        verdict = f"Predicted not to run: it {estimate['reason']}."
    seconds = estimate["step_seconds"]
    causes = sorted(estimate["time"].items(), key=lambda item: -item[1])
    shares = ", ".join(f"{s / seconds:.0%} {cause}" for cause, s in causes if s > seconds / 100)
    job = [_module(estimate["module"]), Note("Layout", [_layout(estimate)])]
    figures = [
        Note("Memory", [verdict], "good" if estimate["fits"] else "bad"),
        Note("Speed", [f"{_speed(estimate, 'predicted')}.", f"It is {shares}."]),
    ]
    sections = [
        Section([*job, Note("Assumed", estimate["assumptions"])]),
        Section(figures),
        *trace_sections(estimate),
        Section([Note("Warning", [*estimate["warnings"], *estimate["unvalidated"]], "warning")]),
    ]
    return Description(_title(estimate), sections)


def _title(config: Config) -> str:
    return f"{model_and_hardware(config)}, batch {config['global_batch']:,}, {config['precision']}"


def _layout(config: Config) -> str:
    return layout_in_words(config).replace(", tp 1, pp 1", "")


def _module(module: Config) -> Note:
    blocks, share = module["blocks"], sum(module["blocks"].values()) / module["parameters"]
    sentence = (
        f"{len(blocks)} repeated blocks ({', '.join(module['block_classes'])}) hold {share:.0%} of "
        "its parameters. They are what is sharded and recomputed."
        if blocks
        else "It has no repeated blocks, so it is sharded whole and nothing can be recomputed."
    )
    flops = f"A sample takes {count(module['flops_per_sample'])} FLOPs, forward and backward."
    return Note("Module", [sentence, *[flops] * bool(module["flops_per_sample"])])


def _speed(figures: Config, basis: str) -> str:
    speed = f"{figure(figures['step_seconds'])} s a step"
    rate = f"{figure(figures['samples_per_second'])} samples/s"
    if basis == "measured":
        return f"{speed}, {rate}, measured"
    low, high = map(figure, figures["step_seconds_range"])
    return f"{speed} (likely {low} to {high}), {rate}, predicted from traces and not measured"


def _cells(entry: Config) -> list[str | Cell]:
    settings, figures = entry["settings"], entry["figures"]
    scaled = "~" * (entry["basis"] == "predicted" and not figures["traced"])
    name = [settings["framework"], describe_split(settings)]
    gib = scaled + figure(memory) if (memory := figures.get("peak_memory_gib")) else "-"
    if entry["status"] != "ok":
        return [*name, status_cell(entry["status"]), "", gib]
    return [
        *name,
        *(scaled + figure(figures[k]) for k in ("samples_per_second", "step_seconds")),
        gib,
    ]


def _baseline(baseline: Config | None) -> list[str]:
    if not baseline:
        return []
    name = describe_layout(baseline["settings"])
    if baseline["gain"] is None:
        return [f"{name} does not run ({baseline['basis']}): {baseline['why']}."]
    return [f"The best is {baseline['gain']:.2f}x as fast as {name} ({baseline['basis']})."]


def _tally(evidence: Config) -> list[str]:
    counts = evidence["layouts"]
    sentences = [f"{counts['valid'] - counts['oom']:,} predicted to run, {counts['oom']:,} not."]
    if "trials" in evidence:
        ends = ", ".join(f"{n} {status_word(end)}" for end, n in evidence["trials"].items())
        sentences.append(f"Trials: {ends}; {evidence['stopped']}.")
    if evidence["ties"] and evidence["basis"] == "measured":
        sentences.append(
            f"Tied with the best: {'; '.join(map(describe_layout, evidence['ties']))}."
        )
    return sentences
