"""The user's `build` function, named as FILE.py:NAME or given itself. Nothing here runs it."""

import base64
import hashlib
import inspect
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import read_bytes

_NO_FILE = "<python>"  # in the name of a function from a notebook or a prompt
_NAME = re.compile(rf"(.+\.py|{_NO_FILE})(?::([\w.<>]*))?", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Builder:
    name: str  # as it stands in a config
    file: str  # absolute
    function: str
    digest: str  # of its source, so that a study of an older version does not resume
    pickled: str | None = field(default=None, repr=False)  # never stored

    @property
    def in_a_file(self) -> bool:
        """Whether another process can find it by its name."""
        return self.function.isidentifier() and not self.file.endswith(_NO_FILE)

    def spec(self) -> dict[str, Any]:
        """Returns what a workload loads it from."""
        by_name = {"file": self.file, "function": self.function}
        return by_name | ({"pickled": self.pickled, "path": sys.path} if self.pickled else {})


def names_builder(model: Any) -> bool:
    if isinstance(model, str | os.PathLike):
        return bool(_NAME.fullmatch(os.fspath(model).strip())) and not os.path.isdir(model)
    return callable(model)


def named_builder(name: str, folder: Path | None = None) -> Builder:
    """Without reading its file. A file alone stands for its function `build`."""
    match = _NAME.fullmatch(name.strip())
    assert match is not None
    file, function = os.path.expanduser(match[1]), match[2] or "build"
    file = os.path.abspath(Path(folder or "", file))
    return Builder(name=f"{match[1]}:{function}", file=file, function=function, digest="")


def resolve_builder(model: Any, folder: Path | None = None) -> Builder:
    if callable(model):
        return _from_function(model)
    named = named_builder(os.fspath(model), folder)
    if not named.in_a_file:
        raise InvalidInput(
            f"{named.name} is not at the top of a file, so it cannot be loaded by its name. "
            "Pass the function itself, or move it there."
        )
    return Builder(**vars(named) | {"digest": _digest(read_bytes(named.file))})


def _from_function(function: Any) -> Builder:
    import cloudpickle

    if hasattr(function, "parameters") and hasattr(function, "forward"):
        raise InvalidInput(
            "model must be a function that builds the module, not a module. "
            "`build(micro_batch)` returns the module and a dict of its inputs."
        )
    inner = getattr(function, "func", function)  # of a functools.partial
    module, file, source = inspect.getmodule(inner), _NO_FILE, ""
    with suppress(TypeError, OSError):
        source, path = inspect.getsource(inner), inspect.getfile(inner)
        file = path if path.endswith(".py") and os.path.isfile(path) else file
    # By value, since the workload could not import a script, a notebook or a test.
    by_value = module is not None and "site-packages" not in file and module.__name__ != "__main__"
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        pickled = cloudpickle.dumps(function)
    except Exception as error:
        raise InvalidInput(
            f"The function cannot be sent to another process ({error}). "
            "Put it in a file, and name it as FILE.py:build."
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    name = getattr(inner, "__qualname__", "<callable>") + "<partial>" * (inner is not function)
    shown = os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file
    return Builder(
        name=f"{shown}:{name}",
        file=file,
        function=name,
        digest=_digest(source.encode()),
        pickled=base64.b64encode(pickled).decode(),
    )


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:12]
