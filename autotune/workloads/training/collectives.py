"""An axis of ranks, and the differentiable collectives along it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in a single coordinate."""

    size: int = 1
    index: int = 0
    group: Any = None
    stride: int = 1  # between the numbers of neighbouring ranks

    def part(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.tensor_split(self.size, dim)[self.index]


ALONE = Axis()


@dataclass(frozen=True)
class Split:
    """A tensor is cut along `dim` over `axis`. With no `dim`, each rank holds all of it.

    `gather` and `reduce` are adjoint: the gradient of each is the other.
    """

    axis: Axis = ALONE
    dim: int | None = None

    @property
    def moves(self) -> bool:
        return self.axis.size > 1

    def part(self, tensor: Tensor) -> Tensor:
        return tensor if self.dim is None else self.axis.part(tensor, self.dim)

    def gather(self, shard: Tensor) -> Tensor:
        """The whole tensor, for ranks that each go on to do a different part of the work."""
        return _Adjoint.apply(shard, self.all_gather, self.reduce_scatter) if self.moves else shard

    def reduce(self, term: Tensor) -> Tensor:
        """This rank's part of the sum of the ranks' terms."""
        return _Adjoint.apply(term, self.reduce_scatter, self.all_gather) if self.moves else term

    def all_gather(self, shard: Tensor) -> Tensor:
        if self.dim is None or not self.moves:
            return shard
        stacked = shard.new_empty(self.axis.size, *shard.shape)
        dist.all_gather_single(stacked.flatten(0, 1), shard.contiguous(), self.axis.group)
        return stacked.movedim(0, self.dim).flatten(self.dim, self.dim + 1)

    def reduce_scatter(self, term: Tensor) -> Tensor:
        if not self.moves:
            return term
        if self.dim is None:
            # Autograd or a recomputation policy may still hold `term`.
            total = term.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=self.axis.group)
            return total
        stacked = term.unflatten(self.dim, (self.axis.size, -1)).movedim(self.dim, 0).contiguous()
        shard = term.new_empty(stacked.shape[1:])
        dist.reduce_scatter_single(shard, stacked.flatten(0, 1), group=self.axis.group)
        return shard


WHOLE = Split()


def exchange(rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """All-to-all: `sent[i]` rows go to rank i, and `received[i]` come from it."""

    def swap(tensor: Tensor, going: list[int], coming: list[int]) -> Tensor:
        result = tensor.new_empty(sum(coming), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), coming, going, axis.group)
        return result

    return _Adjoint.apply(
        rows, lambda x: swap(x, sent, received), lambda grad: swap(grad, received, sent)
    )


class _Adjoint(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, apply: Any, transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return apply(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None
