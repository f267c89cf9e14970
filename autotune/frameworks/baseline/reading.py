"""Gather our settings from the parts of the user's files."""

import re
from dataclasses import dataclass, field
from typing import Any

from autotune.frameworks.baseline.files import Files, Part
from autotune.frameworks.baseline.registry import TOOLS
from autotune.frameworks.user_files.keys import AUTO, Config, Found, Key, Raws, Tool, is_on, word
from autotune.frameworks.user_files.text import UNKNOWN, readable

_SHORT_VALUE = re.compile(r"[\w.+:, -]{1,24}")


@dataclass
class Reading:
    files: Files
    found: Found = field(default_factory=dict)
    sources: dict[str, Part] = field(default_factory=dict)  # of the settings that a key gave
    unresolved: dict[str, str] = field(default_factory=dict)  # for each setting, which key and why
    unmodelled: list[str] = field(default_factory=list)
    left_to_others: set[str] = field(default_factory=set)  # settings that are "auto"
    notes: list[str] = field(default_factory=list)

    @property
    def tools(self) -> list[Tool]:
        return [tool for tool in TOOLS if any(part.tool is tool for part in self.files.parts)]

    def raws(self, tool: Tool) -> Raws:
        parts = (part for part in self.files.parts if part.tool is tool)
        return {key: raw for part in parts for key, raw in part.raws.items()}

    @property
    def gpus(self) -> int | None:
        """How many the files launch on, or else imply."""
        found = self.found
        if "gpus" in found:
            return int(found["gpus"])
        per_node = found.get("ranks_per_node") or found.get("visible_gpus")
        if per_node and not {"nodes", "gpus"} & self.unresolved.keys():
            return int(per_node * found.get("nodes", 1))
        if {"global_batch", "micro_batch", "accumulation"} <= self.sources.keys():
            dp, rest = divmod(found["global_batch"], found["micro_batch"] * found["accumulation"])
            return None if rest else int(dp * self.replica_gpus)
        if (
            "mesh_shards" in found
            and found["mesh_shards"] * found.get("mesh_replicas", 1) * self.replica_gpus > 1
        ):
            return int(found["mesh_shards"] * found.get("mesh_replicas", 1) * self.replica_gpus)
        return None

    @property
    def replica_gpus(self) -> int:
        return int(self.found.get("tp", 1) * self.found.get("pp", 1) * self.found.get("cp", 1))

    def batches(self, gpus: int) -> Found:
        """Returns the sizes of a batch on so many GPUs. Any two of the three give the other."""
        dp = max(1, gpus // self.replica_gpus)
        sizes: Found = {
            k: self.found[k]
            for k in ("global_batch", "micro_batch", "accumulation")
            if k in self.found
        }
        if "global_batch" not in sizes:
            if len(sizes) == 2 and "global_batch" not in self.unresolved:
                sizes["global_batch"] = dp * sizes["micro_batch"] * sizes["accumulation"]
        elif "accumulation" not in self.sources and "micro_batch" in sizes:
            sizes["accumulation"] = sizes["global_batch"] // (dp * sizes["micro_batch"])
        elif "micro_batch" not in self.sources and "accumulation" in sizes:
            sizes["micro_batch"] = sizes["global_batch"] // (dp * sizes["accumulation"])
        return sizes


def read(files: Files, known: Config) -> Reading:
    """`known` holds settings from which others follow, should the files lack them."""
    reading = Reading(files)
    assumed: Found = {}
    for tool in reading.tools:
        weak: Found = {}
        open_ones = _read_tool(reading, tool, weak)
        defaults = {k: v for k, v in tool.defaults.items() if k not in open_ones}
        # Only the tool that runs the others may name plain torch.
        assumed |= {
            k: v for k, v in defaults.items() if k not in assumed or k == "framework"
        } | weak
    for setting in reading.sources.keys() & reading.unresolved.keys():
        del reading.unresolved[setting]
    assumed = {key: value for key, value in assumed.items() if key not in reading.unresolved}
    reading.found = dict(known) | assumed | reading.found
    for tool in reading.tools:
        reading.notes += tool.settle(reading.found)
    return reading


def _read_tool(reading: Reading, tool: Tool, weak: Found) -> set[str]:
    """Returns the settings of which a key is there and leaves them open."""
    parts = [part for part in reversed(reading.files.parts) if part.tool is tool]
    raws, open_ones = reading.raws(tool), set()
    for key in tool.keys:
        part, name = next(((p, n) for p in parts if (n := key.name_in(p.raws))), (None, ""))
        if part is None or not key.setting or not key.when(raws):
            continue
        value = _value(reading, part, key, name)
        if value is not None:
            reading.found[key.setting], reading.sources[key.setting] = value, part
        elif word(raws[name]).lower() == AUTO or key.setting == "ranks_per_node":
            open_ones.add(key.setting)
        elif key.otherwise is not None:
            weak[key.setting] = key.otherwise
    for part in reversed(parts):
        for name, raw in part.raws.items():
            if re.fullmatch(tool.unmodelled, name) and is_on(part.raws, name) and raw != AUTO:
                reading.unmodelled.append(_as_written(part, name))
    reading.left_to_others |= open_ones
    return open_ones


def _value(reading: Reading, part: Part, key: Key, name: str) -> Any:
    raw = part.raws[name]
    if unknown := UNKNOWN.search(word(raw)):
        if key.setting == "model" and (path := reading.files.find(word(raw), part.file)):
            return path
        reading.unresolved[key.setting] = f"{_spelling(part, name)} ({readable(unknown[0])})"
    elif word(raw).lower() != AUTO:
        try:
            return key.read(raw)
        except (ValueError, IndexError):
            if key.read.__name__ in ("positive", "whole_number"):
                reading.unresolved[key.setting] = f"{_as_written(part, name)} (no whole number)"
            else:
                reading.unmodelled.append(_as_written(part, name))
    return None


def _spelling(part: Part, name: str) -> str:
    return part.section.spelling(name.removeprefix(part.prefix))


def _as_written(part: Part, name: str) -> str:
    value = word(part.raws[name])
    shown = _SHORT_VALUE.fullmatch(value) and value.lower() != "true"
    return _spelling(part, name) + (f" {value}" if shown else "")
