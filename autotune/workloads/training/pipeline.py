"""Pipeline parallelism through torch.distributed.pipelining."""

from collections.abc import Mapping
from inspect import signature
from itertools import cycle

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.pipelining.schedules import get_schedule_class

from autotune.frameworks.torch.export import pipeline_schedule
from autotune.workloads.training.grid import Grid, Sharding
from autotune.workloads.training.layers import cross_entropy
from autotune.workloads.training.weights import replica_batch

# torch 2.9 lacks this keyword, so there the last stage keeps every output until the step ends.
_WITHOUT_OUTPUTS = dict.fromkeys(
    {"return_outputs"} & {*signature(ScheduleGPipe.step).parameters}, False
)


class Pipeline:
    """Runs the micro-batches of a step through this rank's stages, given by their index."""

    def __init__(self, stages: Mapping[int, nn.Module], grid: Grid) -> None:
        self.grid, job, layout = grid, grid.job, grid.layout
        self.inputs, self.targets = replica_batch(grid)
        self.loss_scale = 1.0
        count = len(layout.chunk_layers(job.shape.layers))
        self.is_first, self.is_last = 0 in stages, count - 1 in stages
        stages[min(stages)].register_forward_pre_hook(lambda *_: grid.pace.mark())
        # With the shapes given, no stage runs a pass of its own to find them.
        tokens = self.inputs[: layout.micro_batch].to("meta")
        residual = _activation(grid, grid.residual, tokens, job.shape.hidden)
        edges = [tokens, *[residual] * (count - 1)]
        edges.append(_activation(grid, grid.inner, tokens, job.shape.vocab))
        self.fuses_head = grid.fused_loss == "linear_cross_entropy"
        if self.fuses_head:
            edges[-1] = torch.empty((), device="meta", requires_grad=True)
        if self.fuses_head and self.is_last:  # every schedule runs its forward passes in order
            targets = cycle(self.targets.split(layout.micro_batch))
            stages[count - 1].register_forward_pre_hook(lambda _, given: (*given, next(targets)))
        parts = [
            PipelineStage(stage, i, count, grid.device, edges[i], edges[i + 1], group=grid.pp.group)
            for i, stage in stages.items()
        ]
        if grid.device.type == "cpu":
            # This greeting only warms NCCL up, and torch 2.9 gives its two ends different sizes.
            for part in parts:
                part._get_init_p2p_neighbors_ops = list
        self.schedule = get_schedule_class(pipeline_schedule(layout))(
            parts if len(parts) > 1 else parts[0],
            layout.accumulation,
            loss_fn=self._loss,
            scale_grads=False,
        )
        if not _WITHOUT_OUTPUTS:
            self.schedule._merge_outputs = lambda outputs: None  # it cannot join scalar losses

    def __call__(self, loss_scale: float) -> Tensor | None:
        """Returns the mean loss on the last stage."""
        self.loss_scale = loss_scale
        losses: list[Tensor] = []
        self.schedule.step(
            *([self.inputs] if self.is_first else []),
            target=self.targets if self.is_last else None,
            losses=losses if self.is_last else None,
            **_WITHOUT_OUTPUTS,
        )
        return torch.stack(losses).detach().sum() / loss_scale if losses else None

    def _loss(self, result: Tensor, targets: Tensor) -> Tensor:
        share = self.loss_scale / self.grid.layout.accumulation
        return (result if self.fuses_head else cross_entropy(result, targets, self.grid)) * share


def _activation(grid: Grid, sharding: Sharding, tokens: Tensor, width: int) -> Tensor:
    size = (*sharding.own_tokens(tokens).shape, -(-width // sharding.features.size))
    return torch.empty(size, dtype=grid.dtype, device="meta", requires_grad=True)
