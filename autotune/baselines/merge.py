"""Merge what the user's files say into the settings of a search. Their flags win."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from autotune.baselines import serving, training
from autotune.baselines.files import LINE, MAX_FILES, open_files
from autotune.baselines.reading import Reading, read
from autotune.baselines.secrets import without_secrets
from autotune.baselines.tools.registry import tool_of
from autotune.errors import InvalidInput
from autotune.inputs.files import MAX_YAML_BYTES, read_yaml
from autotune.inputs.values import given
from autotune.models.resolve import MODEL_KEYS, resolve_model
from autotune.trials.placeholders import as_text

Kind = Literal["search", "inference"]

_JOBS = {"search": training, "inference": serving}
_WORDS = {"ranks_per_node": "GPUs a node", "visible_gpus": "visible GPUs", "gpus": "GPUs"}
_WORDS |= {"nodes": "node(s)", "data_parallel": "data-parallel ranks"}


def with_baseline(values: Mapping[str, Any], kind: Kind, *, detect: bool = True) -> dict[str, Any]:
    """Returns `values` with the job, the pins and the present layout that `baseline` gives.

    `baseline` becomes that layout, in our own settings. `baseline_files`, for the answer's evidence,
    then tells where the files are and what was read from them.
    """
    job, values = _JOBS[kind], given(values)
    if "baseline" not in values:
        return values
    try:
        own, paths, line = _sorted_out(values["baseline"], job.OWN_KEYS)
        if not (paths or line):
            # A whole config describes the job too, where nothing else does.
            whole = {} if values.keys() & {*MODEL_KEYS} else job.job_of(own)
            return whole | values | {"baseline": own}
        names, texts = [*paths, *[LINE] * bool(line)], {LINE: line} if line else {}
        files = open_files(names, texts, Path.cwd())
        if other := next((p for p in files.parts if p.tool.kind not in (kind, None)), None):
            raise InvalidInput(
                f"{files.shown(other.file)} is for {other.tool.title}. "
                f"Give it to `autotune {other.tool.kind}`."
            )
        reading = read(files, {})
        if "pp" in reading.found and "layers" not in reading.found and "model" in values:
            reading = read(files, {"layers": resolve_model(values).architecture.layers})
        _find_model(reading, values)
        theirs, layout, pins = job.settings_of(reading, values, own, detect)
    except InvalidInput as error:
        raise InvalidInput(f"baseline: {error}") from None
    overridden = {k: v for k, v in theirs.items() if as_text(values.get(k, v)) != as_text(v)}
    if "model" in values:
        overridden.pop("model", None)  # it most often describes the same model by another name
        theirs = {key: value for key, value in theirs.items() if key not in MODEL_KEYS}
    used = {part.file for part in files.parts} | files.sourced
    record = {
        "given": names,
        "folder": str(files.folder),
        "line": line and without_secrets(line),
        "digests": {file: digest(files.texts[file]) for file in sorted(used - {LINE})},
        "asked": [key for key in job.OWN_KEYS if key in values and key not in job.JOB_KEYS],
        "overridden": [*overridden],
        "read": _what_was_read(reading, job.OWN_KEYS, overridden, values),
        "warnings": _warnings(reading),
    }
    return theirs | pins | values | {"baseline": layout, "baseline_files": record}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _sorted_out(baseline: Any, own_keys: Sequence[str]) -> tuple[dict[str, Any], list[str], str]:
    """Returns the settings in our own words, the paths of other tools' files, and any command."""
    items = baseline if isinstance(baseline, list | tuple) else [baseline]
    if not 1 <= len(items) <= MAX_FILES:
        raise InvalidInput(f"it takes 1 to {MAX_FILES} files, not {len(items)}.")
    own, paths, lines = dict[str, Any](), [], []
    for item in items:
        if isinstance(item, Mapping):
            own |= item
        elif not isinstance(item, str | os.PathLike):
            raise InvalidInput("it must be settings, as in tp=2,pp=2, or a file of them.")
        elif os.path.exists(path := os.path.abspath(os.path.expanduser(item))):
            own |= (ours := _own_settings(path, own_keys))
            paths += [] if ours else [path]
        elif isinstance(item, str) and _is_command(item):
            lines.append(item)
        elif isinstance(item, str) and "=" in item:
            pairs = re.findall(r"([^\s,=]+)=([^\s=]*?)(?=[\s,]+[^\s,=]+=|[\s,]*$)|([^\s,]+)", item)
            own |= {(key or odd).replace("-", "_"): value for key, value, odd in pairs}
        else:
            paths += str(item).split(",") if "," in str(item) else [str(item)]
    if sum(map(len, lines)) > MAX_YAML_BYTES:
        raise InvalidInput(f"a command line may have at most {MAX_YAML_BYTES:,} characters.")
    full = (os.path.abspath(os.path.expanduser(path)) for path in paths)
    return own, list(dict.fromkeys(full)), " ".join(lines) + "\n" * bool(lines)


def _is_command(text: str) -> bool:
    return (
        bool(re.search(r"(^|\s)--?[a-z]|\s(serve|train|launch)\s|\.py\b", text))
        and " " in text.strip()
    ) or text.startswith("--")


def _own_settings(path: str, own_keys: Sequence[str]) -> dict[str, Any]:
    """Returns a file's settings if most of its keys are ours."""
    try:
        data = read_yaml(path) if os.path.isfile(path) else None
    except InvalidInput:
        return {}
    if not isinstance(data, dict):
        return {}
    is_ours = "evidence" in data or 2 * len(data.keys() & {*own_keys}) >= len(data)
    is_whole = "framework" in data or "engine" in data
    flat = {str(key).replace("-", "_"): "" for key in data}
    return (
        data
        if is_ours
        and (is_whole or not tool_of(flat, flags=False))
        and "init_device_mesh" not in data
        else {}
    )


def _find_model(reading: Reading, values: Mapping[str, Any]) -> None:
    """A folder that the files name lies where they are launched, which need not be here."""
    found, part = reading.found, reading.sources.get("model")
    if part and not os.path.exists(found["model"]):
        path = reading.files.find(found["model"], part.file)
        found["model"] = (
            path if path and os.path.exists(os.path.join(path, "config.json")) else found["model"]
        )
    if not values.keys() & {"model", "layers"} and not (
        "model" in found or {"layers", "hidden", "heads"} <= found.keys()
    ):
        unresolved = [why for key, why in reading.unresolved.items() if key in MODEL_KEYS]
        cause = (
            f"{', '.join(unresolved)} could not be resolved" if unresolved else "it names no model"
        )
        raise InvalidInput(
            f"{cause}. Name the model, as in --model llama-3-8b or --model Qwen/Qwen3-8B."
        )


def _what_was_read(
    reading: Reading,
    own_keys: Sequence[str],
    overridden: Mapping[str, Any],
    values: Mapping[str, Any],
) -> list[str]:
    files, found, sentences = reading.files, reading.found, []

    def phrase(key: str) -> str:
        return f"{found[key]} {_WORDS[key]}" if key in _WORDS else f"{key} {as_text(found[key])}"

    told = [key for key in (*_WORDS, *own_keys) if found.get(key) is not None]
    told = [key for key in dict.fromkeys(told) if key not in ("learned_positions", "bias")]
    for file in dict.fromkeys(part.file for part in files.parts):
        own = [key for key in told if key in reading.sources and reading.sources[key].file == file]
        parts = (part for part in files.parts if part.file == file)
        tools = dict.fromkeys(p.tool.title for p in parts if p.tool.kind and p.tool.keys)
        name = files.shown(file) + f" ({', '.join(tools)})" * bool(tools)
        sentences.append(f"From {name}: {', '.join(map(phrase, own)) or 'no setting of its own'}.")
    told = [key for key in told if key not in MODEL_KEYS]
    plain = ("none", 0, 1, False)
    if usual := [
        k for k in told if k not in reading.sources and found[k] not in plain and k not in values
    ]:
        sentences.append(f"It follows that: {', '.join(map(phrase, usual))}.")
    if overridden:
        sentences.append(f"Your flags replace their {', '.join(overridden)}.")
    return sentences + reading.notes


def _warnings(reading: Reading) -> list[str]:
    warnings = list(reading.files.notes)
    if reading.unresolved:
        warnings.append(
            f"These could not be resolved: {', '.join(dict.fromkeys(reading.unresolved.values()))}. "
            "Give their values as flags."
        )
    if reading.unmodelled:
        listed = ", ".join(dict.fromkeys(reading.unmodelled))
        warnings.append(f"These bear on memory or speed, and are not modelled: {listed}.")
    return list(map(without_secrets, warnings))
