"""Linear layers, norms, embeddings and fused losses, for any tensor-parallel layout.

The fused losses take a chunk of tokens at a time and keep only their gradients. They hold what
Liger's kernels and torchtitan's chunked loss hold, in ordinary operations.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from autotune.workloads.training.grid import (
    ALONE,
    INPUTS,
    OUTPUTS,
    SEQUENCE,
    Axis,
    Grid,
    Product,
    Split,
)
from autotune.workloads.training.weights import Sharded

LEAST_CHUNKS, MOST_CHUNK_TOKENS = 8, 1024
Summed = Callable[[Tensor, Tensor], Tensor]  # of (logits, targets), over their tokens

EPSILON = 1e-5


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


def multiply(x: Tensor, weight: Tensor, product: Product, grid: Grid) -> Tensor:
    if grid.pp.size == 1:
        # As autocast does. In a pipeline, every micro-batch in flight would keep its own cast.
        weight = weight.to(x.dtype)
    if product.gather_input.moves or product.gather_weight.moves or weight.dtype != x.dtype:
        return product.reduce_output.reduce(_GatheredMatmul.apply(x, weight, product))
    return product.reduce_output.reduce(F.linear(x, weight))


class _GatheredMatmul(torch.autograd.Function):
    """Keeps only the shards for its backward pass, and gathers them again there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, product: Product) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.product = product
        whole_weight = product.gather_weight.all_gather(weight.to(x.dtype))
        return F.linear(product.gather_input.all_gather(x), whole_weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        inputs, weights = ctx.product.gather_input, ctx.product.gather_weight
        grad_x = inputs.reduce_scatter(grad @ weights.all_gather(weight.to(x.dtype)))
        grad_weight = grad.flatten(0, 1).T @ inputs.all_gather(x).flatten(0, 1)
        return grad_x, weights.reduce_scatter(grad_weight).to(weight.dtype), None


class Linear(Sharded):
    """`stacked` matrices side by side, such as a gate and its up projection, are each cut alike."""

    def __init__(
        self,
        grid: Grid,
        name: str,
        product: Product,
        inputs: int,
        outputs: int,
        *,
        bias: bool,
        stacked: int = 1,
    ) -> None:
        super().__init__(grid, name)
        self.product = product
        by_output = Split(product.result.features, 1)
        splits = [by_output, *(Split(axis, 2) for axis in product.inputs)]
        self.keep("weight", self.random("weight", stacked, outputs, inputs), splits, product.copies)
        if bias:
            values = self.random("bias", stacked, outputs)
            self.keep("bias", values, [by_output], product.result.token_axes)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.use("weight")
        if "bias" not in self.placements:
            return multiply(x, weight, self.product, self.grid)
        bias = self.use("bias").to(x.dtype)
        if self.grid.layout.tp == 1 and (weight.dtype == x.dtype or self.grid.pp.size == 1):
            return F.linear(x, weight.to(x.dtype), bias)  # one kernel
        return multiply(x, weight, self.product, self.grid) + bias


class Norm(Sharded):
    """LayerNorm or RMSNorm, by the model's family: of the residual stream, or of each head."""

    def __init__(self, grid: Grid, name: str, *, per_head: bool = False) -> None:
        super().__init__(grid, name)
        self.centred = not (grid.shape.gated or per_head)
        if per_head:
            self.width, self.axis = grid.shape.head_dim, ALONE
            copies = (*grid.inner.token_axes, grid.inner.features)
        else:
            self.width, self.axis = grid.shape.hidden, grid.residual.features
            copies = grid.residual.token_axes
        self.keep("scale", 1 + self.random("scale", self.width), [Split(self.axis, 0)], copies)
        if self.centred:
            self.keep("bias", self.random("bias", self.width), [Split(self.axis, 0)], copies)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.use("scale").to(x.dtype)
        bias = self.use("bias").to(x.dtype) if self.centred else None
        if self.axis.size > 1:
            scaled = _SplitNorm.apply(x, self.axis, self.centred) * scale
            return scaled if bias is None else scaled + bias
        if self.centred:
            return F.layer_norm(x, (self.width,), scale, bias, EPSILON)
        return F.rms_norm(x, (self.width,), scale, EPSILON)


class _SplitNorm(torch.autograd.Function):
    """Normalises features that are cut across ranks, with one small all-reduce each way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, centred: bool) -> Tensor:
        wide = x.float()
        mean, square = _means(axis, wide, wide.square())
        mean = mean * centred
        inverse = (square - mean.square() + EPSILON).rsqrt()
        normal = ((wide - mean) * inverse).to(x.dtype)
        ctx.save_for_backward(normal, inverse)
        ctx.axis, ctx.centred = axis, centred
        return normal

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        normal, inverse = ctx.saved_tensors
        wide = grad.float()
        mean, along = _means(ctx.axis, wide, wide * normal)
        return ((wide - mean * ctx.centred - normal * along) * inverse).to(grad.dtype), None, None


def _means(axis: Axis, *tensors: Tensor) -> tuple[Tensor, ...]:
    means = torch.stack([tensor.mean(-1, keepdim=True) for tensor in tensors])
    dist.all_reduce(means, group=axis.group)
    return (means / axis.size).unbind()


class TokenTable(Sharded):
    """Turns tokens into vectors, and vectors into logits. The one is the other's transpose."""

    def __init__(self, grid: Grid, name: str) -> None:
        super().__init__(grid, name)
        product, shape = grid.expand, grid.shape
        values = self.random("weight", shape.vocab, shape.hidden)
        if padding := -shape.vocab % grid.inner.features.size:
            values = F.pad(values, (0, 0, 0, padding))
        splits = [Split(grid.inner.features, OUTPUTS), *(Split(a, INPUTS) for a in product.inputs)]
        self.keep("weight", values, splits, product.copies)

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        """Given `targets`, it returns their mean loss in place of the logits."""
        grid, product, weight = self.grid, self.grid.expand, self.use("weight")
        if targets is not None:
            rows, summed = product.gather_input.gather(x).flatten(0, 1), partial(_summed_loss, grid)
            total = LinearLoss.apply(rows, weight.to(x.dtype), targets.flatten(), summed)
            return total / targets.numel()
        if x.is_floating_point():
            return multiply(x, weight, product, grid)
        for split in grid.residual.tokens:
            x = x if split == product.gather_input else split.part(x)
        weight = product.gather_weight.gather(weight)
        if grid.inner.features.size == 1:
            return F.embedding(x, weight).to(grid.dtype)
        rows, held = _own_rows(x, len(weight), grid.inner.features)
        return product.gather_input.reduce(F.embedding(rows, weight).to(grid.dtype) * held)


class PositionTable(Sharded):
    def __init__(self, grid: Grid) -> None:
        super().__init__(grid, "positions")
        values = self.random(
            "weight", max(grid.shape.learned_positions, grid.job.seq_len), grid.shape.hidden
        )
        self.keep("weight", values, [Split(grid.residual.features, 1)], grid.residual.token_axes)

    def forward(self, x: Tensor) -> Tensor:
        positions = self.grid.positions[None]
        for split in self.grid.residual.tokens:
            positions = split.part(positions) if split.dim == SEQUENCE else positions
        return x + F.embedding(positions, self.use("weight")).to(x.dtype)


def token_shards(grid: Grid) -> int:
    return prod(axis.size for axis in grid.inner.token_axes)


def cross_entropy(logits: Tensor, targets: Tensor, grid: Grid) -> Tensor:
    """Its sum over the ranks that hold other tokens is the mean over the micro-batch."""
    targets, axis = grid.inner.own_tokens(targets), grid.inner.features
    if grid.fused_loss == "cross_entropy":
        summed = partial(_summed_loss, grid)
        total = InPlaceLoss.apply(logits.flatten(0, 1), targets.flatten(), summed)
        return total / (targets.numel() * token_shards(grid))
    if axis.size == 1:
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
    losses = _SplitCrossEntropy.apply(logits, targets, axis, grid.shape.vocab)
    return losses.mean() / token_shards(grid)


def _summed_loss(grid: Grid, logits: Tensor, targets: Tensor) -> Tensor:
    axis = grid.inner.features
    if axis.size == 1:
        return F.cross_entropy(logits.float(), targets, reduction="sum")
    return _SplitCrossEntropy.apply(logits, targets, axis, grid.shape.vocab).sum()


class _SplitCrossEntropy(torch.autograd.Function):
    """Over logits that are cut by vocabulary, without gathering them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, axis: Axis, vocab: int) -> Tensor:
        width = logits.shape[-1]
        shifted = logits.to(torch.float32, copy=True)
        shifted[..., max(0, vocab - axis.index * width) :] = -torch.inf  # the padding
        largest = shifted.amax(-1, keepdim=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX, axis.group)
        shifted -= largest
        rows, held = _own_rows(targets, width, axis)
        chosen = torch.where(held, shifted.gather(-1, rows[..., None]), 0)
        sums = torch.stack([chosen, shifted.exp_().sum(-1, keepdim=True)])
        dist.all_reduce(sums, group=axis.group)
        slope = shifted.div_(sums[1]).scatter_add_(-1, rows[..., None], -held.float())
        ctx.save_for_backward(slope)
        ctx.dtype = logits.dtype
        return sums[1].log() - sums[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0].mul_(grad).to(ctx.dtype), None, None, None


def _own_rows(tokens: Tensor, rows: int, axis: Axis) -> tuple[Tensor, Tensor]:
    """Each token's row in this rank's part of the vocabulary, and whether it is there at all."""
    local = tokens - axis.index * rows
    return local.clamp(0, rows - 1), ((local >= 0) & (local < rows))[..., None]
