"""How many GPUs a job starts on: torchrun, DeepSpeed's launcher, Slurm, and the environment.

Sources: torch 2.13, distributed/run.py; DeepSpeed 0.20.3, launcher/runner.py; Slurm's sbatch page.
"""

import re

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
from autotune.frameworks.user_files.sections import Raw
from autotune.specs.hardware.catalogue import find_gpu


def _ranks(raw: Raw) -> int | None:
    return None if word(raw) in ("gpu", "cpu", "xpu") else positive(raw)


def _last_number(raw: Raw) -> int | None:
    """Of 8, of a range such as 2:4 or 2-4, or of Slurm's gpu:h100:8."""
    return positive(re.split("[-:]", word(raw))[-1])


def _counted(names: str, setting: str, **more: bool | int) -> Key:
    def write(config: Config, raws: Raws) -> str:
        kind = re.match(r"(?:[A-Za-z][\w-]*:)*", word(raws.get(key.name_in(raws) or "", "")))
        return f"{kind[0] if kind else ''}{config[setting]}"

    key = Key(names, setting, _last_number, write, **more)  # type: ignore[arg-type]
    return key


def _gpu(raw: Raw) -> str | None:
    kind = word(raw).removeprefix("gpu:").rpartition(":")[0]
    try:
        return find_gpu(kind).gpu.name if kind else None
    except InvalidInput:
        return None  # a site names its GPUs as it likes


def _included(raw: Raw) -> int | None:
    """Of host-1:0,1@host-2:0,1. A host without a list gives all its GPUs."""
    hosts = [host.partition(":")[2] for host in word(raw).split("@")]
    return sum(len(words(host)) for host in hosts) if all(hosts) else None


def _listed(raw: Raw) -> int | None:
    return None if word(raw) in ("all", "-1") else len(words(raw)) or None


def devices(names: str) -> Key:
    return Key(names, "visible_gpus", _listed)


SLURM = Tool(
    title="Slurm",
    kind=None,
    separator="-",
    keys=(
        _counted("nodes", "nodes", adds=False),
        _counted("gpus_per_node gres", "ranks_per_node", adds=False),
        _counted("gpus", "gpus", adds=False),
        Key("gpus_per_node gres gpus", "gpu", _gpu),
    ),
)
ENVIRONMENT = Tool(
    title="its environment",
    kind=None,
    keys=(
        devices("cuda_visible_devices hip_visible_devices rocr_visible_devices"),
        count("nnodes", "nodes", adds=False),  # LLaMA-Factory's launcher reads these two
        count("nproc_per_node", "ranks_per_node", adds=False),
        count("omp_num_threads", "threads", adds=False),
    ),
    unmodelled=r"pytorch_(cuda_)?alloc_conf",
)
TORCHRUN = Tool(
    title="torchrun",
    defaults={"nodes": 1, "ranks_per_node": 1},
    keys=(
        _counted("nnodes", "nodes", usual=1),
        Key("nproc_per_node", "ranks_per_node", _ranks, lambda c, _: c["ranks_per_node"]),
    ),
)
DEEPSPEED_LAUNCHER = Tool(
    title="DeepSpeed's launcher",
    keys=(
        count("num_nodes", "nodes", adds=False),
        count("num_gpus num_accelerators", "ranks_per_node", adds=False),
        Key("include i", "gpus", _included),
    ),
    unmodelled="hostfile|exclude",
)
