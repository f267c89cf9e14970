"""Trials on this machine."""

import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from autotune.trials.command import (
    ONE_PROCESS,
    Command,
    Ending,
    Finished,
    OnEvent,
    OnLine,
    Resources,
    Workload,
)
from autotune.trials.context import Slot, TrialContext
from autotune.trials.device_locks import lock_devices
from autotune.trials.process import run_command
from autotune.trials.ranks import LOOPBACK, RankParent, Rendezvous, free_port


class LocalLauncher:
    """Keeps a warm parent, with torch imported, for each slot; ranks are forked from it."""

    remote = False

    def __init__(self) -> None:
        self._idle: dict[object, list[RankParent]] = {}
        self._lock = threading.Lock()

    def run_command(
        self,
        command: Command,
        context: TrialContext,
        resources: Resources = ONE_PROCESS,
        on_line: OnLine | None = None,
        only: Sequence[str] = (),
    ) -> Finished:
        if command.distributed:
            # With several nodes, the user's own launcher reaches the others from here.
            address = LOOPBACK if resources.nodes == 1 else socket.gethostname()
            meeting = Rendezvous(master_addr=address, master_port=free_port())
            command = meeting.given_to(command, resources)
        context, resources = _with_enough_cpus(context, resources)
        # What a command does with the CPU is not known: it may only wait for another machine.
        contends = resources.device == "cuda" or resources.exclusive
        with lock_devices(context, resources) if contends else nullcontext():
            return run_command(command, context, on_line, only)

    def run_workload(
        self,
        workload: Workload,
        context: TrialContext,
        resources: Resources = ONE_PROCESS,
        on_event: OnEvent | None = None,
    ) -> Finished:
        if sys.platform != "linux":
            return Finished(ending=Ending.NOT_STARTED, detail="trials with ranks need Linux")
        if resources.nodes > 1:
            detail = f"this trial needs {resources.nodes} nodes; add --launcher slurm"
            return Finished(ending=Ending.NOT_STARTED, detail=detail)
        context, resources = _with_enough_cpus(context, resources)
        # A library reads its variables as it loads, so a parent serves just one environment.
        kind = (context.slot, resources.device, *sorted(workload.env.items()))
        with self._lock:
            idle = self._idle.setdefault(kind, [])
            parent = idle.pop() if idle else RankParent(workload.env)
        try:
            with lock_devices(context, resources):
                return parent.run(workload, context, resources, on_event)
        finally:
            with self._lock:
                idle.append(parent)

    def slots(
        self,
        jobs: int,
        resources: Resources = ONE_PROCESS,
        gpus: Sequence[str] = (),
        cores: Sequence[Sequence[int]] = (),
    ) -> list[Slot]:
        count = min(jobs, len(cores) // (resources.ranks * resources.threads))
        if resources.device == "cuda":
            count = min(count, len(gpus) // resources.ranks)
        if count <= 1 or resources.exclusive or sys.platform == "darwin":  # macOS cannot bind
            count = 1
        share = len(cores) // count
        slots = []
        for index in range(count):
            own_gpus = tuple(gpus[index * resources.ranks :][: resources.ranks])
            own_cpus = tuple(cpu for core in cores[index * share :][:share] for cpu in core)
            slots.append(
                Slot(
                    gpus=own_gpus if resources.device == "cuda" and gpus else None,
                    cpus=own_cpus if count > 1 else None,
                )
            )
        return slots

    def cancel(self, handle: str) -> None:
        """Nothing local outlives its tuner."""

    def close(self) -> None:
        with self._lock:
            parents = [parent for idle in self._idle.values() for parent in idle]
        for parent in parents:
            parent.close()


def _with_enough_cpus(
    context: TrialContext, resources: Resources
) -> tuple[TrialContext, Resources]:
    """A trial with more threads than its slot has CPUs waits for the whole machine."""
    cpus = context.slot.cpus
    if cpus and (resources.exclusive or resources.local_ranks * resources.threads > len(cpus)):
        whole = replace(context, slot=replace(context.slot, cpus=None))
        return whole, replace(resources, exclusive=True)
    return context, resources
