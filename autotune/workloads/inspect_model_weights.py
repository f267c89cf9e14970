"""The matrices and sizes of a transformers module, found without knowing its class."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from autotune.specs.models.parts.linear import Linear
from autotune.specs.models.parts.part import Norm, Part

_P = TypeVar("_P", bound=Part)
_NO_MATRIX = re.compile(r"bias|A_log|conv|pos|_ape|embed|norm|time_|lambda|\bD\b", re.IGNORECASE)


class Matrix(NamedTuple):
    path: str  # within its block
    inputs: int
    outputs: int
    bias: bool = False
    copies: int = 1  # the experts in a tensor of three dimensions

    @property
    def weights(self) -> int:
        return self.copies * self.inputs * self.outputs

    @property
    def leaf(self) -> str:
        return self.path.rpartition(".")[2]

    def turned(self) -> "Matrix":
        return self._replace(inputs=self.outputs, outputs=self.inputs)

    def named(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.path, re.IGNORECASE))

    def linear(self, name: str = "", **fields: Any) -> Linear:
        """Without a name it has no known role, and every rank is taken to hold it whole."""
        own = Linear(self.leaf, self.inputs, self.copies * self.outputs, "none", self.bias)
        named = own._replace(name=name, cut="outputs") if name else own
        return named._replace(module=self.path, **fields)


class Unit:
    """Modules of one block that together make a part, apart from the block's own norms."""

    def __init__(self, members: dict[str, nn.Module], config: Any, without: set[int]) -> None:
        self.members, self.config = members, config
        self.modules = [each for member in members.values() for each in member.modules()]
        held = {id(p): p for m in members.values() for p in m.parameters() if id(p) not in without}
        self.parameters = sum(each.numel() for each in held.values())
        self.matrices = [m for path, member in members.items() for m in matrices(member, path)]
        self.kind = type(next(iter(members.values()))).__name__

    def size(self, *names: str) -> int:
        """Returns the first of these attributes that a module has, or else the config, or 0."""
        return size_of(self.modules, *names) or size_of([self.config], *names)

    def find(self, pattern: str) -> Matrix | None:
        return next((each for each in self.matrices if each.named(pattern)), None)


def size_of(owners: Iterable[Any], *names: str) -> int:
    for owner in owners:
        for name in names:
            value = attribute(owner, name)
            if isinstance(value, int) and not isinstance(value, bool) and value > 0:
                return value
    return 0


def attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except (RuntimeError, ValueError):  # a config raises for a size that differs by layer
        return None


def matrices(module: nn.Module, prefix: str) -> Iterator[Matrix]:
    for path, owner in module.named_modules(prefix=prefix):
        for name, tensor in owner.named_parameters(recurse=False):
            shape, biased = tuple(tensor.shape), getattr(owner, "bias", None) is not None
            if isinstance(owner, nn.Conv1d) and shape[2:] == (1,) and name == "weight":
                shape = shape[:2]  # a linear layer by another name
            elif isinstance(owner, nn.Embedding | nn.modules.conv._ConvNd):
                continue
            if len(shape) not in (2, 3) or _NO_MATRIX.search(name) or is_norm(owner):
                continue
            outputs, inputs = shape[-2:]
            if type(owner).__name__ == "Conv1D":  # GPT-2's, which is stored transposed
                outputs, inputs = inputs, outputs
            own = path.removesuffix(".linear") if name == "weight" else f"{path}.{name}"
            copies = shape[0] if len(shape) == 3 else 1
            yield Matrix(own, inputs, outputs, biased and name == "weight", copies)


def is_norm(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None
    return is_leaf and bool(re.search("Norm|RMS", type(module).__name__))


def read_norm(module: nn.Module, hidden: int) -> Norm:
    kind: Any = type(module)
    rms = getattr(module, "bias", None) is None
    norm = Norm(hidden=hidden, rms=rms, keeps_fp32=rms and _keeps_fp32(kind))
    held = sum(each.numel() for each in module.parameters())
    return replace(norm, extra_parameters=held - norm.parameters)


@cache
def _keeps_fp32(kind: type[nn.Module]) -> bool:
    """Runs a small one, and sees whether its backward pass keeps 8 bytes of each value."""
    kept: list[torch.Tensor] = []
    try:
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            kind(8).bfloat16()(torch.ones(2, 8, dtype=torch.bfloat16, requires_grad=True))
    except (TypeError, AttributeError, RuntimeError):  # it takes more than a width
        return False
    sizes = {each.data_ptr(): each.element_size() for each in kept if each.shape == (2, 8)}
    return sum(sizes.values()) >= 8


def holding(part: _P, linears: Iterable[Linear], parameters: int) -> _P:
    """Returns the part with these linear layers, and with exactly so many parameters."""
    stated = replace(part, stated_linears=tuple(linears), extra_parameters=0)
    return replace(stated, extra_parameters=parameters - stated.parameters)
