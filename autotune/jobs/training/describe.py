"""Describe the answer of a training search, or the estimate of one layout."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from autotune.jobs.training.command_only_describe import name_settings as name_carried
from autotune.jobs.training.tracing.summary import trace_sections, tracing_notes
from autotune.jobs.training.words import (
    ABBREVIATIONS,
    describe_beside,
    describe_layout,
    describe_split,
    job_in_words,
    layout_in_words,
    software_in_words,
)
from autotune.reports.clusters import cluster_sections, cost_in_words
from autotune.reports.description import (
    Caption,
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
from autotune.reports.words import part_name, status_word
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import given
from autotune.specs.settings.training import Software
from autotune.tuning.storage.studies import Record

Config = Mapping[str, Any]

_SHORT_NAMES = {"megatron-deepspeed": "megatron-ds"}
_MOST_BARS = 14
_TIGHT = "tight: it may not fit"
_LOSSES: dict[str | None, str] = {
    "none": "No fused loss",
    "cross_entropy": "Fused cross-entropy",
    "linear_cross_entropy": "Fused output layer and loss",
}
_SMALLEST_SHARE_SHOWN = 0.0005
_MOST_BATCHES_WITH_TFLOPS = 4  # more of them do not fit into the terminal's width


def name_settings(settings: Config) -> str:
    return describe_layout(settings) if "tp_mode" in settings else name_carried(settings)


def describe(config: Config, record: Record | None = None) -> Description:
    evidence = config["evidence"]
    name = partial(describe_beside, winner=config)
    to_files = bool(evidence.get("baseline_files", {}).get("writable"))
    notes: list[Item] = [
        Note("Why", evidence["why"]),
        Note("Software", _software(config)),
        Note("Cost", cost_in_words(evidence.get("budget"), evidence["figures"])),
        Note("Baseline", _baseline(config)),
        Note("Layouts", _tally(config)),
        *tracing_notes(evidence, name),
        Note("Warning", evidence["warnings"], "warning"),
        study_command("Next", "export", evidence, *["--to", "baseline"] * to_files),
    ]
    read = evidence.get("baseline_files", {}).get("read", ())
    comparison = _comparison(config)
    clusters = cluster_sections(config, describe_layout)
    field = Section(
        [_field(config)], "The best layouts there" * bool(clusters), detail=bool(clusters)
    )
    answer = [*clusters, Section([_headline(config)]), field]
    answer += [*trace_sections(evidence.get("predicted", evidence["figures"])), Section(notes)]
    sections = [
        Section([Note("Read", read), Note("Assumed", evidence["assumptions"])]),
        *([*answer, comparison] if comparison.detail else [comparison, *answer]),
        _breakdowns(config),
        _ruled_out(evidence["layouts"]),
        *study_sections(record, evidence, name),
    ]
    return Description(job_in_words(config), sections)


def _headline(config: Config) -> Headline:
    evidence, figures = config["evidence"], config["evidence"]["figures"]
    speed = f"{figure(figures['step_seconds'])} s a step"
    if evidence["basis"] == "predicted":
        low, high = map(figure, figures["step_seconds_range"])
        speed += f" (likely {low} to {high}), predicted"
        speed += " from a trace" * figures.get("traced", False) + " and not measured"
    else:
        speed += ", measured" + (f" {figures['runs']} times" if figures["runs"] > 1 else "")
        if timed := figures.get("timed_micro_batches"):
            speed += f" on {timed} of its {config['accumulation']} micro-batches and scaled"
    tiles = [
        (figure(figures["samples_per_second"]), "samples/s"),
        (count(figures["tokens_per_second"]), "tokens/s"),
        (figure(figures["step_seconds"]), "s a step"),
        (figure(figures["tflops_per_gpu"]), f"TFLOP/s per GPU, MFU {figures['mfu']:.0%}"),
    ]
    if figures["peak_memory_gib"] is not None:
        tiles.append((figure(figures["peak_memory_gib"]), "GiB per GPU"))
    if gain := evidence.get("baseline", {}).get("gain"):
        tiles.append((f"{gain:.2f}x", "the baseline"))
    return Headline(layout_in_words(config), speed, evidence["basis"], tiles)


def _field(config: Config) -> Table:
    """The winner and its alternatives, with a legend of the marks that their rows use."""
    evidence = config["evidence"]
    winner = {"settings": config, "status": "ok", "figures": evidence["figures"]}
    entries = [winner, *evidence["alternatives"]]
    others = [entry["settings"] for entry in evidence["alternatives"]]
    compared = [
        key
        for key in (*declared(Software), "optimizer")
        if len({repr(each[key]) for each in (config, *others) if each.get(key) is not None}) > 1
    ]
    rows = [Row(_cells(e, config["global_batch"], compared), e is winner) for e in entries]
    words = (word for entry in entries for word in describe_split(entry["settings"]).split())
    used = {word.rstrip("0123456789") for word in words}
    used |= {_mark(entry) for entry in entries}
    used |= {"!" for entry in entries if entry["figures"].get("tight")}
    meanings = ABBREVIATIONS | {"*": "unmaintained", "+": "needs porting", "!": _TIGHT}
    notes = [f"{word} {meaning}" for word, meaning in meanings.items() if word in used]
    columns = (f"{evidence['basis']} layout", "samples/s", "tokens/s", "TFLOP/s", "MFU", "GiB")
    return Table(columns, rows, (0,), ", ".join(["TFLOP/s and GiB per GPU", *notes]))


def _mark(entry: Config) -> str:
    return "*" if entry.get("unmaintained") else "+" if entry.get("objection") else ""


def _cells(entry: Config, batch: int, compared: Sequence[str]) -> list[str | Cell]:
    settings, figures = entry["settings"], entry["figures"]
    name = _SHORT_NAMES.get(settings["framework"], settings["framework"]) + _mark(entry)
    split = f"{name} {describe_split(settings)}"
    if named := software_in_words(settings, compared):
        split += f" ({named})"
    if settings.get("global_batch", batch) != batch:
        split += f" at {settings['global_batch']}"
    memory = figures.get("peak_memory_gib")
    gib = "-" if memory is None else figure(memory) + "!" * bool(figures.get("tight"))
    if entry["status"] != "ok":
        reached = entry["basis"] == "measured" and figures.get("samples_per_second")
        status = status_cell(entry["status"])
        ending: list[str | Cell] = [figure(reached), status] if reached else [status, ""]
        return [split, *ending, "", "", gib]
    speeds = figure(figures["samples_per_second"]), count(figures["tokens_per_second"])
    return [split, *speeds, figure(figures["tflops_per_gpu"]), f"{figures['mfu']:.0%}", gib]


def _comparison(config: Config) -> Section:
    """The strategies side by side. The terminal shows them only where batches are compared."""
    evidence = config["evidence"]
    batches = list(evidence["comparison"][0]["cells"])
    by_batch = evidence.get("by_batch", {})
    winners = by_batch or {batches[0]: config}
    narrow = len(batches) > _MOST_BATCHES_WITH_TFLOPS
    rows = []
    reasons: dict[str, None] = {}
    for row in evidence["comparison"]:
        cells = row["cells"].values()
        mark = "*" * any(cell.get("objection") for cell in cells)
        drawn = [_strategy(row["cells"][b], winners.get(b, {}), narrow) for b in batches]
        remark = drawn[0].hint if len(batches) == 1 else ""
        rows.append(Row([row["strategy"] + mark, *drawn], remark=remark))
        reasons |= {cell["reason"]: None for cell in cells if cell["status"] == "invalid"}
    legend = f"* not recommended: unmaintained, or needs porting. ! {_TIGHT}."
    abbreviations = ", ".join(f"{word} {meaning}" for word, meaning in ABBREVIATIONS.items())
    items: list[Item] = [
        Table(["global batch", *batches], rows, legend=legend),
        Caption(f"In layouts: {abbreviations}."),
        Note("Invalid", ["; ".join(reasons) + "."] if reasons and by_batch else []),
    ]
    for batch, best in by_batch.items():
        own = best["evidence"]
        speed = f"{figure(own['figures']['samples_per_second'])} samples/s {own['basis']}"
        items.append(Note(f"At {batch}", [f"{describe_layout(best)}: {speed}"]))
    title = "Predicted samples/s (TFLOP/s per GPU) of each strategy's best layout"
    return Section(items, title, detail=not by_batch)


def _strategy(cell: Config, winner: Config, narrow: bool) -> Cell:
    if cell["status"] != "ok":
        return status_cell(cell["status"], cell["reason"])
    figures = cell["figures"]
    speed = figure(figures["samples_per_second"]) + "!" * figures["tight"]
    wins = given(cell["settings"]).items() <= winner.items()
    style = "muted" if cell["objection"] else "best" if wins else ""
    text = f"{speed} ({figure(figures['tflops_per_gpu'])})"
    name = describe_layout({k: v for k, v in cell["settings"].items() if k != "global_batch"})
    return Cell(text, style, name, short=speed if narrow else "")


def _software(config: Config) -> list[str]:
    """What the prediction assumed, which the export sets, and what else would be faster."""
    assumed = [
        _LOSSES.get(config.get("fused_loss")),
        (kernel := config.get("attention_kernel")) and f"{kernel} attention",
        (width := config.get("grad_precision")) and f"{width.replace('bf16', '16-bit')} gradients",
        config.get("compile") and "torch.compile",
    ]
    sentences = [", ".join(filter(None, assumed)) + "."] * any(assumed)
    verb = "would" if config["evidence"]["basis"] == "predicted" else "is predicted to"
    for each in config["evidence"].get("faster_software", ()):
        ((key, value),) = each["settings"].items()
        numerics = "changes the" if each["changes_numerics"] else "same"
        flag = f"--{key.replace('_', '-')} {str(value).lower()}"
        sentences.append(f"{flag} {verb} gain {each['gain'] - 1:.0%} ({numerics} numerics).")
    return sentences


def _baseline(config: Config) -> list[str]:
    evidence = config["evidence"]
    baseline = evidence.get("baseline")
    if not baseline:
        return []
    name = describe_beside(baseline["settings"], config)
    if baseline["gain"] is None:
        return [f"{name} does not run ({baseline['basis']}): {baseline['why']}."]
    speed = f"{figure(baseline['figures']['samples_per_second'])} samples/s {baseline['basis']}"
    verb = "is" if evidence["basis"] == "measured" else "is predicted to be"
    return [f"{name}: {speed}. The best {verb} {baseline['gain']:.2f}x as fast."]


def _tally(config: Config) -> list[str]:
    evidence = config["evidence"]
    counts, ties = evidence["layouts"], evidence["ties"]
    fit = counts["valid"] - counts["oom"] - (slower := counts.get("passed_over", 0))
    tally = f"{fit:,} predicted to fit, {counts['oom']:,} OOM, {counts['invalid']:,} invalid"
    sentences = [tally + (f", {slower:,} surely slower." if slower else ".")]
    if "trials" in evidence:
        ends = ", ".join(f"{n} {status_word(end)}" for end, n in evidence["trials"].items())
        sentences.append(f"Trials: {ends}; {evidence['stopped']}.")
    if ties and evidence["basis"] == "measured":
        names = (describe_beside(each, config) for each in ties)
        sentences.append(f"Tied with the best: {'; '.join(names)}.")
    return sentences


def _breakdowns(config: Config) -> Section:
    evidence = config["evidence"]
    shown = [(describe_layout(config), evidence.get("predicted", evidence["figures"]))]
    shown += [
        (describe_beside(entry["settings"], config), entry.get("predicted", entry["figures"]))
        for entry in evidence["alternatives"]
        if entry["basis"] == "predicted" or "predicted" in entry
    ]
    measured = evidence["figures"] if "predicted" in evidence else None
    capacity = evidence.get("memory_limit_gib")
    return breakdowns(shown[:_MOST_BARS], "seconds a step", capacity, measured)


def _ruled_out(counts: Config) -> Section:
    rows = [Row((reason, f"{number:,}")) for reason, number in counts["invalid_reasons"].items()]
    caption = Caption("The commonest reasons why a layout, or a whole branch of them, was invalid.")
    title = f"Ruled out: {counts['oom']:,} layouts predicted OOM, {counts['invalid']:,} invalid"
    table = Table(("reason", "times"), rows)
    return Section([caption, table], title, detail=True, folded=True)


def describe_estimate(estimate: Config) -> Description:
    fits, speed = estimate["fits"], _speed(estimate)
    layout = Note("Layout", [f"{layout_in_words(estimate)}; {software_in_words(estimate)}"])
    memory = Note("Memory", [_verdict(estimate)], "good" if fits else "bad")
    cost = Note("Cost", cost_in_words(estimate.get("budget"), estimate))
    sides = zip_longest(_parts(estimate["memory"]), _parts(estimate["time"]), fillvalue=("",) * 3)
    rows = [Row((*held, f"  {time[0]}", *time[1:])) for held, time in sides]
    sections = [
        Section([layout, Note("Assumed", estimate["assumptions"])]),
        Section([memory, Note("Speed", [speed if fits else f"If it fitted: {speed}"]), cost]),
        Section([Table(("fullest GPU", "GiB", "", "  a step", "s", ""), rows, left=(0, 3))]),
        *trace_sections(estimate),
    ]
    if warnings := [*estimate["warnings"], *estimate["unvalidated"]]:
        sections.append(Section([Note("Warning", warnings, "warning")]))
    return Description(job_in_words(estimate), sections)


def _parts(parts: Mapping[str, float]) -> list[tuple[str, str, str]]:
    total = sum(parts.values())
    return [
        (part_name(part), figure(size), f"{size / total:.0%}")
        for part, size in sorted(parts.items(), key=lambda item: -item[1])
        if size > _SMALLEST_SHARE_SHOWN * total
    ]


def _verdict(estimate: Config) -> str:
    if not estimate["fits"]:
        return f"Predicted not to fit: {estimate['reason']}."
    used = f"{figure(estimate['peak_memory_gib'])} of {figure(estimate['memory_limit_gib'])} GiB"
    return (
        f"Predicted to fit{', but tight,' if estimate['tight'] else ''} in {used}, of which "
        f"{figure(estimate['tensor_memory_gib'])} are tensors. "
        f"A node needs {figure(estimate['host_memory_gib'])} GiB of RAM."
    )


def _speed(estimate: Config) -> str:
    low, high = map(figure, estimate["step_seconds_range"])
    return (
        f"{figure(estimate['step_seconds'])} s a step predicted (likely {low} to {high}): "
        f"{figure(estimate['samples_per_second'])} samples/s, "
        f"{count(estimate['tokens_per_second'])} tokens/s, "
        f"{figure(estimate['tflops_per_gpu'])} TFLOP/s per GPU, MFU {estimate['mfu']:.0%}."
    )
