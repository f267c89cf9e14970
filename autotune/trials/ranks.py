"""The tuner's side of the rank harness, `autotune.workloads.ranks`."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from autotune.trials.command import (
    Command,
    Ending,
    Finished,
    OnEvent,
    Resources,
    Workload,
    python_module,
)
from autotune.trials.context import TrialContext
from autotune.trials.plan import RankPlan
from autotune.trials.worker import Worker

IMPORT_SECONDS = 600.0  # torch and DeepSpeed can take minutes from a cold network file system
# All that gloo says before it aborts, when there is no memory for one of a group's threads.
_NO_THREAD = "terminate called without an active exception"


class RankParent:
    """The process that starts one node's ranks. It stays warm from one workload to the next."""

    def __init__(self, env: Mapping[str, str | None], log_name: str = Command.log_name) -> None:
        argv = python_module("autotune.workloads.ranks")
        self._worker = Worker(Command(argv, env=env, log_name=log_name), cancellable=True)

    def run(
        self,
        workload: Workload,
        context: TrialContext,
        resources: Resources,
        on_event: OnEvent | None,
    ) -> Finished:
        plan = RankPlan(
            module=workload.module,
            spec=workload.spec,
            ranks=resources.ranks,
            ranks_per_node=resources.local_ranks,
            device=resources.device,
            threads=resources.threads,
            memory_limit_gib=workload.memory_limit_gib,
        )
        # The imports are no fault of the first layout, so they have their own time-out.
        patient = replace(context, timeout_seconds=IMPORT_SECONDS)
        loaded = self._worker.request({"preload": asdict(plan)}, patient)
        if not loaded.ok:
            return loaded
        finished = self._worker.request({"run": asdict(plan)}, context, on_event)
        limit_gib = workload.memory_limit_gib if resources.device == "cpu" else None
        if limit_gib and finished.ending is Ending.EXITED and _NO_THREAD in finished.output:
            detail = f"a thread could not start within the limit of {limit_gib:g} GiB"
            return replace(finished, ending=Ending.OUT_OF_MEMORY, detail=detail)
        return finished

    def close(self) -> None:
        self._worker.close()
