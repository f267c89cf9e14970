"""The GPUs that we know by name, and what to suggest for a name that we do not."""

import re
from functools import cache
from typing import Any

from autotune.specs.hardware.cluster import Entry, Gpu
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.values import fold, nearest

BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct"}
_NOT_GPU_FIGURES = ("node", "reported_as", "unlike", "aliases", "near", "best_matmul_tflops")
_EXPORT_MODELS = {"h800": "h100", "a800": "a100"}  # the same chips, with slower NVLink
_ELSE = "`autotune hardware` lists the catalogue, and --gpu also takes a file of your own."


@cache
def catalogue() -> dict[str, Entry]:
    return {name: Entry(_gpu(name, entry), entry["node"]) for name, entry in entries().items()}


def _gpu(name: str, entry: dict[str, Any]) -> Gpu:
    figures = {key: value for key, value in entry.items() if key not in _NOT_GPU_FIGURES}
    best = entry.get("best_matmul_tflops")
    return Gpu(name=name, best_matmul_share=best and best / entry["tflops"], **figures)


def entries() -> dict[str, dict[str, Any]]:
    return package_data("specs/hardware", "gpus.yaml")


def listed(name: str) -> Entry | None:
    """Returns the entry of this name or alias, however it is spelt."""
    return _by_spelling().get(_squeezed(name))


def suggestion(name: str) -> str:
    """Leads from an unknown name to a GPU that is near in hardware, and never to a look-alike."""
    words = {re.sub(r"^rtx(?=\w)", "", word) for word in fold(name[:200]).split("-")}
    if "laptop" in words:
        return _ELSE
    same_chip = [known for known, entry in entries().items() if _chip(entry) in words]
    if form := words & {"pcie", "nvl"}:  # a card differs from a module in its power and its links
        words |= {_EXPORT_MODELS[word] for word in words & _EXPORT_MODELS.keys()}
        cards = [
            k for k, e in entries().items() if _chip(e) in words and form & {*e["reported_as"]}
        ]
        if cards and cards[0] not in same_chip:
            return _like(nearest(name, cards) or cards[-1])
        same_chip = cards or same_chip
    if same_chip:
        return f"Did you mean {nearest(name, same_chip) or same_chip[0]}? {_ELSE}"
    for known, entry in entries().items():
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
    for name, entry in entries().items():
        for spelling in (name, *entry.get("aliases", ())):
            found.setdefault(_squeezed(spelling), catalogue()[name])
    return found


def _squeezed(name: str) -> str:
    """A100-SXM4-80GB, "nvidia a100 80gb" and a100-80gb are one name."""
    words = [
        word
        for word in fold(name).split("-")
        if word not in BRANDS and not re.fullmatch(r"sxm\d?|hbm\de?", word)
    ]
    return "".join(sorted(words, key=lambda word: word == "pcie"))
