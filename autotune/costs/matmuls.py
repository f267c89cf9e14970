"""The time of matmuls and of expert layers. docs/kernels.md explains the formulas."""

from math import hypot
from typing import NamedTuple

from autotune.costs.constants import Rates
from autotune.costs.families import arithmetic_of, best_flops, peak_flops
from autotune.specs.hardware.cluster import Gpu
from autotune.specs.operations import FORMATS, Experts, Matmul

Price = tuple[float, float]  # the seconds, and those of them that wait for the weights

_TILE_ELEMENTS = 128 * 256  # of the output, for one multiprocessor at a time
_LEAST_TILE_ROWS = 16
_UNALIGNED_SLOWDOWN = 3


class _FormatRates(NamedTuple):
    flops: float
    weight_seconds: float  # to read one weight
    input_seconds: float  # to read one value of the input
    output_seconds: float
    quantise_seconds: float  # for one value of the input
    depth_seconds: float  # for one step along the summed dimension
    least_seconds: float
    expert_flops: float
    expert_weight_seconds: float
    expert_least_seconds: float


class MatmulCosts:
    def __init__(self, gpu: Gpu, kernels: Rates, speed: float, bandwidth: float) -> None:
        """`speed` is a factor on the arithmetic, and `bandwidth` is in bytes a second."""
        self.gpu, self.kernels, self.speed, self.bandwidth = gpu, kernels, speed, bandwidth
        self.on_cpu = gpu.generation == "cpu"
        self.tail_outputs = kernels.matmul_tail_waves * gpu.multiprocessors * _TILE_ELEMENTS
        self.least_rows = 1 if self.on_cpu else _LEAST_TILE_ROWS
        self.formats: dict[str, _FormatRates] = {}

    def matmul(self, matmul: Matmul) -> Price:
        """Tiles of the output run in waves, while the weights and the inputs stream in."""
        m, n, k, precision, copies = matmul[:5]
        if not m * n * k * copies:
            return 0.0, 0.0
        rates, kernels = self.formats.get(precision) or self._rates(precision), self.kernels
        flops = rates.flops * (kernels.grouped_efficiency if matmul.grouped and copies > 1 else 1)
        if not (matmul.aligned or self.on_cpu):
            flops = max(min(flops, peak_flops(self.gpu, "fp32")), flops / _UNALIGNED_SLOWDOWN)
        outputs = copies * max(m, self.least_rows) * n
        # A product of few tiles takes smaller ones, or splits the summed dimension.
        tail = self.tail_outputs * outputs / (outputs + self.tail_outputs)
        arithmetic = 2 * (outputs + tail) * (k + kernels.matmul_ramp_depth) / flops
        weights = copies * n * k * rates.weight_seconds
        traffic = weights + copies * m * (k * rates.input_seconds + n * rates.output_seconds)
        busy = hypot(arithmetic, traffic, k * rates.depth_seconds)
        seconds = rates.least_seconds + copies * m * k * rates.quantise_seconds + busy
        return seconds, weights * traffic / busy

    def experts(self, experts: Experts) -> Price:
        if experts.kernel == "fused" and experts.phase == "forward":
            return self._fused(experts)
        seconds = weights = 0.0
        for each in experts.matmuls():
            if experts.kernel == "loop":
                calls, price = each.copies, self.matmul(each._replace(copies=1))
            else:
                calls, price = 1, self.matmul(each)
            seconds, weights = seconds + calls * price[0], weights + calls * price[1]
        return seconds, weights

    def _fused(self, experts: Experts) -> Price:
        kernels, hidden, width = self.kernels, experts.hidden, experts.width
        rates = self.formats.get(experts.precision) or self._rates(experts.precision)
        rows, active, projections = experts.rows, experts.active, 2 + experts.gated
        if not rows:
            return 0.0, 0.0
        padded = rows + active * (0 if self.on_cpu else kernels.expert_padding_rows)
        ramps = kernels.matmul_ramp_depth * (hidden + (projections - 1) * width)
        arithmetic = 2 * padded * (projections * hidden * width + ramps) / rates.expert_flops
        weights = active * projections * hidden * width * rates.expert_weight_seconds
        own = kernels.expert_traffic * rows * 2 * (hidden + projections * width)
        choices = (
            rows if experts.dispatched else experts.tokens * experts.experts_per_token
        ) * hidden
        traffic = 2 * (own + kernels.expert_sorting_traffic * choices) / self.bandwidth
        busy = hypot(arithmetic, weights)
        return rates.expert_least_seconds + busy + traffic, weights * weights / busy

    def _rates(self, precision: str) -> _FormatRates:
        kernels, arithmetic = self.kernels, arithmetic_of(self.gpu, precision)
        weight_bytes = FORMATS[precision].weight_bytes
        value_bytes = 4 if precision == "fp32" else 2
        reading = self.bandwidth * kernels.weight_read_efficiency
        narrow = arithmetic in ("fp8", "int8", "fp4")
        efficiency, added_us = kernels.matmul_efficiency, 0.0
        depth_ns = kernels.matmul_depth_ns
        expert_share = kernels.expert_narrow_efficiency if narrow else kernels.expert_efficiency
        if arithmetic == "fp4":
            efficiency, added_us = kernels.fp4_efficiency, kernels.quantise_fp4_us
            depth_ns = kernels.fp4_depth_ns
        elif narrow and precision in ("fp8", "int8"):
            efficiency, added_us = kernels.fp8_efficiency, kernels.quantise_us
            depth_ns = kernels.fp8_depth_ns
        elif narrow:
            efficiency, added_us = kernels.fp8_block_efficiency, kernels.quantise_block_us
            depth_ns = kernels.fp8_block_depth_ns
        elif weight_bytes < 2:
            efficiency, added_us = efficiency * kernels.unpacking_efficiency, kernels.unpacking_us
            reading *= kernels.unpacking_efficiency
            expert_share = kernels.expert_unpacking_efficiency / kernels.unpacking_efficiency
        flops = best_flops(self.gpu, precision) * efficiency * self.speed
        byte_seconds = 1 / (self.bandwidth * kernels.weight_read_efficiency)
        expert_reading = kernels.expert_read_efficiency
        if weight_bytes < 1:
            expert_reading = kernels.expert_packed_read_efficiency
        rates = self.formats[precision] = _FormatRates(
            flops=flops,
            weight_seconds=weight_bytes / reading,
            input_seconds=kernels.matmul_traffic * (1 if narrow else value_bytes) * byte_seconds,
            output_seconds=kernels.matmul_traffic * value_bytes * byte_seconds,
            quantise_seconds=narrow
            * 3
            * (kernels.quantise_fp4_traffic if arithmetic == "fp4" else kernels.quantise_traffic)
            * byte_seconds,
            depth_seconds=depth_ns * 1e-9,
            least_seconds=(kernels.matmul_us + added_us) * 1e-6,
            expert_flops=flops * expert_share,
            expert_weight_seconds=weight_bytes / (self.bandwidth * expert_reading),
            expert_least_seconds=(kernels.expert_us + narrow * kernels.expert_quantise_us) * 1e-6,
        )
        return rates
