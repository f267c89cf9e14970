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

Event = dict[str, Any]
Probe = Iterator[tuple[Event, Callable[[], Any]]]

MIB = 2**20
# Rows, columns and depth, from a narrow tensor-parallel shard to a wide MLP.
MATMULS = {
    "cuda": [(2048, 1024, 1024), (4096, 4096, 512), (4096, 4096, 4096), (8192, 16384, 8192)],
    "cpu": [(256, 128, 128), (512, 512, 64), (512, 512, 512), (1024, 2048, 512)],
}
ATTENTION = {"cuda": (32, 4096, 128), "cpu": (4, 512, 64)}  # heads, tokens, head width
BUFFER_BYTES = {"cuda": 512 * MIB, "cpu": 64 * MIB}
MESSAGE_BYTES = {"cuda": [512, MIB, 32 * MIB, 512 * MIB], "cpu": [512, MIB, 16 * MIB]}
ADAM_PARAMETERS = {"cuda": 64 * MIB, "cpu": 4 * MIB}


def run(spec: dict[str, Any], emit: Callable[[Event], None]) -> None:
    device = torch.device(spec["device"])
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    for probe in (_matmuls, _attention, _memory, _all_reduce, _host_transfer, _host_adam):
        for event, work in probe(device, dtype):
            seconds = _seconds(work, device, spec["seconds"])
            if dist.get_rank() == 0:
                emit(event | {"seconds": seconds})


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


def _attention(device: torch.device, dtype: torch.dtype) -> Probe:
    shape = ATTENTION[device.type]
    q, k, v = (torch.randn(1, *shape, device=device, dtype=dtype).requires_grad_() for _ in "qkv")
    gradient = torch.randn_like(q)

    def both_passes() -> None:
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.autograd.grad(output, (q, k, v), gradient)

    yield {"probe": "attention", "shape": list(shape)}, both_passes


def _memory(device: torch.device, dtype: torch.dtype) -> Probe:
    size = BUFFER_BYTES[device.type]
    a, b = (torch.zeros(size // dtype.itemsize, device=device, dtype=dtype) for _ in "ab")
    yield {"probe": "memory", "bytes": 3 * size}, partial(a.add_, b)


def _all_reduce(device: torch.device, dtype: torch.dtype) -> Probe:
    for size in MESSAGE_BYTES[device.type] if dist.get_world_size() > 1 else []:
        message = torch.zeros(size // dtype.itemsize, device=device, dtype=dtype)
        yield {"probe": "all-reduce", "bytes": size}, partial(dist.all_reduce, message)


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
