"""Trials on this machine."""

import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autotune.trials.command import (
    ONE_PROCESS,
    Command,
    Ending,
    Finished,
    OnEvent,
    OnLine,
    Resources,
    Workload,
    python_module,
)
from autotune.trials.context import Slot, TrialContext
from autotune.trials.plan import RANK_HARNESS, RankPlan
from autotune.trials.process import run_command
from autotune.trials.worker import Worker

_IMPORT_SECONDS = 600.0  # torch and DeepSpeed can take minutes from a cold network file system


class LocalLauncher:
    """Keeps a warm parent, with torch imported, for each slot; ranks are forked from it."""

    remote = False

    def __init__(self) -> None:
        self._idle: dict[object, list[Worker]] = {}
        self._lock = threading.Lock()

    def run_command(
        self,
        command: Command,
        context: TrialContext,
        resources: Resources = ONE_PROCESS,
        on_line: OnLine | None = None,
        only: Sequence[str] = (),
    ) -> Finished:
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
        # A library reads its variables as it loads, so a parent serves just one environment.
        kind = (context.slot, resources.device, *sorted(workload.env.items()))
        with self._lock:
            idle = self._idle.setdefault(kind, [])
            parent = idle.pop() if idle else _warm_parent(workload)
        try:
            with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
                plan = RankPlan.of(workload, resources, store=str(Path(folder, "store")))
                # The imports are no fault of the first layout, so they have their own time-out.
                patient = replace(context, timeout_seconds=_IMPORT_SECONDS)
                loaded = parent.request({"preload": plan.as_json()}, patient)
                if not loaded.ok:
                    return loaded
                return parent.request({"run": plan.as_json()}, context, on_event)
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


def _warm_parent(workload: Workload) -> Worker:
    return Worker(Command(python_module(RANK_HARNESS), env=workload.env), cancellable=True)
