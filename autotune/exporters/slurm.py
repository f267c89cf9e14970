"""The batch script for the real run, around the launch line of the config's own target."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.exporters.base import HERE, Export, present
from autotune.exporters.engines.deployment import Deployment, each_server
from autotune.exporters.launch import ranks_per_node
from autotune.exporters.run import TrainingRun
from autotune.exporters.targets import export_for
from autotune.inputs.shell import Variable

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
_SRUN = "srun --whole --cpu-bind=none --kill-on-bad-exit=1"
# What the script does by itself, or sbatch does for it.
_DONE_FOR_THE_USER = re.compile(r"Run (the line|it) on|Start it as|That starts one|Do the same on")


@dataclass(frozen=True, kw_only=True)
class _Job:
    nodes: int
    ranks_per_node: int
    model_gib: float  # the RAM that the model takes on a node, at its peak
    lines: list[str]
    tasks_per_node: int = 1
    copies: int = 1


def export(config: Mapping[str, Any]) -> Export:
    inner = export_for(config)
    job = _serving(config, inner) if "engine" in config else _training(config, inner)
    site_flags = _site_flags(config)
    header = [f"#SBATCH {flag}" for flag in (*_requests(config, job, site_flags), *site_flags)]
    set_up = [
        *([_FIND_FILES, "export FILES"] if any("$FILES" in line for line in job.lines) else []),
        *([_FIND_MASTER] if job.nodes > 1 else []),
    ]
    script = "\n".join(["#!/bin/bash", *header, "set -eu", "", *set_up, *job.lines, ""])
    notes = [
        *(note for note in inner.notes if not _DONE_FOR_THE_USER.match(note)),
        "Give sbatch a --time" + ("." if site_flags else ", and your --partition and --account."),
        job.copies > 1 and f"It is a job array: each of its {job.copies} jobs serves on its own.",
    ]
    return Export(
        content=script,
        files={FILE: script} | inner.files,
        argv=["sbatch", FILE],
        notes=present(notes),
    )


def _training(config: Mapping[str, Any], inner: Export) -> _Job:
    run = TrainingRun.of(config)
    lines = [f"export {setting}" for setting in _settings(inner)]
    evidence = config.get("evidence") or {}
    predicted = evidence.get("predicted") or evidence.get("figures") or config
    ranks = ranks_per_node(run)
    # Each rank reads its weights into RAM, in fp32 at worst. ZeRO-3 reads them once on a node.
    copies = (1 if run.zero == 3 else ranks) / (run.tp * run.pp)
    loading_gib = 4 * run.shape.parameters * copies / 2**30
    return _Job(
        nodes=run.nodes,
        ranks_per_node=ranks,
        model_gib=max(loading_gib, predicted.get("host_memory_gib") or 0),
        lines=[*lines, f"{_SRUN} {_words(inner)}"],
    )


def _serving(config: Mapping[str, Any], inner: Export) -> _Job:
    plan = Deployment.of(config, config["engine"])
    gpus, nodes = plan.layout.replica_gpus, plan.replica_nodes
    per_node = -(-gpus // nodes) * plan.replicas_on_a_node
    line = " ".join([*_settings(inner), _words(inner)])
    memory = plan.memory
    # Weights on their way to a GPU pass through RAM. CPU ranks also keep their KV cache there.
    cached = plan.layout.max_batch * memory.sequence_gib
    rank_gib = memory.fixed_gib + cached if plan.job.on_cpu else memory.weights_gib
    tasks_per_node = 1
    if nodes == 1:
        servers = [
            " ".join([*_settings(each), _words(each)]) for each in each_server(inner, config)
        ]
        lines = servers if len(servers) == 1 else [*(f"{each} &" for each in servers), "wait -n"]
    elif config["engine"] == "trtllm":
        tasks_per_node = per_node
        lines = [f"{_SRUN} --ntasks={gpus} --mpi=pmix env {line}"]
    else:
        if config["engine"] == "vllm":
            line += ' $([ "$NODE_RANK" = 0 ] || echo --headless)'
        lines = ["serve() {", "    NODE_RANK=$SLURM_NODEID", f"    {line}", "}"]
        lines.append(f'{_SRUN} bash -c "$(declare -f serve); serve"')
    return _Job(
        nodes=nodes,
        ranks_per_node=per_node,
        model_gib=per_node * rank_gib,
        lines=lines,
        tasks_per_node=tasks_per_node,
        copies=-(-plan.layout.replicas // plan.replicas_on_a_node),
    )


def _requests(config: Mapping[str, Any], job: _Job, site_flags: list[str]) -> list[str]:
    name = re.sub(r"[^\w.]+", "-", str(config.get("model") or "autotune")).strip("-.")[-40:]
    flags = [f"--job-name={name}", "--output=%x-%j.out", f"--nodes={job.nodes}"]
    flags.append(f"--ntasks-per-node={job.tasks_per_node}")
    on_gpus = config.get("device", "cuda") == "cuda"
    if on_gpus and not any(flag.startswith(_GPU_FLAGS) for flag in site_flags):
        flags.append(f"--gpus-per-node={job.ranks_per_node}")
    if on_gpus and job.ranks_per_node >= config.get("gpus_per_node", 8):
        flags.append("--exclusive")
        memory = "0"  # all of the node's
    else:
        per_rank = max(config.get("threads") or 1, _LOADER_CPUS if on_gpus else 1)
        flags.append(f"--cpus-per-task={per_rank * job.ranks_per_node // job.tasks_per_node}")
        memory = f"{_memory_mib(config, job)}M"
    # Slurm takes only one of --mem, --mem-per-cpu and --mem-per-gpu.
    if not any(re.match(r"'?--mem(-per-[cg]pu)?\b(?!-)", flag) for flag in site_flags):
        flags.append(f"--mem={memory}")
    return flags + ([f"--array=1-{job.copies}"] if job.copies > 1 else [])


def _memory_mib(config: Mapping[str, Any], job: _Job) -> int:
    """Unasked, a job on a shared node gets the site's default, often a gigabyte or two a core."""
    processes_gib = job.ranks_per_node * _PROCESS_GIB[config.get("device", "cuda")]
    wanted_gib = _MEMORY_MARGIN * job.model_gib + processes_gib
    node_gib = config.get("node_memory_gib") or math.inf
    return math.ceil(1024 * min(wanted_gib, _USABLE_MEMORY * node_gib))


def _site_flags(config: Mapping[str, Any]) -> list[str]:
    """The options with which the study's trials were submitted, one to a line."""
    flags: list[str] = []
    for word in config.get("evidence", {}).get("slurm_options", ()):
        quoted = shlex.quote(" ".join(word.split()))  # a line break would end the comment
        if word.startswith("-") or not flags:
            flags.append(quoted)
        else:
            flags[-1] += f" {quoted}"
    return flags


def _settings(export: Export) -> list[str]:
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


def _words(export: Export) -> str:
    """The launch line, with each flag on a line of its own."""
    words = []
    for word in export.argv:
        if word in export.files:
            words.append(f'"$FILES"/{shlex.quote(word)}')
        elif isinstance(word, Variable):
            words.append(f'"{word}"')
        else:
            words.append(("\\\n    " if word.startswith("--") else "") + shlex.quote(word))
    return " ".join(words)
