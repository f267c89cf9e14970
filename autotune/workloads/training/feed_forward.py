"""The MLP of a block: one, or a mixture of experts that drops no token."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.workloads.training.collectives import ALONE, Split, exchange
from autotune.workloads.training.grid import Grid
from autotune.workloads.training.layers import Linear
from autotune.workloads.training.weights import Sharded

GROUPED_ALIGNMENT = 8  # elements: grouped_mm wants rows of whole 16-byte words


def _activate(up: Tensor, gated: bool) -> Tensor:
    if not gated:
        return F.gelu(up, approximate="tanh")
    gate, value = up.chunk(2, -1)
    return F.silu(gate) * value


class Mlp(nn.Module):
    def __init__(self, grid: Grid, name: str) -> None:
        super().__init__()
        shape, bias = grid.shape, grid.shape.bias == "all"
        hidden, width, self.gated = shape.hidden, shape.ffn_hidden, shape.gated
        self.up = Linear(
            grid, f"{name}.up", grid.expand, hidden, width, bias=bias, stacked=1 + self.gated
        )
        self.down = Linear(grid, f"{name}.down", grid.contract, width, hidden, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(_activate(self.up(x), self.gated))


class Mixture(Sharded):
    """Tensor ranks each hold some columns of every expert, and expert ranks some of the experts."""

    def __init__(self, grid: Grid, name: str) -> None:
        super().__init__(grid, name)
        router = self.random("weight", grid.shape.experts, grid.shape.hidden)
        self.keep("weight", router, [], [grid.inner.features])
        self.experts = Experts(grid, f"{name}.experts")

    def forward(self, x: Tensor) -> Tensor:
        grid, per_token = self.grid, self.grid.shape.experts_per_token
        x = x if grid.folds_experts else grid.expand.gather_input.gather(x)
        tokens = x.flatten(0, 1)
        scores = F.linear(tokens, self.use("weight").to(x.dtype)).float().softmax(-1)
        shares, chosen = scores.topk(per_token)
        if per_token > 1:
            shares = shares / shares.sum(-1, keepdim=True)
        chosen = chosen.flatten()
        order = chosen.argsort(stable=True)
        # bincount would wait for the GPU.
        counts = chosen.new_zeros(grid.shape.experts).scatter_add_(
            0, chosen, torch.ones_like(chosen)
        )
        results = self._dispatch(tokens.index_select(0, order // per_token), counts)
        results = results.index_select(0, order.argsort())
        mixed = (results.unflatten(0, shares.shape) * shares[..., None].to(x.dtype)).sum(1)
        mixed = mixed.view_as(x)
        return mixed if grid.folds_experts else grid.contract.reduce_output.reduce(mixed)

    def _dispatch(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` are sorted by expert, and so are the results."""
        axis = self.grid.ep
        if axis.size == 1:
            return self.experts(rows, counts)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=axis.group)
        by_rank = torch.stack([counts, arriving]).view(2, axis.size, -1)
        sent, received = by_rank.sum(2).tolist()
        local = torch.arange(len(counts), device=rows.device) % by_rank.shape[2]
        order = local.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
        arrived = exchange(rows, sent, received, axis).index_select(0, order)
        results = self.experts(arrived, by_rank[1].sum(0))
        return exchange(results.index_select(0, order.argsort()), received, sent, axis)


class Experts(nn.Module):
    def __init__(self, grid: Grid, name: str) -> None:
        super().__init__()
        self.gated = grid.shape.gated
        self.up = _ExpertLinear(grid, f"{name}.up", expands=True)
        self.down = _ExpertLinear(grid, f"{name}.down", expands=False)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        return self.down(_activate(self.up(rows, counts), self.gated), counts)


class _ExpertLinear(Sharded):
    """The matrices lie end to end, so that FSDP can cut them more ways than there are experts."""

    def __init__(self, grid: Grid, name: str, *, expands: bool) -> None:
        super().__init__(grid, name)
        shape, by_expert = grid.shape, Split(grid.ep, 0)
        line = ALONE if grid.folds_experts else grid.inner.features
        stacked = 1 + (expands and shape.gated)
        sides = (shape.ffn_hidden, shape.hidden) if expands else (shape.hidden, shape.ffn_hidden)
        columns = Split(line, 2 if expands else 3)
        self.keep(
            "weight", self.random("weight", shape.experts, stacked, *sides), [by_expert, columns]
        )
        self.bias_terms = 1 if expands else line.size  # ranks whose results will be summed
        if shape.bias == "all":
            bias = self.random("bias", shape.experts, stacked, sides[0])
            if expands:
                self.keep("bias", bias, [by_expert, columns])
            else:
                self.keep("bias", bias, [by_expert], [line])

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        weights = self.use("weight").to(rows.dtype).unflatten(0, (len(counts), -1))
        if _can_group(rows, weights):
            results = F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
        else:
            pairs = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
            results = torch.cat([F.linear(own, weight) for own, weight in pairs])
        if "bias" not in self.placements:
            return results
        biases = self.use("bias").to(rows.dtype).view(len(counts), -1) / self.bias_terms
        return results + biases.repeat_interleave(counts, 0, output_size=len(rows))


def _can_group(rows: Tensor, weights: Tensor) -> bool:
    aligned = all(side % GROUPED_ALIGNMENT == 0 for side in weights.shape[1:])
    return rows.dtype == torch.bfloat16 and aligned and len(rows) > 0
