"""What a target gives back, and the parts that the targets' launch lines share."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from autotune.errors import InvalidInput
from autotune.specs.inputs.shell import Variable, shell_line
from autotune.specs.settings.training import Job, Layout

HERE = "."  # as a value in `env`: the folder that holds the files
MASTER_ADDR = Variable("$MASTER_ADDR")
NODE_RANK = Variable("$NODE_RANK")

SCRIPT = "train.py"


class ByHand(str):
    """A note on starting the line on several nodes or GPUs, which a batch script does itself."""


@dataclass(frozen=True, kw_only=True)
class Export:
    content: dict[str, Any] | list[Any] | str  # what the framework takes, as Python values
    files: dict[str, str] = field(default_factory=dict)  # name -> text
    argv: list[str] = field(default_factory=list)  # names each file by its bare name
    env: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what the user must still do or know

    def at(self, folder: str | Path) -> Self:
        """The same export, with a launch line that finds its files in `folder`."""
        argv = [str(Path(folder, word)) if word in self.files else word for word in self.argv]
        env = {name: str(folder) if value == HERE else value for name, value in self.env.items()}
        return replace(self, argv=argv, env=env)


class Refusal(InvalidInput):
    """A target cannot express a config."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy  # where another layout would not help


def refuse(*checks: tuple[object, str], remedy: str | None = None) -> None:
    """Raises the reason of the first (condition, reason) whose condition holds."""
    for condition, reason in checks:
        if condition:
            raise Refusal(reason, remedy)


def launch_line(export: Export, *, windows: bool = os.name == "nt") -> str:
    """One line to paste into a POSIX shell, or into PowerShell on Windows."""
    return shell_line(export.argv, export.env, windows=windows)


def flags(options: Mapping[str, Any]) -> list[str]:
    """`--name value` for each option. True gives the bare flag; False and None give nothing."""
    words: list[str] = []
    for name, value in options.items():
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"


def present(notes: Iterable[str | bool | int | None]) -> tuple[str, ...]:
    """The notes among `condition and "note"` expressions."""
    return tuple(note for note in notes if isinstance(note, str) and note)


def torchrun(job: Job) -> list[str]:
    """The same words on every node: the nodes find their ranks at the rendezvous."""
    if job.cluster.nodes == 1:
        return ["torchrun", *flags({"nproc-per-node": job.cluster.gpus})]
    options = {
        "nnodes": job.cluster.nodes,
        "nproc-per-node": ranks_per_node(job),
        "rdzv-backend": "c10d",
    }
    return ["torchrun", *flags(options), "--rdzv-endpoint", MASTER_ADDR]


def ranks_per_node(job: Job) -> int:
    gpus, nodes = job.cluster.gpus, job.cluster.nodes
    refuse((gpus % nodes, f"{gpus} GPUs do not split evenly over {nodes} nodes"))
    return gpus // nodes


def flags_after(script: str, export: Export) -> list[str]:
    return export.argv[export.argv.index(script) + 1 :]


def thread_variables(layout: Layout) -> dict[str, str]:
    # Left unset, torchrun gives each rank one thread, and an offloaded optimizer runs on that one.
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(layout.threads))


def launch_notes(job: Job, script: str | None = SCRIPT) -> tuple[str, ...]:
    return present(
        [
            script and f"{script} stands for your training script.",
            job.cluster.nodes > 1
            and ByHand(
                f"Run the line on each of the {job.cluster.nodes} nodes, with MASTER_ADDR set to "
                "the first one's host name."
            ),
        ]
    )
