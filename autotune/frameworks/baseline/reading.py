"""Gather our settings from the parts of the user's files, and say what was and was not read."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks import launchers
from autotune.frameworks.accelerate import reader as accelerate
from autotune.frameworks.baseline.files import Files, Part
from autotune.frameworks.baseline.registry import LAUNCHERS, TOOLS, USERS_SCRIPTS
from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.user_files.keys import (
    AUTO,
    Config,
    Found,
    Key,
    NotACount,
    Raws,
    Tool,
    is_on,
    unplanned,
    word,
)
from autotune.frameworks.user_files.sections import Flags
from autotune.frameworks.user_files.text import ANY_FLAGS, UNKNOWN, readable
from autotune.specs.inputs.secrets import without_secrets
from autotune.specs.inputs.values import given
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.trials.command import as_text

BATCHES = ("global_batch", "micro_batch", "accumulation")
_SHORT_VALUE = re.compile(r"[\w.+:, -]{1,24}")
_TASK_IN_A_NAME = re.compile(
    r"(?<![a-z])([cdip]po|[go]rpo|simpo|kto|rloo|gkd|rlhf|rm|reward|distil+\w*)(?![a-z])"
)
_ADAPTERS_IN_A_NAME = {"lora_rank": r"(?<![a-z])(q?lora|peft)(?![a-z])", "weight_bits": "qlora"}
# What flags or a file that we cannot see may set, where the rest leaves it to a default.
_MAY_BE_HIDDEN = (*BATCHES[1:], "precision", "zero", "recompute", "seq_len")
_HELD_BY: dict[Tool | None, Sequence[str]] = {
    deepspeed.TOOL: ["zero"],
    accelerate.TOOL: ["zero", "precision"],
}
# Settings of the tools' own, each with the one of ours that it decides.
_DECIDES = dict.fromkeys(("uses_lora", "finetuning_type", "tuner", "adapter"), "lora_rank")
_DECIDES |= {"stage": "task", "rl": "task", "weights_dtype": "precision"}
_HINTS = ("has_reference",)  # whose key does not say which task it belongs to
_COUNTS = {"nodes": "node(s)", "ranks_per_node": "GPUs a node", "visible_gpus": "visible GPUs"}
_COUNTS |= {"gpus": "GPUs", "data_parallel": "data-parallel ranks", "node_gpus": "GPUs of a node"}
_UNTOLD = ("learned_positions", "bias", "gpus_per_node", "implementation")
_PLAIN = ("none", "lm", 0, 1, False)


@dataclass
class Reading:
    files: Files
    found: Found = field(default_factory=dict)
    sources: dict[str, Part] = field(default_factory=dict)  # of the settings that a key gave
    unresolved: dict[str, str] = field(default_factory=dict)  # for each setting, which key and why
    # For each setting, why its value may come from a key or a file that was not read.
    doubts: dict[str, str] = field(default_factory=dict)
    unmodelled: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def tools(self) -> list[Tool]:
        present = {part.tool for part in self.files.parts}
        return [tool for tool in TOOLS if tool in present]

    def raws(self, tool: Tool) -> Raws:
        parts = (part for part in self.files.parts if part.tool is tool)
        return {key: raw for part in parts for key, raw in part.raws.items()}

    @property
    def gpus(self) -> int | None:
        """How many the files launch on, or else imply."""
        found, unresolved = self.found, self.unresolved.keys()
        nodes = found.get("nodes", 1)
        if "gpus" in found or "gpus" in self.doubts:
            return None if "gpus" in self.doubts else int(found["gpus"])
        if found.get("started_by") == "slurm":
            return int(found.get("tasks") or found["tasks_per_node"] * nodes)
        counts = ("ranks_per_node", "visible_gpus", "node_gpus", "task_gpus")
        per_node = next(filter(None, map(found.get, counts)), None)
        if per_node and not {"nodes", "gpus"} & unresolved:
            return int(per_node * nodes)
        if "job_gpus" in found:
            return int(found["job_gpus"])
        if {*BATCHES} <= self.sources.keys():
            dp, rest = divmod(found["global_batch"], found["micro_batch"] * found["accumulation"])
            return None if rest else int(dp * self.replica_gpus)
        mesh = found.get("mesh_shards", 0) * found.get("mesh_replicas", 1) * self.replica_gpus
        return int(mesh) if mesh > 1 else None

    @property
    def replica_gpus(self) -> int:
        return int(self.found.get("tp", 1) * self.found.get("pp", 1) * self.found.get("cp", 1))

    def batches(self, gpus: int) -> Found:
        """Returns the sizes of a batch on so many GPUs. Any two of the three give the other."""
        dp = max(1, gpus // self.replica_gpus)
        sizes: Found = {key: self.found[key] for key in BATCHES if key in self.found}
        least = None if "accumulation" in self.unresolved else self.found.get("least_batch")
        if least and sizes.keys() == {"micro_batch"}:
            sizes["accumulation"] = -(-least // (dp * sizes["micro_batch"]))
        if "global_batch" not in sizes:
            if len(sizes) == 2 and "global_batch" not in self.unresolved:
                sizes["global_batch"] = dp * sizes["micro_batch"] * sizes["accumulation"]
        elif "accumulation" not in self.sources and "micro_batch" in sizes:
            sizes["accumulation"] = sizes["global_batch"] // (dp * sizes["micro_batch"])
        elif "micro_batch" not in self.sources and "accumulation" in sizes:
            sizes["micro_batch"] = sizes["global_batch"] // (dp * sizes["accumulation"])
        return sizes


def read(files: Files, known: Config) -> Reading:
    """`known` holds what the user has told us, which counts for more than a tool's defaults."""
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
    _doubt_what_is_unseen(reading)
    _settle_launch(reading)
    for setting in reading.sources.keys() & {"precision", "weight_bits", "lora_rank"}:
        if setting != "lora_rank" or setting not in reading.unresolved:
            reading.doubts.pop(setting, None)
    for setting in reading.sources.keys() & reading.unresolved.keys():
        del reading.unresolved[setting]
    assumed = {k: v for k, v in assumed.items() if k not in (*reading.unresolved, *reading.doubts)}
    reading.found = given(assumed) | dict(known) | reading.found
    for tool in reading.tools:
        reading.notes += tool.settle(reading.found)
    reading.found = given(reading.found)
    _doubt_by_program_name(reading)
    return reading


def _read_tool(reading: Reading, tool: Tool, weak: Found) -> set[str]:
    """Returns the settings of which a key is there and leaves them open."""
    parts = [(part, part.raws) for part in reversed(reading.files.parts) if part.tool is tool]
    raws, open_ones = reading.raws(tool), set()
    for key in tool.keys:
        part, name = next(((p, n) for p, own in parts if (n := key.name_in(own))), (None, ""))
        if part is None or not key.setting or not key.when(raws):
            continue
        if key.usual is False:  # of a switch's spellings, one that is on counts
            name = next((each for each in key.names.split() if is_on(part.raws, each)), name)
        value, other = _value(reading, part, key, name), reading.sources.get(key.setting)
        if value is not None:
            if key.setting in BATCHES and other and value != reading.found[key.setting]:
                reading.doubts["global_batch"] = (
                    f"{_as_written(part, name)} disagrees with the {key.setting} of "
                    f"{reading.found[key.setting]} that {other.tool.title} is given"
                )
            reading.found[key.setting], reading.sources[key.setting] = value, part
        elif word(raws[name]).lower() == AUTO or key.setting == "ranks_per_node":
            open_ones.add(key.setting)
        elif key.otherwise is not None and key.setting not in reading.unresolved:
            weak[key.setting] = key.otherwise
    linked = {name for link in tool.links for name in link.names.split()}
    listed = {name for key in tool.keys if key.setting not in _HINTS for name in key.names.split()}
    for part, own in reversed(parts):
        for name in (name for name in own if is_on(raws, name) and own[name] != AUTO):
            if re.fullmatch(tool.unplanned, name) and not (
                name.endswith("size") and own[name] == "1"
            ):
                raise unplanned(
                    f"{reading.files.shown(part.file)}: a job with {_as_written(part, name)}"
                )
            if re.fullmatch(tool.unmodelled, name):
                reading.unmodelled.append(_as_written(part, name))
            elif name not in listed and name.partition(".")[0] not in linked:
                _suspect(reading, part, name)
    return open_ones


def _value(reading: Reading, part: Part, key: Key, name: str) -> Any:
    raw = part.section.values[name.removeprefix(part.prefix)]
    if unknown := UNKNOWN.search(word(raw)):
        script = reading.files.scripts.get(part.file)
        if (
            key.setting in ("model", "seq_len")
            and script
            and readable(unknown[0]) in script.trace.swept
        ):
            raise InvalidInput(
                f"a loop changes {_spelling(part, name)}, and one layout may not suit all its "
                "jobs. Give one of its launches as a command line."
            )
        if key.setting == "model" and (path := reading.files.find(word(raw), part.file)):
            return path
        if not any(name in link.names.split() for link in part.tool.links):
            setting = _DECIDES.get(key.setting, key.setting)
            reading.unresolved[setting] = f"{_spelling(part, name)} ({readable(unknown[0])})"
            if setting != key.setting:
                reading.doubts[setting] = f"{reading.unresolved[setting]} could not be resolved"
    elif word(raw).lower() != AUTO:
        try:
            return key.read(raw)
        except NotACount:
            reading.unresolved[key.setting] = f"{_as_written(part, name)} (no whole number)"
        except (ValueError, IndexError):
            reading.unmodelled.append(_as_written(part, name))
            if key.setting in ("precision", "weight_bits", "zero"):
                reading.doubts[key.setting] = f"{_as_written(part, name)} is not modelled"
    return None


def _suspect(reading: Reading, part: Part, name: str) -> None:
    is_one = word(part.raws[name]) == "1"  # no degree of parallelism, and no second node
    for setting, pattern in part.tool.suspects.items():
        if re.fullmatch(pattern, name) and not (
            is_one and setting in ("gpus", "processes", "zero")
        ):
            reading.doubts.setdefault(setting, f"{_as_written(part, name)} is not read")


def _doubt_what_is_unseen(reading: Reading) -> None:
    """No default holds where a file is missing, or where an unknown word may hold any flag."""
    files = reading.files

    def hide(settings: Sequence[str], cause: str) -> None:
        for setting in settings:
            if setting not in reading.sources:
                reading.doubts.setdefault(setting, cause)

    for lost in files.missing:
        fate = "is written by the script" if lost.is_made else "was not found"
        cause = f"{readable(lost.path.string)} {fate} (give it with another --baseline)"
        if lost.tool is deepspeed.TOOL:
            reading.found.setdefault("framework", "deepspeed")
        hide(["recompute"] if lost.prefix else _HELD_BY.get(lost.tool, _MAY_BE_HIDDEN), cause)
    has_deepspeed = deepspeed.TOOL in reading.tools or reading.found.get("framework") == "deepspeed"
    if reading.found.get("asks_for_deepspeed") and not has_deepspeed:
        reading.doubts.setdefault("zero", "the program sets up DeepSpeed itself")
    for part in files.parts:
        for each in part.section.positional if isinstance(part.section, Flags) else ():
            if not (unknown := UNKNOWN.fullmatch(each.string)) or part.tool.kind is None:
                continue
            cause = f"{readable(each.string)} may hold further flags"
            is_unset = unknown[2] is None
            if ANY_FLAGS in (unknown[2] or ""):
                hidden = ["tp"] if part.tool.kind == "inference" else _MAY_BE_HIDDEN
                hide(["gpus"] if part.tool in LAUNCHERS.values() else hidden, cause)
            elif (
                is_unset
                and part.tool is launchers.TORCHRUN
                and "ranks_per_node" not in reading.sources
            ):
                hide(["gpus"], cause)
            if is_unset or ANY_FLAGS in unknown[2]:
                reading.warnings.append(f"{cause}, which only running the script would tell.")


def _settle_launch(reading: Reading) -> None:
    """Works out what starts the ranks: a launcher, Slurm, or nothing but the program."""
    found, tools = reading.found, reading.tools
    if launchers.TORCHRUN in tools and "nnodes" not in reading.raws(launchers.TORCHRUN):
        found["nodes"] = 1  # however many Slurm has allotted
        reading.sources.pop("nodes", None)
    if {"gpus", "nodes"} & {
        key for key, part in reading.sources.items() if part.tool is launchers.DEEPSPEED_LAUNCHER
    }:
        reading.doubts.pop("gpus", None)  # its hostfile then only says where
    has_launcher = any(tool.kind and tool in LAUNCHERS.values() for tool in tools)
    has_script = any(script.chosen.program for script in reading.files.scripts.values())
    tasks = found.get("tasks") or found.get("tasks_per_node", 0) * found.get("nodes", 1)
    by_slurm = tasks > 1 or (tasks == 1 == found.get("node_gpus", found.get("job_gpus")))
    if (starts_ranks := reading.doubts.pop("processes", None)) and not has_launcher:
        reading.doubts["gpus"] = starts_ranks
    found["has_launch"] = any(each.chosen.command.start for each in reading.files.scripts.values())
    is_alone = has_script and not (has_launcher or starts_ranks)
    found["started_by"] = ("slurm" if by_slurm else "python") if is_alone else "launcher"
    if (
        accelerate.TOOL in tools
        and not (reading.files.missing or "preset" in found)
        and not accelerate.is_configured(reading.raws(accelerate.TOOL))
    ):
        reading.warnings.append(
            "accelerate is taken to have no default config. If `accelerate config` wrote one, "
            "give it with another --baseline."
        )


def _doubt_by_program_name(reading: Reading) -> None:
    """A script such as train_dpo.py or qlora.py may fix in its code what its name says."""
    task = reading.found.get("task")
    if task not in (None, "lm"):
        reading.doubts.pop("task", None)
    launches = (script.chosen for script in reading.files.scripts.values())
    for launch in (each for each in launches if each.tool in USERS_SCRIPTS):
        files = (each.string for each in launch.command.words if each.string.endswith(".py"))
        for name in map(os.path.basename, (launch.program, *files)):
            cause = f"the program is called {readable(name)}"
            if (hint := _TASK_IN_A_NAME.search(name.lower())) and hint[1] != task:
                reading.doubts["task"] = cause
            for setting, pattern in _ADAPTERS_IN_A_NAME.items():
                if re.search(pattern, name.lower()) and setting not in reading.found:
                    reading.doubts.setdefault(setting, cause)


def _spelling(part: Part, name: str) -> str:
    return part.section.spelling(name.removeprefix(part.prefix))


def _as_written(part: Part, name: str) -> str:
    value = word(part.raws[name])
    shown = _SHORT_VALUE.fullmatch(value) and value.lower() != "true"
    return _spelling(part, name) + (f" {value}" if shown else "")


def what_was_read(reading: Reading, settings: Sequence[str], flagged: Collection[str]) -> list[str]:
    files, found, sources = reading.files, reading.found, reading.sources

    def listed(keys: Sequence[str]) -> str:
        return ", ".join(
            f"{found[key]} {_COUNTS[key]}" if key in _COUNTS else f"{key} {as_text(found[key])}"
            for key in keys
        )

    names = dict.fromkeys((*_COUNTS, *settings))
    told = [key for key in names if found.get(key) is not None and key not in _UNTOLD]
    sentences = []
    for file in dict.fromkeys(part.file for part in reversed(files.parts)):
        own = [key for key in told if key in sources and sources[key].file == file]
        tools = (part.tool for part in files.parts if part.file == file and part.section.values)
        titles = ", ".join(dict.fromkeys(tool.title for tool in tools if tool.kind))
        name = f"{files.shown(file)} ({titles})" if titles else files.shown(file)
        sentences.append(f"From {name}: {listed(own) or 'no setting of its own'}.")
    implied = [
        k for k in told if k not in (*sources, *flagged, *MODEL_KEYS) and found[k] not in _PLAIN
    ]
    if implied:
        sentences.append(f"That implies {listed(implied)}.")
    return sentences + reading.notes


def unresolved_keys(reading: Reading, settings: Collection[str]) -> str:
    keys = (key for setting, key in reading.unresolved.items() if setting in settings)
    return ", ".join(dict.fromkeys(keys))


def warnings(reading: Reading, answered: Collection[str]) -> list[str]:
    sentences = [*reading.files.notes, *reading.warnings]
    if keys := unresolved_keys(reading, reading.unresolved.keys() - {*answered}):
        sentences.append(f"These could not be resolved: {keys}.")
    if keys := ", ".join(dict.fromkeys(reading.unmodelled)):
        sentences.append(f"These bear on memory or speed, and are not modelled: {keys}.")
    return list(dict.fromkeys(map(without_secrets, sentences)))
