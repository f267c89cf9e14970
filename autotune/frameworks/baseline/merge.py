"""Merge what the user's files say into the settings of a search. Their flags win."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from autotune.errors import InvalidInput
from autotune.frameworks.baseline import serving, training
from autotune.frameworks.baseline.files import DICT, LINE, MAX_FILES, Files
from autotune.frameworks.baseline.reading import (
    Reading,
    read,
    unresolved_keys,
    warnings,
    what_was_read,
)
from autotune.frameworks.baseline.registry import tool_of
from autotune.frameworks.torch import reader as torch
from autotune.frameworks.user_files.keys import Config
from autotune.frameworks.user_files.sections import key_name
from autotune.specs.hardware.nvml import visible_devices
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.files import MAX_YAML_BYTES, read_yaml
from autotune.specs.inputs.secrets import line_without_secrets, without_secrets
from autotune.specs.inputs.settings import stated
from autotune.specs.inputs.values import given, integer, reject_unknown, several
from autotune.specs.models.resolve import MODEL_KEYS, preset_names, resolve_model
from autotune.specs.models.shape import SHAPE_KEYS
from autotune.specs.settings.training import Job
from autotune.trials.command import as_text

Kind = Literal["search", "inference"]

_JOBS = {"search": training, "inference": serving}
# The oldest GPU of our catalogue that runs each of these.
_NEEDED_GPUS = {
    "fp4": "b200",
    "fa4": "b200",
    "mxfp8": "b200",
    "fp8": "h100-80gb",
    "fa3": "h100-80gb",
}
_COMMAND = re.compile(r"(^|\s)--[a-z]|\S\s+-[a-z]+\s|\s(serve|train|launch|sft|\S+\.py)(\s|$)")
_PAIR_START = re.compile(r"\s+|,(?=\s*[\w-]+=)")  # a value may be a list, as in stage_layers=7,9
# The parts of a checkpoint's name that say nothing of its shape.
_SAME_SHAPE = re.compile(r"^meta-|-(instruct|chat|base|hf|it)(?![^-])")
_USUAL_NODE_GPUS = 8
_CHANGE_THE_TRAINING = ("lora_rank", "weight_bits", "optimizer")


@dataclass(frozen=True)
class _Given:
    own: dict[str, Any]
    paths: list[str]  # in full
    texts: dict[str, str]  # of a command line and of a dict, by the names that they go by


def with_baseline(values: Mapping[str, Any], kind: Kind, *, detect: bool = True) -> dict[str, Any]:
    """Returns `values` with the job, the pins and the present layout that `baseline` gives.

    `baseline` becomes that layout, in our own settings. `baseline_files`, for the answer's
    evidence, then tells where the files are and what was read from them.
    """
    job, values = _JOBS[kind], given(values)
    if "baseline" not in values:
        return values
    try:
        items = _sorted_out(values["baseline"], job.OWN_KEYS)
        if items.paths or items.texts:
            return _with_files(values, items, kind, detect)
    except InvalidInput as error:
        raise InvalidInput(f"baseline: {error}") from None
    own = items.own
    if not values.keys() & {*MODEL_KEYS}:  # a whole config then describes the job too
        derived = SHAPE_KEYS if own.get("model") else ()
        values = given({key: own.get(key) for key in job.JOB_KEYS if key not in derived}) | values
    return values | {"baseline": own}


def _sorted_out(baseline: Any, own_keys: Collection[str]) -> _Given:
    items = baseline if isinstance(baseline, list | tuple) else [baseline]
    if items[1:] and re.fullmatch(r"--[\w-]+", str(items[0])):  # flags, as `export` returns them
        items = [shlex.join(map(str, items))]
    if not 1 <= len(items) <= MAX_FILES:
        raise InvalidInput(f"it takes 1 to {MAX_FILES} files, not {len(items)}.")
    own, paths, lines = dict[str, Any](), [], []
    texts: dict[str, str] = {}
    for item in items:
        if isinstance(item, Mapping):
            if _is_a_tools(item, own_keys) and DICT not in texts:
                texts[DICT] = json.dumps(dict(item), indent=2, default=str, skipkeys=True) + "\n"
            else:
                own |= item
            continue
        if not isinstance(item, str | os.PathLike):
            raise InvalidInput("it must be settings, as in tp=2,pp=2, or a file of them.")
        text = os.fspath(item)
        if os.path.exists(os.path.expanduser(text)) or not isinstance(item, str):
            names = [text]
        elif _COMMAND.search(text):
            lines.append(text)
            continue
        elif "=" in text:
            pairs = (pair.strip(",").partition("=") for pair in _PAIR_START.split(text))
            own |= {key.replace("-", "_"): value for key, _, value in pairs if key}
            continue
        else:
            names = [name.strip() for name in text.split(",")]
        for path in (os.path.abspath(os.path.expanduser(name)) for name in names):
            ours = _own_settings(path, own_keys)
            own |= ours or {}
            paths += [path] if ours is None else []
    texts |= {LINE: " ".join(lines) + "\n"} if lines else {}
    if sum(map(len, texts.values())) > MAX_YAML_BYTES:
        raise InvalidInput(f"a line or a dict may have at most {MAX_YAML_BYTES:,} characters.")
    return _Given(own, list(dict.fromkeys(paths)), texts)


def _own_settings(path: str, own_keys: Collection[str]) -> dict[str, Any] | None:
    """Returns None unless the file is a config of ours, or most of its keys are our settings."""
    try:
        data = read_yaml(path) if os.path.isfile(path) else None
    except InvalidInput:
        return None  # it may be a script
    if not isinstance(data, dict) or _is_a_tools(data, own_keys):
        return None
    data.pop("hf_config", None)  # the workload's layout.json has one
    is_ours = "evidence" in data or 2 * len(data.keys() & {*own_keys}) >= len(data)
    return data if is_ours else None


def _is_a_tools(data: Mapping[Any, Any], own_keys: Collection[str]) -> bool:
    if "evidence" in data or data.keys() <= {*own_keys}:
        return False
    inner = (
        f"{key}.{name}" for key, value in data.items() if isinstance(value, dict) for name in value
    )
    names = dict.fromkeys(map(key_name, (*map(str, data), *inner)), "")
    return tool_of(names, flags=False) not in (None, torch.WORKLOAD)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _with_files(values: dict[str, Any], items: _Given, kind: Kind, detect: bool) -> dict[str, Any]:
    job, names = _JOBS[kind], [*items.paths, *items.texts]
    files = Files(given=names, texts=dict(items.texts), folder=Path.cwd(), kind=kind).opened()
    if other := next((part for part in files.parts if part.tool.kind not in (kind, None)), None):
        raise InvalidInput(
            f"{files.shown(other.file)} is for {other.tool.title}. "
            f"Give it to `autotune {other.tool.kind}`."
        )
    reject_unknown(items.own, (*job.OWN_KEYS, *IGNORED_KEYS, "profile"))
    own = {key: value for key, value in stated(job.LAYOUT, items.own).items() if key != "dp"}
    known = {"model_is_named": "model" in values, **own}
    if kind == "search" and "task" in values:
        known |= stated(Job, {"task": values["task"]})
    reading = read(files, known)
    if node_gpus := _node_gpus(reading, values):
        files = replace(files, node_gpus=node_gpus).edited(files.texts)
        reading = read(files, known)
    _find_model(reading, values)
    if reading.found.keys() & {"pp", "recompute_every"} and "layers" not in reading.found:
        layers = resolve_model(reading.found | values).shape.layers if kind == "search" else None
        reading = read(files, given(known | {"layers": layers}))
        _find_model(reading, values)
    if not (
        {"gpu", "instance", "device"} & {*values, *reading.found} or (detect and visible_devices())
    ):
        _assume_gpu(reading)
    theirs, layout, pins = job.settings_of(reading, values, own, detect)
    if "model" in values and reading.sources.keys() & {"model", "layers"}:
        reading.notes.append("--model stands for their model.")
    if "model" in values or "layers" not in reading.sources:
        named = () if "model" in values else ("model",)
        theirs = {k: v for k, v in theirs.items() if k not in MODEL_KEYS or k in named}
    overridden = [
        key for key, value in theirs.items() if _differs(key, values.get(key, value), value)
    ]
    added = [key for key in _CHANGE_THE_TRAINING if key in values and key not in theirs]
    if added and kind == "search":
        reading.warnings.append(
            f"Your files do not set {', '.join(added)}. Your script is taken to, since an export "
            "to them will not."
        )
    if overridden:
        reading.notes.append(f"Your flags replace their {', '.join(overridden)}.")
    used = {part.file for part in files.parts} | files.sourced
    record = {
        "kind": kind,
        "given": names,
        "folder": str(files.folder),
        "node_gpus": node_gpus,
        "digests": {file: digest(files.texts[file]) for file in sorted(used - {*items.texts})},
        "texts": {
            name: (line_without_secrets if name == LINE else without_secrets)(text)
            for name, text in items.texts.items()
        },
        "settings": own,
        "asked": [key for key in job.OWN_KEYS if key in values and key not in job.JOB_KEYS],
        "overridden": overridden,
        "writable": job.stays_with_the_tool(reading, values),
        "read": what_was_read(reading, job.OWN_KEYS, values),
        "warnings": warnings(
            reading, [*values, *own, *(training.LAUNCH if "gpus" in values else ())]
        ),
        "assumed": training.assumptions(reading, values) if kind == "search" else {},
    }
    return given(theirs | pins | values | {"baseline": layout, "baseline_files": record})


def _node_gpus(reading: Reading, values: Config) -> int | None:
    """Returns the job's GPUs if they are one machine's, and its script may count them itself."""
    counts = {integer("gpus", each) for each in several(values.get("gpus", ()))}
    counts |= {reading.gpus} if reading.gpus else set()
    is_one_node = reading.found.get("nodes", 1) == 1 and "nodes" not in reading.unresolved
    ranks = {"tp", "data_parallel"} if reading.files.kind == "inference" else {*training.LAUNCH}
    if ranks.isdisjoint(reading.unresolved):  # then the machine may have more than the job takes
        return None
    if is_one_node and len(counts) == 1 and max(counts) <= _USUAL_NODE_GPUS:
        return max(counts)
    return None


def _find_model(reading: Reading, values: Config) -> None:
    """A folder that the files name lies where they are launched, which need not be here."""
    found, name = reading.found, reading.found.get("model")
    if "model" in values or {"layers", "hidden", "heads"} <= {*found, *values}:
        return
    if name is None:
        keys = unresolved_keys(reading, MODEL_KEYS)
        cause = f"{keys} could not be resolved" if keys else "it names no model"
    elif os.path.exists(os.path.expanduser(name)):
        found["model"] = reading.files.shown(name) if os.path.isabs(name) else name
        return
    elif (path := reading.files.find(name, reading.sources["model"].file)) and (
        path.endswith(".json") or os.path.exists(os.path.join(path, "config.json"))
    ):
        found["model"] = reading.files.shown(path)
        return
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        cause = f"its model, {name}, is not on this machine"
        if (preset := _SAME_SHAPE.sub("", Path(name).name.lower())) in preset_names():
            found["model"] = preset
            reading.notes.append(f"{name} is not here, and is taken to be {preset} (--model).")
            return
    else:
        return
    raise InvalidInput(
        f"{cause}. Name the model by a preset, a Hub name or its config.json, as in "
        "--model llama-3-8b."
    )


def _assume_gpu(reading: Reading) -> None:
    """Files that use fp8, say, are not for the GPU that is assumed where none is named."""
    used = [reading.found.get(key) for key in ("precision", "attention_kernel", "fp8_recipe")]
    if needs := next((each for each in _NEEDED_GPUS if each in used), None):
        reading.found["gpu"] = _NEEDED_GPUS[needs]
        reading.notes.append(f"That GPU is assumed since they use {needs} (--gpu).")


def _differs(key: str, ours: Any, theirs: Any) -> bool:
    """Slurm's `a100` does not say which one, so naming its size is no change of GPU."""
    if key == "gpu":
        return as_text(ours).lower().partition("-")[0] != as_text(theirs).lower().partition("-")[0]
    return as_text(ours) != as_text(theirs)
