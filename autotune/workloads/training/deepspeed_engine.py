"""Training on the real DeepSpeed engine, started from the JSON that `export` writes."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from filelock import FileLock
from torch import Tensor, nn

from autotune.frameworks.deepspeed.export import compiles_cpu_adam
from autotune.workloads.training.grid import Grid
from autotune.workloads.training.layers import TokenTable, cross_entropy
from autotune.workloads.training.model import Block, build_stage, layer_makers, own_model_loss
from autotune.workloads.training.replicas import Loss
from autotune.workloads.training.update import StepResult, make_optimizer
from autotune.workloads.training.weights import micro_batches

Settings = dict[str, Any]


def prepare_for_cpu() -> None:
    # Joining would first compile a shared-memory all-reduce, for minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # The engine imports this later, and its torch.compile takes half a second.
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def start(grid: Grid) -> None:
    deepspeed.init_distributed()
    if grid.job.on_cpu and grid.job.optimizer == "muon" and not grid.layout.compile:
        torch.compiler.set_stance("force_eager")  # its update would first be compiled, for minutes
    if compiles_cpu_adam(grid.job, grid.layout):
        build_cpu_adam()


def build_cpu_adam() -> None:
    """torch's lock on a build outlives a killed trial, and would hang every later one.

    So builds go in a folder of our own, under a lock that dies with its holder.
    """
    from deepspeed.ops.op_builder import CPUAdamBuilder

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "autotune" / f"deepspeed-{deepspeed.__version__}-torch-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    # DeepSpeed looks for ninja on PATH, and its own lies beside Python.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    with FileLock(folder / "build.lock"):
        for stale in folder.glob("*/lock"):
            stale.unlink()
        CPUAdamBuilder().load(verbose=False)


def sharded_init(grid: Grid, settings: Settings) -> AbstractContextManager[Any]:
    """At ZeRO-3, cuts up each module as soon as it is made."""
    if grid.layout.zero < 3:
        return nullcontext()
    group = {"data_parallel_group": grid.replicas.group} if grid.layout.tp > 1 else {}
    return deepspeed.zero.Init(config_dict_or_path=settings, dtype=grid.dtype, **group)


class DeepSpeedTrainer:
    def __init__(
        self, grid: Grid, settings: Settings, model: nn.Module, loss: Loss, mpu: Any = None
    ) -> None:
        self.grid, self.loss = grid, loss
        self.batches = micro_batches(grid)
        own = None if "optimizer" in settings else partial(make_optimizer, grid.job.optimizer)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.engine = deepspeed.initialize(
            model=model, config=settings, model_parameters=trained, optimizer=own, mpu=mpu
        )[0]
        if grid.layout.compile:
            self.engine.compile()

    def step(self) -> StepResult:
        engine = self.engine
        skipped_before = engine.skipped_steps
        loss = self._pipelined() if self.grid.layout.pp > 1 else self._accumulated()
        skipped = engine.skipped_steps > skipped_before
        norm = engine.get_global_grad_norm()
        return StepResult(loss, None if norm is None or skipped else float(norm), skipped)

    def _pipelined(self) -> Tensor | None:
        loss = self.engine.train_batch(self.grid.pace.marking(self.batches))
        return loss if self.engine.is_last_stage() else None

    def _accumulated(self) -> Tensor:
        total = torch.zeros((), device=self.grid.device)
        for batch in self.grid.pace.marking(self.batches):
            loss = self.loss(self.engine, *batch)
            total += loss.detach()
            self.engine.backward(loss)
            self.engine.step()
        return total / len(self.batches)


def own_model_trainer(grid: Grid, settings: Settings) -> DeepSpeedTrainer:
    if grid.layout.pp > 1:
        model = _Pipeline(grid)
    else:
        with sharded_init(grid, settings):
            model = build_stage(grid, range(grid.shape.layers))
        model.ds_autotp_parsed = True  # its layers are split already, over the same ranks
    return DeepSpeedTrainer(grid, settings, model, partial(own_model_loss, grid))


class _Pipeline(PipelineModule):
    def __init__(self, grid: Grid) -> None:
        job, layout = grid.job, grid.layout
        # The JSON's activation_checkpoint_interval recomputes, so the blocks do not.
        stages = [
            layer_makers(grid, layers, "none") for layers in layout.chunk_layers(job.shape.layers)
        ]
        self.bounds = [0, *accumulate(map(len, stages))]
        super().__init__(
            [_spec(make, job.shape.tied_embeddings) for stage in stages for make in stage],
            topology=PipeModelDataParallelTopology(
                num_pp=layout.pp, num_mp=layout.tp, num_dp=layout.dp
            ),
            loss_fn=partial(cross_entropy, grid=grid),
            checkpointable_layers=[Block.__name__],
        )

    def _partition_layers(self, method: str = "uniform") -> None:
        """None of DeepSpeed's methods takes a given split."""
        self.parts = self.bounds
        self._set_bounds(start=self.parts[self.stage_id], stop=self.parts[self.stage_id + 1])


def _spec(make: partial[nn.Module], tied: bool) -> LayerSpec:
    if tied and make.func is TokenTable:
        return TiedLayerSpec("embedding", make.func, *make.args)
    return LayerSpec(make.func, *make.args)
