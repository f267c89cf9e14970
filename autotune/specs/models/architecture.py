"""A model as stacks of blocks. Training and serving both sum over the parts of these."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import mul

from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.parts.attention import CrossAttention
from autotune.specs.models.parts.linear import Linear
from autotune.specs.models.parts.part import Norm, Part, Projection
from autotune.specs.operations import Elementwise, Operation

Counts = tuple[int, ...]  # how many blocks of each of an architecture's kinds


@dataclass(frozen=True)
class Block:
    """Usually a mixer and a feed-forward part, each behind its norm."""

    parts: tuple[Part, ...]
    encodes: bool = False  # it belongs to an encoder, which reads the prompt and writes no token

    def __hash__(self) -> int:
        return self.parameters  # formulas cache by block, and hashing every part would be slow

    @cached_property
    def parameters(self) -> int:
        return sum(part.parameters for part in self.parts)

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(linear for part in self.parts for linear in part.linears)

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        parts = self.parts
        if self.encodes and tokens.decoding:
            return [Elementwise(0)]
        if not (run.trains or tokens.decoding):  # of a decoder, only cross-attention sees a prompt
            parts = tuple(part for part in parts if isinstance(part, CrossAttention)) or parts
        return [each for part in parts for each in part.operations(run, tokens)]

    def weight_bytes(self, run: Execution) -> float:
        """Returns what a rank holds of it while serving."""
        return sum(part.weight_bytes(run) for part in self.parts)

    def cache_bytes(self, run: Execution, length: float, paged: bool = True) -> float:
        """Returns what one sequence takes on a rank that holds it."""
        return sum(part.cache_bytes(run, length, paged) for part in self.parts)

    def parameters_on_rank(self, split: Split) -> float:
        return sum(part.parameters_on_rank(split) for part in self.parts)

    def expert_parameters_on_rank(self, split: Split) -> float:
        return sum(each.parameters_on_rank(split) for each in self.linears if each.experts > 1)

    def adapter_parameters(self, run: Execution) -> int:
        adapted = (each for part in self.parts for each in part.adapted(run))
        return sum(run.lora_rank * (each.inputs + each.outputs) * each.experts for each in adapted)

    def merged_weights(self, run: Execution) -> int:
        return sum(part.merged_weights(run) for part in self.parts)

    def exchanged(self, split: Split, axis: str) -> list[float]:
        """Returns the values for each token of each exchange along an axis: tp, cp or ep."""
        return [sent[axis] for part in self.parts if axis in (sent := part.exchanged(split))]


@dataclass(frozen=True)
class Stack:
    blocks: tuple[Block, ...]
    norm: Norm  # after the last of them


@dataclass(frozen=True, kw_only=True)
class Architecture:
    stacks: tuple[Stack, ...]
    hidden: int
    vocab: int
    tied_embeddings: bool
    learned_positions: int = 0  # rows of the position table
    table_width: int = 0  # of the token table, where that is not `hidden`
    tower_parameters: int = 0  # of vision and audio encoders, with their projectors
    extra_parameters: int = 0  # of the language model, outside its blocks, tables and norms
    stated_prediction_layers: int = 0  # extra ones in the checkpoint; `parameters` leaves them out
    prediction_layers: int = 0  # the last so many blocks each predict a further token
    labels: int = 0  # the columns of a classifier that stands in place of the output layer

    def __hash__(self) -> int:
        return self.parameters

    def with_prediction_layers(self, count: int) -> "Architecture":
        """Returns it with so many extra prediction (MTP) layers after its last block.

        Each joins the stream to the next token's embedding, runs a block like the last, and then
        uses the model's own output layer. Source: DeepSeek-V3, arXiv 2412.19437, section 2.2.
        """
        if not count:
            return self
        *earlier, last = self.stacks
        joining = Linear("join", 2 * self.hidden, self.hidden)
        join = Projection(hidden=self.hidden, stated_linears=(joining,))
        block = Block((last.norm, last.norm, join, *last.blocks[-1].parts, last.norm))
        stack = replace(last, blocks=last.blocks + (block,) * count)
        return replace(self, stacks=(*earlier, stack), prediction_layers=count)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """All of them in order. A pipeline stage is a range of these."""
        return tuple(block for stack in self.stacks for block in stack.blocks)

    @cached_property
    def kinds(self) -> tuple[Block, ...]:
        """The distinct blocks. A formula is worked out once for each, and weighted by `Counts`."""
        return tuple(dict.fromkeys(self.blocks))

    @cached_property
    def layers(self) -> int:
        return len(self.blocks)

    @cached_property
    def counts(self) -> Counts:
        return self.stage_counts([self.layers])[0]

    def stage_counts(self, chunk_layers: Sequence[int], stages: int | None = None) -> list[Counts]:
        """Cuts the blocks into chunks of these lengths, and deals the chunks out to the stages."""
        held = [Counter[int]() for _ in range(stages or len(chunk_layers))]
        for chunk, (start, stop) in enumerate(pairwise(accumulate(chunk_layers, initial=0))):
            held[chunk % len(held)].update(self._kind_of_each[start:stop])
        return [tuple(each[kind] for kind in range(len(self.kinds))) for each in held]

    @cached_property
    def _kind_of_each(self) -> list[int]:
        return [self.kinds.index(block) for block in self.blocks]

    @property
    def norm(self) -> Norm:
        """The one before the output layer."""
        return self.stacks[-1].norm

    @property
    def table_parameters(self) -> int:
        """Of the token table. An untied output layer has as many."""
        return self.vocab * (self.table_width or self.hidden)

    @cached_property
    def parameters(self) -> int:
        blocks = sum(block.parameters for block in self.blocks)
        tables = self.table_parameters * (1 if self.tied_embeddings else 2)
        norms = sum(stack.norm.parameters for stack in self.stacks)
        return blocks + tables + norms + self.input_parameters

    @property
    def input_parameters(self) -> int:
        """Those beside the token table that the first stage holds, whole on each of its ranks."""
        return self.learned_positions * self.hidden + self.tower_parameters + self.extra_parameters

    def table_bytes(self, run: Execution, *, first: bool = True, last: bool = True) -> float:
        """Returns what a rank of a serving stage holds outside the blocks, all of it wide."""
        tables = max(first, last) if self.tied_embeddings else first + last
        split = tables * self.table_parameters + first * self.tower_parameters
        whole = first * (self.input_parameters - self.tower_parameters)
        whole += last * sum(stack.norm.parameters for stack in self.stacks)
        return run.value_bytes * (split / run.split.tp + whole)

    @cached_property
    def active_parameters(self) -> int:
        """Those that one token passes through."""
        idle = (sum(p.parameters - p.active_parameters for p in b.parts) for b in self.kinds)
        return self.parameters - self.tower_parameters - round(weighted(self.counts, idle))

    @cached_property
    def experts(self) -> int:
        """Of a block that has any, else 1."""
        return max((each.experts for block in self.kinds for each in block.linears), default=1)

    @property
    def generates(self) -> bool:
        """An encoder alone writes no tokens."""
        return not self.blocks[-1].encodes

    @cached_property
    def cache_heads(self) -> int:
        """The most tensor ranks that divide every layer's cache. Further ones repeat some of it."""
        heads = (part.cache_heads for block in self.kinds for part in block.parts)
        return min(filter(None, heads), default=0)

    @cached_property
    def widths(self) -> list[tuple[str, int]]:
        """What tensor parallelism has to divide, each with its name."""
        parts = (part for block in self.kinds for part in block.parts)
        return list(dict.fromkeys(width for part in parts for width in part.widths().items()))


def weighted(counts: Counts, each_kind: Iterable[float]) -> float:
    return sum(map(mul, counts, each_kind))


def spread(total: int, parts: int) -> list[int]:
    """Shares out `total` as evenly as possible. The first parts get what is left over."""
    return [total // parts + (part < total % parts) for part in range(parts)]
