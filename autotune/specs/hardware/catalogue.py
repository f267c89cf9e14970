"""Look a GPU up by name, by what NVML calls it, or in the user's own file."""

import os
import re
from dataclasses import replace
from functools import cache
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.hardware.cluster import Entry, Gpu
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.values import fold, nearest

MIG_SLICES = 7  # of compute, in a whole GPU
_MIG_USABLE = 0.95  # of the memory in a MIG profile's name, at least: 1g.5gb has 4.75 GiB
_VARIANTS = {"laptop", "nvl", "nvl16", "ti", "super", "3e", "active", "max"}
_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct"}
_NOT_GPU_FIGURES = ("node", "reported_as", "unlike", "aliases", "near", "best_matmul_tflops")
_EXPORT_MODELS = {"h800": "h100", "a800": "a100"}  # the same chips, with slower NVLink
_ELSE = "`autotune hardware` lists the catalogue, and --gpu also takes a file of your own."


@cache
def catalogue() -> dict[str, Entry]:
    return {name: Entry(_gpu(name, entry), entry["node"]) for name, entry in _entries().items()}


def _gpu(name: str, entry: dict[str, Any]) -> Gpu:
    figures = {key: value for key, value in entry.items() if key not in _NOT_GPU_FIGURES}
    best = entry.get("best_matmul_tflops")
    return Gpu(name=name, best_matmul_share=best and best / entry["tflops"], **figures)


def _entries() -> dict[str, dict[str, Any]]:
    return package_data("specs/hardware", "gpus.yaml")


def _listed(name: str) -> Entry | None:
    """Returns the entry of this name or alias, however it is spelt."""
    return _by_spelling().get(_squeezed(name))


def find_gpu(name: str | os.PathLike[str]) -> Entry:
    """A name from the catalogue, as we or the driver spell it, or a YAML or JSON file."""
    text = os.fspath(name) if isinstance(name, os.PathLike) else str(name).strip()
    if entry := _listed(text):
        return entry
    if os.path.isfile(text) or text.lower().endswith((".yaml", ".yml", ".json")):
        from autotune.specs.hardware.gpu_file import read_gpu_file  # pydantic is slow to import

        return read_gpu_file(text, _listed, _suggestion)
    if reported := _as_reported(text):
        return reported
    raise InvalidInput(f"Unknown gpu {text!r:.80}. {_suggestion(text)}")


def _as_reported(name: str) -> Entry | None:
    """For a name as nvidia-smi prints it, where that settles the memory too."""
    if mig := re.fullmatch(r"(.+?)(?:-mig)?-([1-7])g\.([1-9]\d{0,2})gb", fold(name)):
        whole = find_gpu(mig[1])
        gpu = sliced(whole.gpu, int(mig[2]) / MIG_SLICES, int(mig[3]) * _MIG_USABLE)
        fits = gpu.memory_gib <= whole.gpu.memory_gib
        return Entry(replace(gpu, name=name), whole.node) if fits else None
    size = _size_in(name)
    least, most = (recognise(name, memory_gib) for memory_gib in (0, 1e6))
    if least is None or least is not most or fold(name).split("-")[0] not in _BRANDS:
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
        for name, entry in _entries().items()
        if words.issuperset(entry["reported_as"])
    ]
    if not matches:
        return None
    name = min(matches)[2]
    entry = _entries()[name]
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


def _suggestion(name: str) -> str:
    """Leads from an unknown name to a GPU that is near in hardware, and never to a look-alike."""
    words = {re.sub(r"^rtx(?=\w)", "", word) for word in fold(name[:200]).split("-")}
    if "laptop" in words:
        return _ELSE
    same_chip = [known for known, entry in _entries().items() if _chip(entry) in words]
    if form := words & {"pcie", "nvl"}:  # a card differs from a module in its power and its links
        words |= {_EXPORT_MODELS[word] for word in words & _EXPORT_MODELS.keys()}
        cards = [
            k for k, e in _entries().items() if _chip(e) in words and form & {*e["reported_as"]}
        ]
        if cards and cards[0] not in same_chip:
            return _like(nearest(name, cards) or cards[-1])
        same_chip = cards or same_chip
    if same_chip:
        return f"Did you mean {nearest(name, same_chip) or same_chip[0]}? {_ELSE}"
    for known, entry in _entries().items():
        if words & {*entry.get("near", ())}:
            return _like(known)
    return _ELSE


def _like(known: str) -> str:
    return (
        f"The nearest in hardware is {known}. For --gpu, write a file that says "
        f"`like: {known}` and gives the figures that differ (docs/hardware.md)."
    )


def _chip(entry: dict[str, Any]) -> str | None:
    """Returns the word that names its chip. Cards of four generations are called 5000 or 6000."""
    word = next(word for word in entry["reported_as"] if re.search(r"\d", word))
    return None if word in ("5000", "6000") else word


@cache
def _by_spelling() -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for name, entry in _entries().items():
        for spelling in (name, *entry.get("aliases", ())):
            found.setdefault(_squeezed(spelling), catalogue()[name])
    return found


def _squeezed(name: str) -> str:
    """A100-SXM4-80GB, "nvidia a100 80gb" and a100-80gb are one name."""
    words = [
        word
        for word in fold(name).split("-")
        if word not in _BRANDS and not re.fullmatch(r"sxm\d?|hbm\de?", word)
    ]
    return "".join(sorted(words, key=lambda word: word == "pcie"))
