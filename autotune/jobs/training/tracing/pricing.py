"""The seconds that a trace's operations would take, priced as the formulas' are."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from autotune.costs import collectives
from autotune.costs.model import KernelCosts
from autotune.jobs.training.tracing.memory import Replay
from autotune.jobs.training.tracing.record import STEPS, Span, Trace, Work
from autotune.specs.hardware.cluster import GIB, Cluster
from autotune.specs.operations import (
    TENSOR_CORE_MULTIPLE,
    Attention,
    Elementwise,
    Matmul,
    Operation,
)

COLLECTIVES = {
    "all_reduce": collectives.all_reduce_seconds,
    "all_gather": collectives.all_gather_seconds,
    "all_to_all": collectives.all_to_all_seconds,
}
# The host's time for an eager operator, with its share of Python and autograd.
# `torch.utils.benchmark` gives 5 to 15 us for a small one on a GPU.
_LAUNCH_SECONDS = 10e-6
COMPUTING = ("matmuls", "attention", "element-wise")
_CURVE_POINTS = 240


@dataclass(frozen=True, kw_only=True)
class Pricing:
    cluster: Cluster
    costs: KernelCosts
    precision: str  # of attention
    exposed: float = 1.0  # the share of an overlapped transfer that still costs time
    attention_kernel: str = "sdpa"
    tp: int = 1

    def seconds(self, operations: Iterable[tuple[Work, int]]) -> dict[str, float]:
        """By cause, as if nothing ran beside anything else."""
        seconds: dict[str, float] = defaultdict(float)
        rates = self.costs.rates
        for (kind, *sizes), count in operations:
            if kind in COLLECTIVES:
                size, ranks, stride = sizes
                group = collectives.group_of(self.cluster, ranks, stride, self.costs.links)
                axis = "tp" if stride == 1 and ranks == self.tp else "dp"
                # Whoever shards the weights gathers and reduces them from hooks, in Python.
                is_hook = axis == "dp" and kind == "all_gather"
                call_us = rates.collective_call_us + is_hook * rates.sharding_hook_us
                seconds["kernel launches"] += count * call_us * 1e-6
                seconds[f"{axis} communication"] += count * COLLECTIVES[kind](size, group)
            elif kind == "transfer":
                seconds["PCIe"] += count * sizes[0] / self.costs.host_bytes_per_second
            elif all(sizes):
                for cause, each in self.costs.seconds([self._operation(kind, *sizes)]).items():
                    seconds[cause] += count * each
            seconds["kernel launches"] += count * _LAUNCH_SECONDS
        return seconds

    def _operation(self, kind: str, *sizes: float | str) -> Operation:
        match kind, *sizes:
            case "matmul", m, n, k, copies, str(precision):
                m, n, k = float(m), float(n), float(k)
                aligned = not (n % TENSOR_CORE_MULTIPLE or k % TENSOR_CORE_MULTIPLE)
                return Matmul(m, n, k, precision, float(copies), aligned=aligned or copies != 1)
            case "attention", queries, keys, heads, head_dim, phase:
                forward = Attention(float(queries), float(keys), float(heads), int(head_dim))
                forward = forward._replace(kernel=self.attention_kernel, precision=self.precision)
                return forward.backward()[0] if phase == "backward" else forward
        return Elementwise(float(sizes[0]), "copy")  # the bytes are counted, and not estimated

    def step_seconds(self, trace: Trace, accumulation: int) -> dict[str, float]:
        """By cause.

        The first of the traced micro-batches stands for all but the last of a whole step's.
        """
        *passes, update = last_step(trace)
        total: dict[str, float] = defaultdict(float)
        for span in passes:
            is_last = span.micro_batch == update.micro_batch
            for cause, seconds in self._overlapped(span, self.exposed).items():
                total[cause] += seconds * (1 if is_last else accumulation - 1)
        for cause, seconds in self._overlapped(update, 1.0).items():
            total["optimizer" if cause in COMPUTING else cause] += seconds
        return {cause: seconds for cause, seconds in total.items() if seconds > 0}

    def _overlapped(self, span: Span, exposed: float) -> dict[str, float]:
        return overlapped(self.seconds(span.operations), exposed, self.cluster.device == "cpu")

    def curve(self, trace: Trace, replay: Replay) -> list[list[float]]:
        """Returns [seconds, GiB allocated, GiB reserved] over the last step, with its peaks."""
        spans, clock = last_step(trace), 0.0
        ends = pairwise([*(span.first_event for span in spans), len(trace.events)])
        points = []
        for span, (first, end) in zip(spans, ends, strict=True):
            seconds = sum(self._overlapped(span, self.exposed).values())
            for at in range(first, end):
                share = (at - first) / (end - first)
                points.append((clock + share * seconds, replay.allocated[at], replay.reserved[at]))
            clock += seconds
        highest: dict[int, tuple[float, int, int]] = {}
        for point in sorted(points, key=lambda point: point[1]):
            highest[int(point[0] / clock * _CURVE_POINTS)] = point
        kept = ((at, used / GIB, held / GIB) for at, used, held in sorted(highest.values()))
        return [[float(f"{value:.4g}") for value in point] for point in kept]


def overlapped(seconds: Mapping[str, float], exposed: float, on_cpu: bool) -> dict[str, float]:
    """Returns what is left of each cause when transfers and the host work beside the GPU."""
    left, busy = dict(seconds), sum(seconds.get(cause, 0.0) for cause in COMPUTING)
    for cause in left.keys() & {"dp communication", "PCIe"}:
        left[cause] -= (1 - exposed) * min(left[cause], busy)
    launching = left.pop("kernel launches", 0.0)
    return left | {
        "kernel launches": launching if on_cpu else max(0.0, launching - sum(left.values()))
    }


def last_step(trace: Trace) -> list[Span]:
    return [span for span in trace.spans if span.step == STEPS]


def arithmetic_flops(trace: Trace) -> float:
    """Of the last micro-batch's matmuls, convolutions and attention, forward and backward."""
    *passes, update = last_step(trace)
    counts = Counter[Work]()
    for span in passes:
        counts.update(dict(span.operations) if span.micro_batch == update.micro_batch else {})
    total = 0.0
    for work, count in counts.items():
        if work[0] in ("matmul", "attention"):
            factor = 2 if work[0] == "matmul" else 8 if work[5] == "backward" else 4
            total += count * factor * work[1] * work[2] * work[3] * work[4]
    return total
