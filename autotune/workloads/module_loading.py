"""Loads and calls the user's `build`, finds the module's repeated blocks, and places its errors."""

import base64
import os
import pickle
import sys
import sysconfig
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import autotune
from autotune.errors import InvalidInput
from autotune.specs.inputs.values import suggestion
from autotune.trials.command import shortened

_CONTRACT = "`build(micro_batch)` must return a torch.nn.Module and a dict of its inputs"
_NOT_THE_USERS = (
    sysconfig.get_path("stdlib"),
    str(Path(autotune.__file__).parent) + os.sep,
    "<frozen",
)
_LISTS = (nn.ModuleList, nn.ModuleDict)


def load(source: Mapping[str, Any]) -> Callable[[int], Any]:
    """`source` is a `Builder.spec()`. The file runs as an imported one, and not as a script."""
    if "pickled" in source:
        sys.path += [each for each in source["path"] if each not in sys.path]
        return pickle.loads(base64.b64decode(source["pickled"]))
    file, name = Path(source["file"]), source["function"]
    sys.path.insert(0, str(file.parent))
    sys.argv[:] = [str(file)]  # for a file that parses its arguments as it is imported
    spec = spec_from_file_location(file.stem if file.stem not in sys.modules else "_built", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        functions = [k for k, v in vars(module).items() if callable(v) and not k.startswith("_")]
        hint = suggestion(name, functions) if functions else ""
        raise InvalidInput(f"{file.name} has no function {name}. {hint}".strip())
    return getattr(module, name)


def built(build: Callable[[int], Any], micro_batch: int) -> tuple[nn.Module, dict[str, Any]]:
    torch.manual_seed(0)  # so that every rank starts from the same weights
    match result := build(micro_batch):
        case (nn.Module() as module, Mapping() as inputs):
            return module.train(), dict(inputs)
    kinds = [type(each).__name__ for each in (result if isinstance(result, tuple) else [result])]
    raise InvalidInput(f"{_CONTRACT}. It returned {', '.join(kinds)}.")


def loss_in(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(())
    what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else None
    raise InvalidInput(
        "The module must return its loss as one number, or something with a `.loss`. "
        f"It returned {what or type(output).__name__ + ' without one'}."
    )


def repeated_blocks(root: nn.Module) -> list[str]:
    """Returns the names of the outermost modules that are built like another.

    Each becomes a unit of sharding and of recomputation, so none may share a parameter.
    """
    uses = Counter(id(p) for _, p in root.named_parameters(remove_duplicate=False))
    forms = Counter(map(_form, root.modules()))

    def within(parent: nn.Module, prefix: str, leaves: bool) -> Iterable[str]:
        for name, child in parent.named_children():
            inner = [each for each in child.children() if _has_parameters(each)]
            is_stack = isinstance(child, nn.Sequential) and all(
                any(map(_has_parameters, each.children())) for each in inner
            )
            is_called = isinstance(parent, nn.Sequential) and _has_parameters(child)
            could_be = is_called if leaves and not inner else bool(inner) and not is_stack
            is_own = all(uses[id(each)] == 1 for each in child.parameters())
            if could_be and is_own and forms[_form(child)] > 1 and not isinstance(child, _LISTS):
                yield prefix + name
            else:
                yield from within(child, f"{prefix}{name}.", leaves)

    return list(within(root, "", leaves=False)) or list(within(root, "", leaves=True))


def _form(module: nn.Module) -> Any:
    """A class says what its modules do, except a Sequential's."""
    return tuple(map(type, module.children())) if type(module) is nn.Sequential else type(module)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_the_users(file: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not (installed or file.startswith(_NOT_THE_USERS))


def users_files() -> list[str]:
    """Returns the files of the user's own that this process has imported."""
    spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    files = {file for space in spaces if isinstance(file := space.get("__file__"), str)}
    return sorted(os.path.abspath(f) for f in files if is_the_users(f) and os.path.isfile(f))


def users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """Returns the innermost line of the user's own code as Python shows it, or nothing."""
    own = [frame for frame in frames if is_the_users(frame.filename)]
    return "".join(
        f'\n  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
        for frame in own[-1:]
    )


def with_users_line(error: BaseException) -> str:
    message = shortened(str(error).strip().partition("\n")[0])
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "<module>"))
    return f"{type(error).__name__}: {message}{users_line(frames)}"
