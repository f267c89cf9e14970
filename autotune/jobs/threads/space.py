"""The settings that `threads` tries: a first list from the topology, then more near the leaders."""

import itertools
import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.threads.engines import Engine, WarmEngine
from autotune.jobs.threads.job import Job
from autotune.specs.hardware.topology import Topology
from autotune.specs.settings.threads import BINDINGS, UNTOUCHED, WAIT_POLICIES
from autotune.trials.command import names_in
from autotune.tuning.problem import Settings

EVERY_COUNT_UP_TO = 8
FINEST_STEP = 1.05  # counts closer together than this are not told apart
MAX_SETTINGS = 2000
_POLICIES = ("wait_policy", "bind")


def first_counts(topology: Topology, instances: int = 1) -> list[int]:
    """1, the powers of two, and each count at which the machine changes character."""
    cpus, cores, fast = len(topology.cpus), len(topology.cores), topology.performance_cores
    node = topology.nodes[0]
    marks = {cpus, cores, cores // 2, len(fast), sum(len(core.cpus) for core in fast), len(node)}
    marks |= {len(node) * count for count in range(1, len(topology.nodes))}
    most = topology.usable
    if most < cpus:
        # Throttling punishes more threads than the quota, so just one such count is tried.
        marks = {mark for mark in marks if mark < most}
        marks |= {math.floor(topology.quota or most), most, min(2 * most, cpus)}
    most //= instances
    counts = {mark // instances for mark in marks} | {2**n for n in range(most.bit_length())}
    if most <= EVERY_COUNT_UP_TO:
        counts |= set(range(1, most + 1))
    return sorted((counts | {1}) - {0})


def counts_around(leader: int, tried: Collection[int], most: int) -> list[int]:
    """One count in each gap beside the leader, up to `most`.

    Work divides evenly among round counts: an EPYC 7773X gives 1.9, 3.6 and 2.1 tokens/s at 63, 64
    and 65 threads. So each is the count near the middle of its gap that has most factors of two.
    """
    below = max((count for count in tried if count < leader), default=leader)
    above = min((count for count in tried if leader < count <= most), default=leader)
    found = []
    for low, high in ((below, leader), (leader, above)):
        quarter = (high - low) // 4
        inside = range(low + max(quarter, 1), high - max(quarter, 1) + 1)
        if inside and high / low > FINEST_STEP**2:
            found.append(max(inside, key=lambda n: (n & -n, -abs(2 * n - low - high))))
    return found


@dataclass(frozen=True)
class ThreadSpace:
    job: Job
    engine: Engine
    topology: Topology

    @cached_property
    def others(self) -> dict[str, list[Any]]:
        """The first values of every setting but `threads`. Those not in play are left out."""
        job, untouched = self.job, [UNTOUCHED] if self.engine.uses_openmp else []
        listed: dict[str, Sequence[Any]] = {
            **self.engine.variants,
            "batch": job.batch,
            "instances": () if job.instances == (1,) else job.instances,
            "workers": (job.workers or self._worker_counts) if self.engine.has_workers else (),
            "wait_policy": job.wait_policy or untouched,
            "bind": job.bind or untouched,
        }
        return {name: list(values) for name, values in listed.items() if values}

    @property
    def _worker_counts(self) -> list[int]:
        return [count for count in first_counts(self.topology) if count <= self.topology.usable]

    def _thread_counts(self, rest: Settings) -> Sequence[int]:
        """Workers and threads together keep within the CPUs, unless the user listed both."""
        counts = self.job.threads or first_counts(self.topology, processes(rest))
        if rest.get("workers", 1) == 1 or (self.job.workers and self.job.threads):
            return counts
        fitting = [count for count in counts if count * processes(rest) <= self.topology.usable]
        return fitting or ([1] if self.job.workers else [])

    @cached_property
    def entrants(self) -> list[Settings]:
        if "cores" in self.job.bind and not self.topology.can_pin:
            raise InvalidInput("This system cannot keep a program to some cores: drop bind cores.")
        entrants: list[Settings] = []
        for values in itertools.product(*self.others.values()):
            rest = dict(zip(self.others, values, strict=True))
            counts = self._thread_counts(rest)
            entrants += (
                {"threads": n} | rest for n in ([1] if self.engine.is_serial(rest) else counts)
            )
            if len(entrants) > MAX_SETTINGS:
                raise InvalidInput(f"That is over {MAX_SETTINGS:,} settings. List fewer values.")
        return entrants

    @cached_property
    def default(self) -> Settings:
        """Nothing set. A program that must be told a count gets the usual guess: every CPU."""
        threaded = (s for s in self.entrants if not self.engine.is_serial(s))
        first = next(threaded, self.entrants[0])
        untouched: Settings = {name: UNTOUCHED for name in _POLICIES if name in first}
        told = names_in(self.job.command)
        if "workers" in first:
            untouched["workers"] = self.topology.usable if "workers" in told else None
        threads = self.topology.usable // (untouched.get("workers") or 1)
        return first | untouched | {"threads": None if self.engine.has_default else threads}

    @cached_property
    def default_count(self) -> int:
        """What the default most likely runs: torch takes the cores, and most programs the CPUs."""
        inherited = (os.environ.get(name, "") for name in self.engine.variables)
        told = next((int(text) for text in inherited if text.isdecimal() and int(text)), None)
        cores = len(self.topology.cores) if isinstance(self.engine, WarmEngine) else math.inf
        return told or int(min(cores, self.topology.usable))

    @property
    def default_may_win(self) -> bool:
        """Not if the user has narrowed a setting to other values."""
        policies = (getattr(self.job, name) for name in _POLICIES)
        narrowed = (
            self.job.threads
            or self.job.workers
            or any(listed and UNTOUCHED not in listed for listed in policies)
        )
        return not narrowed or self.default in self.entrants

    @cached_property
    def dimensions(self) -> dict[str, Sequence[Any]]:
        counts = (settings["threads"] for settings in self.entrants)
        most = max(self.topology.usable, self.default_count, *counts)
        workers = sorted({*self.others.get("workers", ()), self.topology.usable})
        every: dict[str, Any] = {"wait_policy": WAIT_POLICIES, "bind": BINDINGS, "workers": workers}
        return {"threads": [1, most]} | {k: every.get(k, v) for k, v in self.others.items()}

    def place(self, settings: Settings) -> list[float]:
        """Sorts settings into curves over threads, each with the default at its end."""
        places = {k: [*self.dimensions[k], None].index(settings[k]) for k in self.others}
        policies = [places.pop(name, 0) for name in _POLICIES]
        return [*places.values(), settings["threads"] or math.inf, *policies]

    def warm_ups(self) -> list[Settings]:
        """One run of each program, on about half the cores.

        Nothing can cut this run off, and on a busy machine all the cores are the slowest choice.
        """
        half = min(len(self.topology.performance_cores), self.topology.usable) // 2
        programs = dict.fromkeys(settings.get("binary") for settings in self.entrants)
        return [
            min(
                (settings for settings in self.entrants if settings.get("binary") == program),
                key=lambda settings: (cost(settings) > half, abs(cost(settings) - half)),
            )
            for program in programs
        ]

    def refine(self, leader: Settings, tried: Sequence[Settings]) -> list[Settings]:
        """The counts beside the leader's and, once there are none left, its other policies."""
        if self.engine.is_serial(leader):
            return []
        alike = [
            s["threads"]
            for s in tried
            if s["threads"] and s | {"threads": leader["threads"]} == leader
        ]
        most = self.topology.usable // processes(leader)
        counts = [] if self.job.threads else counts_around(leader["threads"], alike, most)
        if counts or cost(leader) == 1 or not self.engine.uses_openmp:
            return [leader | {"threads": count} for count in counts]
        waits = WAIT_POLICIES[1:] if leader["threads"] > 1 and not self.job.wait_policy else ()
        binds = self._bindings(leader) if self.topology.can_pin and not self.job.bind else []
        return [leader | {"wait_policy": w} for w in waits] + [leader | {"bind": b} for b in binds]

    def _bindings(self, leader: Settings) -> list[str]:
        """Those that differ from each other on this machine."""
        if leader.get("instances", 1) > 1:
            return ["cores"]
        spare_cpus = leader["threads"] < len(self.topology.cpus)
        spare_nodes = len(self.topology.nodes) > 1 and leader["threads"] < len(self.topology.cores)
        return list(
            itertools.compress(["close", "cores", "spread"], [True, spare_cpus, spare_nodes])
        )


def processes(settings: Settings) -> int:
    return settings.get("instances", 1) * (settings.get("workers") or 1)


def cost(settings: Settings) -> int:
    """The threads that a setting keeps busy."""
    return (settings["threads"] or 0) * processes(settings)


def must_prove(settings: Settings) -> bool:
    """A policy is one more thing to get wrong, and the default is not the same on every machine."""
    return settings["threads"] is None or any(
        settings.get(p, UNTOUCHED) != UNTOUCHED for p in _POLICIES
    )
