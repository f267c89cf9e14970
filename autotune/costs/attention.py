"""The time of attention kernels. docs/kernels.md explains the formulas."""

from math import hypot, sqrt

from autotune.costs.constants import Rates
from autotune.costs.families import best_flops, family_of, peak_flops
from autotune.specs.hardware.cluster import Gpu
from autotune.specs.operations import PRECISION_BYTES, TENSOR_CORE_MULTIPLE, Attention

_HEAD_MULTIPLE = 32  # fused kernels pad a head to it
_USUAL_WIDTHS = 256  # of a head's keys and values together, at which the efficiency is stated
_TILE_QUERIES = 128
_H100_TFLOPS_EACH = 989 / 132  # of one multiprocessor
_SPLIT_KEYS = 1024
_FLASH_ATTENTION_2: tuple[str, ...] = ("sdpa", "fa2")  # torch's own kernel is a copy of it
# The kernels that lack the instructions of a family's tensor cores. Elsewhere all run alike.
_OLDER_KERNELS = dict.fromkeys(("hopper", "cdna3", "cdna4"), _FLASH_ATTENTION_2)
_OLDER_KERNELS["blackwell"] = (*_FLASH_ATTENTION_2, "fa3")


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
