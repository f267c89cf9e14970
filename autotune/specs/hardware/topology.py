"""The CPUs that this process may use: its cores, their kinds, siblings and NUMA nodes.

Linux is read from sysfs and the cgroup files, macOS from sysctl; other systems give their counts.
Run as a module, this prints it as JSON, which is how a cluster's node is asked.
"""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import psutil

# A core this much weaker than the strongest is an efficiency core. Boost clocks differ by less.
_EFFICIENCY_CAPACITY = 0.8


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]  # its hardware threads
    node: int = 0
    efficiency: bool = False


@dataclass(frozen=True, kw_only=True)
class Topology:
    cores: tuple[Core, ...]  # performance cores first, and then node by node
    quota: float | None = None  # CPUs' worth of time that a container is allowed
    can_pin: bool = True  # macOS cannot

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        cores = (Core(**{**core, "cpus": tuple(core["cpus"])}) for core in stored["cores"])
        return cls(**{**stored, "cores": tuple(cores)})

    @property
    def cpus(self) -> list[int]:
        """In the order in which to fill them: one of each core before any sibling."""
        deepest = max(len(core.cpus) for core in self.cores)
        return [c.cpus[n] for n in range(deepest) for c in self.cores if n < len(c.cpus)]

    @property
    def usable(self) -> int:
        """How many threads can run all the time."""
        return min(len(self.cpus), math.ceil(self.quota or len(self.cpus)))

    @property
    def performance_cores(self) -> list[Core]:
        return [core for core in self.cores if not core.efficiency]

    @property
    def nodes(self) -> list[list[Core]]:
        numbers = sorted({core.node for core in self.cores})
        return [[core for core in self.cores if core.node == number] for number in numbers]

    def within(self, cpus: Collection[int]) -> Self:
        kept = (replace(c, cpus=tuple(n for n in c.cpus if n in cpus)) for c in self.cores)
        return replace(self, cores=tuple(core for core in kept if core.cpus))

    def describe(self) -> str:
        cores, fast = len(self.cores), len(self.performance_cores)
        parts = [f"{cores} core" + "s" * (cores > 1)]
        if 0 < fast < cores:
            parts[0] += f" ({fast} performance, {cores - fast} efficiency)"
        if len(self.cpus) > cores:
            parts.append(f"{len(self.cpus)} hardware threads")
        if len(self.nodes) > 1:
            parts.append(f"{len(self.nodes)} NUMA nodes")
        if self.usable < len(self.cpus):
            parts.append(f"a quota of {self.quota:g} CPUs")
        return ", ".join(parts)


def detect() -> Topology:
    if sys.platform == "linux":
        return linux_topology(Path("/"), os.sched_getaffinity(0))
    if sys.platform == "darwin":
        listing = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True)
        return macos_topology(listing.stdout)
    logical = psutil.cpu_count() or 1
    whole = Topology(cores=_alike(psutil.cpu_count(logical=False) or logical, logical))
    process = psutil.Process()
    return whole.within(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else whole


def linux_topology(root: Path, allowed: Collection[int]) -> Topology:
    """Sources: the kernel's admin-guide/cputopology, cgroup-v2 and scheduler/sched-capacity."""
    system = root / "sys/devices/system"
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in parse_cpus(_read(folder / "cpulist"))
    }
    # Intel's hybrid chips list their efficiency cores; Arm's and AMD's give each core's capacity.
    efficient = set(parse_cpus(_read(root / "sys/devices/cpu_atom/cpus")))
    capacities = {cpu: int(_read(system / f"cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in allowed}
    weak = _EFFICIENCY_CAPACITY * max(capacities.values())
    efficient |= {cpu for cpu, capacity in capacities.items() if 0 < capacity < weak}
    cores = set()
    for cpu in allowed:
        siblings = parse_cpus(_read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        own = sorted({cpu, *siblings}.intersection(allowed))
        cores.add(Core(tuple(own), nodes.get(own[0], 0), own[0] in efficient))
    ordered = sorted(cores, key=lambda core: (core.efficiency, core.node, core.cpus))
    return Topology(cores=tuple(ordered), quota=min(_quotas(root), default=None))


def _quotas(root: Path) -> Iterator[float]:
    """Those of our cgroup and of each above it, since any of them may be the tightest."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        ours = Path(path.lstrip("/"))
        for group in (ours, *ours.parents):
            if controllers:
                folder = mount / "cpu" / group
                limit = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                limit = _read(mount / group / "cpu.max").split()
            if len(limit) == 2 and all(map(str.isdigit, limit)):  # no limit is "max" or -1
                yield int(limit[0]) / int(limit[1])


def macos_topology(sysctl: str) -> Topology:
    """From the output of `sysctl hw`. Level 0 is the fastest kind of core."""
    counts = {key: int(n) for key, n in re.findall(r"^hw\.(\S+): (\d+)$", sysctl, re.MULTILINE)}
    physical = counts.get("physicalcpu") or os.cpu_count() or 1
    cores = _alike(physical, counts.get("logicalcpu", physical))
    fast = counts.get("perflevel0.physicalcpu", physical)
    kinds = (replace(core, efficiency=index >= fast) for index, core in enumerate(cores))
    return Topology(cores=tuple(kinds), can_pin=False)


def _alike(physical: int, logical: int) -> tuple[Core, ...]:
    """Siblings are numbered side by side, and the first cores have them."""
    cores, first = [], 0
    for index in range(physical):
        width = logical // physical + (index < logical % physical)
        cores.append(Core(tuple(range(first, first + width))))
        first += width
    return tuple(cores)


def parse_cpus(text: str) -> list[int]:
    """The kernel's list form, as in 0-3,8."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]


def format_cpus(cpus: Sequence[int]) -> str:
    spans: list[list[int]] = []
    for cpu in sorted(cpus):
        if spans and cpu == spans[-1][1] + 1:
            spans[-1][1] = cpu
        else:
            spans.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


if __name__ == "__main__":
    print(json.dumps(asdict(detect())))
