"""The time of matmuls, expert layers and attention. docs/formulas.md gives an outline."""

from math import hypot, sqrt
from typing import NamedTuple

from autotune.costs.constants import Rates
from autotune.costs.families import arithmetic_of, best_flops, family_of, peak_flops
from autotune.specs.hardware.cluster import Gpu
from autotune.specs.operations import (
    FORMATS,
    PRECISION_BYTES,
    TENSOR_CORE_MULTIPLE,
    Attention,
    Experts,
    Matmul,
)

Price = tuple[float, float]  # the seconds, and those of them that wait for the weights

_TILE_ELEMENTS = 128 * 256  # of the output, for one multiprocessor at a time
_LEAST_TILE_ROWS = 16
_UNALIGNED_SLOWDOWN = 3

_HEAD_MULTIPLE = 32  # fused kernels pad a head to it
_USUAL_WIDTHS = 256  # of a head's keys and values together, at which the efficiency is stated
_TILE_QUERIES = 128
_H100_TFLOPS_EACH = 989 / 132  # of one multiprocessor
_SPLIT_KEYS = 1024
_FLASH_ATTENTION_2: tuple[str, ...] = ("sdpa", "fa2")  # torch's own kernel is a copy of it
# The kernels that lack the instructions of a family's tensor cores. Elsewhere all run alike.
_OLDER_KERNELS = dict.fromkeys(("hopper", "cdna3", "cdna4"), _FLASH_ATTENTION_2)
_OLDER_KERNELS["blackwell"] = (*_FLASH_ATTENTION_2, "fa3")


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


class AttentionCosts:
    def __init__(self, gpu: Gpu, kernels: Rates, speed: float, bandwidth: float) -> None:
        """`speed` is a factor on the arithmetic, and `bandwidth` is in bytes a second."""
        self.gpu, self.kernels, self.bandwidth = gpu, kernels, bandwidth
        self.flops = best_flops(gpu, "bf16") * speed
        self.plain_flops = peak_flops(gpu, "fp32") * speed
        self.multiple = 1 if gpu.generation == "cpu" else _HEAD_MULTIPLE
        self.tail_queries = kernels.attention_tail_waves * gpu.multiprocessors * _TILE_QUERIES
        # Tensor cores have grown much faster than the units that take exponentials.
        self.softmax_width = (
            kernels.softmax_width * gpu.tflops / gpu.multiprocessors / _H100_TFLOPS_EACH
        )
        self.older = _OLDER_KERNELS.get(family_of(gpu), ())

    def fused(self, each: Attention) -> float:
        """Each tile of queries runs through its keys, and the tiles run in waves."""
        kernels, keys, heads = self.kernels, each.keys, each.heads
        if not each.queries * keys:
            return 0.0
        key_dim, value_dim = each.head_dim, each.value_dim or each.head_dim
        key_width, value_width = (dim + -dim % self.multiple for dim in (key_dim, value_dim))
        widths: float = key_width + value_width
        softmax = self.softmax_width
        if each.phase == "backward":  # three matmuls with keys and two with values, for one softmax
            widths, softmax = (3 * key_width + 2 * value_width) / 2.5, softmax / 2.5
        flops = self.plain_flops if each.precision == "fp32" else self.flops
        flops *= kernels.attention_efficiency
        if each.kernel in self.older:
            flops *= kernels.fa2_share
        if each.precision == "fp8" and self.gpu.fp8_tflops:
            flops *= kernels.attention_fp8_gain
        score_flops = 2 * (widths + softmax) * _USUAL_WIDTHS / (_USUAL_WIDTHS + softmax)
        longest = 2 * keys if each.causal else keys
        queries = each.queries * heads * hypot(1, kernels.attention_tile_rows / longest)
        scores = queries * (keys + kernels.attention_ramp_keys) + self.tail_queries * longest
        moved = (
            2
            * each.queries
            * (
                kernels.attention_traffic * heads
                + kernels.attention_kv_traffic * (each.kv_heads or heads)
            )
            * (key_dim + value_dim)
        )
        seconds = scores * score_flops / flops + moved / self.bandwidth
        seconds += kernels.attention_us * 1e-6
        return seconds * kernels.attention_backward_ratio if each.phase == "backward" else seconds

    def eager(self, each: Attention, score_traffic: float) -> float:
        """Two batched matmuls, between which the scores go through the memory several times."""
        kernels, passes = self.kernels, 1.5 if each.phase == "backward" else 1.0
        tensor_cores = each.precision != "fp32" and each.head_dim % TENSOR_CORE_MULTIPLE == 0
        flops = (self.flops if tensor_cores else self.plain_flops) * kernels.matmul_efficiency
        moved = each.queries * each.keys * each.heads * each.score_bytes * score_traffic
        traffic = moved / (self.bandwidth * kernels.memory_efficiency)
        return each.flops / flops + passes * (traffic + kernels.attention_us * 1e-6)

    def decode(self, each: Attention) -> float:
        """Each sequence reads its cache once, for all of the heads that share it."""
        if not each.queries * each.keys:
            return 0.0
        kernels, kv_heads = self.kernels, each.kv_heads or each.heads
        widths, fp8 = each.head_dim + (each.value_dim or each.head_dim), each.precision == "fp8"
        if each.latent:
            reading = kernels.latent_read_efficiency * (kernels.latent_fp8_read_share if fp8 else 1)
            efficiency = kernels.latent_efficiency * (kernels.latent_fp8_gain if fp8 else 1)
            tile, ramp = kernels.latent_tile_heads, kernels.latent_ramp_keys
            split_us, least_us = kernels.latent_split_us, kernels.latent_us
        else:
            reading = kernels.cache_read_efficiency
            efficiency = kernels.decode_efficiency * (kernels.decode_fp8_gain if fp8 else 1)
            tile, ramp = kernels.decode_tile_heads, kernels.decode_ramp_keys
            split_us, least_us = kernels.decode_split_us, kernels.decode_us
        kept = each.head_dim if each.latent else widths
        cached_bytes = each.cached_bytes or kv_heads * kept * PRECISION_BYTES[each.precision]
        traffic = each.queries * each.keys * cached_bytes / (self.bandwidth * reading)
        rows = each.queries * hypot(each.heads, kv_heads * tile)
        costed = widths + self.softmax_width
        arithmetic = 2 * rows * (each.keys + ramp) * costed / (self.flops * efficiency)
        splitting = split_us * sqrt(
            min(each.keys / _SPLIT_KEYS, self.gpu.multiprocessors) * widths / _USUAL_WIDTHS
        )
        return (least_us + splitting) * 1e-6 + (traffic**3 + arithmetic**3) ** (1 / 3)
