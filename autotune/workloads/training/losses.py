"""The fused losses, which take a chunk of tokens at a time and keep only their gradients.

They hold what Liger's kernels and torchtitan's chunked loss hold, in ordinary operations.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_CHUNKS, MOST_CHUNK_TOKENS = 8, 1024
Summed = Callable[[Tensor, Tensor], Tensor]  # of (logits, targets), over their tokens


def _chunks(tokens: int) -> list[slice]:
    size = min(MOST_CHUNK_TOKENS, -(-tokens // LEAST_CHUNKS))
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _loss_and_slope(logits: Tensor, targets: Tensor, summed: Summed) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_()
        loss = summed(leaf, targets)
    return loss.detach(), torch.autograd.grad(loss, leaf)[0]


class InPlaceLoss(torch.autograd.Function):
    """`cross_entropy`: the logits are overwritten by their gradient, with no whole fp32 copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, summed: Summed) -> Tensor:
        slopes, total = logits.data, logits.new_zeros((), dtype=torch.float32)
        for chunk in _chunks(len(targets)):
            loss, slopes[chunk] = _loss_and_slope(slopes[chunk], targets[chunk], summed)
            total += loss
        ctx.save_for_backward(slopes)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0].mul_(grad), None, None


class LinearLoss(torch.autograd.Function):
    """`linear_cross_entropy`: the output layer and its loss, so the logits never exist whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, summed: Summed) -> Tensor:
        grad_x, grad_weight = torch.empty_like(x), torch.zeros_like(weight)
        total = x.new_zeros((), dtype=torch.float32)
        for chunk in _chunks(len(targets)):
            loss, slope = _loss_and_slope(F.linear(x[chunk], weight), targets[chunk], summed)
            grad_x[chunk] = slope @ weight
            grad_weight.addmm_(slope.T, x[chunk])
            total += loss
        ctx.save_for_backward(grad_x, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_x, grad_weight = ctx.saved_tensors
        return grad_x.mul_(grad), grad_weight.mul_(grad), None, None
