"""Tell apart what `baseline` may be given: our own settings, other tools' files, and a command."""

import json
import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.files import DICT, LINE, MAX_FILES
from autotune.frameworks.baseline.registry import tool_of
from autotune.frameworks.torchtitan import reader as native
from autotune.frameworks.user_files.sections import key_name
from autotune.specs.inputs.files import MAX_YAML_BYTES, read_yaml

_COMMAND = re.compile(r"(^|\s)--[a-z]|\s(serve|train|launch|\S+\.py)(\s|$)")
_PAIR_START = re.compile(r"\s+|,(?=\s*[\w-]+=)")  # a value may be a list, as in stage_layers=7,9


@dataclass(frozen=True)
class Given:
    own: dict[str, Any]
    paths: list[str]  # in full
    texts: dict[str, str]  # of a command line and of a dict, by the names that they go by


def sorted_out(baseline: Any, own_keys: Collection[str]) -> Given:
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
    return Given(own, list(dict.fromkeys(paths)), texts)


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
    return tool_of(names, flags=False) not in (None, native.WORKLOAD)
