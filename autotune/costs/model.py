"""The one cost model: the seconds that operations take on a GPU, for training and serving."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from autotune.costs.collectives import LinkRates
from autotune.costs.constants import Constants, Rates
from autotune.costs.families import nearest_value, network_scopes, peak_flops, scopes_of
from autotune.costs.kernels import AttentionCosts, MatmulCosts, Price
from autotune.costs.profile import KERNELS, site_factors
from autotune.specs.hardware.cluster import NETWORKS, Gpu
from autotune.specs.operations import Attention, Elementwise, Experts, Matmul, Operation, Seconds

__all__ = ["Derating", "KernelCosts", "overlapped", "peak_flops", "total"]

_CAUSES = {
    Matmul: "matmuls",
    Experts: "matmuls",
    Attention: "attention",
    Elementwise: "element-wise",
}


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


class KernelCosts:
    """Prices operations on one GPU. `collectives.py` prices communication from `links`.

    `constants` and `rates` are a job's own: the first carries a profile's kernel constants, and
    the second its site factors. `engine` picks that engine's kernels, where they were timed.
    """

    def __init__(
        self,
        gpu: Gpu,
        constants: Constants | None = None,
        rates: Rates | None = None,
        derating: Derating | None = None,
        engine: str = "",
    ) -> None:
        self.gpu, self.rates = gpu, rates or Rates({})
        self.derating = derating = derating or Derating()
        self._fitted = constants.kernels if constants and constants.kernels else KERNELS.shipped
        self._factors: dict[str, float] = {}
        for name, prior in site_factors().items():
            factor = getattr(self.rates, name, 1.0)
            for scaled in prior.scales if factor != 1 else ():
                self._factors[scaled] = self._factors.get(scaled, 1.0) * factor
        self.kernels = kernels = self._values(False, scopes_of(gpu, engine))
        bandwidth = gpu.memory_gb_per_second * 1e9 * derating.memory
        self._matmuls = MatmulCosts(gpu, kernels, derating.clock * derating.matmul, bandwidth)
        self._attention = AttentionCosts(
            gpu, kernels, derating.clock * derating.attention, bandwidth
        )
        self.bytes_per_second = bandwidth * kernels.memory_efficiency
        self.kernel_seconds = kernels.kernel_us * 1e-6
        host_link = gpu.host_gb_per_second * 1e9 * kernels.host_link_efficiency
        self.host_bytes_per_second = host_link * derating.host_link
        self.links = LinkRates(
            kernels=kernels,
            networks={n: self._values(True, network_scopes(gpu, n)) for n in (None, *NETWORKS)},
            link_share=derating.link,
            network_share=derating.network,
            latency_factor=derating.latency,
        )

    def seconds(self, operations: Iterable[Operation]) -> Seconds:
        """Returns the time by the kind of operation."""
        seconds = {"matmuls": 0.0, "attention": 0.0, "element-wise": 0.0}
        for each in operations:
            seconds[_CAUSES[type(each)]] += self.price(each)[0]
        return seconds

    def seconds_by_limit(self, operations: Iterable[Operation]) -> Seconds:
        """Returns the same time by what holds it up, as serving explains it."""
        seconds = {"weights": 0.0, "matmuls": 0.0, "kv_reads": 0.0}
        for each in operations:
            whole, reading = self.price(each)
            decodes = isinstance(each, Attention) and each.phase == "decode"
            seconds["weights"] += reading
            seconds["kv_reads" if decodes else "matmuls"] += whole - reading
        return seconds

    def price(self, each: Operation) -> Price:
        """Returns its seconds, and those of them that are spent waiting for weights."""
        if isinstance(each, Matmul):
            return self._matmuls.matmul(each)
        if isinstance(each, Elementwise):
            moved = each.bytes * self.derating.traffic.get(each.kind, 1.0)
            return moved and each.kernels * self.kernel_seconds + moved / self.bytes_per_second, 0.0
        if isinstance(each, Experts):
            return self._matmuls.experts(each)
        if each.phase == "decode":
            return self._attention.decode(each), 0.0
        if each.score_bytes or each.kernel == "eager":
            return self._attention.eager(each, self.derating.traffic.get("scores", 1.0)), 0.0
        return self._attention.fused(each), 0.0

    def _values(self, by_network: bool, scopes: list[str]) -> Rates:
        values = _nearest_values(self._fitted, by_network, tuple(scopes))
        return Rates(values | {n: values[n] * f for n, f in self._factors.items() if n in values})


@lru_cache(maxsize=1024)
def _nearest_values(
    fitted: Constants, by_network: bool, scopes: tuple[str, ...]
) -> dict[str, float]:
    return {
        name: nearest_value(fitted, name, scopes)
        for name, prior in KERNELS.priors.items()
        if (prior.by == "network") == by_network
    }


def total(costs: KernelCosts, *operations: Operation) -> float:
    return sum(costs.seconds(operations).values())
