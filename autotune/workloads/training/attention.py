"""Causal self-attention, with grouped queries, a sliding window and context parallelism."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from autotune.workloads.rotary import rotary_tables, rotate
from autotune.workloads.training.collectives import Split
from autotune.workloads.training.grid import FEATURES, Grid
from autotune.workloads.training.layers import Linear, Norm

TOKENS = 2  # of (batch, heads, tokens, head_dim)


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
            _lower_right(len(chunk), chunk.stop)  # which cannot be made while recomputing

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
    mask = _lower_right(queries, keys) if queries < keys else None
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, enable_gqa=group > 1
    )


_lower_right = cache(causal_lower_right)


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
