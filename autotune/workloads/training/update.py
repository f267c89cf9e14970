"""The end of a step on native torch: loss scaling, clipping and the optimizer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from autotune.frameworks.hyperparameters import LEARNING_RATE, MAX_GRAD_NORM
from autotune.workloads.training.grid import Axis, Grid

FIRST_LOSS_SCALE = 2.0**12  # below the usual 2**16, which would spend the first steps overflowing
BUCKET_ELEMENTS = 2**24


@dataclass(frozen=True)
class StepResult:
    loss: Tensor | None  # the mean over this rank's tokens; None before the last pipeline stage
    grad_norm: float | None
    skipped: bool  # an fp16 gradient overflowed, so nothing was updated


@dataclass(frozen=True)
class Trained:
    parameter: Tensor
    copies: int  # ranks that hold the very same gradient
    divisor: float = 1  # still to be applied to its gradient


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class _MuonWithAdamW:
    """Muon updates the blocks' matrices, and AdamW the vectors and the tables."""

    def __init__(self, matrices: list[Tensor], others: list[Tensor]) -> None:
        self.optimizers = [torch.optim.Muon(matrices, LEARNING_RATE, weight_decay=0.0)]
        self.optimizers += [make_optimizer("adamw", others)] if others else []

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()


def make_optimizer(name: str, parameters: Iterable[Tensor], vocab: int = 0) -> Any:
    if name == "muon":
        kinds: dict[bool, list[Tensor]] = {True: [], False: []}
        for each in parameters:
            kinds[each.dim() == 2 and len(each) != vocab].append(each)
        return _MuonWithAdamW(kinds[True], kinds[False])
    if name == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(parameters, LEARNING_RATE, scale_parameter=False, relative_step=False)
    if name == "adamw-8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(parameters, LEARNING_RATE, weight_decay=0.0)
    return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0.0, fused=True)


def sum_gradients(parameters: Sequence[Tensor], axis: Axis) -> None:
    if axis.size == 1:
        return
    small: list[Tensor] = []
    for number, parameter in enumerate(parameters, 1):
        gradient = local(parameter.grad)
        if gradient.numel() >= BUCKET_ELEMENTS:
            dist.all_reduce(gradient, group=axis.group)
        else:
            small.append(gradient)
        sizes = [each.numel() for each in small]
        if small and (sum(sizes) >= BUCKET_ELEMENTS or number == len(parameters)):
            bucket = torch.cat([each.flatten() for each in small])
            dist.all_reduce(bucket, group=axis.group)
            for each, total in zip(small, bucket.split(sizes), strict=True):
                each.copy_(total.view_as(each))
            small = []


class Updater:
    """Works on local shards, so that one fused kernel serves parameters on different meshes."""

    def __init__(self, grid: Grid, trained: Sequence[Trained]) -> None:
        self.grid, self.trained = grid, trained
        self.scales_loss = grid.job.precision == "fp16"
        self.loss_scale = FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self._shards: list[tuple[Trained, Tensor]] = []
        self._optimizer: Any = None

    def step(self, loss: Tensor | None) -> StepResult:
        if self._optimizer is None:  # FSDP moves the shards once more in its first forward pass
            shards = [(each, local(each.parameter)) for each in self.trained]
            self._shards = [(each, shard) for each, shard in shards if shard.numel()]
            job, own = self.grid.job, [shard for _, shard in self._shards]
            self._optimizer = make_optimizer(job.optimizer, own, job.shape.vocab)
        kinds: dict[tuple[int, float], list[Tensor]] = {}
        for each, shard in self._shards:
            if each.parameter.grad is not None:
                shard.grad = local(each.parameter.grad)
                kinds.setdefault((each.copies, each.divisor), []).append(shard.grad)
        norm = self._norm(kinds)
        skipped = self.scales_loss and not isfinite(norm)
        if skipped:
            self.loss_scale /= 2
        else:
            clipping = min(1.0, MAX_GRAD_NORM / (norm + 1e-6))
            for (_, divisor), gradients in kinds.items():
                torch._foreach_mul_(gradients, clipping / (divisor * self.loss_scale))
            self._optimizer.step()
        self._optimizer.zero_grad()
        for each in self.trained:
            each.parameter.grad = None
        return StepResult(loss, None if skipped else norm, skipped)

    def _norm(self, kinds: dict[tuple[int, float], list[Tensor]]) -> float:
        square = torch.zeros((), device=self.grid.device)
        for (copies, divisor), gradients in kinds.items():
            norm = torch.nn.utils.get_total_norm(gradients).to(self.grid.device)
            square += (norm / (divisor * self.loss_scale)).square() / copies
        dist.all_reduce(square)
        return square.sqrt().item()
