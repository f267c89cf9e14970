"""This rank's process groups, their collectives, and its share of each tensor.

Ranks are ordered (pp, dp, cp, tp), the last varying fastest, as in Megatron, torchtitan and
DeepSpeed. Activations are (batch, sequence, features).

| mode | residual stream                      | a matmul gathers              | and then reduces |
|------|--------------------------------------|-------------------------------|------------------|
| 1d   | whole, or cut by sequence            | the sequence                  | every second one |
| 2d   | batch by rows, features by columns   | the features, and the weights | nothing          |
| 2.5d | as 2d, the batch also cut by depth   | as 2d                         | nothing          |
| 3d   | batch by two axes, features by one   | the batch, and the weights    | by batch         |

2d gathers whole block rows and columns where SUMMA broadcasts them in turn: the same bytes in
fewer messages. Sources: arXiv 1909.08053 and 2205.05198 (1d), 2104.05343 (2d), 2105.14500 (2.5d)
and 2105.14450 (3d).
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autotune.frameworks.builtin import own_loss
from autotune.frameworks.software import expert_tp, shard_groups
from autotune.specs.settings.training import Job, Layout
from autotune.workloads import single_rank
from autotune.workloads.torch_releases import all_gather_single, reduce_scatter_single

_T = TypeVar("_T")

BATCH, SEQUENCE, FEATURES = 0, 1, 2
OUTPUTS, INPUTS = 0, 1  # the dimensions of a weight


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in a single coordinate."""

    size: int = 1
    index: int = 0
    group: Any = None
    stride: int = 1  # between the numbers of neighbouring ranks

    def part(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.tensor_split(self.size, dim)[self.index]


ALONE = Axis()


@dataclass(frozen=True)
class Split:
    """A tensor is cut along `dim` over `axis`. With no `dim`, each rank holds all of it.

    `gather` and `reduce` are adjoint: the gradient of each is the other.
    """

    axis: Axis = ALONE
    dim: int | None = None

    @property
    def moves(self) -> bool:
        return self.axis.size > 1

    def part(self, tensor: Tensor) -> Tensor:
        return tensor if self.dim is None else self.axis.part(tensor, self.dim)

    def gather(self, shard: Tensor) -> Tensor:
        """The whole tensor, for ranks that each go on to do a different part of the work."""
        return _Adjoint.apply(shard, self.all_gather, self.reduce_scatter) if self.moves else shard

    def reduce(self, term: Tensor) -> Tensor:
        """This rank's part of the sum of the ranks' terms."""
        return _Adjoint.apply(term, self.reduce_scatter, self.all_gather) if self.moves else term

    def all_gather(self, shard: Tensor) -> Tensor:
        if self.dim is None or not self.moves:
            return shard
        stacked = shard.new_empty(self.axis.size, *shard.shape)
        all_gather_single(stacked.flatten(0, 1), shard.contiguous(), self.axis.group)
        return stacked.movedim(0, self.dim).flatten(self.dim, self.dim + 1)

    def reduce_scatter(self, term: Tensor) -> Tensor:
        if not self.moves:
            return term
        if self.dim is None:
            # Autograd or a recomputation policy may still hold `term`.
            total = term.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=self.axis.group)
            return total
        stacked = term.unflatten(self.dim, (self.axis.size, -1)).movedim(self.dim, 0).contiguous()
        shard = term.new_empty(stacked.shape[1:])
        reduce_scatter_single(shard, stacked.flatten(0, 1), group=self.axis.group)
        return shard


WHOLE = Split()


def exchange(rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """All-to-all: `sent[i]` rows go to rank i, and `received[i]` come from it."""

    def swap(tensor: Tensor, going: list[int], coming: list[int]) -> Tensor:
        result = tensor.new_empty(sum(coming), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), coming, going, axis.group)
        return result

    return _Adjoint.apply(
        rows, lambda x: swap(x, sent, received), lambda grad: swap(grad, received, sent)
    )


class _Adjoint(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, apply: Any, transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return apply(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


class Pace:
    """Notes when each micro-batch enters this rank. On a GPU, that waits for nothing."""

    def __init__(self, device: torch.device, pp: int) -> None:
        self._on_gpu, self._pp = device.type == "cuda", pp
        self._marks: list[Any] = []
        self._logged: list[int] = []  # how many collectives a single rank had logged at each

    def mark(self) -> None:
        self._logged.append(len(single_rank.log))
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def marking(self, batches: Iterable[_T]) -> Iterator[_T]:
        for batch in batches:
            self.mark()
            yield batch

    def take(self) -> tuple[float, dict[str, Any]]:
        """Returns the seconds of a micro-batch, and what a single rank has to add to its step.

        Call once the device has finished the step. The seconds are 0 where it had no steady state.

        What happens once a step lies outside the marks that are used: the first gather and the
        filling of a pipeline come before them, and its draining, the reduction of the gradients
        and the optimizer after them. A pipeline's pace repeats every `pp` micro-batches.
        """
        steady, self._marks = self._marks[2 * self._pp - 1 :], []
        logged, self._logged = self._logged, []
        count = (len(steady) - 1) // self._pp * self._pp
        if count < 1:
            return 0.0, single_rank.take()
        first, last = steady[-1 - count], steady[-1]
        seconds = first.elapsed_time(last) / 1000 if self._on_gpu else last - first
        return seconds / count, single_rank.take((logged[-1 - count], logged[-1]), count)


@dataclass(frozen=True)
class Sharding:
    """How the tensor ranks share out an activation."""

    tokens: tuple[Split, ...] = ()
    features: Axis = ALONE

    @property
    def token_axes(self) -> tuple[Axis, ...]:
        return tuple(split.axis for split in self.tokens)

    def own_tokens(self, tokens: Tensor) -> Tensor:
        for split in self.tokens:
            tokens = split.part(tokens)
        return tokens


@dataclass(frozen=True, kw_only=True)
class Product:
    """How the tensor ranks share out a matmul."""

    result: Sharding
    inputs: tuple[Axis, ...] = ()  # that cut the weight's input columns, the outermost first
    gather_input: Split = WHOLE
    gather_weight: Split = WHOLE
    reduce_output: Split = WHOLE
    copies: tuple[Axis, ...] = ()  # along which other tokens meet the same weights


class Grid:
    def __init__(self, job: Job, layout: Layout, device: torch.device, seed: int = 0) -> None:
        self.job, self.layout, self.shape = job, layout, job.shape
        self.device, self.seed = device, seed
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(
            job.precision, torch.float32
        )
        self.fused_loss = own_loss(job, layout)
        self.pace = Pace(device, layout.pp)
        self._groups: dict[tuple[int, int], Any] = {}
        replicas = layout.dp * layout.cp
        self.cp = self._axis(layout.cp, layout.tp)
        # Folded, each tensor rank routes its own tokens, and is one more rank to hold experts.
        self.folds_experts = job.shape.is_moe and expert_tp(layout) < layout.tp
        self.ep = self._axis(layout.ep, 1 if self.folds_experts else layout.tp)
        self.pp = self._axis(layout.pp, layout.tp * replicas)
        self.dp_index = dist.get_rank() // (layout.tp * layout.cp) % layout.dp
        self.expand, self.contract = self._products()

    @property
    def residual(self) -> Sharding:
        return self.contract.result

    @property
    def inner(self) -> Sharding:
        """Of the heads, the MLP's columns and the logits."""
        return self.expand.result

    @cached_property
    def replicas(self) -> Axis:
        """The ranks that hold the same weights. All ranks must first ask for it together."""
        return self._axis(self.layout.dp * self.layout.cp, self.layout.tp, alone_too=True)

    @cached_property
    def expert_replicas(self) -> Axis:
        layout = self.layout
        copy = layout.ep * (1 if self.folds_experts else layout.tp)
        return self._axis(layout.shards * layout.tp // copy, copy, alone_too=True)

    def mesh(self, replicas: Axis) -> DeviceMesh:
        """For FSDP. Under `dp_shard` it shards over neighbours, and replicates across them."""
        kind, groups = self.job.cluster.device, shard_groups(self.layout)
        if groups == 1:
            return DeviceMesh.from_group(replicas.group, kind)
        shards, stride = replicas.size // groups, replicas.stride
        axes = self._axis(groups, stride * shards), self._axis(shards, stride, alone_too=True)
        ranks = [dist.get_rank() + (i - replicas.index) * stride for i in range(replicas.size)]
        rows = [ranks[first : first + shards] for first in range(0, len(ranks), shards)]
        names = ("replicate", "shard")
        return DeviceMesh.from_group([a.group for a in axes], kind, rows, mesh_dim_names=names)

    @cached_property
    def pipeline_ends(self) -> Axis:
        """The first stage's rank and the last one's. Alone on the stages between."""
        stage = self.job.cluster.gpus // self.layout.pp
        pairs = [[rank, rank + self.job.cluster.gpus - stage] for rank in range(stage)]
        group = dist.new_subgroups_by_enumeration(pairs)[0]
        is_end = self.pp.index in (0, self.pp.size - 1)
        return Axis(2, int(self.pp.index > 0), group) if is_end else ALONE

    @cached_property
    def context_chunks(self) -> list[range]:
        """Under cp, an early and a late chunk, so that causal attention is balanced."""
        length, cp = self.job.seq_len, self.cp
        if cp.size == 1:
            return [range(length)]
        if self.layout.framework == "deepspeed":  # Ulysses balances by heads
            return [range(cp.index * length // cp.size, (cp.index + 1) * length // cp.size)]
        size = length // (2 * cp.size)
        return [range(i * size, (i + 1) * size) for i in (cp.index, 2 * cp.size - 1 - cp.index)]

    @cached_property
    def positions(self) -> Tensor:
        chunks = self.context_chunks
        return torch.cat([torch.arange(c.start, c.stop, device=self.device) for c in chunks])

    def _axis(self, size: int, stride: int, *, alone_too: bool = False) -> Axis:
        if size == 1 and not alone_too:
            return ALONE
        if (size, stride) not in self._groups:
            firsts = [rank for rank in range(self.job.cluster.gpus) if rank // stride % size == 0]
            lines = [list(range(first, first + size * stride, stride)) for first in firsts]
            self._groups[size, stride] = (
                dist.new_subgroups_by_enumeration(lines)[0] if len(lines) > 1 else dist.group.WORLD
            )
        return Axis(size, dist.get_rank() // stride % size, self._groups[size, stride], stride)

    def _products(self) -> tuple[Product, Product]:
        """The matmul out of the residual stream, and the one back into it."""
        layout = self.layout
        if not layout.tensor_grid:
            line = self._axis(layout.tp, 1)
            split = Split(line, SEQUENCE if layout.splits_sequence else None)
            residual = Sharding((split,) if layout.splits_sequence else ())
            return (
                Product(result=Sharding(features=line), gather_input=split),
                Product(result=residual, inputs=(line,), reduce_output=split),
            )
        side = layout.grid_side
        columns, rows = self._axis(side, 1), self._axis(side, side)
        depth = self._axis(layout.tp // side**2, side**2)
        if layout.tp_mode == "3d":
            return _cube(depth, rows, columns), _cube(depth, columns, rows)
        product = Product(
            result=Sharding((Split(depth, BATCH), Split(rows, BATCH)), columns),
            inputs=(rows,),
            gather_input=Split(columns, FEATURES),
            gather_weight=Split(rows, INPUTS),
            copies=(depth,),
        )
        return product, product


def _cube(weights: Axis, gathered: Axis, reduced: Axis) -> Product:
    """Its result has the last two axes swapped, so the next matmul swaps them back."""
    return Product(
        result=Sharding((Split(weights, BATCH), Split(reduced, BATCH)), gathered),
        inputs=(reduced, weights),
        gather_input=Split(gathered, BATCH),
        gather_weight=Split(weights, INPUTS),
        reduce_output=Split(reduced, BATCH),
    )
