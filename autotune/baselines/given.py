"""Tell apart what `baseline` may be given: our own settings, other tools' files, and a command."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.baselines.files import MAX_FILES
from autotune.baselines.tools import native
from autotune.baselines.tools.registry import tool_of
from autotune.errors import InvalidInput
from autotune.inputs.files import MAX_YAML_BYTES, read_yaml

_COMMAND = re.compile(r"(^|\s)--[a-z]|\s(serve|train|launch|\S+\.py)(\s|$)")
_PAIR_START = re.compile(r"\s+|,(?=\s*[\w-]+=)")  # a value may be a list, as in stage_layers=7,9


@dataclass(frozen=True)
class Given:
    own: dict[str, Any]
    paths: list[str]  # in full
    line: str


def sorted_out(baseline: Any, own_keys: Collection[str]) -> Given:
    items = baseline if isinstance(baseline, list | tuple) else [baseline]
    if not 1 <= len(items) <= MAX_FILES:
        raise InvalidInput(f"it takes 1 to {MAX_FILES} files, not {len(items)}.")
    own, paths, lines = dict[str, Any](), [], []
    for item in items:
        if isinstance(item, Mapping):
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
    if sum(map(len, lines)) > MAX_YAML_BYTES:
        raise InvalidInput(f"a command line may have at most {MAX_YAML_BYTES:,} characters.")
    return Given(own, list(dict.fromkeys(paths)), " ".join(lines) + "\n" * bool(lines))


def _own_settings(path: str, own_keys: Collection[str]) -> dict[str, Any] | None:
    """Returns None unless the file is a config of ours, or most of its keys are our settings."""
    try:
        data = read_yaml(path) if os.path.isfile(path) else None
    except InvalidInput:
        return None  # it may be a script
    if not isinstance(data, dict) or "init_device_mesh" in data:
        return None
    data.pop("hf_config", None)  # the workload's layout.json has one
    ours = len(data.keys() & {*own_keys})
    tool = tool_of({str(key).replace("-", "_"): "" for key in data}, flags=False)
    is_ours = ours == len(data) or (2 * ours >= len(data) and tool in (None, native.WORKLOAD))
    return data if is_ours or "evidence" in data else None
