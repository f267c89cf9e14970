"""Describe the answer of a training search, or the estimate of one layout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from autotune.jobs.training.single_rank import projection_note, projection_sections
from autotune.jobs.training.tracing.summary import trace_sections, tracing_notes
from autotune.jobs.training.words import (
    ABBREVIATIONS,
    describe_beside,
    describe_layout,
    describe_split,
    is_whole,
    job_in_words,
    layout_in_words,
    software_in_words,
)
from autotune.reports.answer import (
    Answer,
    Column,
    Namer,
    Result,
    baseline_note,
    breakdowns,
    closing,
    is_left_to_the_report,
    opening,
    results_table,
    status_cell,
    study_sections,
    telling_apart,
    trial_sentences,
    untried_note,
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
from autotune.reports.words import count, figure, part_name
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
_COLUMNS = (
    Column("samples/s", "samples_per_second"),
    Column("tokens/s", "tokens_per_second", count),
    Column("TFLOP/s", "tflops_per_gpu"),
    Column("MFU", "mfu", "{:.0%}".format),
)
_WITHOUT_TOKENS = (_COLUMNS[0], Column("s a step", "step_seconds"))
_BEYOND_A_GPU = 0.9  # as an MFU
_MARKS = {"*": "unmaintained", "+": "needs porting", "!": _TIGHT, "~": "scaled from other traces"}


def describe(config: Config, record: Record | None = None) -> Description:
    """A part appears where the answer has its figures, so this serves every source."""
    answer, evidence = Answer.of(config), config["evidence"]
    name = partial(describe_beside, winner=config)
    notes: list[Item] = [
        Note("Why", evidence["why"]),
        projection_note(config),
        Note("Ran", _stand_in(answer)),
        Note("Software", [*_program(answer), *_software(config)]),
        Note("Cost", cost_in_words(evidence.get("budget"), evidence["figures"])),
        baseline_note(answer, name, _rate),
        untried_note(answer, name),
        Note("Layouts", [*_tally(answer), *trial_sentences(answer, name)]),
        *tracing_notes(evidence, name),
        *closing(answer),
    ]
    clusters = cluster_sections(config, describe_layout)
    table = Section([_table(answer)])
    if clusters:
        table = replace(table, title="The best layouts there", detail=True)
    body = [*clusters, Section([_headline(answer)]), table]
    body += [*trace_sections(answer.winner.prediction or {}), Section(notes)]
    body += projection_sections([answer.winner, *answer.alternatives][:_MOST_BARS], name)
    if evidence.get("comparison"):
        strategies = _comparison(config)
        body.insert(len(body) if strategies.detail else 0, strategies)
    if answer.winner.prediction:
        body += [_breakdowns(answer), _ruled_out(evidence, record, name)]
    first = Section([_module(evidence.get("module")), *opening(answer).items])
    return Description(
        job_in_words(config), [first, *body, *study_sections(record, evidence, name)]
    )


def _rate(figures: Config) -> str:
    return f"{figure(figures['samples_per_second'])} samples/s"


def _headline(answer: Answer) -> Headline:
    config, basis, figures = answer.config, answer.winner.basis, answer.winner.figures
    speed = f"{figure(figures['step_seconds'])} s a step"
    if basis == "predicted":
        speed += " (likely {} to {})".format(*map(figure, figures["step_seconds_range"]))
    if "layers" not in config:  # then samples are the only measure of its work
        speed += f", {_rate(figures)}"
    speed += f", {basis}"
    if basis == "predicted":
        traced = " from a trace" if figures.get("traced") else ""
        speed += f"{' from traces' if 'module' in answer.evidence else traced} and not measured"
    elif basis == "projected":
        speed += " from one rank"
    elif figures["runs"] > 1:
        speed += f" {figures['runs']} times"
    if timed := figures.get("timed_micro_batches"):
        speed += f" on {timed} of its {config['accumulation']} micro-batches and scaled"
    tiles = [(c.write(figures[c.key]), c.title) for c in _COLUMNS if c.key in figures]
    tiles.insert(1, (figure(figures["step_seconds"]), "s a step"))
    if figures["peak_memory_gib"] is not None:
        tiles.append((figure(figures["peak_memory_gib"]), "GiB per GPU"))
    if answer.baseline and answer.baseline.gain:
        tiles.append((f"{answer.baseline.gain:.2f}x", "the baseline"))
    return Headline(layout_in_words(config), speed, basis, tiles)


def _program(answer: Answer) -> list[str]:
    """Names what the default export launches, unless the user has a program of their own."""
    has_own = answer.evidence.keys() & {"baseline_files", "command"}
    program = answer.evidence.get("program")
    return [f"It trains with {program}."] if program and not has_own else []


def _stand_in(answer: Answer) -> list[str]:
    if answer.ran != "builtin":
        return []
    if "module" in answer.evidence:
        return ["Your module, in the built-in training loop as a stand-in for your own."]
    return [
        "A stand-in: the built-in workload, on synthetic data.",
        "To time your own job, give its command after --.",
    ]


def _module(module: Config | None) -> Note:
    if module is None:
        return Note("Module", [])
    blocks, share = module["blocks"], sum(module["blocks"].values()) / module["parameters"]
    sentences = [
        f"{len(blocks)} repeated blocks ({', '.join(module['block_classes'])}) hold {share:.0%} of "
        "its parameters. They are what is sharded and recomputed."
        if blocks
        else "It has no repeated blocks, so it is sharded whole and nothing can be recomputed."
    ]
    if flops := module["flops_per_sample"]:
        sentences.append(f"A sample takes {count(flops)} FLOPs, forward and backward.")
    return Note("Module", sentences)


def _table(answer: Answer) -> Table:
    """The winner and its alternatives, with a legend of the marks that their rows use."""
    config, results = answer.config, [answer.winner, *answer.alternatives]
    compared = [
        key
        for key in (*declared(Software), "optimizer")
        if len({repr(r.settings[key]) for r in results if r.settings.get(key) is not None}) > 1
    ]

    wholes = [result for result in results if is_whole(result.settings)]

    def name(result: Result) -> str:
        settings = result.settings
        if not is_whole(settings):
            return describe_layout(settings)
        framework = _SHORT_NAMES.get(settings["framework"], settings["framework"])
        words = f"{framework}{_name_mark(result)} {describe_split(settings)}"
        twins = [r for r in wholes if describe_split(r.settings) == describe_split(settings)]
        stages = settings["stage_layers"]
        if stages and any(r.settings["stage_layers"] != stages for r in twins):
            words += f" layers {stages[0]}..{stages[-1]}"
        if named := software_in_words(settings, compared):
            words += f" ({named})"
        batch = settings.get("global_batch", config.get("global_batch"))
        return words if batch == config.get("global_batch") else f"{words} at {batch}"

    def memory(result: Result) -> str:
        gib = result.figures.get("peak_memory_gib") or result.figures.get("tensor_memory_gib")
        return figure(gib) + _memory_mark(result) if gib else "-"

    shown = [r for r in wholes if not is_left_to_the_report(r)]
    used = {word.rstrip("0123456789") for r in shown for word in describe_split(r.settings).split()}
    used |= {mark for r in shown for mark in _name_mark(r) + _memory_mark(r)}
    legend = [f"{word} {text}" for word, text in (ABBREVIATIONS | _MARKS).items() if word in used]
    columns: Sequence[Column] = _COLUMNS
    if "layers" not in config:
        columns = (*_WITHOUT_TOKENS, _COLUMNS[1])
    elif answer.kept and answer.winner.figures["mfu"] > _BEYOND_A_GPU:
        columns = _WITHOUT_TOKENS  # its log is of samples of an unknown, shorter length
    units = "TFLOP/s and GiB per GPU" if columns is _COLUMNS else "GiB per rank"
    return results_table(answer, columns, name, memory, ", ".join([units, *legend]))


def _name_mark(result: Result) -> str:
    return "*" if result.unmaintained else "+" if result.objection else ""


def _memory_mark(result: Result) -> str:
    is_scaled = result.figures.get("traced") is False
    return ("!" if result.figures.get("tight") else "") + ("~" if is_scaled else "")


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
        mark = "*" if any(cell.get("objection") for cell in cells) else ""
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
    speed = figure(figures["samples_per_second"]) + ("!" if figures["tight"] else "")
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
    sentences = [", ".join(filter(None, assumed)) + "."] if any(assumed) else []
    verb = "would" if config["evidence"]["basis"] == "predicted" else "is predicted to"
    for each in config["evidence"].get("faster_software", ()):
        ((key, value),) = each["settings"].items()
        numerics = "changes the" if each["changes_numerics"] else "same"
        flag = f"--{key.replace('_', '-')} {str(value).lower()}"
        sentences.append(f"{flag} {verb} gain {each['gain'] - 1:.0%} ({numerics} numerics).")
    return sentences


def _tally(answer: Answer) -> list[str]:
    if not (counts := answer.evidence.get("layouts")):
        return ["Name a model to have them predicted, and MFU shown."]
    fit = counts["valid"] - counts["oom"] - (slower := counts.get("passed_over", 0))
    tally = f"{fit:,} predicted to fit, {counts['oom']:,} OOM, {counts['invalid']:,} invalid"
    return [tally + (f", {slower:,} surely slower." if slower else ".")]


def _breakdowns(answer: Answer) -> Section:
    config, winner = answer.config, answer.winner
    shown = [
        (describe_beside(result.settings, config), result.prediction)
        for result in (winner, *answer.alternatives)
        if result.prediction
    ]
    measured = winner.figures if winner.predicted and winner.basis == "measured" else None
    capacity = answer.evidence.get("memory_limit_gib")
    return breakdowns(shown[:_MOST_BARS], "seconds a step", capacity, measured)


def _ruled_out(evidence: Config, record: Record | None, name: Namer) -> Section:
    counts, too_big = evidence["layouts"], _too_big(evidence, record)
    name = telling_apart(name, [settings for settings, _ in too_big])
    items: list[Item] = []
    if too_big:
        rows = [Row((name(settings), reason)) for settings, reason in too_big]
        sample = Caption(f"{len(rows)} of those that are predicted OOM.")
        items += [sample, Table(("layout", "why"), rows, left=(0, 1))]
    rows = [Row((reason, f"{number:,}")) for reason, number in counts["invalid_reasons"].items()]
    caption = Caption("The commonest reasons why a layout, or a whole branch of them, was invalid.")
    title = f"Ruled out: {counts['oom']:,} layouts predicted OOM, {counts['invalid']:,} invalid"
    items += [caption, Table(("reason", "times"), rows)] if rows else []
    return Section(items, title, detail=True, folded=True)


def _too_big(evidence: Config, record: Record | None) -> list[tuple[Config, str]]:
    """Returns the study's sample of them. A study of clusters has one for each strategy at most."""
    if record is None or "by_cluster" in evidence:
        cells = (cell for row in evidence.get("comparison", ()) for cell in row["cells"].values())
        return [(cell["settings"], cell["reason"]) for cell in cells if cell["status"] == "oom"]
    runs = record.runs if record.basis == "predicted" else record.predictions
    return [
        (run.settings, run.outcome.reason.removeprefix("predicted OOM: "))
        for run in runs
        if run.outcome and run.outcome.status == "oom"
    ]


def describe_estimate(estimate: Config) -> Description:
    fits, speed = estimate["fits"], _speed(estimate)
    words = filter(None, [layout_in_words(estimate), software_in_words(estimate)])
    layout = [_module(estimate.get("module")), Note("Layout", ["; ".join(words)])]
    memory = Note("Memory", [_verdict(estimate)], "good" if fits else "bad")
    cost = Note("Cost", cost_in_words(estimate.get("budget"), estimate))
    sides = zip_longest(_parts(estimate["memory"]), _parts(estimate["time"]), fillvalue=("",) * 3)
    rows = [Row((*held, f"  {time[0]}", *time[1:])) for held, time in sides]
    sections = [
        Section([*layout, Note("Assumed", estimate["assumptions"])]),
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
    rates = [f"{c.write(estimate[c.key])} {c.title}" for c in _COLUMNS[:-1] if c.key in estimate]
    mfu = f", MFU {estimate['mfu']:.0%}" if "mfu" in estimate else ""
    return (
        f"{figure(estimate['step_seconds'])} s a step predicted (likely {low} to {high}): "
        f"{', '.join(rates)} per GPU{mfu}."
    )
