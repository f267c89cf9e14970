"""Prices the operations of serving, which are often bound by reading weights or the KV cache."""

from collections.abc import Iterable

from autotune.costs.model import KernelCosts
from autotune.costs.constants import Rates
from autotune.costs.operations import (
    PRECISION_BYTES,
    Attention,
    Matmul,
    Operation,
    Seconds,
    as_matmuls,
)
from autotune.hardware.cluster import Gpu

# The published runs put the order near 2.5 for a matmul's reads beside its arithmetic.
_ROOFLINE_ORDER = 2.5
_FP32_SHARE_OF_PEAK = 1 / 16  # 19.5 of 312 TFLOP/s on an A100, and 67 of 989 on an H100


def overlapped(a: float, b: float, order: float) -> float:
    """Two limits that overlap cost a little more than the larger."""
    return (a**order + b**order) ** (1 / order)


class RooflineCosts:
    def __init__(self, gpu: Gpu, precision: str, rates: Rates) -> None:
        self.gpu, self.rates = gpu, rates
        self.peak = gpu.tflops * 1e12
        if precision == "fp32" and gpu.generation != "cpu":
            self.peak *= _FP32_SHARE_OF_PEAK
        self.bytes_per_second = gpu.memory_gb_per_second * 1e9 * rates.memory_efficiency
        self.links = KernelCosts(gpu).links

    def seconds(self, operations: Iterable[Operation]) -> Seconds:
        rates = self.rates
        reading = arithmetic = other = cache = 0.0
        for each in as_matmuls(operations):
            if isinstance(each, Matmul):
                bytes_per_second, flops = self._matmul_rates(each)
                weights = each.copies * each.n * each.k * PRECISION_BYTES[each.precision]
                reading += weights / bytes_per_second
                arithmetic += each.flops / flops
            elif isinstance(each, Attention):
                computing = each.flops / (self.peak * rates.attention_efficiency)
                if each.phase == "decode":
                    speed = self.gpu.memory_gb_per_second * 1e9 * rates.kv_efficiency
                    cache += max(computing, each.queries * each.keys * each.cached_bytes / speed)
                else:
                    other += computing
            else:
                passes = rates.logit_passes if each.kind == "loss" else rates.activation_passes
                other += passes * each.bytes / self.bytes_per_second
        # The matmuls' time is shared out between reads and arithmetic by which holds them up.
        total = overlapped(reading, arithmetic, _ROOFLINE_ORDER)
        reading = total and total * (reading / total) ** _ROOFLINE_ORDER
        return {"weights": reading, "matmuls": total - reading + other, "kv_reads": cache}

    def _matmul_rates(self, matmul: Matmul) -> tuple[float, float]:
        rates, speed = self.rates, self.bytes_per_second
        flops = self.peak * rates.matmul_efficiency
        if matmul.output_layer:
            return speed, flops
        if matmul.precision == "fp8" and self.gpu.fp8_tflops:
            flops = self.gpu.fp8_tflops * 1e12 * rates.fp8_matmul_efficiency
        elif PRECISION_BYTES[matmul.precision] < 2:
            speed, flops = speed * rates.unpacking_efficiency, flops * rates.unpacking_efficiency
        return speed, flops * rates.matmul_factor
