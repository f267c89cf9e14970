"""The one cost model: the seconds that operations take on a GPU, for training and serving."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from autotune.costs.collectives import LinkRates
from autotune.costs.constants import Constants, Rates
from autotune.costs.operations import (
    FORMATS,
    Attention,
    Elementwise,
    Experts,
    Matmul,
    Operation,
    Seconds,
)
from autotune.hardware.cluster import Gpu


@dataclass(frozen=True, kw_only=True)
class Derating:
    """What a whole job keeps of the speeds that kernels reach alone, in short bursts."""

    clock: float = 1.0  # of all arithmetic, under a sustained load
    matmul: float = 1.0  # of the matmuls' arithmetic, beyond that
    attention: float = 1.0
    memory: float = 1.0
    link: float = 1.0
    network: float = 1.0
    latency: float = 1.0  # a factor on the time of each hop
    host_link: float = 1.0
    # Bytes moved over those counted, by `Elementwise.kind`, and as `scores` for eager attention.
    traffic: Mapping[str, float] = field(default_factory=dict)


def overlapped(a: float, b: float, order: float) -> float:
    """Two limits that overlap cost a little more than the larger."""
    return (a**order + b**order) ** (1 / order)


def peak_flops(gpu: Gpu, precision: str) -> float:
    rates = {"fp32": gpu.tflops / 16, "fp8": gpu.fp8_tflops, "fp4": gpu.fp4_tflops}
    return (rates.get(FORMATS[precision].arithmetic) or gpu.tflops) * 1e12


class KernelCosts:
    """`rates` are the job's own constants, which travel with the costs."""

    def __init__(
        self,
        gpu: Gpu,
        constants: Constants | None = None,
        rates: Rates | None = None,
        derating: Derating | None = None,
    ) -> None:
        self.gpu, self.rates, self.derating = gpu, rates or Rates({}), derating or Derating()
        self.links = LinkRates(
            link_efficiency=0.8 * self.derating.link,
            network_efficiency=0.85 * self.derating.network,
        )
        self.bytes_per_second = gpu.memory_gb_per_second * 0.85e9 * self.derating.memory
        self.host_bytes_per_second = gpu.host_gb_per_second * 0.85e9 * self.derating.host_link
        self.kernel_seconds = 3e-6

    def seconds(self, operations: Iterable[Operation]) -> Seconds:
        """Returns the time by the kind of operation."""
        seconds = {"matmuls": 0.0, "attention": 0.0, "element-wise": 0.0}
        for each in operations:
            cause = {Attention: "attention", Elementwise: "element-wise"}.get(type(each), "matmuls")
            seconds[cause] += self._price(each)[0]
        return seconds

    def seconds_by_limit(self, operations: Iterable[Operation]) -> Seconds:
        """Returns the same time by what holds it up, as serving explains it."""
        seconds = {"weights": 0.0, "matmuls": 0.0, "kv_reads": 0.0}
        for each in operations:
            whole, reading = self._price(each)
            decodes = isinstance(each, Attention) and each.phase == "decode"
            seconds["weights"] += reading
            seconds["kv_reads" if decodes else "matmuls"] += whole - reading
        return seconds

    def _price(self, each: Operation) -> tuple[float, float]:
        derating, speed = self.derating, self.bytes_per_second
        if isinstance(each, Experts):
            prices = [self._price(matmul) for matmul in each.matmuls()]
            return sum(p[0] for p in prices), sum(p[1] for p in prices)
        if isinstance(each, Matmul):
            arithmetic = each.flops / (
                peak_flops(self.gpu, each.precision) * 0.73 * derating.clock * derating.matmul
            )
            reading = each.copies * each.n * each.k * FORMATS[each.precision].weight_bytes / speed
            whole = overlapped(arithmetic, reading, 2)
            return self.kernel_seconds + whole, whole and reading**2 / whole
        if isinstance(each, Attention):
            arithmetic = each.flops / (
                self.gpu.tflops * 0.55e12 * derating.clock * derating.attention
            )
            moved = each.queries * each.keys * (each.cached_bytes + each.heads * each.score_bytes)
            return 3 * self.kernel_seconds + max(
                arithmetic * (1.5 if each.phase == "backward" else 1), moved / speed
            ), 0.0
        return each.kernels * self.kernel_seconds + each.bytes * derating.traffic.get(
            each.kind, 1.0
        ) / speed, 0.0
