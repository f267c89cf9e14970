"""Lays a trial out over Slurm's nodes: one relay on each, which starts that node's ranks."""

import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from autotune.errors import InvalidInput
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
from autotune.trials.slurm import client
from autotune.trials.slurm.batch import HANDLE_PREFIX, run_job, run_step
from autotune.trials.slurm.client import JobOptions
from autotune.trials.slurm.relay import Task
from autotune.trials.slurm.reports import Reports

_SPREADING_PROGRAMS = ("srun", "mpirun", "mpiexec")  # these reach the other nodes by themselves
_PORTS = range(20000, 29500)  # below both torchrun's default and Linux's ephemeral ports
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script's and the interactive shell's ids lie above


class SlurmLauncher:
    remote = True

    def __init__(self, options: JobOptions) -> None:
        if shutil.which("sbatch") is None:
            raise InvalidInput("--launcher slurm needs sbatch on PATH. Run it on a login node.")
        self._options = options
        self._in_allocation = "SLURM_JOB_ID" in os.environ
        # A step that holds the whole allocation, as `srun --pty bash` does, must share it.
        step = os.environ.get("SLURM_STEP_ID", "")
        self._in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP

    def run_command(
        self,
        command: Command,
        context: TrialContext,
        resources: Resources = ONE_PROCESS,
        on_line: OnLine | None = None,
        only: Sequence[str] = (),
    ) -> Finished:
        command = replace(command, cwd=Path(command.cwd or ".").absolute())
        task = replace(
            _task(context, resources), command=command, only=list(only) if on_line else None
        )
        return self._run(task, context, on_line, None)

    def run_workload(
        self,
        workload: Workload,
        context: TrialContext,
        resources: Resources = ONE_PROCESS,
        on_event: OnEvent | None = None,
    ) -> Finished:
        task = replace(_task(context, resources), workload=workload)
        return self._run(task, context, None, on_event)

    def slots(
        self,
        jobs: int,
        resources: Resources = ONE_PROCESS,
        gpus: Sequence[str] = (),
        cores: Sequence[Sequence[int]] = (),
    ) -> list[Slot]:
        """Slurm gives each its own GPUs and cores, and holds back those that do not fit yet."""
        return [Slot()] * (1 if self._in_step else jobs)

    def cancel(self, handle: str) -> None:
        if handle.startswith(HANDLE_PREFIX):
            with suppress(client.SlurmError):
                client.cancel(handle.removeprefix(HANDLE_PREFIX))

    def close(self) -> None:
        """Each trial has seen its own job out."""

    def _run(
        self, task: Task, context: TrialContext, on_line: OnLine | None, on_event: OnEvent | None
    ) -> Finished:
        resources = task.resources
        held = int(os.environ.get("SLURM_JOB_NUM_NODES", resources.nodes))
        if self._in_allocation and held < resources.nodes:
            detail = f"the trial needs {resources.nodes} nodes, and this allocation has {held}"
            return Finished(ending=Ending.NOT_STARTED, detail=detail)
        context.folder.mkdir(parents=True, exist_ok=True)
        task_file = context.folder.absolute() / "task.json"
        task_file.write_text(task.as_json())
        relay = python_module("autotune.trials.slurm.relay", str(task_file))
        spreads = (
            task.command is not None and Path(task.command.argv[0]).name in _SPREADING_PROGRAMS
        )
        reports = Reports(task, 1 if spreads else resources.nodes, on_line, on_event)
        # --kill-on-bad-exit would hide the real exit code behind a SIGTERM.
        srun = ["srun", *_one_task_on_each(resources), "--cpu-bind=none", "--kill-on-bad-exit=0"]
        srun += ["--export=ALL", "--input=none"]
        if self._in_allocation:
            argv = [*srun, *self._step_options(resources), *relay]
            return run_step(relay if spreads else argv, context, reports)
        argv = relay if spreads else [*srun, "--whole", *relay]
        return run_job(self._job_options(resources, spreads), argv, context, reports)

    def _job_options(self, resources: Resources, spreads: bool) -> list[str]:
        if spreads:
            shape = [f"--nodes={resources.nodes}", f"--ntasks={resources.ranks}"]
            shape.append(f"--ntasks-per-node={resources.local_ranks}")
        else:
            shape = _one_task_on_each(resources)
        hardware = self._hardware(resources, resources.local_ranks if spreads else 1)
        whole = ["--exclusive"] if resources.exclusive else []
        return [*shape, *hardware, *whole, *self._options.flags()]

    def _step_options(self, resources: Resources) -> list[str]:
        # The partition and the account are the allocation's.
        own = replace(self._options, partition=None, account=None).flags()
        hardware = self._hardware(resources, 1)
        if self._in_step or resources.exclusive:
            hardware = [flag for flag in hardware if not flag.startswith("--cpus")]
            return ["--whole", *(["--overlap"] if self._in_step else []), *hardware, *own]
        return ["--exact", *hardware, *own]

    def _hardware(self, resources: Resources, tasks_per_node: int) -> list[str]:
        """Unless the user has asked for CPUs or GPUs in the way that their site wants."""
        flags = []
        if not self._options.sets("--cpus-per-task", "-c", "--cpus-per-gpu"):
            wanted = resources.local_ranks * resources.threads
            cpus = min(wanted, self._cpus_per_node or wanted)
            flags.append(f"--cpus-per-task={max(1, cpus // tasks_per_node)}")
        gpu_flags = ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task")
        if resources.device == "cuda" and not self._options.sets(*gpu_flags):
            flags.append(f"--gpus-per-node={resources.local_ranks}")
        return flags

    @cached_property
    def _cpus_per_node(self) -> int | None:
        """A plan made on a login node may assume more cores than the nodes have."""
        if self._in_allocation:
            counts = os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")  # such as 72(x2),36
            parts = [part.partition("(")[0] for part in counts.split(",")]
            return min((int(part) for part in parts if part.isdecimal()), default=None)
        with suppress(client.SlurmError):
            return client.most_cpus(self._options.partition)
        return None


def _task(context: TrialContext, resources: Resources) -> Task:
    return Task(
        resources=resources,
        folder=str(context.folder.absolute()),
        timeout_seconds=context.timeout_seconds,
        master_port=secrets.choice(_PORTS),
    )


def _one_task_on_each(resources: Resources) -> list[str]:
    return [f"--nodes={resources.nodes}", f"--ntasks={resources.nodes}", "--ntasks-per-node=1"]
