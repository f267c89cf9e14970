"""The batch script for the real run, around the launch line of another export."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.frameworks.export import HERE, NODE_RANK, ByHand, Export, present
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.shell import Variable
from autotune.specs.settings.job import BaseJob

FILE = "job.sbatch"
_LOADER_CPUS = 4  # for each GPU, on a node that is shared: data loading needs some too
# RAM for each rank's Python, libraries, CUDA context and data loaders, by device.
_PROCESS_GIB = {"cuda": 16.0, "cpu": 1.5}
_MEMORY_MARGIN = 1.25
_USABLE_MEMORY = 0.9  # of a node's RAM: Slurm keeps some back for the system
_GPU_FLAGS = ("--gres", "--gpus", "-G")
# Slurm runs a copy of the script, so $0 does not lead back to its folder.
_FIND_FILES = """\
FILES=$(dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | head -n 1)")"""
_FIND_MASTER = """\
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
export MASTER_ADDR"""
SRUN = "srun --whole --cpu-bind=none --kill-on-bad-exit=1"


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """What a run asks Slurm for, and what it then does."""

    nodes: int
    ranks_per_node: int
    model_gib: float  # the RAM that the model takes on a node, at its peak
    lines: list[str]  # of bash, made from `SRUN`, `assignments` and `command_words`
    threads: int = 1  # for each rank
    tasks_per_node: int = 1
    copies: int = 1  # more than one makes a job array


def batch_script(
    inner: Export, job: BaseJob, run: Allocation, slurm_options: Sequence[str] = ()
) -> Export:
    """`slurm_options` are the words with which the study's trials were submitted."""
    site_flags = _site_flags(slurm_options)
    header = [f"#SBATCH {flag}" for flag in (*_requests(job, run, site_flags), *site_flags)]
    set_up = [
        *([_FIND_FILES, "export FILES"] if any("$FILES" in line for line in run.lines) else []),
        *([_FIND_MASTER] if run.nodes > 1 else []),
    ]
    script = "\n".join(["#!/bin/bash", *header, "set -eu", "", *set_up, *run.lines, ""])
    notes = [
        *(note for note in inner.notes if not isinstance(note, ByHand)),
        "Give sbatch a --time" + ("." if site_flags else ", and your --partition and --account."),
        run.copies > 1 and f"It is a job array: each of its {run.copies} jobs serves on its own.",
    ]
    return Export(
        content=script,
        files={FILE: script} | inner.files,
        argv=["sbatch", FILE],
        notes=present(notes),
    )


def _requests(job: BaseJob, run: Allocation, site_flags: list[str]) -> list[str]:
    name = re.sub(r"[^\w.]+", "-", job.model.name or "autotune").strip("-.")[-40:]
    flags = [f"--job-name={name}", "--output=%x-%j.out", f"--nodes={run.nodes}"]
    flags.append(f"--ntasks-per-node={run.tasks_per_node}")
    on_gpus = not job.on_cpu
    if on_gpus and not any(flag.startswith(_GPU_FLAGS) for flag in site_flags):
        flags.append(f"--gpus-per-node={run.ranks_per_node}")
    if on_gpus and run.ranks_per_node >= job.cluster.gpus_per_node:
        flags.append("--exclusive")
        memory = "0"  # all of the node's
    else:
        per_rank = max(run.threads, _LOADER_CPUS if on_gpus else 1)
        flags.append(f"--cpus-per-task={per_rank * run.ranks_per_node // run.tasks_per_node}")
        memory = f"{_memory_mib(job.cluster, run)}M"
    # Slurm takes only one of --mem, --mem-per-cpu and --mem-per-gpu.
    if not any(re.match(r"'?--mem(-per-[cg]pu)?\b(?!-)", flag) for flag in site_flags):
        flags.append(f"--mem={memory}")
    return flags + ([f"--array=1-{run.copies}"] if run.copies > 1 else [])


def _memory_mib(cluster: Cluster, run: Allocation) -> int:
    """Unasked, a job on a shared node gets the site's default, often a gigabyte or two a core."""
    processes_gib = run.ranks_per_node * _PROCESS_GIB[cluster.device]
    wanted_gib = _MEMORY_MARGIN * run.model_gib + processes_gib
    return math.ceil(1024 * min(wanted_gib, _USABLE_MEMORY * cluster.node_memory_gib))


def _site_flags(words: Sequence[str]) -> list[str]:
    """Returns each option together with its value."""
    flags: list[str] = []
    for word in words:
        quoted = shlex.quote(" ".join(word.split()))  # a line break would end the comment
        if word.startswith("-") or not flags:
            flags.append(quoted)
        else:
            flags[-1] += f" {quoted}"
    return flags


def assignments(export: Export) -> list[str]:
    """Returns `NAME=value` for each of its variables."""
    settings = []
    for name, value in export.env.items():
        if value == HERE:
            settings.append(f'{name}="$FILES${{{name}:+:${name}}}"')
        elif name == "CUDA_VISIBLE_DEVICES":  # counted among the GPUs that Slurm has given
            fields = ",".join(str(int(index) + 1) for index in value.split(","))
            settings.append(f'{name}=$(cut -d, -f{fields} <<<"${name}")')
        else:
            settings.append(f"{name}={shlex.quote(value)}")
    return settings


def on_each_node(line: str) -> list[str]:
    """Returns the lines that run a command on every node, with NODE_RANK set there."""
    if NODE_RANK not in line:
        return [f"{SRUN} {line}"]
    function = ["start() {", "    NODE_RANK=$SLURM_NODEID", f"    {line}", "}"]
    return [*function, f'{SRUN} bash -c "$(declare -f start); start"']


def command_words(export: Export) -> str:
    """Returns the launch line, with each flag on a line of its own."""
    words = []
    for word in export.argv:
        if word in export.files:
            words.append(f'"$FILES"/{shlex.quote(word)}')
        elif isinstance(word, Variable):
            words.append(f'"{word}"')
        else:
            words.append(("\\\n    " if word.startswith("--") else "") + shlex.quote(word))
    return " ".join(words)
