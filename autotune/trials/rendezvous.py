"""Tells a trial's ranks where to meet, in the variables that torchrun and torch itself read."""

import re
import shutil
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.trials.command import Command, Resources

LOOPBACK = "127.0.0.1"
# Stand in a command for what only its node knows. No real argument can hold a NUL.
NODE_PLACEHOLDERS = {name: f"\0{name}\0" for name in ("node_rank", "master_addr", "master_port")}
_LOOPBACK_TORCHRUN = Path(__file__).parents[1] / "workloads" / "ranks_torchrun.py"
_PYTHON = re.compile(r"(\S*/)?python[\d.]*")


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
