"""Look a GPU up by name, by what NVML calls it, or in the user's own file."""

import os
import re
from dataclasses import replace

from autotune.errors import InvalidInput
from autotune.specs.hardware.cluster import Entry, Gpu
from autotune.specs.hardware.names import BRANDS, catalogue, entries, listed, suggestion
from autotune.specs.inputs.values import fold

__all__ = ["Entry", "catalogue", "find_gpu", "recognise", "sliced"]

MIG_SLICES = 7  # of compute, in a whole GPU
_MIG_USABLE = 0.95  # of the memory in a MIG profile's name, at least: 1g.5gb has 4.75 GiB
_VARIANTS = {"laptop", "nvl", "nvl16", "ti", "super", "3e", "active", "max"}


def find_gpu(name: str | os.PathLike[str]) -> Entry:
    """A name from the catalogue, as we or the driver spell it, or a YAML or JSON file."""
    text = os.fspath(name) if isinstance(name, os.PathLike) else str(name).strip()
    if entry := listed(text):
        return entry
    if os.path.isfile(text) or text.lower().endswith((".yaml", ".yml", ".json")):
        from autotune.specs.hardware.gpu_file import read_gpu_file  # pydantic is slow to import

        return read_gpu_file(text)
    if reported := _as_reported(text):
        return reported
    raise InvalidInput(f"Unknown gpu {text!r:.80}. {suggestion(text)}")


def _as_reported(name: str) -> Entry | None:
    """For a name as nvidia-smi prints it, where that settles the memory too."""
    if mig := re.fullmatch(r"(.+?)(?:-mig)?-([1-7])g\.([1-9]\d{0,2})gb", fold(name)):
        whole = find_gpu(mig[1])
        gpu = sliced(whole.gpu, int(mig[2]) / MIG_SLICES, int(mig[3]) * _MIG_USABLE)
        fits = gpu.memory_gib <= whole.gpu.memory_gib
        return Entry(replace(gpu, name=name), whole.node) if fits else None
    size = _size_in(name)
    least, most = (recognise(name, memory_gib) for memory_gib in (0, 1e6))
    if least is None or least is not most or fold(name).split("-")[0] not in BRANDS:
        return None
    return least if not size or abs(least.gpu.memory_gib / size - 1) < 0.1 else None


def _size_in(name: str) -> int | None:
    size = re.search(r"-(\d{1,4})gb(-|$)", fold(name))
    return int(size[1]) if size else None


def recognise(reported_name: str, memory_gib: float) -> Entry | None:
    """The entry for a device that NVML reports, or None for one that is not in the catalogue."""
    words = set(fold(reported_name).split("-"))
    memory_gib = _size_in(reported_name) or memory_gib
    matches = [
        (-len(entry["reported_as"]), abs(entry["memory_gib"] - memory_gib), name)
        for name, entry in entries().items()
        if words.issuperset(entry["reported_as"])
    ]
    if not matches:
        return None
    name = min(matches)[2]
    entry = entries()[name]
    # Such variants share a name with an entry, but not its rates.
    variants = {*_VARIANTS, *entry.get("unlike", ())} - {*entry["reported_as"]}
    return None if words & variants else catalogue()[name]


def sliced(gpu: Gpu, share: float, memory_gib: float) -> Gpu:
    """A MIG instance. Its bandwidth goes with its memory, which is shared out in eighths."""
    eighths = min(8, max(1, round(8 * memory_gib / gpu.memory_gib)))
    return replace(
        gpu,
        memory_gib=round(memory_gib, 2),
        tflops=gpu.tflops * share,
        fp8_tflops=gpu.fp8_tflops and gpu.fp8_tflops * share,
        fp4_tflops=gpu.fp4_tflops and gpu.fp4_tflops * share,
        multiprocessors=round(gpu.multiprocessors * share),
        memory_gb_per_second=gpu.memory_gb_per_second * eighths / 8,
    )
