"""Data parallelism on native torch: DDP at ZeRO stage 0, and FSDP2 above it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from autotune.workloads.torch_releases import WITHOUT_BUFFER_SYNC
from autotune.workloads.training.grid import Axis, Grid
from autotune.workloads.training.weights import micro_batches

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]  # of (model, inputs, targets)


def shard(
    module: nn.Module,
    grid: Grid,
    axis: Axis,
    *,
    is_root: bool = False,
    reduce_dtype: torch.dtype | None = None,  # left out, that of the stored weights
) -> None:
    """Makes `module` one unit of FSDP. The root's own parameters are needed again at once."""
    job, layout = grid.job, grid.layout
    options: dict[str, Any] = {}
    reduce_dtype = reduce_dtype or (grid.dtype if job.optimizer == "adamw-bf16" else torch.float32)
    if layout.offload != "none":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=not job.on_cpu)
    fully_shard(
        module,
        mesh=grid.mesh(axis),
        reshard_after_forward=layout.zero == 3 and not is_root,
        mp_policy=MixedPrecisionPolicy(param_dtype=grid.dtype, reduce_dtype=reduce_dtype),
        **options,
    )


def replicate(
    model: nn.Module, grid: Grid, ignored: Sequence[str] = (), *, bucket_views: bool = True
) -> nn.Module:
    if grid.replicas.size == 1:
        return model
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(ignored))
    return DistributedDataParallel(
        model,
        process_group=grid.replicas.group,
        init_sync=False,  # every replica drew the same weights
        find_unused_parameters=bool(grid.job.architecture.tower_parameters),  # text skips them
        gradient_as_bucket_view=bucket_views,
        **WITHOUT_BUFFER_SYNC,
    )


class Accumulation:
    """Runs the micro-batches of a step one after the other."""

    def __init__(self, model: nn.Module, grid: Grid, loss: Loss) -> None:
        self.model, self.grid, self.loss = model, grid, loss
        self.batches = micro_batches(grid)

    def __call__(self, loss_scale: float) -> Tensor:
        """Leaves the gradients averaged over the replicas, and returns the mean loss."""
        model, count = self.model, len(self.batches)
        total = torch.zeros((), device=self.grid.device)
        for number, batch in enumerate(self.grid.pace.marking(self.batches), 1):
            is_last = number == count
            if self.grid.layout.zero == 1:
                # Standing in for a sharded optimizer: one gather and one reduction a step.
                model.set_requires_gradient_sync(is_last)
                model.set_reshard_after_backward(is_last)
            waits = isinstance(model, DistributedDataParallel) and not is_last
            with model.no_sync() if waits else nullcontext():
                loss = self.loss(model, *batch) / count
                (loss * loss_scale).backward()
            total += loss.detach()
        return total
