"""Prices the large operations of training, whose matmuls run as waves of tiles."""

from collections.abc import Iterable

from autotune.costs.model import KernelCosts
from autotune.costs.constants import Rates
from autotune.costs.operations import Attention, Matmul, Operation, Seconds, as_matmuls
from autotune.hardware.cluster import Gpu

TENSOR_CORE_MULTIPLE = 8
_TILE_ELEMENTS = 128 * 256  # of the output, for one multiprocessor at a time
_UNALIGNED_SLOWDOWN = 3
_FLASH_HEAD_MULTIPLE = 32
# Without tensor cores: 19.5 of an A100's 312 TFLOP/s, 67 of an H100's 989, 15.7 of a V100's 125.
_PLAIN_CORE_SHARE = {"volta": 1 / 8, "turing": 1 / 8, "ada": 1 / 4, "cdna3": 1 / 8, "cpu": 1.0}
_USUAL_PLAIN_CORE_SHARE = 1 / 16
_MOST_OF_PEAK = 0.95


def peak_flops(gpu: Gpu, precision: str) -> float:
    if precision == "fp32":
        return gpu.tflops * 1e12 * _PLAIN_CORE_SHARE.get(gpu.generation, _USUAL_PLAIN_CORE_SHARE)
    return (gpu.fp8_tflops if precision == "fp8" and gpu.fp8_tflops else gpu.tflops) * 1e12


class TileCosts:
    def __init__(self, gpu: Gpu, precision: str, rates: Rates) -> None:
        self.on_cpu = on_cpu = gpu.generation == "cpu"
        most = float("inf") if on_cpu else _MOST_OF_PEAK
        peak = peak_flops(gpu, "bf16" if precision == "fp8" else precision)
        kernel = 1.0 if on_cpu else rates.matmul_kernel_factor
        attention = rates.attention_efficiency * (1.0 if on_cpu else rates.attention_kernel_factor)
        self.rates = rates
        self.flops = peak * min(most, kernel * rates.matmul_efficiency)
        self.fp8_flops = peak_flops(gpu, "fp8") * kernel * rates.fp8_efficiency
        self.unaligned_flops = min(self.flops, peak_flops(gpu, "fp32"))
        self.attention_flops = peak * min(most, attention)
        self.tail_outputs = rates.matmul_tail_waves * gpu.multiprocessors * _TILE_ELEMENTS
        self.bytes_per_second = gpu.memory_gb_per_second * 1e9 * rates.memory_efficiency
        self.traffic_factors = {
            "layer": rates.traffic_factor,
            "loss": rates.loss_traffic_factor,
            "summing": rates.summing_traffic_factor,
            "update": rates.update_traffic_factor,
            "copy": 1.0,
        }
        self.links = KernelCosts(gpu).links

    def seconds(self, operations: Iterable[Operation]) -> Seconds:
        seconds = {"matmuls": 0.0, "attention": 0.0, "element-wise": 0.0}
        for each in as_matmuls(operations):
            if isinstance(each, Matmul):
                seconds["matmuls"] += each.copies * self._matmul(each)
            elif isinstance(each, Attention):
                seconds["attention"] += self._eager(each) if each.score_bytes else self._flash(each)
            else:
                moved = each.bytes * self.traffic_factors[each.kind]
                seconds["element-wise"] += moved / self.bytes_per_second
        return seconds

    def _matmul(self, matmul: Matmul) -> float:
        """Tiles of the output run in waves, and the last wave is never full."""
        m, n, k = matmul.m, matmul.n, matmul.k
        flops = self.fp8_flops if matmul.precision == "fp8" else self.flops
        if not (matmul.aligned or self.on_cpu):
            flops = max(self.unaligned_flops, flops / _UNALIGNED_SLOWDOWN)
        compute = 2 * (m * n + self.tail_outputs) * (k + self.rates.matmul_ramp_depth) / flops
        traffic = 2 * (m * k + k * n + m * n) / self.bytes_per_second
        return (compute**2 + traffic**2) ** 0.5

    def _flash(self, each: Attention) -> float:
        keys, width = each.keys, each.head_dim
        if not self.on_cpu:
            keys += self.rates.attention_ramp_tokens / 2
            width += -width % _FLASH_HEAD_MULTIPLE
        forward = (
            2
            * each.queries
            * keys
            * each.heads
            * (width + (each.value_dim or width))
            / self.attention_flops
        )
        # The backward pass has five matmuls, where the forward pass has two.
        return 2.5 * forward if each.phase == "backward" else forward

    def _eager(self, each: Attention) -> float:
        aligned = each.head_dim % TENSOR_CORE_MULTIPLE == 0
        moved = each.queries * each.keys * each.heads * each.score_bytes
        moved *= self.rates.score_traffic_factor * (1.5 if each.phase == "backward" else 1)
        matmuls = each.flops / (self.flops if aligned else self.unaligned_flops)
        return matmuls + moved / self.bytes_per_second
