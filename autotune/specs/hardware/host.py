"""This machine's CPUs and memory."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from autotune.specs.hardware.cluster import GIB

_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
