"""Where trials run: on this machine, or through Slurm."""

from collections.abc import Sequence
from typing import Protocol

from autotune.errors import InvalidInput
from autotune.trials.command import (
    ONE_PROCESS,
    Command,
    Finished,
    OnEvent,
    OnLine,
    Resources,
    Workload,
)
from autotune.trials.context import Slot, TrialContext


class Launcher(Protocol):
    remote: bool  # trials run on other machines, so this one's hardware says nothing

    def run_command(
        self,
        command: Command,
        context: TrialContext,
        resources: Resources = ONE_PROCESS,
        on_line: OnLine | None = None,
        only: Sequence[str] = (),
    ) -> Finished:
        """As `process.run_command`, once on each node. Time in a queue is not counted."""

    def run_workload(
        self,
        workload: Workload,
        context: TrialContext,
        resources: Resources = ONE_PROCESS,
        on_event: OnEvent | None = None,
    ) -> Finished:
        """Runs the workload on every rank, and hands `on_event` what they emit."""

    def slots(
        self,
        jobs: int,
        resources: Resources = ONE_PROCESS,
        gpus: Sequence[str] = (),
        cores: Sequence[Sequence[int]] = (),
    ) -> list[Slot]:
        """Up to `jobs` places for trials that run at once without disturbing each other.

        `gpus` are this machine's usable GPUs, and `cores` the CPUs of each of its physical cores.
        """

    def cancel(self, handle: str) -> None:
        """Ends what a dead tuner's trial left running."""

    def close(self) -> None: ...


def launcher_for(
    name: str = "local",
    partition: str | None = None,
    account: str | None = None,
    time_limit: str | int | None = None,
    slurm_options: str | Sequence[str] | None = None,
) -> Launcher:
    if name == "slurm":
        from autotune.trials.slurm.client import job_options
        from autotune.trials.slurm.launcher import SlurmLauncher

        return SlurmLauncher(job_options(partition, account, time_limit, slurm_options))
    for_slurm = {
        "partition": partition,
        "account": account,
        "time-limit": time_limit,
        "slurm-options": slurm_options,
    }
    for flag, value in for_slurm.items():
        if value:
            raise InvalidInput(
                f"--{flag} is for Slurm jobs. Add --launcher slurm, or leave it out."
            )
    from autotune.trials.local import LocalLauncher

    return LocalLauncher()
