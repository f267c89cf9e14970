"""From a trace to what a rank needs and how long its step takes."""

from dataclasses import dataclass
from typing import Any

from autotune.tracing.memory import TracedMemory, memory_of
from autotune.tracing.pricing import Pricing
from autotune.tracing.record import Trace
from autotune.tracing.summary import summary

TRACED_MICRO_BATCHES = 2  # the first of a step differs from the last, and the others are like one


@dataclass(frozen=True)
class Traced:
    memory: TracedMemory
    time: dict[str, float]  # seconds of a whole step, by cause
    summary: dict[str, Any]


def evaluate(
    trace: Trace, pricing: Pricing, *, accumulation: int, context_gib: float, exposed: float
) -> Traced:
    """`context_gib` is what the driver and NCCL hold. See `Pricing.step_seconds` for `exposed`."""
    cluster = pricing.cluster
    room_gib = None if cluster.device == "cpu" else cluster.gpu.memory_gib - context_gib
    memory = memory_of(trace, room_gib)
    time = pricing.step_seconds(trace, accumulation, exposed)
    return Traced(
        memory, time, summary(trace, memory, pricing.curve(trace, memory.replay, exposed))
    )
