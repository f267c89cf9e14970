"""How many GPUs a job starts on: torchrun, DeepSpeed's launcher, MPI, Slurm and the environment.

Sources: torch 2.13, distributed/run.py; DeepSpeed 0.20.3, launcher/runner.py; Slurm's sbatch page.
"""

import re
from contextlib import suppress
from itertools import count as numbers
from itertools import islice
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.user_files.keys import (
    Config,
    Key,
    Raws,
    Tool,
    count,
    positive,
    word,
    words,
)
from autotune.frameworks.user_files.sections import Raw, Value
from autotune.specs.hardware.catalogue import find_gpu


def _ranks(raw: Raw) -> int | None:
    return None if word(raw) in ("gpu", "cpu", "xpu") else positive(raw)


def _last_number(raw: Raw) -> int | None:
    """Of 8, of a range such as 2:4 or 2-4, or of Slurm's gpu:h100:8."""
    return positive(re.split("[-:]", word(raw))[-1])


def _counted(names: str, setting: str, written: str = "", **more: Any) -> Key:
    def write(config: Config, raws: Raws) -> str:
        kind = re.match(r"(?:[A-Za-z][\w-]*:)*", word(raws.get(key.name_in(raws) or "", "")))
        return f"{kind[0] if kind else ''}{config[written or setting]}"

    key = Key(names, setting, _last_number, write, **more)
    return key


def _gpu(name: str) -> str | None:
    """A site names its GPUs as it likes, such as v100-32g."""
    with suppress(InvalidInput):
        return find_gpu(re.sub(r"(?<=\d)g$", "gb", name)).gpu.name if name else None
    return None


def _tasks(names: str, setting: str, per_rank: str, otherwise: str = "") -> Key:
    """Slurm starts either a task for each rank, or a launcher on each node."""

    def write(config: Config, raws: Raws) -> Value:
        if config["started_by"] == "slurm":
            return int(config[per_rank])
        return config["nodes"] if otherwise and config["nodes"] > 1 else raws.get(names)

    return Key(names, setting, positive, write, adds=False, serves="gpus")


def _task_gpus(config: Config, raws: Raws) -> Value:
    old = word(raws.get("gpus_per_task", ""))
    is_a_rank = config["started_by"] == "slurm"
    return old if is_a_rank else re.sub(r"\d+$", str(config["ranks_per_node"]), old)


def _included(raw: Raw) -> int | None:
    """Of host-1:0,1@host-2:0,1. A host without a list gives all its GPUs."""
    hosts = [host.partition(":")[2] for host in word(raw).split("@")]
    return sum(len(words(host)) for host in hosts) if all(hosts) else None


def _listed(raw: Raw) -> int | None:
    return None if word(raw) in ("all", "-1") else len(words(raw)) or None


def _device_list(names: str, setting: str, read: Any) -> Key:
    """A list that has to grow takes the lowest numbers that it lacks."""

    def write(config: Config, raws: Raws) -> Value:
        old = word(raws.get(key.name_in(raws) or "", ""))
        hosts, size = [each.rpartition(":") for each in old.split("@")], config["ranks_per_node"]
        if not all(re.fullmatch(r"[\d, ]+", listed) for _, _, listed in hosts):
            return old

        def resized(listed: list[str]) -> str:
            free = (str(number) for number in numbers() if str(number) not in listed)
            chosen = [*listed, *islice(free, max(0, size - len(listed)))][:size]
            return ",".join(sorted(chosen, key=int))

        return "@".join(host + colon + resized(words(listed)) for host, colon, listed in hosts)

    key = Key(names, setting, read, write, adds=False, serves="gpus")
    return key


def devices(names: str) -> Key:
    return _device_list(names, "visible_gpus", _listed)


SLURM = Tool(
    title="Slurm",
    kind=None,
    separator="-",
    keys=(
        _counted("nodes", "nodes", adds=False),
        _counted("gpus_per_node gres", "node_gpus", "ranks_per_node", adds=False, serves="gpus"),
        _counted("gpus", "job_gpus", "gpus", adds=False, serves="gpus"),
        Key("gpus_per_task", "task_gpus", _last_number, _task_gpus, adds=False, serves="gpus"),
        _tasks("ntasks_per_node", "tasks_per_node", "ranks_per_node"),
        _tasks("tasks_per_node", "tasks_per_node", "ranks_per_node"),
        _tasks("ntasks", "tasks", "gpus", "nodes"),
        Key("constraint", "gpu", lambda raw: _gpu(word(raw))),
        Key(
            "gpus_per_node gres gpus",
            "gpu",
            lambda raw: _gpu(word(raw).removeprefix("gpu:").rpartition(":")[0]),
        ),
    ),
)
ENVIRONMENT = Tool(
    title="its environment",
    kind=None,
    keys=(
        devices("cuda_visible_devices hip_visible_devices rocr_visible_devices"),
        Key("omp_num_threads", "threads", positive, lambda config, _: config["threads"]),
        count("cuda_device_max_connections", "cuda_connections"),
    ),
    unmodelled=r"pytorch_(cuda_)?alloc_conf",
)
CONTAINER = Tool(
    title="its container",
    kind=None,
    keys=(
        _counted("gpu_count", "visible_gpus", "ranks_per_node", adds=False, serves="gpus"),
        devices("nvidia_visible_devices"),
    ),
)
# LLaMA-Factory and ms-swift start torchrun themselves, with these variables.
TORCHRUN_VARIABLES = Tool(
    title="its environment",
    kind=None,
    keys=(
        count("nnodes", "nodes", adds=False),
        count("nproc_per_node", "ranks_per_node"),
    ),
)
VARIABLES = (
    *(
        n.upper()
        for tool in (ENVIRONMENT, TORCHRUN_VARIABLES)
        for k in tool.keys
        for n in k.names.split()
    ),
    "NVIDIA_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)
TORCHRUN = Tool(
    title="torchrun",
    defaults={"nodes": 1, "ranks_per_node": 1},
    keys=(
        _counted("nnodes", "nodes", usual=1),
        Key("nproc_per_node nproc", "ranks_per_node", _ranks, lambda c, _: c["ranks_per_node"]),
    ),
)
DEEPSPEED_LAUNCHER = Tool(
    title="DeepSpeed's launcher",
    keys=(
        count("num_nodes", "nodes", adds=False),
        count("num_gpus num_accelerators", "ranks_per_node", adds=False),
        _device_list("include i", "gpus", _included),
    ),
    suspects={"gpus": "hostfile|h|exclude|e"},
)
MPI = Tool(title="MPI", keys=(count("np n", "gpus", adds=False),))
# A program that submits the launch to a cluster. It may repeat the launch on each node.
WRAPPER = Tool(title="a wrapper", kind=None, keys=(), suspects={"gpus": r"(num_|n)?nodes"})
