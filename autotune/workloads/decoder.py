"""A transformer of any shape that generates greedily from random weights, with a KV cache.

One `Decoder` is the whole model, or one rank's part of it under tensor and pipeline parallelism.
Every weight is drawn from its own seed, so the parts are slices of the very same model.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from autotune.specs.models.shape import Shape
from autotune.workloads.rotary import rotary_tables, rotate


@dataclass(frozen=True, kw_only=True)
class Part:
    """One rank's place in a replica. The default is the whole model."""

    tp: int = 1
    tp_rank: int = 0
    pp: int = 1
    pp_rank: int = 0
    all_reduce: Callable[[Tensor], Tensor] = lambda partial: partial  # sums over the tp ranks

    def share(self, count: int, width: int = 1) -> slice:
        """This tp rank's rows of `count` items, each `width` rows. Too few items are repeated."""
        first = count * self.tp_rank // self.tp
        last = max(first + 1, count * (self.tp_rank + 1) // self.tp)
        return slice(first * width, last * width)

    def layers(self, count: int) -> range:
        return range(count * self.pp_rank // self.pp, count * (self.pp_rank + 1) // self.pp)


WHOLE = Part()


@dataclass(frozen=True)
class Weights:
    """The source of random weights."""

    dtype: torch.dtype
    device: torch.device
    seed: int

    def draw(
        self, name: str, shape: tuple[int, ...], rows: slice | None = None, cut: slice | None = None
    ) -> Tensor:
        """The `rows`, and the columns `cut`, of the tensor called `name`."""
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode(), self.seed))
        bound = (3 / shape[-1]) ** 0.5  # keeps the variance of what it multiplies
        whole = torch.empty(shape, dtype=self.dtype, device=self.device)
        part = whole.uniform_(-bound, bound, generator=generator)[rows or ...]
        part = part[..., cut] if cut else part
        return whole if part.shape == whole.shape else part.clone()


@dataclass(frozen=True)
class Cache:
    """The keys and values of one batch of sequences, on this rank."""

    keys: Tensor  # (layers, batch, kv heads, positions, head_dim)
    values: Tensor
    cos: Tensor  # (positions, head_dim)
    sin: Tensor

    def of(self, sequences: slice) -> "Cache":
        return Cache(self.keys[:, sequences], self.values[:, sequences], self.cos, self.sin)


class Mlp:
    """Up-projection split by rows and down-projection by columns, as in Megatron."""

    def __init__(self, name: str, shape: Shape, weights: Weights, part: Part) -> None:
        hidden, inner = shape.hidden, shape.ffn_hidden
        mine = part.share(inner)
        names = ["gate", "up"] if shape.gated else ["up"]
        self.gated = shape.gated
        self.up = torch.cat([weights.draw(f"{name}.{n}", (inner, hidden), mine) for n in names])
        self.up_bias = self.up.new_zeros(len(self.up)) if shape.bias == "all" else None
        self.down = weights.draw(f"{name}.down", (hidden, inner), cut=mine)
        self.down_bias = self.up.new_zeros(hidden) if shape.bias == "all" else None

    def __call__(self, x: Tensor) -> Tensor:
        inner = F.linear(x, self.up, self.up_bias)
        if self.gated:
            gate, up = inner.chunk(2, -1)
            return F.linear(F.silu(gate) * up, self.down, self.down_bias)
        return F.linear(F.gelu(inner), self.down, self.down_bias)


class Experts:
    """A mixture of experts. Each expert is split over the tp ranks."""

    def __init__(self, name: str, shape: Shape, weights: Weights, part: Part) -> None:
        self.chosen = shape.experts_per_token
        self.router = weights.draw(f"{name}.router", (shape.experts, shape.hidden))
        self.experts = [Mlp(f"{name}.{n}", shape, weights, part) for n in range(shape.experts)]

    def __call__(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores, routes = F.linear(tokens, self.router).topk(self.chosen)
        gates = scores.softmax(-1)
        mixed = torch.zeros_like(tokens)
        for expert in routes.unique().tolist():
            token, choice = (routes == expert).nonzero(as_tuple=True)
            output = self.experts[expert](tokens[token])
            mixed.index_add_(0, token, output * gates[token, choice, None])
        return mixed.view_as(x)


class Attention:
    """Heads are split over the tp ranks. KV heads are repeated where ranks outnumber them."""

    def __init__(self, name: str, shape: Shape, weights: Weights, part: Part) -> None:
        self.shape = shape
        q_rows = part.share(shape.heads, shape.head_dim)
        kv_rows = part.share(shape.kv_heads, shape.head_dim)
        q = weights.draw(f"{name}.q", (shape.q_width, shape.hidden), q_rows)
        k = weights.draw(f"{name}.k", (shape.kv_width, shape.hidden), kv_rows)
        v = weights.draw(f"{name}.v", (shape.kv_width, shape.hidden), kv_rows)
        self.heads, self.kv_heads = len(q) // shape.head_dim, len(k) // shape.head_dim
        self.qkv = torch.cat([q, k, v])
        self.qkv_bias = q.new_zeros(len(self.qkv)) if shape.bias != "none" else None
        self.out = weights.draw(f"{name}.out", (shape.hidden, shape.q_width), cut=q_rows)
        self.out_bias = q.new_zeros(shape.hidden) if shape.bias == "all" else None

    def __call__(self, x: Tensor, cache: Cache, layer: int, start: int) -> Tensor:
        shape = self.shape
        batch, count, _ = x.shape
        end = start + count
        heads = F.linear(x, self.qkv, self.qkv_bias).view(batch, count, -1, shape.head_dim)
        qk, v = heads.transpose(1, 2).split([self.heads + self.kv_heads, self.kv_heads], 1)
        if shape.qk_norm:
            qk = F.rms_norm(qk, (shape.head_dim,))
        if not shape.learned_positions:
            qk = rotate(qk, cache.cos[start:end], cache.sin[start:end])
        q, k = qk.split([self.heads, self.kv_heads], 1)
        cache.keys[layer, :, :, start:end] = k
        cache.values[layer, :, :, start:end] = v

        window = shape.sliding_window or end
        first = max(0, start + 1 - window)
        keys, values = cache.keys[layer, :, :, first:end], cache.values[layer, :, :, first:end]
        if count == 1:
            # The query heads of a group stand in for positions, so their KV head is read once.
            grouped = q.reshape(batch, self.kv_heads, -1, shape.head_dim)
            mixed = F.scaled_dot_product_attention(grouped, keys, values)
        elif start == 0 and end <= window:
            mixed = F.scaled_dot_product_attention(q, keys, values, is_causal=True, enable_gqa=True)
            mixed = mixed.transpose(1, 2)
        else:
            positions = torch.arange(first, end, device=x.device)
            back = positions[start - first :, None] - positions
            seen = (back >= 0) & (back < window)
            mixed = F.scaled_dot_product_attention(q, keys, values, seen, enable_gqa=True)
            mixed = mixed.transpose(1, 2)
        return F.linear(mixed.reshape(batch, count, -1), self.out, self.out_bias)


class Decoder:
    """`generate` runs a whole model. A pipeline stage uses `embed`, `advance` and `pick`."""

    def __init__(
        self,
        shape: Shape,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        seed: int = 0,
        part: Part = WHOLE,
    ) -> None:
        self.shape, self.part = shape, part
        self.dtype, self.device = dtype, torch.device(device)
        weights = Weights(dtype, self.device, seed)
        mlp = Experts if shape.is_moe else Mlp
        self.blocks = [
            (Attention(f"{n}.attn", shape, weights, part), mlp(f"{n}.mlp", shape, weights, part))
            for n in part.layers(shape.layers)
        ]
        self.vocab = part.share(shape.vocab)
        table = (shape.vocab, shape.hidden)
        first, last = part.pp_rank == 0, part.pp_rank == part.pp - 1
        if first or (last and shape.tied_embeddings):
            self.embedding = weights.draw("embedding", table, self.vocab)
        if first and shape.learned_positions:
            self.positions = weights.draw("positions", (shape.learned_positions, shape.hidden))
        if last:
            tied = shape.tied_embeddings
            self.head = self.embedding if tied else weights.draw("head", table, self.vocab)

    def new_cache(self, batch: int, length: int) -> Cache:
        kv_heads, head_dim = self.blocks[0][0].kv_heads, self.shape.head_dim
        size = (2, len(self.blocks), batch, kv_heads, length, head_dim)
        keys, values = torch.zeros(size, dtype=self.dtype, device=self.device)
        positions = torch.arange(length, device=self.device)
        return Cache(keys, values, *rotary_tables(positions, head_dim, self.dtype))

    def embed(self, tokens: Tensor, start: int) -> Tensor:
        """(batch, count) tokens from position `start` on, as (batch, count, hidden)."""
        if self.part.tp == 1:
            x = F.embedding(tokens, self.embedding)
        else:
            rows = (tokens - self.vocab.start).clamp(0, len(self.embedding) - 1)
            mine = (rows + self.vocab.start == tokens).unsqueeze(-1)
            x = self.part.all_reduce(F.embedding(rows, self.embedding) * mine)
        if self.shape.learned_positions:
            positions = torch.arange(start, start + tokens.shape[1], device=self.device)
            x = x + self.positions[positions % len(self.positions)]
        return x

    def advance(self, x: Tensor, cache: Cache, start: int) -> Tensor:
        """Passes `x` through this rank's layers, and adds its keys and values to `cache`."""
        for layer, (attention, mlp) in enumerate(self.blocks):
            x = x + self.part.all_reduce(attention(self._norm(x), cache, layer, start))
            x = x + self.part.all_reduce(mlp(self._norm(x)))
        return x

    def pick(self, x: Tensor) -> Tensor:
        """The likeliest token after the last position, as (batch, 1)."""
        logits, tokens = F.linear(self._norm(x[:, -1]), self.head).max(-1, keepdim=True)
        if self.part.tp == 1:
            return tokens
        # Each rank offers the best of its share of the vocabulary.
        offers = torch.zeros(2, len(x), self.part.tp, device=self.device)
        offers[:, :, self.part.tp_rank] = torch.cat(
            [logits.float(), tokens + self.vocab.start], 1
        ).T
        logits, tokens = self.part.all_reduce(offers)
        return tokens.gather(1, logits.argmax(1, keepdim=True)).long()

    @torch.inference_mode()
    def generate(self, prompts: Tensor, new_tokens: int) -> Tensor:
        """The (batch, new_tokens) that follow (batch, length) prompts."""
        cache = self.new_cache(len(prompts), prompts.shape[1] + new_tokens)
        tokens, start, picked = prompts, 0, []
        for _ in range(new_tokens):
            x = self.advance(self.embed(tokens, start), cache, start)
            start += tokens.shape[1]
            tokens = self.pick(x)
            picked.append(tokens)
        return torch.cat(picked, 1)

    def _norm(self, x: Tensor) -> Tensor:
        norm = F.rms_norm if self.shape.gated else F.layer_norm
        return norm(x, (self.shape.hidden,), eps=1e-5)


def random_prompts(shape: Shape, batch: int, length: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(shape.vocab, (batch, length), generator=generator)


class SplitDecoder:
    """Every rank of the default process group builds one, at the same time."""

    def __init__(
        self, shape: Shape, *, tp: int, pp: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.rank = dist.get_rank()
        self.replica, place = divmod(self.rank, tp * pp)
        stage, tp_rank = divmod(place, tp)
        grid = torch.arange(dist.get_world_size()).view(-1, pp, tp)
        part = Part(tp=tp, tp_rank=tp_rank, pp=pp, pp_rank=stage, all_reduce=self._all_reduce)
        self.decoder = Decoder(shape, dtype=dtype, device=device, part=part)
        self.first, self.last = stage == 0, stage == pp - 1
        self._tensor_group = _own_group(grid.flatten(0, 1))
        # NCCL runs one group's messages in order, so tokens on their way back to the first stage
        # would wait behind activations that are waiting for them. They get a group of their own.
        pipelines = grid.transpose(1, 2).flatten(0, 1)
        self._forward_group, self._return_group = _own_group(pipelines), _own_group(pipelines)
        ring = grid[self.replica, :, tp_rank].tolist()
        self._previous, self._next = ring[stage - 1], ring[(stage + 1) % pp]
        self._sending: list[Any] = []

    @torch.inference_mode()
    def generate(
        self,
        prompts: Tensor,
        new_tokens: int,
        step_tokens: int,
        after_prefill: Callable[[], None] = lambda: None,
    ) -> Tensor | None:
        """As `Decoder.generate`, with the tokens on the last stage and None on the others.

        The batch is cut into one micro-batch for each stage, which all circle the pipeline at
        once. Prompts go in passes of up to `step_tokens`, but none is cut in two.
        """
        batch, length = prompts.shape
        cache = self.decoder.new_cache(batch, length + new_tokens)
        picked = prompts.new_empty(batch, new_tokens)
        count = min(batch, self.decoder.part.pp)
        micro_batches = [
            slice(*ends) for ends in pairwise(batch * n // count for n in range(count + 1))
        ]
        prompts_a_pass = max(1, step_tokens // length)
        for step in range(new_tokens):
            earlier, self._sending = self._sending, []
            for rows in micro_batches:
                if step == 0:
                    for first in range(rows.start, rows.stop, prompts_a_pass):
                        some = slice(first, min(first + prompts_a_pass, rows.stop))
                        self._pass(prompts[some], cache.of(some), 0, picked[some, :1])
                else:
                    tokens = self._returned(picked[rows, step - 1 : step])
                    self._pass(tokens, cache.of(rows), length + step - 1, picked[rows, step, None])
                if self.last and not self.first and step + 1 < new_tokens:
                    self._send(picked[rows, step, None], self._return_group)
            _finish(earlier)
            if step == 0:
                after_prefill()
        _finish(self._sending)
        return picked if self.last else None

    def _pass(self, tokens: Tensor, cache: Cache, start: int, picked: Tensor) -> None:
        """Stages after the first use only the shape of `tokens`. The last fills `picked`."""
        decoder = self.decoder
        if self.first:
            x = decoder.embed(tokens, start)
        else:
            x = tokens.new_empty(*tokens.shape, decoder.shape.hidden, dtype=decoder.dtype)
            dist.recv(x, self._previous, group=self._forward_group)
        x = decoder.advance(x, cache, start)
        if self.last:
            picked.copy_(decoder.pick(x))
        else:
            self._send(x, self._forward_group)

    def _returned(self, tokens: Tensor) -> Tensor:
        if self.first and not self.last:
            tokens = tokens.new_empty(tokens.shape)
            dist.recv(tokens, self._previous, group=self._return_group)
        return tokens

    def _send(self, tensor: Tensor, group: Any) -> None:
        self._sending.append(dist.isend(tensor.contiguous(), self._next, group=group))

    def _all_reduce(self, partial: Tensor) -> Tensor:
        if self._tensor_group is not None:
            dist.all_reduce(partial, group=self._tensor_group)
        return partial


def _own_group(rows: Tensor) -> Any:
    """The group of the row that holds this rank. None where each rank is alone."""
    if rows.shape[1] == 1:
        return None
    return dist.new_subgroups_by_enumeration(rows.tolist())[0]


def _finish(sends: list[Any]) -> None:
    while sends:
        sends.pop().wait()
