"""Apple's chips, by name or as found in this machine."""

import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.hardware.cluster import Cluster, Gpu
from autotune.specs.hardware.host import this_host
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.values import choice, fold

_NAME = re.compile(r"(?:apple-)?(m\d(?:-?(?:pro|max|ultra))?)(?:-(\d{1,3})(?:-?cores?|c)?)?")
_SMALL_GIB = 36  # macOS lets the GPU take two thirds of so much RAM, and three quarters of more
_CPU_CORES = 8


def apple_chips() -> dict[str, dict[str, Any]]:
    return package_data("specs/hardware", "apple.yaml")


def is_apple(name: Any) -> bool:
    return bool(_NAME.fullmatch(fold(str(name))))


def this_chip() -> str | None:
    """Returns this machine's, as in "Apple M2 Pro"."""
    if sys.platform != "darwin":
        return None
    asked = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    name = subprocess.run(asked, capture_output=True, text=True, check=False).stdout.strip()
    return name if is_apple(name) else None


def apple_cluster(stated: Mapping[str, Any], detect: bool) -> Cluster:
    """Without a number of GPU cores in its name, a chip is taken to have the most."""
    chip, cores = _chip_and_cores(stated["gpu"])
    entry, here = apple_chips()[chip], this_chip() if detect else None
    if stated.get("gpus", 1) > 1:
        raise InvalidInput(f"An Apple {chip} has one GPU. Leave gpus out.")
    node = {"node_memory_gib": entry["memory_gib"], "node_cores": _CPU_CORES}
    if detected := bool(here and _chip_and_cores(here)[0] == chip):
        node = {"node_memory_gib": this_host().memory_gib, "node_cores": this_host().cores}
    node |= {key: stated[key] for key in node if key in stated}
    ram_gib, bandwidth = node["node_memory_gib"], entry["gpu_cores"][cores]
    gpu = Gpu(
        name=f"{chip}-{cores}-core",
        generation="apple",
        memory_gib=stated.get("memory_limit", ram_gib * (2 / 3 if ram_gib <= _SMALL_GIB else 0.75)),
        tflops=cores * entry["core_tflops"],
        multiprocessors=cores,
        memory_gb_per_second=bandwidth,
        link="pcie",
        link_gb_per_second=bandwidth,
        pcie_gb_per_second=bandwidth,
    )
    return Cluster(
        gpu=gpu,
        gpus=1,
        gpus_per_node=1,
        inter_node_gbps=1,
        memory_limit=stated.get("memory_limit"),
        detected=detected,
        notes=(f"The GPU may take {gpu.memory_gib:.3g} GiB of the RAM (--memory-limit).",),
        **node,
    )


def _chip_and_cores(name: Any) -> tuple[str, int]:
    named = _NAME.fullmatch(fold(str(name)))
    assert named
    chip = choice("Apple chip", re.sub(r"(?<=\d)(?=[a-z])", "-", named[1]), apple_chips())
    versions = list(apple_chips()[chip]["gpu_cores"])
    if (cores := int(named[2] or max(versions))) not in versions:
        raise InvalidInput(f"An Apple {chip} has {' or '.join(map(str, versions))} GPU cores.")
    return chip, cores
