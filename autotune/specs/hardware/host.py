"""This machine's CPUs and memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from autotune.specs.hardware.cluster import GIB

_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PROBE_BYTES = 2**29  # more than a CPU's caches hold
_PROBE_SECONDS = 0.3


@dataclass(frozen=True, kw_only=True)
class Host:
    cores: int  # physical ones that this process may use
    memory_gib: float


@cache
def this_host() -> Host:
    import joblib  # a fifth of a second, which planning for other hardware need not pay

    usable = joblib.cpu_count()  # honours affinity and a container's quota, as psutil does not
    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CGROUP_MEMORY_LIMITS):
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return Host(
        cores=min(usable, psutil.cpu_count(logical=False) or usable),
        memory_gib=round(min(limits) / GIB, 1),
    )


@cache
def measure_ram_gb_per_second() -> float:
    """Returns the best rate at which all the cores together read the RAM."""
    import numpy as np

    host = this_host()
    size = min(_PROBE_BYTES, psutil.virtual_memory().available // 4, int(host.memory_gib * GIB / 8))
    best = float("inf")
    with ThreadPoolExecutor(host.cores) as pool:
        # Each thread makes its own array, so that the pages lie near its core.
        arrays = list(pool.map(np.ones, [size // host.cores // 8] * host.cores))
        end = time.perf_counter() + _PROBE_SECONDS
        while (start := time.perf_counter()) < end:
            list(pool.map(np.max, arrays))
            best = min(best, time.perf_counter() - start)
    return size / best / 1e9
