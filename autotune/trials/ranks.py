"""The tuner's side of the rank harness, `autotune.workloads.ranks`, and where the ranks meet."""

import re
import shutil
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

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

LOOPBACK = "127.0.0.1"
# Stand in a command for what only its node knows. No real argument can hold a NUL.
NODE_PLACEHOLDERS = {name: f"\0{name}\0" for name in ("node_rank", "master_addr", "master_port")}
_LOOPBACK_TORCHRUN = Path(__file__).parents[1] / "workloads" / "ranks_torchrun.py"
_PYTHON = re.compile(r"(\S*/)?python[\d.]*")

IMPORT_SECONDS = 600.0  # torch and DeepSpeed can take minutes from a cold network file system
# All that gloo says before it aborts, when there is no memory for one of a group's threads.
_NO_THREAD = "terminate called without an active exception"


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    node_rank: int = 0
    master_addr: str = LOOPBACK
    master_port: int

    def variables(self, resources: Resources) -> dict[str, str | None]:
        for_ranks = {name.upper(): str(getattr(self, name)) for name in NODE_PLACEHOLDERS}
        own_ranks = min(
            resources.local_ranks, resources.ranks - self.node_rank * resources.local_ranks
        )
        # torchrun takes the default of each flag from PET_<FLAG>.
        for_torchrun = for_ranks | {
            "NNODES": str(resources.nodes),
            "NPROC_PER_NODE": str(own_ranks),
        }
        variables = for_ranks | {f"PET_{name}": value for name, value in for_torchrun.items()}
        if self.master_addr == LOOPBACK:
            variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        return {**variables, "RANK": None, "LOCAL_RANK": None, "WORLD_SIZE": None}

    def given_to(self, command: Command, resources: Resources) -> Command:
        argv = list(command.argv)
        for name, token in NODE_PLACEHOLDERS.items():
            argv = [argument.replace(token, str(getattr(self, name))) for argument in argv]
        if resources.nodes == 1:
            argv = _with_torchrun_on_loopback(argv)
        return replace(command, argv=argv, env={**self.variables(resources), **command.env})


def _with_torchrun_on_loopback(argv: list[str]) -> list[str]:
    """The same torchrun, in the same Python. One that a script of the user's starts is not seen."""
    if argv[1:3] == ["-m", "torch.distributed.run"]:
        return [argv[0], str(_LOOPBACK_TORCHRUN), *argv[3:]]
    if Path(argv[0]).name == "torchrun" and (script := shutil.which(argv[0])):
        with open(script, errors="replace") as file:
            interpreter = file.readline(4096).removeprefix("#!").strip()
        if _PYTHON.fullmatch(interpreter):
            return [interpreter, str(_LOOPBACK_TORCHRUN), *argv[1:]]
    return argv


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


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
