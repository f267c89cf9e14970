"""A decoder-only transformer of any shape, as a list of layers that a pipeline can cut."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from autotune.workloads.training.attention import Attention
from autotune.workloads.training.feed_forward import Mixture, Mlp
from autotune.workloads.training.grid import Grid
from autotune.workloads.training.layers import Norm, PositionTable, TokenTable, cross_entropy

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Block(nn.Module):
    def __init__(self, grid: Grid, layer: int, recompute: str) -> None:
        super().__init__()
        self.attention_norm = Norm(grid, f"{layer}.attention_norm")
        self.attention = Attention(grid, f"{layer}.attention")
        self.mlp_norm = Norm(grid, f"{layer}.mlp_norm")
        self.mlp = (Mixture if grid.shape.is_moe else Mlp)(grid, f"{layer}.mlp")
        by_operator = recompute == "selective" and grid.layout.framework == "torch"
        self.recomputes = recompute == "full" or by_operator
        self.policy = {"context_fn": _operator_policy} if by_operator else {}
        self.offloads = grid.layout.activation_offload
        if grid.layout.compile and grid.layout.framework != "deepspeed":
            self.compile()

    def forward(self, x: Tensor) -> Tensor:
        with save_on_cpu(pin_memory=True) if self.offloads else nullcontext():
            if not self.recomputes:
                return self._residuals(x)
            return checkpoint(
                self._residuals, x, use_reentrant=False, preserve_rng_state=False, **self.policy
            )

    def _residuals(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def _operator_policy() -> Any:
    """Keeps the attention's result and every other matmul's, and recomputes the rest."""
    matmuls = {False: count(), True: count()}

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if operator in _MATMULS:
            keep = next(matmuls[context.is_recompute]) % 2 == 0
        else:
            keep = "scaled_dot_product" in operator.name()
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def layer_makers(grid: Grid, layers: range, recompute: str) -> list[partial[nn.Module]]:
    """These blocks, with what precedes the model's first and follows its last."""
    shape = grid.shape
    makers: list[partial[nn.Module]] = []
    if layers.start == 0:
        makers.append(partial(TokenTable, grid, "embedding"))
        makers += [partial(PositionTable, grid)] if shape.learned_positions else []
    recomputed = layers[: grid.layout.recompute_layers] if recompute == "full" else layers
    makers += [partial(Block, grid, n, recompute if n in recomputed else "none") for n in layers]
    if layers.stop == shape.layers:
        makers.append(partial(Norm, grid, "norm"))
        makers.append(partial(TokenTable, grid, "embedding" if shape.tied_embeddings else "head"))
    return makers


class Stage(nn.Sequential):
    """Takes tokens or the stage before's result. Gives logits, or what the next stage takes."""

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        """Given `targets`, the output layer computes the loss itself."""
        *layers, last = self._modules.values()
        for layer in layers:
            x = layer(x)
        return last(x) if targets is None else last(x, targets)


def own_model_loss(grid: Grid, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    if grid.fused_loss == "linear_cross_entropy":
        return model(inputs, targets)
    return cross_entropy(model(inputs), targets, grid)


def build_stage(
    grid: Grid, layers: range, shard: Callable[[nn.Module], None] = lambda layer: None
) -> Stage:
    """`shard` is given each block or table as it is made, so that only one is ever held whole."""
    ties = grid.shape.tied_embeddings and len(layers) == grid.shape.layers
    modules: list[nn.Module] = []
    for make in layer_makers(grid, layers, grid.layout.recompute):
        is_table = make.func is TokenTable
        modules.append(modules[0] if is_table and ties and modules else make())
        if make.func is Block or (is_table and not ties):
            shard(modules[-1])
    return Stage(*modules)
