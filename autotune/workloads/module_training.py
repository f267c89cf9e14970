"""Trains the user's own module with AdamW: under DDP, FSDP2 or DeepSpeed, on the inputs it gave."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from autotune.errors import InvalidInput
from autotune.frameworks.hyperparameters import LEARNING_RATE, MAX_GRAD_NORM
from autotune.jobs.training.sources.module_export import deepspeed_settings
from autotune.jobs.training.sources.module_job import ModuleJob
from autotune.specs.settings.training import Layout
from autotune.workloads.module_loading import loss_in, repeated_blocks

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class _Loss(nn.Module):
    """Autocast lies inside, because DeepSpeed turns off any that surrounds its engine."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.device_type, self.dtype = module, device.type, dtype

    def forward(self, **inputs: Any) -> Tensor:
        with torch.autocast(self.device_type, self.dtype, enabled=self.dtype != torch.float32):
            return loss_in(self.module(**inputs))


class ModuleTrainer:
    """`on_micro_batch` is called as each one starts."""

    def __init__(
        self,
        job: ModuleJob,
        layout: Layout,
        device: torch.device,
        module: nn.Module,
        inputs: Mapping[str, Any],
        on_micro_batch: Callable[[], None] = lambda: None,
    ) -> None:
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise InvalidInput("The module has no parameter to train.")
        self.layout, self.on_micro_batch = layout, on_micro_batch
        self.inputs, dtype = moved(inputs, device), _DTYPES[job.precision]
        blocks = repeated_blocks(module)
        for name in blocks if layout.recompute == "full" else ():
            module.set_submodule(name, checkpoint_wrapper(module.get_submodule(name)))
        self.model: Any = _Loss(module, device, dtype)
        if layout.framework == "deepspeed":
            import deepspeed

            deepspeed.init_distributed()
            self.model = deepspeed.initialize(
                model=self.model,
                config=deepspeed_settings(job, layout),
                model_parameters=self._trained(),
            )[0]
            return
        if layout.zero:
            self._shard([*map(module.get_submodule, blocks)], job, device)
        else:
            self.model.to(device)
        if not layout.zero and layout.dp > 1:
            # A module that leaves a parameter out of its loss would otherwise hang or raise.
            unused = job.module.has_unused_parameters
            self.model = DistributedDataParallel(
                self.model,
                init_sync=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=unused,
            )
        trained = self._trained()
        self.optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0, fused=True)
        # A small fixed scale, since these gradients are thrown away and every step should count.
        self.loss_scale = 128.0 if dtype == torch.float16 else 1.0

    def step(self) -> Tensor:
        """Returns the last micro-batch's loss."""
        model, count = self.model, self.layout.accumulation
        for number in range(1, count + 1):
            self.on_micro_batch()
            if self.layout.framework == "deepspeed":
                model.backward(loss := model(**self.inputs))
                model.step()
                continue
            waits = isinstance(model, DistributedDataParallel) and number < count
            with model.no_sync() if waits else nullcontext():
                loss = model(**self.inputs)
                (loss * (self.loss_scale / count)).backward()
        if self.layout.framework != "deepspeed":
            nn.utils.clip_grad_norm_(self._trained(), MAX_GRAD_NORM * self.loss_scale)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def _trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def _shard(self, blocks: list[nn.Module], job: ModuleJob, device: torch.device) -> None:
        dtype = torch.float32 if job.module.has_batch_norm else self.model.dtype
        options: dict[str, Any] = {
            "mesh": DeviceMesh.from_group(dist.group.WORLD, device.type),
            "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        }
        if self.layout.offload != "none":
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=not job.on_cpu)
        for block in blocks:
            fully_shard(block, reshard_after_forward=self.layout.zero == 3, **options)
        fully_shard(self.model, reshard_after_forward=False, **options)


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: moved(each, device) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(moved(each, device) for each in value)
    return value.to(device) if isinstance(value, Tensor) else value
