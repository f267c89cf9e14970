"""Read tables of timed kernels, which `validate` scores and `calibrate` fits.

A table holds one kind of kernel. Every row has `gpu` and, except where noted, `microseconds` for
one call. Columns in brackets are optional.

- Matmul: m, n, k for (m x k) by (k x n), where m counts tokens; [dtype, batch, and a role that
  begins with `grouped` for experts].
- Attention: phase (forward, backward, prefill or decode), kv_tokens, heads, head_dim; [batch,
  q_tokens, kv_heads, v_head_dim, kv_dtype, causal, window, and kernel, where fa2 and sdpa mean
  FlashAttention 2].
- Experts, in an engine's fused kernel: tokens of the whole group, hidden, ffn_hidden, experts,
  experts_per_token; [dtype, tp, ep, and routing: balanced, or power-law for the busiest rank].
- Element-wise: bytes that it must move; [operation. Only sums, copies and cuDNN's norm are fitted].
- Collective: operation (all-reduce, all-gather, reduce-scatter, all-to-all or send), ranks, bytes
  as nccl-tests counts them; [nodes with inter_node_gbps, network, link].
- DeepEP: ranks, tokens of each rank, hidden, experts_per_token, dispatch_microseconds,
  combine_microseconds; [nodes, and mode: throughput or low-latency].
- Transfer: operation (host-to-device, device-to-host, memory-copy or memory-triad), gb_per_second.

`dtype` is bf16 (the default), fp16, fp32, fp8, fp8-block, mxfp8, int8, nvfp4, mxfp4-a8, or one of
w8a16, w4a16 and mxfp4-a16, which narrow only the weights. A `library` that begins with vllm, sglang
or trtllm selects that engine's kernels. `timing` is burst (the default) for a few calls on the same
inputs, or sustained for a long loop.

A fit changes only the GPUs that were measured, or the family of a GPU that a file describes.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import log, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.costs import collectives
from autotune.costs.constants import Constants
from autotune.costs.families import ENGINES
from autotune.costs.model import Derating, KernelCosts
from autotune.errors import InvalidInput
from autotune.specs.hardware.catalogue import find_gpu
from autotune.specs.hardware.cluster import MAX_GPUS, NETWORKS, Cluster, Gpu
from autotune.specs.inputs.files import AnyPath, read_text
from autotune.specs.inputs.tables import Row, read_table
from autotune.specs.inputs.values import boolean, choice, fold, integer, number
from autotune.specs.operations import (
    FORMATS,
    PRECISION_BYTES,
    Attention,
    Elementwise,
    Experts,
    Matmul,
    Operation,
)

_TIME_COLUMNS = ("microseconds", "dispatch_microseconds", "combine_microseconds", "gb_per_second")
_HEADER_LINES = 50
_TRANSFER_BYTES = 2**30  # a table of transfers gives rates alone
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "send")
_TRANSFERS = ("host-to-device", "device-to-host", "memory-copy", "memory-triad")
_FLASH_ATTENTION_2 = ("fa2", "flash-attention-2", "sdpa", "torch-sdpa")
_LATENT_SHARE = 1.25  # one KV head whose keys are a little wider than its values is a latent
_LEAST_LATENT_WIDTH = 256
_DEEPEP_GBPS_PER_GPU = 400  # its tables do not state the network; DeepEP's own tests use this

_BURST_SECONDS = 2e-3  # a kernel this long keeps half of the gain in clock


@dataclass(frozen=True)
class Collective:
    operation: str
    cluster: Cluster
    bytes: float  # for a dispatch, of one token
    custom: bool = False  # an engine's own all-reduce, or DeepEP's mode for low latency
    tokens: float = 0
    experts_per_token: float = 0

    def seconds(self, costs: KernelCosts) -> float:
        group = collectives.group_of(self.cluster, self.cluster.gpus, 1, costs.links)
        if self.operation == "all-reduce":
            return collectives.all_reduce_seconds(self.bytes, group, custom=self.custom)
        if self.operation == "dispatch":
            return collectives.dispatch_seconds(
                self.tokens, self.bytes, self.experts_per_token, group, low_latency=self.custom
            )
        formulas = {"all-to-all": collectives.all_to_all_seconds, "send": collectives.send_seconds}
        return formulas.get(self.operation, collectives.all_gather_seconds)(self.bytes, group)


@dataclass(frozen=True)
class HostTransfer:
    bytes: float

    def seconds(self, costs: KernelCosts) -> float:
        return self.bytes / costs.host_bytes_per_second


Work = Operation | Collective | HostTransfer


@dataclass(frozen=True, eq=False)
class Timing:
    """One measured call of a kernel."""

    table: str  # which of the constants it informs: a value of `Prior.table`
    gpu: Gpu
    work: Work
    seconds: float
    engine: str = ""
    source: str = ""
    where: str = ""  # the file and line
    fitted: bool = True  # False where the kernel is slow for a reason that the model leaves out
    burst: bool = True  # timed in a few calls on the same inputs, and not under a sustained load


class _UnpricedError(Exception):
    """A sound row that lacks something which its price depends on."""


def is_kernel_table(path: AnyPath) -> bool:
    """Tells a table of kernels from one of whole runs, which has none of their time columns."""
    if not Path(path).expanduser().is_file():
        return False
    top = "\n".join(read_text(path).splitlines()[:_HEADER_LINES])
    return any(
        fold(cell.strip('" ')).replace("-", "_") in _TIME_COLUMNS
        for cell in re.split(r"[,;|\t\n]", top)
    )


def read_timings(paths: Iterable[AnyPath]) -> tuple[list[Timing], list[dict[str, str]]]:
    """Returns the timings, and where and why a row has no prediction."""
    timings, unpriced = [], []
    for path in dict.fromkeys(paths):
        rows = read_table(path, COLUMNS)
        reader = _reader(path, {column for row in rows for column in row})
        for row in rows:
            with row.blamed():
                gpu, library = _gpu(_text(row, "gpu")), fold(row.get("library", ""))
                engine = next((name for name in ENGINES if library.startswith(name)), "")
                try:
                    found = list(reader(row, gpu))
                except _UnpricedError as error:
                    unpriced.append({"where": row.where, "why": str(error)})
                    continue
                burst = (
                    choice("timing", row.get("timing", "burst"), ("burst", "sustained")) == "burst"
                )
            source = row.get("source", Path(path).stem)
            timings += [
                Timing(
                    table,
                    gpu,
                    work,
                    seconds,
                    engine,
                    source,
                    row.where,
                    _is_tuned(table, row),
                    burst,
                )
                for table, work, seconds in found
            ]
    return timings, unpriced


Found = Iterator[tuple[str, Work, float]]


def _matmul(row: Row, gpu: Gpu) -> Found:
    m, n, k = (_whole(row, column) for column in "mnk")
    work = Matmul(m, n, k, _dtype(row, "dtype"), _whole(row, "batch", 1))
    yield (
        "matmul",
        work._replace(grouped=fold(row.get("role", "")).startswith("grouped")),
        _seconds(row),
    )


def _attention(row: Row, gpu: Gpu) -> Found:
    phases = ("prefill", "decode", "forward", "backward")
    phase = choice("phase", _text(row, "phase"), phases)
    length, heads, key_dim = (_whole(row, name) for name in ("kv_tokens", "heads", "head_dim"))
    queries = _whole(row, "q_tokens", 1 if phase == "decode" else length)
    kv_heads, value_dim = _whole(row, "kv_heads", heads), _whole(row, "v_head_dim", key_dim)
    causal = boolean("causal", row.get("causal", "true"))
    seen = min(length, integer("window", row.get("window", 0), low=0) or length)
    keys = float(seen)
    if causal and phase != "decode":  # the earliest queries see fewer keys
        keys -= max(0, seen - max(0, length - queries)) ** 2 / 2 / queries
    latent = kv_heads == 1 and _LEAST_LATENT_WIDTH < value_dim < key_dim < _LATENT_SHARE * value_dim
    work = Attention(
        _whole(row, "batch", 1) * queries,
        keys,
        heads,
        key_dim,
        "decode" if phase == "decode" else "backward" if phase == "backward" else "forward",
        kv_heads=kv_heads,
        value_dim=value_dim,
        kernel="fa2" if fold(row.get("kernel", "")) in _FLASH_ATTENTION_2 else "best",
        precision=_dtype(row, "kv_dtype"),
        causal=causal,
        latent=latent,
    )
    table = "attention" if phase != "decode" else "latent" if latent else "decode"
    yield table, work, _seconds(row)


def _experts(row: Row, gpu: Gpu) -> Found:
    names = ("tokens", "hidden", "ffn_hidden", "experts", "experts_per_token")
    tokens, hidden, width, experts, chosen = (_whole(row, name) for name in names)
    tp, ep = _whole(row, "tp", 1), _whole(row, "ep", 1)
    if max(chosen, ep) > experts:
        raise InvalidInput(f"experts_per_token and ep cannot exceed the {experts} experts.")
    work = Experts(tokens, hidden, width / tp, experts, chosen, _dtype(row, "dtype"), ep)
    routing = fold(row.get("routing", "balanced"))
    if routing == "balanced":
        work = work._replace(even=True)
    elif routing.startswith("power-law"):
        work = work._replace(imbalance=_busiest_rank(work))
    else:
        choice("routing", routing, ("balanced", "power-law"))
    yield "experts", work._replace(kernel="fused"), _seconds(row)


def _busiest_rank(work: Experts) -> float:
    """Returns its load over the mean, when the experts' loads are spread evenly in their log."""
    if work.ep == 1:
        return 1.0
    variance = max(log(work.tokens) / 2 - 1, 0) / (work.experts / work.ep) + 1 / work.rows
    return min(work.ep, 1 + sqrt(variance * log(work.ep)))


def _elementwise(row: Row, gpu: Gpu) -> Found:
    yield "elementwise", Elementwise(_whole(row, "bytes"), "copy"), _seconds(row)


def _is_tuned(table: str, row: Row) -> bool:
    """Norms and the like measure their own code as much as the memory, so no fit heeds them."""
    operation = fold(row.get("operation", "add"))
    tuned_norm = operation == "rms-norm" and fold(row.get("library", "")) == "cudnn"
    return table != "elementwise" or tuned_norm or operation in ("add", "copy", *_TRANSFERS)


def _collective(row: Row, gpu: Gpu) -> Found:
    operation = choice("operation", _text(row, "operation"), _COLLECTIVES)
    custom = fold(row.get("library", "")).startswith(ENGINES)
    work = Collective(operation, _cluster(row, gpu), _whole(row, "bytes"), custom)
    yield "collectives", work, _seconds(row)


def _dispatch(row: Row, gpu: Gpu) -> Found:
    mode = choice("mode", row.get("mode", "throughput"), ("throughput", "low-latency"))
    cluster = _cluster(row, gpu, _DEEPEP_GBPS_PER_GPU)
    tokens, hidden, chosen = (_whole(row, n) for n in ("tokens", "hidden", "experts_per_token"))
    # Tokens go out in fp8, with a scale for each 128 values, and come back in bf16.
    for column, value_bytes in (
        ("dispatch_microseconds", 1 + 4 / 128),
        ("combine_microseconds", 2),
    ):
        if column in row:
            sent = hidden * value_bytes
            work = Collective("dispatch", cluster, sent, mode == "low-latency", tokens, chosen)
            yield "dispatch", work, _seconds(row, column)


def _transfer(row: Row, gpu: Gpu) -> Found:
    operation = choice("operation", _text(row, "operation"), _TRANSFERS)
    seconds = _TRANSFER_BYTES / 1e9 / number("gb_per_second", _text(row, "gb_per_second"), low=1e-6)
    if operation.startswith("memory"):
        yield "elementwise", Elementwise(_TRANSFER_BYTES, "copy"), seconds
    else:
        yield "transfers", HostTransfer(_TRANSFER_BYTES), seconds


def _cluster(row: Row, gpu: Gpu, usual_gbps_per_gpu: float = 0) -> Cluster:
    ranks, nodes = (
        integer("ranks", _text(row, "ranks"), low=2, high=MAX_GPUS),
        _whole(row, "nodes", 1),
    )
    if ranks % nodes:
        raise InvalidInput(f"{ranks} ranks do not spread evenly over {nodes} nodes.")
    link, per_node = fold(row.get("link", gpu.link)), ranks // nodes
    if link in ("pcie", "nvlink-pairs"):
        gpu = replace(gpu, link="pcie", link_gb_per_second=gpu.pcie_gb_per_second)
        gpu = replace(gpu, bridged=link == "nvlink-pairs")
    gbps = usual_gbps_per_gpu * per_node
    if "inter_node_gbps" in row:
        gbps = number("inter_node_gbps", row["inter_node_gbps"], low=0.001, high=1e6)
    if nodes > 1 and not gbps and ranks > (gpu.nvlink_domain or 0):
        raise _UnpricedError("it crosses nodes, and inter_node_gbps is empty")
    network = fold(row.get("network", "")).removeprefix("gpudirect-")
    return Cluster(
        gpu=gpu,
        gpus=ranks,
        gpus_per_node=per_node if nodes > 1 else max(per_node, 8),
        inter_node_gbps=gbps or 1,
        network=network if network in NETWORKS else None,
        node_memory_gib=1,
        node_cores=1,
    )


# A table is of the first kind whose column it has.
_READERS: dict[str, Callable[[Row, Gpu], Found]] = {
    "gb_per_second": _transfer,
    "dispatch_microseconds": _dispatch,
    "combine_microseconds": _dispatch,
    "ranks": _collective,
    "experts": _experts,
    "kv_tokens": _attention,
    "k": _matmul,
    "bytes": _elementwise,
}
_OTHER_COLUMNS = """
    source gpu library role dtype batch m n kernel phase kv_dtype q_tokens heads kv_heads head_dim
    v_head_dim causal window routing tokens hidden ffn_hidden experts_per_token tp ep operation
    width nodes link network inter_node_gbps mode multiprocessors timing
"""
COLUMNS = frozenset((*_READERS, *_TIME_COLUMNS, *_OTHER_COLUMNS.split()))


def _reader(path: AnyPath, columns: set[str]) -> Callable[[Row, Gpu], Found]:
    for column, reader in _READERS.items():
        if column in columns:
            return reader
    raise InvalidInput(
        f"{path} times kernels, but does not say which. It needs the columns m, n and k for "
        "matmuls, kv_tokens for attention, experts for experts, ranks for collectives, or bytes "
        "for element-wise kernels (docs/calibration.md)."
    )


@lru_cache(maxsize=64)
def _gpu(name: str) -> Gpu:
    return find_gpu(name).gpu


def _text(row: Row, column: str) -> str:
    if column not in row:
        raise InvalidInput(f"{column} is missing.")
    return row[column]


def _whole(row: Row, column: str, default: Any = None) -> int:
    return integer(column, _text(row, column) if default is None else row.get(column, default))


def _dtype(row: Row, column: str) -> str:
    given = row.get(column, "bf16")
    return given if given in FORMATS else choice(column, given, FORMATS)


def _seconds(row: Row, column: str = "microseconds") -> float:
    return number(column, _text(row, column), low=1e-3, high=1e12) * 1e-6


class _Bench:
    def __init__(self, gpu: Gpu, engine: str, constants: Constants) -> None:
        self.costs = costs = KernelCosts(gpu, constants, engine=engine)
        boosted = Derating(clock=1 + costs.kernels.burst_clock_gain)
        cached = Derating(clock=boosted.clock, memory=costs.kernels.burst_cache_gain)
        self.boosted, self.cached = (
            KernelCosts(gpu, constants, derating=each, engine=engine) for each in (boosted, cached)
        )

    def seconds(self, timing: Timing) -> float:
        work, kernels = timing.work, self.costs.kernels
        if not isinstance(work, tuple):
            return work.seconds(self.costs)
        sustained = self.costs.price(work)[0]
        if not timing.burst or isinstance(work, Elementwise):
            return sustained
        burst = self.boosted.price(work)[0]
        if not isinstance(work, Experts):
            room = kernels.burst_matmul_mib if isinstance(work, Matmul) else kernels.burst_cache_mib
            if (filled := footprint(work) / (room * 2**20)) < 4:
                burst += (self.cached.price(work)[0] - burst) / (1 + filled**4)
        return burst + (sustained - burst) * sustained / (sustained + _BURST_SECONDS)


def predictions(timings: Sequence[Timing], kernels: Constants) -> NDArray[np.float64]:
    benches: dict[tuple[int, str], _Bench] = {}
    carrier, seconds = Constants({}, kernels=kernels), []
    for each in timings:
        key = id(each.gpu), each.engine
        if key not in benches:
            benches[key] = _Bench(each.gpu, each.engine, carrier)
        seconds.append(benches[key].seconds(each))
    return np.array(seconds)


def footprint(work: Matmul | Attention) -> float:
    """Returns the bytes that one call touches."""
    if isinstance(work, Matmul):
        weights = work.n * work.k * PRECISION_BYTES[work.precision]
        return work.copies * (weights + 2 * work.m * (work.n + work.k))
    widths = work.head_dim + (0 if work.latent else work.value_dim or work.head_dim)
    cache = work.queries * (work.kv_heads or work.heads) * widths * PRECISION_BYTES[work.precision]
    if work.phase == "decode":
        return cache * work.keys
    return cache + 2 * work.queries * work.heads * widths
