"""What an answer keeps of a trace, and the sections that show it."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from autotune.reports.description import Bar, Caption, Curves, Note, Point, Row, Section, Table
from autotune.reports.words import figure

if TYPE_CHECKING:  # every answer is described with this module, and few have a trace
    from autotune.jobs.training.tracing.memory import TracedMemory
    from autotune.jobs.training.tracing.record import Trace

_MODULES_KEPT = 12
_MODULES_SHOWN = 6
_PHASES = {
    "start-up": "in start-up",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the optimizer's update",
}


def summary(trace: "Trace", memory: "TracedMemory", curve: list[list[float]]) -> dict[str, Any]:
    """JSON-ready."""
    largest = islice(memory.by_module.items(), _MODULES_KEPT)
    return {
        "allocated_gib": memory.allocated_gib,
        "reserved_gib": memory.reserved_gib,
        "start_up_gib": memory.start_up_gib,
        "steady_gib": memory.steady_gib,
        "peak_phase": memory.peak_phase,
        "by_kind": memory.by_kind,
        "by_module": dict(largest),
        "stand_ins": trace.stand_ins,
        "curve": curve,
    }


def tracing_notes(evidence: Mapping[str, Any], name: Callable[[Any], str]) -> list[Note]:
    """What the traces of a search found. `name` puts a layout's settings into words."""
    if not (tracing := evidence.get("tracing")):
        return []
    sentences = [f"{tracing['traced']} layout(s) were traced on this CPU."]
    sentences += [
        f"Dropped {name(each['settings'])}: it {each['reason'].rstrip('.')}."
        for each in tracing["dropped"]
    ]
    sentences += [
        f"Not traced, so by formulas: {name(each['settings'])}, as {each['reason'].rstrip('.')}."
        for each in tracing["untraced"]
    ]
    return [Note("Traces", sentences)]


def trace_sections(figures: Mapping[str, Any]) -> list[Section]:
    """Empty for figures that no trace gave."""
    if not (trace := figures.get("trace")):
        return []
    peak = trace["allocated_gib"]
    sentences = [
        f"Tensors peak at {figure(peak)} GiB, {_PHASES[trace['peak_phase']]}: "
        + ", ".join(
            f"{kind} {figure(gib)}"
            for kind, gib in sorted(trace["by_kind"].items(), key=lambda item: -item[1])
            if gib > peak / 200
        )
        + "."
    ]
    if trace["reserved_gib"] > peak:
        sentences.append(f"The allocator reserves {figure(trace['reserved_gib'])}.")
    if trace["peak_phase"] == "start-up":
        sentences.append(f"A step needs {figure(trace['steady_gib'])}.")
    else:
        sentences.append(f"Start-up needs {figure(trace['start_up_gib'])}.")
    if formulas := trace.get("formulas"):
        sentences.append(
            f"The formulas give {figure(formulas['tensor_memory_gib'])} GiB of tensors "
            f"and {figure(formulas['step_seconds'])} s a step."
        )
    if trace["stand_ins"]:
        sentences.append(f"Stand-ins ran for {', '.join(trace['stand_ins'])}.")
    held = dict(islice(trace["by_module"].items(), _MODULES_SHOWN))
    if len(trace["by_module"]) > _MODULES_SHOWN:
        held["all other modules"] = peak - sum(held.values())
    rows = [Row([name, figure(gib), Bar(gib / peak)]) for name, gib in held.items()]
    rows.append(Row(["total", figure(peak), ""]))
    series = {
        name: [Point(point[0], point[column], name) for point in trace["curve"]]
        for column, name in ((1, "allocated"), (2, "reserved"))
    }
    caption = Caption(
        "The second optimizer step of one rank, with at most two of its micro-batches. "
        "Its code was run with no arithmetic, so the sizes are real and the times are predicted."
    )
    return [
        Section([Note("Traced", sentences)]),
        Section([Table(("alive at the peak", "GiB", ""), rows)]),
        Section(
            [caption, Curves(series, "seconds", "GiB")],
            "Memory over a step, traced",
            "predicted",
            detail=True,
        ),
    ]
