"""What a trace holds. The tracing process writes it, and the planner reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

HOST = -1  # in place of a stream, for memory that is not the GPU's
EMPTY_CACHE = 0  # the event of `torch.cuda.empty_cache()`
STEPS = 2  # the first one makes the optimizer's state
TRACED_MICRO_BATCHES = 2  # the last of a step differs from the first, which is like the others

# An operation is one of these. Its sizes are those of one rank.
#   ("matmul", m, n, k, copies, precision)
#   ("attention", queries, keys, heads, head_dim, "forward" or "backward")
#   ("element-wise", bytes)
#   ("transfer", bytes), between the host and the GPU
#   ("all_reduce", "all_gather" or "all_to_all", bytes, ranks, stride between the ranks)
Work = tuple[Any, ...]


class Block(NamedTuple):
    """The memory of one tensor, from its allocation until it is freed."""

    bytes: int
    stream: int
    kind: str  # weights, gradients, optimizer, activations, buffers or temporaries
    module: str  # with * in place of a layer's number


class Span(NamedTuple):
    """A stretch of the run. It lasts until the next one starts."""

    phase: str  # start-up, forward, backward or update
    step: int  # from 1, and 0 in start-up
    micro_batch: int  # from 1
    first_event: int
    operations: list[tuple[Work, int]]  # each with how often it ran


@dataclass(frozen=True, kw_only=True)
class Trace:
    blocks: list[Block]
    events: list[int]  # n allocates blocks[n - 1], and -n frees it
    spans: list[Span]
    stand_ins: list[str]  # the GPU kernels that were imitated
    facts: dict[str, Any] = field(default_factory=dict)  # about a user's own module

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Trace":
        return cls(
            blocks=[Block(*each) for each in data["blocks"]],
            events=data["events"],
            spans=[
                Span(*span)._replace(operations=[(tuple(work), n) for work, n in span[-1]])
                for span in data["spans"]
            ],
            stand_ins=data["stand_ins"],
            facts=data["facts"],
        )


class NoTrace(NamedTuple):
    """Why a run left no trace."""

    reason: str
    fails: bool = False  # the real run would fail in the same way; otherwise only tracing does
