"""Print estimates: one with its breakdowns, or many as a table."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from rich.console import Console
from rich.text import Text

from autotune.cli.render_inference import render_estimate
from autotune.cli.terminal import print_labelled, print_table
from autotune.reports.figures import count, figure
from autotune.reports.layout_words import (
    describe_layout,
    job_in_words,
    layout_in_words,
    part_name,
)
from autotune.serving.layout import describe_with_batch

Estimate = Mapping[str, Any]

_SMALLEST_SHARE_SHOWN = 0.0005


def render(estimate: Estimate, console: Console) -> None:
    if "engine" in estimate:
        render_estimate(estimate, console)
        return
    speed = _speed(estimate)
    console.print(Text(job_in_words(estimate), style="bold"))
    print_labelled(console, "Layout", [layout_in_words(estimate)])
    print_labelled(console, "Assumed", estimate["assumptions"])
    console.print()
    print_labelled(console, "Memory", [_verdict(estimate)], "green" if estimate["fits"] else "red")
    print_labelled(console, "Speed", [speed if estimate["fits"] else f"If it fitted: {speed}"])
    console.print()
    sides = zip_longest(_parts(estimate["memory"]), _parts(estimate["time"]), fillvalue=("",) * 3)
    columns = ("fullest GPU", "GiB", "", "  a step", "s", "")
    rows = [(*memory, f"  {time[0]}", *time[1:]) for memory, time in sides]
    print_table(console, columns, rows, left=(0, 3))
    if warnings := [*estimate["warnings"], *estimate["unvalidated"]]:
        console.print()
        print_labelled(console, "Warning", warnings, "yellow")


def render_table(estimates: Sequence[Estimate], console: Console) -> None:
    rows = []
    for number, estimate in enumerate(estimates, start=1):
        if estimate["peak_memory_gib"] is None:
            rows.append((str(number), estimate["reason"], "invalid", "", ""))
            continue
        serves = "engine" in estimate
        layout = describe_with_batch(estimate) if serves else describe_layout(estimate)
        speed = estimate["output_tokens_per_second" if serves else "step_seconds"]
        fit = "OOM" if not estimate["fits"] else "tight" if estimate.get("tight") else "fits"
        memory = figure(estimate["peak_memory_gib"])
        rows.append(
            (str(number), layout, fit, memory, figure(speed) + (" tok/s" if serves else " s"))
        )
    print_table(console, ("row", "layout", "predicted", "GiB", "speed"), rows, left=(1,))


def _parts(parts: Mapping[str, float]) -> list[tuple[str, str, str]]:
    total = sum(parts.values())
    return [
        (part_name(part), figure(size), f"{size / total:.0%}")
        for part, size in sorted(parts.items(), key=lambda item: -item[1])
        if size > _SMALLEST_SHARE_SHOWN * total
    ]


def _verdict(estimate: Estimate) -> str:
    if not estimate["fits"]:
        return f"Predicted not to fit: {estimate['reason']}."
    used = f"{figure(estimate['peak_memory_gib'])} of {figure(estimate['memory_limit_gib'])} GiB"
    return (
        f"Predicted to fit{', but tight,' if estimate['tight'] else ''} in {used}, of which "
        f"{figure(estimate['tensor_memory_gib'])} are tensors. "
        f"A node needs {figure(estimate['host_memory_gib'])} GiB of RAM."
    )


def _speed(estimate: Estimate) -> str:
    low, high = map(figure, estimate["step_seconds_range"])
    return (
        f"{figure(estimate['step_seconds'])} s a step predicted (likely {low} to {high}): "
        f"{figure(estimate['samples_per_second'])} samples/s, "
        f"{count(estimate['tokens_per_second'])} tokens/s, "
        f"{figure(estimate['tflops_per_gpu'])} TFLOP/s per GPU, MFU {estimate['mfu']:.0%}."
    )
