"""Print the answer of a training search."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from autotune.cli.terminal import (
    heading,
    print_labelled,
    print_table,
    print_to_paste,
    study_command,
)
from autotune.reports.figures import count, figure
from autotune.reports.layout_words import (
    ABBREVIATIONS,
    describe_layout,
    describe_split,
    job_in_words,
    layout_in_words,
    status_word,
)

Config = Mapping[str, Any]

_SHORT_NAMES = {"megatron-deepspeed": "megatron-ds"}


def render(config: Config, console: Console) -> None:
    evidence = config["evidence"]
    console.print(Text(job_in_words(config), style="bold"))
    print_labelled(console, "Assumed", evidence["assumptions"])
    if "by_batch" in evidence:
        _print_comparison(evidence, console)
    console.print()
    _print_winner(config, console)
    console.print()
    _print_field(config, console)
    console.print()
    print_labelled(console, "Why", evidence["why"])
    print_labelled(console, "Baseline", _baseline(evidence))
    print_labelled(console, "Layouts", _tally(evidence))
    print_labelled(console, "Warning", evidence["warnings"], "yellow")
    print_to_paste(console, study_command("export", evidence), "Next")


def _print_winner(config: Config, console: Console) -> None:
    evidence, figures = config["evidence"], config["evidence"]["figures"]
    speed = f"{figure(figures['step_seconds'])} s a step"
    if evidence["basis"] == "predicted":
        low, high = map(figure, figures["step_seconds_range"])
        speed = f"{speed} (likely {low} to {high}), predicted and not measured"
    else:
        speed += ", measured" + (f" {figures['runs']} times" if figures["runs"] > 1 else "")
        if timed := figures.get("timed_micro_batches"):
            speed += f" on {timed} of its {config['accumulation']} micro-batches and scaled"
    print_labelled(console, "Best", [layout_in_words(config)], "green")
    print_labelled(console, "", [speed])


def _print_field(config: Config, console: Console) -> None:
    evidence = config["evidence"]
    entries = [{"settings": config, "status": "ok", "figures": evidence["figures"]}]
    entries += evidence["alternatives"]
    rows = [_row(entry, config["global_batch"]) for entry in entries]
    columns = (evidence["basis"], "layout", "samples/s", "tokens/s", "TFLOP/s", "MFU", "GiB")
    print_table(console, columns, rows, left=(0, 1), bold_row=0)
    used = {word.rstrip("0123456789").partition("-")[0] for row in rows for word in row[1].split()}
    notes = [f"{word} {meaning}" for word, meaning in ABBREVIATIONS.items() if word in used]
    notes += [
        f"{mark} {meaning}"
        for mark, meaning in (("*", "unmaintained"), ("+", "needs porting"))
        if any(row[0].endswith(mark) for row in rows)
    ]
    notes += ["! tight"] * any(row[-1].endswith("!") for row in rows)
    console.print(", ".join(["TFLOP/s and GiB per GPU", *notes]), style="dim")


def _row(entry: Config, batch: int) -> list[str]:
    settings, figures = entry["settings"], entry["figures"]
    mark = "*" if entry.get("unmaintained") else "+" if entry.get("objection") else ""
    name = _SHORT_NAMES.get(settings["framework"], settings["framework"]) + mark
    split = describe_split(settings)
    if settings.get("global_batch", batch) != batch:
        split += f" at {settings['global_batch']}"
    memory = figures.get("peak_memory_gib")
    gib = "-" if memory is None else figure(memory) + "!" * bool(figures.get("tight"))
    if entry["status"] != "ok":
        return [name, split, status_word(entry["status"]), "", "", "", gib]
    return [
        name,
        split,
        figure(figures["samples_per_second"]),
        count(figures["tokens_per_second"]),
        figure(figures["tflops_per_gpu"]),
        f"{figures['mfu']:.0%}",
        gib,
    ]


def _print_comparison(evidence: Config, console: Console) -> None:
    heading(console, "Predicted samples/s (TFLOP/s per GPU) of each strategy's best layout")
    batches = list(evidence["comparison"][0]["cells"])
    narrow = len(batches) > 4
    rows = []
    reasons: dict[str, None] = {}
    for row in evidence["comparison"]:
        cells = row["cells"].values()
        mark = "*" * any(cell.get("objection") for cell in cells)
        rows.append([row["strategy"] + mark, *(_cell(cell, narrow) for cell in cells)])
        reasons |= {cell["reason"]: None for cell in cells if cell["status"] == "invalid"}
    columns = ["global batch", *batches]
    print_table(console, columns, rows)
    console.print("* not recommended: unmaintained, or needs porting. ! tight.", style="dim")
    print_labelled(console, "Invalid", ["; ".join(reasons) + "."] if reasons else [])
    for batch, best in evidence["by_batch"].items():
        own = best["evidence"]
        speed = f"{figure(own['figures']['samples_per_second'])} samples/s {own['basis']}"
        print_labelled(console, f"At {batch}", [f"{describe_layout(best)}: {speed}"])


def _cell(cell: Config, narrow: bool) -> str:
    if cell["status"] != "ok":
        return status_word(cell["status"])
    speed = figure(cell["figures"]["samples_per_second"]) + "!" * cell["figures"]["tight"]
    return speed if narrow else f"{speed} ({figure(cell['figures']['tflops_per_gpu'])})"


def _baseline(evidence: Config) -> list[str]:
    baseline = evidence.get("baseline")
    if not baseline:
        return []
    name = describe_layout(baseline["settings"])
    if baseline["gain"] is None:
        return [f"{name} does not run ({baseline['basis']}): {baseline['why']}."]
    speed = f"{figure(baseline['figures']['samples_per_second'])} samples/s {baseline['basis']}"
    return [f"{name}: {speed}. The best is {baseline['gain']:.2f}x as fast."]


def _tally(evidence: Config) -> list[str]:
    counts, ties = evidence["layouts"], evidence["ties"]
    fit = counts["valid"] - counts["oom"]
    sentences = [f"{fit:,} predicted to fit, {counts['oom']:,} OOM, {counts['invalid']:,} invalid."]
    if "trials" in evidence:
        ends = ", ".join(f"{n} {status_word(end)}" for end, n in evidence["trials"].items())
        sentences.append(f"Trials: {ends}; {evidence['stopped']}.")
    if ties and evidence["basis"] == "measured":
        sentences.append(f"Tied with the best: {'; '.join(map(describe_layout, ties))}.")
    return sentences
