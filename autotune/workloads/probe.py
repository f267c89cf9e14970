"""Measures what the cost model needs to know of this machine, on CUDA or CPU ranks.

Every rank runs every probe at once, so that they compete for power, memory and PCIe as in training.
spec: device and seconds (for each reading). Rank 0 emits one event a reading.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

Event = dict[str, Any]
Probe = Iterator[tuple[Event, Callable[[], Any]]]

MIB = 2**20
# Rows, columns and depth: from a decoding step and a narrow tensor-parallel shard to a wide MLP.
MATMULS = {
    "cuda": [
        (16, 28672, 8192),
        (2048, 1024, 1024),
        (4096, 4096, 512),
        (4096, 4096, 4096),
        (8192, 16384, 8192),
    ],
    "cpu": [(4, 4096, 2048), (256, 128, 128), (512, 512, 64), (512, 512, 512), (1024, 2048, 512)],
}
EXPERTS = {"cuda": (16, 1024, 1536, 4096), "cpu": (4, 64, 256, 256)}  # experts, and as above
ATTENTION = {"cuda": (32, 4096, 128), "cpu": (4, 512, 64)}  # heads, tokens, head width
# Sequences, KV heads, the query heads of each, cached tokens and head width.
DECODE = {"cuda": (64, 8, 4, 4096, 128), "cpu": (8, 4, 2, 1024, 64)}
BACKENDS = {
    "sdpa": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
}
BUFFER_BYTES = {"cuda": 512 * MIB, "cpu": 64 * MIB}
MESSAGE_BYTES = {"cuda": [512, MIB, 32 * MIB, 512 * MIB], "cpu": [512, MIB, 16 * MIB]}
ADAM_PARAMETERS = {"cuda": 64 * MIB, "cpu": 4 * MIB}


def run(spec: dict[str, Any], emit: Callable[[Event], None]) -> None:
    device = torch.device(spec["device"])
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    kernels = (_matmuls, _fp8_matmul, _experts, _attention, _decode, _memory)
    for probe in (*kernels, _collectives, _host_transfer, _host_adam):
        for event, work in probe(device, dtype):
            seconds = _seconds(work, device, spec["seconds"])
            if dist.get_rank() == 0:
                emit(event | {"seconds": seconds})


def _runs(work: Callable[[], Any], device: torch.device) -> bool:
    """Tells whether every rank has a kernel that only some GPUs and builds of torch have."""
    try:
        work()
        ran = 1.0
    except (RuntimeError, AttributeError, TypeError):
        ran = 0.0
    everywhere = torch.tensor(ran, device=device)
    dist.all_reduce(everywhere, dist.ReduceOp.MIN)
    return bool(everywhere.item())


def _seconds(work: Callable[[], Any], device: torch.device, budget: float) -> float:
    """Of one call on the slowest rank: the median of three rounds."""

    def mean_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        slowest = torch.tensor(time.perf_counter() - start, device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)  # so all ranks agree on the next count too
        return float(slowest.item()) / calls

    mean_of(1)  # the first call picks kernels and allocates
    calls = max(1, round(budget / 3 / mean_of(2)))
    return sorted(mean_of(calls) for _ in range(3))[1]


def _matmuls(device: torch.device, dtype: torch.dtype) -> Probe:
    for rows, columns, depth in MATMULS[device.type]:
        # Random values, since a GPU multiplies zeros at a lower power and so a higher clock.
        x, weight = (torch.randn(n, depth, device=device, dtype=dtype) for n in (rows, columns))
        yield {"probe": "matmul", "shape": [rows, columns, depth]}, partial(F.linear, x, weight)


def _fp8_matmul(device: torch.device, dtype: torch.dtype) -> Probe:
    if device.type == "cpu":
        return
    rows, columns, depth = shape = MATMULS[device.type][-1]
    narrow, scale = torch.float8_e4m3fn, torch.ones((), device=device)
    x, weight = (torch.randn(n, depth, device=device, dtype=dtype) for n in (rows, columns))
    weight = weight.to(narrow).T

    def work() -> None:
        torch._scaled_mm(x.to(narrow), weight, scale, scale, out_dtype=dtype)

    if _runs(work, device):
        yield {"probe": "fp8 matmul", "shape": list(shape)}, work


def _experts(device: torch.device, dtype: torch.dtype) -> Probe:
    experts, rows, columns, depth = shape = EXPERTS[device.type]
    dtype = torch.bfloat16 if device.type == "cuda" else dtype  # the grouped kernel's only type
    x = torch.randn(experts * rows, depth, device=device, dtype=dtype)
    weights = torch.randn(experts, columns, depth, device=device, dtype=dtype).mT
    ends = torch.arange(1, experts + 1, device=device, dtype=torch.int32) * rows

    def work() -> None:
        torch._grouped_mm(x, weights, ends)

    if _runs(work, device):
        yield {"probe": "experts", "shape": list(shape)}, work


def _attention(device: torch.device, dtype: torch.dtype) -> Probe:
    shape = ATTENTION[device.type]
    q, k, v = (torch.randn(1, *shape, device=device, dtype=dtype).requires_grad_() for _ in "qkv")
    gradient = torch.randn_like(q)

    def forward(backends: list[SDPBackend]) -> torch.Tensor:
        with sdpa_kernel(backends):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    for kernel, backends in BACKENDS.items():
        if _runs(partial(forward, backends), device):
            event = {"shape": list(shape), "kernel": kernel}
            yield event | {"probe": "attention"}, partial(forward, backends)
            output = forward(backends)
            backward = partial(torch.autograd.grad, output, (q, k, v), gradient, retain_graph=True)
            yield event | {"probe": "attention backward"}, backward


def _decode(device: torch.device, dtype: torch.dtype) -> Probe:
    sequences, kv_heads, group, tokens, width = shape = DECODE[device.type]
    # The heads that share a key stand in for queries, so that the cache is read once.
    q, k, v = (
        torch.randn(sequences, kv_heads, rows, width, device=device, dtype=dtype)
        for rows in (group, tokens, tokens)
    )

    def work() -> None:
        with sdpa_kernel(BACKENDS["sdpa"]):
            F.scaled_dot_product_attention(q, k, v)

    yield {"probe": "decode attention", "shape": list(shape)}, work


def _memory(device: torch.device, dtype: torch.dtype) -> Probe:
    size = BUFFER_BYTES[device.type]
    a, b = (torch.zeros(size // dtype.itemsize, device=device, dtype=dtype) for _ in "ab")
    yield {"probe": "memory", "bytes": 3 * size}, partial(a.add_, b)


def _collectives(device: torch.device, dtype: torch.dtype) -> Probe:
    ranks = dist.get_world_size()
    for size in MESSAGE_BYTES[device.type] if ranks > 1 else []:
        each = max(1, size // dtype.itemsize // ranks)
        part, whole, other = (
            torch.zeros(count, device=device, dtype=dtype)
            for count in (each, each * ranks, each * ranks)
        )
        works = {
            "all-reduce": partial(dist.all_reduce, whole),
            "all-gather": partial(dist.all_gather_into_tensor, whole, part),
            "all-to-all": partial(dist.all_to_all_single, other, whole),
        }
        for name, work in works.items():
            if name == "all-reduce" or (size > MIB and _runs(work, device)):
                yield {"probe": name, "bytes": whole.nbytes}, work


def _host_transfer(device: torch.device, dtype: torch.dtype) -> Probe:
    size = BUFFER_BYTES[device.type]
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    there = torch.empty_like(host, device=device)
    yield {"probe": "host transfer", "bytes": size}, partial(there.copy_, host, non_blocking=True)


def _host_adam(device: torch.device, dtype: torch.dtype) -> Probe:
    count, most = ADAM_PARAMETERS[device.type], torch.get_num_threads()
    parameter = torch.nn.Parameter(torch.zeros(count))
    parameter.grad = torch.ones(count)
    optimizer = torch.optim.AdamW([parameter], fused=True)
    for threads in sorted({1, most}):
        torch.set_num_threads(threads)
        yield {"probe": "CPU Adam", "parameters": count, "threads": threads}, optimizer.step
