"""A model as stacks of blocks. Training and serving both sum over the parts of these."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from operator import mul

from autotune.costs.operations import Operation
from autotune.models.execution import Execution, Split, Tokens
from autotune.models.parts.norm import Norm
from autotune.models.parts.part import Linear, Part

Counts = tuple[int, ...]  # how many blocks of each of an architecture's kinds


@dataclass(frozen=True)
class Block:
    """Usually a mixer and a feed-forward part, each behind its norm."""

    parts: tuple[Part, ...]

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(linear for part in self.parts for linear in part.linears)

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        return [each for part in self.parts for each in part.operations(run, tokens)]

    def parameters_on_rank(self, split: Split) -> float:
        return sum(part.parameters_on_rank(split) for part in self.parts)

    def expert_parameters_on_rank(self, split: Split) -> float:
        return sum(each.parameters_on_rank(split) for each in self.linears if each.experts > 1)

    def adapter_parameters(self, rank: int, targets: tuple[str, ...]) -> int:
        adapted = (each for each in self.linears if each.name in targets)
        return sum(rank * (each.inputs + each.outputs) * each.experts for each in adapted)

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
        return self.vocab * self.hidden

    @cached_property
    def parameters(self) -> int:
        blocks = weighted(self.counts, (sum(p.parameters for p in b.parts) for b in self.kinds))
        tables = self.table_parameters * (1 if self.tied_embeddings else 2)
        norms = sum(stack.norm.parameters for stack in self.stacks)
        return round(blocks) + tables + self.learned_positions * self.hidden + norms

    @cached_property
    def active_parameters(self) -> int:
        """Those that one token passes through."""
        idle = (sum(p.parameters - p.active_parameters for p in b.parts) for b in self.kinds)
        return self.parameters - round(weighted(self.counts, idle))

    @cached_property
    def experts(self) -> int:
        """Of a block that has any, else 1."""
        return max(linear.experts for block in self.kinds for linear in block.linears)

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
