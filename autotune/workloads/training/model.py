"""A decoder-only transformer of any shape: its attention, its MLPs and its list of layers."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from autotune.workloads.rotary import rotary_tables, rotate
from autotune.workloads.torch_releases import grouped_mm
from autotune.workloads.training.grid import ALONE, FEATURES, Grid, Split, exchange
from autotune.workloads.training.layers import (
    Linear,
    Norm,
    PositionTable,
    TokenTable,
    cross_entropy,
)
from autotune.workloads.training.weights import Sharded

TOKENS = 2  # of (batch, heads, tokens, head_dim)

GROUPED_ALIGNMENT = 8  # elements: grouped_mm wants rows of whole 16-byte words

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Attention(nn.Module):
    def __init__(self, grid: Grid, name: str) -> None:
        super().__init__()
        self.grid, shape = grid, grid.shape
        # Its rows go group by group: the queries of one KV head, then its keys and its values.
        width = shape.q_width + 2 * shape.kv_width
        self.qkv = Linear(
            grid, f"{name}.qkv", grid.expand, shape.hidden, width, bias=shape.bias != "none"
        )
        self.out = Linear(
            grid,
            f"{name}.out",
            grid.contract,
            shape.q_width,
            shape.hidden,
            bias=shape.bias == "all",
        )
        if shape.qk_norm:
            self.q_norm = Norm(grid, f"{name}.q_norm", per_head=True)
            self.k_norm = Norm(grid, f"{name}.k_norm", per_head=True)
        for chunk in grid.context_chunks if grid.cp.size > 1 else ():
            lower_right(len(chunk), chunk.stop)  # which cannot be made while recomputing

    def forward(self, x: Tensor) -> Tensor:
        grid = self.grid
        q, k, v = self._heads(self.qkv(x))
        if grid.shape.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        if not grid.shape.learned_positions:
            q, k = rotate(q, *_rotary(grid)), rotate(k, *_rotary(grid))
            v = v.contiguous()  # as a view, it would keep the unrotated queries and keys alive
        # Megatron's selective recomputation. Native torch's is in the block.
        if grid.layout.recompute == "selective" and grid.layout.framework != "torch":
            mixed = checkpoint(self._mix, q, k, v, use_reentrant=False, preserve_rng_state=False)
        else:
            mixed = self._mix(q, k, v)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shape, axis = self.grid.shape, self.grid.inner.features
        queries = shape.heads // shape.kv_heads
        cuts_a_group = shape.kv_heads % axis.size
        if cuts_a_group:
            qkv = Split(axis, FEATURES).gather(qkv)
        groups = qkv.unflatten(FEATURES, (-1, queries + 2, shape.head_dim))
        q, k, v = (heads.flatten(2, 3) for heads in groups.split([queries, 1, 1], 3))
        if not cuts_a_group:
            return q, k, v
        k, v = (axis.part(heads.repeat_interleave(queries, 2), 2) for heads in (k, v))
        return axis.part(q, 2), k, v

    def _mix(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        grid = self.grid
        if grid.cp.size == 1:
            return _attend(q, k, v, grid)
        # Every rank gathers all keys and values, as in Llama 3 (arXiv 2407.21783, 3.3.2).
        k, v = (_in_order(Split(grid.cp, TOKENS).gather(heads), grid.cp.size) for heads in (k, v))
        ends = [chunk.stop for chunk in grid.context_chunks]
        halves = zip(q.chunk(2, TOKENS), ends, strict=True)
        return torch.cat(
            [_attend(half, k[:, :, :end], v[:, :, :end], grid) for half, end in halves], TOKENS
        )


def _in_order(gathered: Tensor, ranks: int) -> Tensor:
    chunks = gathered.chunk(2 * ranks, TOKENS)
    return torch.cat([*chunks[::2], *chunks[:0:-2]], TOKENS)


def _attend(q: Tensor, k: Tensor, v: Tensor, grid: Grid) -> Tensor:
    """The queries are the last of the keys' tokens."""
    queries, keys, group = q.shape[TOKENS], k.shape[TOKENS], q.shape[1] // k.shape[1]
    eager, windowed = grid.job.attention == "eager", 0 < grid.shape.sliding_window < keys
    # Of CUDA's fused kernels, only FlashAttention takes groups, and only in 16 bits from Ampere on.
    if group > 1 and (eager or windowed or (q.is_cuda and not _has_flash(q.dtype))):
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    if eager:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT + _mask(grid, queries, keys)
        return scores.softmax(-1) @ v
    if windowed:
        return F.scaled_dot_product_attention(q, k, v, _mask(grid, queries, keys))
    mask = lower_right(queries, keys) if queries < keys else None
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, enable_gqa=group > 1
    )


lower_right = cache(causal_lower_right)


@cache
def _has_flash(dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and torch.cuda.get_device_capability() >= (8, 0)


@cache
def _rotary(grid: Grid) -> tuple[Tensor, Tensor]:
    return rotary_tables(grid.positions, grid.shape.head_dim, grid.dtype)


@cache
def _mask(grid: Grid, queries: int, keys: int) -> Tensor:
    """0 where a query sees a key, and minus infinity elsewhere."""
    seen = torch.ones(queries, keys, dtype=torch.bool, device=grid.device).tril_(keys - queries)
    if window := grid.shape.sliding_window:
        seen.triu_(keys - queries - window + 1)
    return torch.zeros_like(seen, dtype=grid.dtype).masked_fill_(~seen, -torch.inf)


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
            results = grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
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
