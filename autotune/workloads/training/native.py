"""Our own transformer on native torch, with every kind of parallelism composed."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from autotune.frameworks.software import shard_groups
from autotune.workloads.training import replicas
from autotune.workloads.training.grid import Grid
from autotune.workloads.training.layers import TokenTable, token_shards
from autotune.workloads.training.model import Experts, Stage, build_stage, own_model_loss
from autotune.workloads.training.pipeline import Pipeline
from autotune.workloads.training.update import StepResult, Trained, Updater, sum_gradients
from autotune.workloads.training.weights import Sharded


def build_stages(grid: Grid) -> dict[int, Stage]:
    """This rank's stages by their index, already sharded where the layout has FSDP."""
    job, layout = grid.job, grid.layout
    chunks = list(enumerate(layout.chunk_layers(job.shape.layers)))[grid.pp.index :: layout.pp]
    if not layout.zero:
        return {index: build_stage(grid, layers) for index, layers in chunks}
    stages = {index: build_stage(grid, layers, partial(_shard, grid)) for index, layers in chunks}
    for stage in stages.values():
        replicas.shard(stage, grid, grid.replicas, is_root=True)
    return stages


def _shard(grid: Grid, layer: nn.Module) -> None:
    for experts in _own_experts(layer, grid):
        replicas.shard(experts, grid, grid.expert_replicas)
    replicas.shard(layer, grid, grid.replicas)


def _own_experts(module: nn.Module, grid: Grid) -> list[Experts]:
    """Those that have fewer replicas than the rest of the model."""
    apart = grid.ep.size > 1 or grid.folds_experts
    return [each for each in module.modules() if isinstance(each, Experts) and apart]


class NativeTrainer:
    def __init__(self, grid: Grid) -> None:
        self.grid, job, layout = grid, grid.job, grid.layout
        self.dense_axis = grid.replicas
        self.expert_axis = (
            grid.expert_replicas if layout.ep > 1 or grid.folds_experts else grid.replicas
        )
        tied_apart = layout.pp > 1 and job.shape.tied_embeddings
        self.ends = grid.pipeline_ends if tied_apart else None
        stages = build_stages(grid)
        model = nn.ModuleList(stages.values())
        self.experts = [p for each in _own_experts(model, grid) for p in each.parameters()]
        self._expert_ids = {id(parameter) for parameter in self.experts}
        self.dense = [p for p in model.parameters() if id(p) not in self._expert_ids]
        self.tables = [
            m.weight for m in model.modules() if isinstance(m, TokenTable) and tied_apart
        ]
        self.updater = Updater(grid, self._trained(model))
        self.passes: Callable[[float], Tensor | None] = (
            Pipeline(stages, grid) if layout.pp > 1 else self._accumulation(stages[0])
        )

    def step(self) -> StepResult:
        grid = self.grid
        loss = self.passes(self.updater.loss_scale)
        if not grid.layout.zero:  # what DDP does not cover
            sum_gradients(self.experts, self.expert_axis)
            sum_gradients(self.dense if grid.layout.pp > 1 else [], self.dense_axis)
        if self.ends:
            sum_gradients(self.tables, self.ends)
        return self.updater.step(None if loss is None else loss * token_shards(grid))

    def _accumulation(self, stage: Stage) -> replicas.Accumulation:
        grid = self.grid
        ignored = [name for name, p in stage.named_parameters() if id(p) in self._expert_ids]
        model = stage if grid.layout.zero else replicas.replicate(stage, grid, ignored)
        return replicas.Accumulation(model, grid, partial(own_model_loss, grid))

    def _trained(self, model: nn.Module) -> list[Trained]:
        layout, trained = self.grid.layout, []
        for module in model.modules():
            for key, placement in module.placements.items() if isinstance(module, Sharded) else ():
                parameter = getattr(module, key)
                is_expert = id(parameter) in self._expert_ids
                axis = self.expert_axis if is_expert else self.dense_axis
                folded = is_expert and self.grid.folds_experts
                copies = 1 if folded else layout.tp // placement.shards
                copies *= shard_groups(layout) if layout.zero else axis.size
                copies *= 2 if self.ends and isinstance(module, TokenTable) else 1
                # FSDP and DDP average over their axis. `sum_gradients` only adds.
                averaged = layout.zero or (layout.pp == 1 and not is_expert)
                divisor = self.dense_axis.size / (axis.size if averaged else 1)
                trained.append(Trained(parameter, copies, divisor))
        return trained
