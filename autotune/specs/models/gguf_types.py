"""The types in which GGUF files store their weights."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.values import choice, fold

DYNAMIC = "ud-"  # begins the names of Unsloth's mixes, as in UD-Q4_K_M


class FileType(NamedTuple):
    name: str
    number: int
    bits: float  # of a weight in the blocks
    output_bits: float


def types_table() -> dict[str, Any]:
    return package_data("specs/models", "gguf_types.yaml")


def is_gguf_type(precision: Any) -> bool:
    """Returns whether it is spelt like one of the types that only GGUF has."""
    return bool(re.match(rf"{DYNAMIC}|[it]?q\d", fold(str(precision))))


def precision_name(value: Any, others: Collection[str]) -> str:
    """Returns one of `others` or a GGUF type, in our spelling."""
    table, folded = types_table(), fold(str(value))
    prefix = DYNAMIC if folded.startswith(DYNAMIC) else ""
    known = [*others, *table["files"], *table["same_as"], *table["near"]]
    name = choice("precision", folded.removeprefix(prefix) if prefix else value, known)
    return prefix + (name if name in others else table["same_as"].get(name, name))


def file_type(precision: str) -> FileType:
    """Returns the type of the file that llama.cpp would load for any precision."""
    table, name = types_table(), precision.removeprefix(DYNAMIC)
    name = (table["same_as"] | table["near"]).get(name, name)
    return FileType(name, *table["files"][name])
