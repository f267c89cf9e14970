"""Merge what the user's files say into the settings of a search. Their flags win."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from autotune.errors import InvalidInput
from autotune.frameworks.baseline import account, serving, training
from autotune.frameworks.baseline.files import open_files
from autotune.frameworks.baseline.given import Given, sorted_out
from autotune.frameworks.baseline.reading import Reading, read
from autotune.frameworks.user_files.keys import Config
from autotune.specs.hardware.nvml import visible_devices
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.secrets import without_secrets
from autotune.specs.inputs.settings import stated
from autotune.specs.inputs.values import given, reject_unknown
from autotune.specs.models.resolve import MODEL_KEYS, resolve_model
from autotune.specs.models.shape import SHAPE_KEYS
from autotune.trials.placeholders import as_text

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
_CHANGE_THE_TRAINING = ("lora_rank", "weight_bits", "optimizer")


def with_baseline(values: Mapping[str, Any], kind: Kind, *, detect: bool = True) -> dict[str, Any]:
    """Returns `values` with the job, the pins and the present layout that `baseline` gives.

    `baseline` becomes that layout, in our own settings. `baseline_files`, for the answer's
    evidence, then tells where the files are and what was read from them.
    """
    job, values = _JOBS[kind], given(values)
    if "baseline" not in values:
        return values
    try:
        items = sorted_out(values["baseline"], job.OWN_KEYS)
        if items.paths or items.texts:
            return _with_files(values, items, kind, detect)
    except InvalidInput as error:
        raise InvalidInput(f"baseline: {error}") from None
    own = items.own
    if not values.keys() & {*MODEL_KEYS}:  # a whole config then describes the job too
        derived = SHAPE_KEYS if own.get("model") else ()
        values = given({key: own.get(key) for key in job.JOB_KEYS if key not in derived}) | values
    return values | {"baseline": own}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _with_files(values: dict[str, Any], items: Given, kind: Kind, detect: bool) -> dict[str, Any]:
    job, names = _JOBS[kind], [*items.paths, *items.texts]
    files = open_files(names, items.texts, Path.cwd())
    if other := next((part for part in files.parts if part.tool.kind not in (kind, None)), None):
        raise InvalidInput(
            f"{files.shown(other.file)} is for {other.tool.title}. "
            f"Give it to `autotune {other.tool.kind}`."
        )
    known = {"model_is_named": "model" in values}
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
    reject_unknown(items.own, (*job.OWN_KEYS, *IGNORED_KEYS, "profile"))
    own = {key: value for key, value in stated(job.LAYOUT, items.own).items() if key != "dp"}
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
    unsaid = [
        f"Your files do not set {', '.join(added)}. Your script is taken to, since an export to "
        "them will not."
    ]
    if overridden:
        reading.notes.append(f"Your flags replace their {', '.join(overridden)}.")
    used = {part.file for part in files.parts} | files.sourced
    record = {
        "given": names,
        "folder": str(files.folder),
        "digests": {file: digest(files.texts[file]) for file in sorted(used - {*items.texts})},
        "texts": {name: without_secrets(text) for name, text in items.texts.items()},
        "settings": own,
        "asked": [key for key in job.OWN_KEYS if key in values and key not in job.JOB_KEYS],
        "overridden": overridden,
        "writable": job.stays_with_the_tool(reading, values),
        "read": account.what_was_read(reading, job.OWN_KEYS, values),
        "warnings": [*account.warnings(reading), *unsaid * (bool(added) and kind == "search")],
    }
    return given(theirs | pins | values | {"baseline": layout, "baseline_files": record})


def _find_model(reading: Reading, values: Config) -> None:
    """A folder that the files name lies where they are launched, which need not be here."""
    found, name = reading.found, reading.found.get("model")
    if "model" in values or {"layers", "hidden", "heads"} <= {*found, *values}:
        return
    if name is None:
        keys = account.unresolved(reading, MODEL_KEYS)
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
