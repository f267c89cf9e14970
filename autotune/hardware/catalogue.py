"""Look a GPU up by name, by what NVML calls it, or in the user's own file."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from autotune.errors import InvalidInput
from autotune.hardware.cluster import Gpu
from autotune.inputs.files import package_data
from autotune.inputs.values import fold, suggestion

_NOT_GPU_FIGURES = ("node", "reported_as", "aliases")


@dataclass(frozen=True)
class Entry:
    gpu: Gpu
    node: Mapping[str, Any]  # what to assume of the machine around it


@cache
def catalogue() -> dict[str, Entry]:
    return {
        name: Entry(
            Gpu(name=name, **{k: v for k, v in entry.items() if k not in _NOT_GPU_FIGURES}),
            entry["node"],
        )
        for name, entry in _entries().items()
    }


def _entries() -> dict[str, dict[str, Any]]:
    return package_data("hardware", "gpus.yaml")


def find_gpu(name: str | os.PathLike[str]) -> Entry:
    """A name from the catalogue, however it is spelt, or the path of a YAML or JSON file."""
    text = os.fspath(name) if isinstance(name, os.PathLike) else str(name).strip()
    wanted = _squeezed(text)
    for known, entry in _entries().items():
        if wanted in map(_squeezed, (known, *entry.get("aliases", ()))):
            return catalogue()[known]
    if os.path.isfile(text) or text.lower().endswith((".yaml", ".yml", ".json")):
        from autotune.hardware.gpu_file import read_gpu_file  # pydantic is slow to import

        return read_gpu_file(text)
    raise InvalidInput(
        f"Unknown gpu {text!r:.80}. {suggestion(text, catalogue())} "
        "`autotune hardware` lists the catalogue, and --gpu also takes a file of your own."
    )


def _squeezed(name: str) -> str:
    """A100-SXM4-80GB, "nvidia a100 80gb" and a100-80gb are one name."""
    words = [word for word in fold(name).split("-") if not re.fullmatch(r"nvidia|sxm\d?", word)]
    return "".join(sorted(words, key=lambda word: word == "pcie"))


def recognise(reported_name: str, memory_gib: float) -> Entry | None:
    """The entry for a device that NVML reports, or None for one that is not in the catalogue."""
    words = set(fold(reported_name).split("-"))
    matches = [
        (-len(entry["reported_as"]), abs(entry["memory_gib"] - memory_gib), name)
        for name, entry in _entries().items()
        if words.issuperset(entry["reported_as"])
    ]
    # Such variants share a name with an entry, but not its rates.
    if not matches or words & {"laptop", "nvl", "ti"}:
        return None
    return catalogue()[min(matches)[2]]
