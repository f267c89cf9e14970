"""Have an architecture read off the real transformers model, in another process, and cache it."""

import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import read_cache, write_cache
from autotune.specs.models.architecture import Architecture, Block, Stack
from autotune.specs.models.parts.attention import CrossAttention, LatentAttention, SelfAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.linear import Linear
from autotune.specs.models.parts.part import Norm, Projection
from autotune.specs.models.parts.recurrent import Recurrent

_PACKAGE = Path(__file__).parents[2]
_LIMIT_SECONDS = 300
_COUNTS = re.compile(r"(_layers|^n_layer|^depth|(local|routed)_experts)$")
_MOST_MODULES = 4096
_PARTS = (SelfAttention, CrossAttention, LatentAttention, Recurrent, FeedForward, Norm, Projection)
_CLASSES = {each.__name__: each for each in (Architecture, Stack, Block, Linear, *_PARTS)}


class CannotBuild(Exception):
    """Its text is a clause, such as "transformers is not installed"."""


@dataclass(frozen=True)
class Reading:
    architecture: Architecture
    notes: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        """Each kind of block is written once, and a stack lists the kinds by their numbers."""
        kinds = self.architecture.kinds
        return {
            "blocks": [_encoded(block, ()) for block in kinds],
            "architecture": _encoded(self.architecture, kinds),
            "notes": list(self.notes),
        }

    @staticmethod
    def from_json(data: Any) -> "Reading | None":
        if not data:
            return None
        try:
            kinds = _decoded(data["blocks"], ())
            return Reading(_decoded(data["architecture"], kinds), tuple(data["notes"]))
        except (KeyError, TypeError, IndexError) as error:
            raise InvalidInput(f"The config's inspected_model is damaged ({error!r}).") from None


def _encoded(value: Any, kinds: tuple[Block, ...]) -> Any:
    if kinds and isinstance(value, Block):
        return kinds.index(value)
    if isinstance(value, Linear):
        defaults = {name: Linear._field_defaults.get(name) for name in Linear._fields}
    elif is_dataclass(value):
        defaults = {each.name: each.default for each in fields(value)}
    else:
        return [_encoded(each, kinds) for each in value] if isinstance(value, tuple) else value
    own = {name: getattr(value, name) for name in defaults}
    stated = {name: _encoded(each, kinds) for name, each in own.items() if each != defaults[name]}
    return {"class": type(value).__name__} | stated


def _decoded(value: Any, kinds: tuple[Block, ...]) -> Any:
    if not isinstance(value, dict):
        return tuple(_decoded(each, kinds) for each in value) if isinstance(value, list) else value
    own = {name: _decoded(each, kinds) for name, each in value.items() if name != "class"}
    if "blocks" in own:
        own["blocks"] = tuple(kinds[number] for number in own["blocks"])
    return _CLASSES[value["class"]](**own)


def keys_in_use(keys: list[str], *model_types: str) -> list[str]:
    """Returns those that the installed transformers' code for these models names.

    Its files are searched as text, which is a thousand times quicker than importing them.
    """
    root = _transformers_folder() if keys else None
    if root is None:
        return keys
    folders = {name.removesuffix("_text").replace("-", "_") for name in model_types}
    files = [file for name in folders for file in (root / "models" / name).glob("[cm]o*.py")]
    source = "".join(
        f.read_text(encoding="utf-8") for f in (*files, root / "configuration_utils.py")
    )
    return [key for key in keys if any(f"{before}{key}" in source for before in '."')]


def transformers_has(model_type: str) -> bool:
    root = _transformers_folder()
    return bool(root and model_type.isidentifier() and (root / "models" / model_type).is_dir())


def _transformers_folder() -> Path | None:
    with suppress(ImportError, ValueError):
        if (spec := find_spec("transformers")) and spec.origin:
            return Path(spec.origin).parent
    return None


def inspected(config: dict[str, Any]) -> Reading:
    if _transformers_folder() is None:
        raise CannotBuild(
            "transformers, which could build it, is not installed "
            "(pip install 'parallel-autotune[all]')"
        )
    _check_size(config)
    key = _cache_key(config)
    if reading := read_cache("models", key, Reading.from_json):
        return reading
    answer = _built(config)
    if "error" in answer:
        raise CannotBuild(answer["error"])
    write_cache("models", key, answer)
    reading = Reading.from_json(answer)
    assert reading
    return reading


def _check_size(config: dict[str, Any]) -> None:
    """Even on the meta device, a million layers or experts would take minutes to build."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_size(value)
        elif isinstance(value, int) and _COUNTS.search(key) and value > _MOST_MODULES:
            raise InvalidInput(f"{key:.60} must be at most {_MOST_MODULES:,}, not {value:,}.")


def _cache_key(config: dict[str, Any]) -> str:
    """An entry holds for one config, one release of transformers and one version of the reader."""
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    from importlib import metadata  # slow to import, and every command loads this module

    digest.update(metadata.version("transformers").encode())
    for source in sorted(_PACKAGE.glob("workloads/inspect_model*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _built(config: dict[str, Any]) -> dict[str, Any]:
    # The working folder may be a checkpoint with Python files, so it is kept off the path.
    start = (
        f"import sys; sys.path[0] = {str(_PACKAGE.parent)!r}; "
        "from autotune.workloads.inspect_model import main; main()"
    )
    try:
        done = subprocess.run(
            [sys.executable, "-c", start],
            input=json.dumps(config),
            env=os.environ
            | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"transformers did not build it within {_LIMIT_SECONDS} s"}
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (IndexError, ValueError, TypeError):
        last = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        return {"error": f"the process that was to build it failed ({last:.200})"}
