"""What every part of a block answers, with the answers that follow from its linear layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple

from autotune.costs.operations import Elementwise, Matmul, Operation
from autotune.models.execution import Execution, Split, Tokens

_ADAPTER_LAUNCHES = 0.15  # of a GPT block's host time; benchmarks/host_time.py measures it


class Linear(NamedTuple):
    """One linear layer, whole."""

    name: str  # as in `lora_targets`
    inputs: int
    outputs: int
    # Tensor parallelism cuts the first matrix of a pair by its outputs, the second by its inputs.
    cut: Literal["outputs", "inputs", "none"] = "outputs"
    bias: bool = False
    fused: str = ""  # neighbours with the same word here run as one matmul
    experts: int = 1
    experts_per_token: int = 1
    least_outputs: int = 0  # a rank keeps a whole head, even if others keep it too

    @property
    def weights(self) -> int:
        """Of one expert, without the bias."""
        return self.inputs * self.outputs

    def parameters_on_rank(self, split: Split) -> float:
        parts = 1 if self.cut == "none" else split.weight_parts
        outputs = max(self.outputs / parts, self.least_outputs if split.tp_mode == "1d" else 0)
        held = self.experts / split.ep if self.experts > 1 else 1
        return held * (self.inputs * outputs + self.bias * self.outputs / parts)


class Saved(NamedTuple):
    """Bytes for each token that a part's forward pass leaves to its backward pass."""

    whole: float
    scores: float = 0.0  # those among them that recomputing attention drops
    per_operator: float = 0.0  # all that is kept under torchtitan's selective policy
    gradients: float = 0.0  # what its backward pass holds on top


@dataclass(frozen=True, kw_only=True)
class Part(ABC):
    """A mixer, a feed-forward part or a norm. The figures of a pass are those of one rank."""

    hidden: int

    @property
    def linears(self) -> tuple[Linear, ...]:
        return ()

    @property
    def other_parameters(self) -> int:
        """Those outside its linear layers."""
        return 0

    @abstractmethod
    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        """Returns its forward pass. Each operation knows its own backward pass."""

    @abstractmethod
    def saved(self, run: Execution, seq_len: int) -> Saved: ...

    def inner_width(self, split: Split) -> float:
        """Returns the values that it writes for one token on the way to its output."""
        return 0.0

    def cache_bytes(self, run: Execution, length: float, paged: bool = True) -> float:
        """Returns what it keeps of a sequence while serving. Only a paged cache drops tokens."""
        return 0.0

    def widths(self) -> dict[str, int]:
        """Returns what tensor parallelism has to divide, by the name that a refusal gives it."""
        return {}

    def exchanged(self, split: Split) -> dict[str, float]:
        """Returns the values for each token that it sends, by axis: tp, cp or ep."""
        return {"tp": self.hidden}

    def launches(self, run: Execution) -> float:
        """Returns the host time of its forward pass, as a share of a GPT block's."""
        return 0.5 + _ADAPTER_LAUNCHES * len(self.adapted(run.lora_targets))

    @cached_property
    def parameters(self) -> int:
        return round(self.parameters_on_rank(Split()))

    @cached_property
    def active_parameters(self) -> int:
        """Those that one token passes through."""
        idle = sum(
            (each.experts - each.experts_per_token) * (each.weights + each.bias * each.outputs)
            for each in self.linears
        )
        return self.parameters - idle

    def parameters_on_rank(self, split: Split) -> float:
        linears = sum(each.parameters_on_rank(split) for each in self.linears)
        return linears + self.other_parameters / split.weight_parts

    def adapted(self, targets: tuple[str, ...]) -> list[Linear]:
        return [each for each in self.linears if each.name in targets]

    def fused_linears(self, split: Split | None = None) -> list[Linear]:
        """Returns its matmuls. Given a split, a head that ranks repeat counts on each of them."""
        found = []
        for _, group in groupby(self.linears, lambda each: each.fused or each.name):
            linears = list(group)
            outputs = sum(
                max(e.outputs, e.least_outputs * split.tp if split else 0) for e in linears
            )
            found.append(linears[0]._replace(outputs=outputs))
        return found

    def linear_operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        """Returns its matmuls, their adapters, and the sum of its output into the stream."""
        split = run.split
        # Trainers shard a repeated head's projection and gather its output. Engines repeat it.
        linears = self.fused_linears(None if run.trains else split)
        # An adapter reads its layer's input, and writes, scales and adds an output as wide.
        adapters = sum(each.inputs + 6 * each.outputs for each in self.adapted(run.lora_targets))
        residual = (3 + 2.5 * run.code.dropout) * self.hidden / split.stream_parts
        moved = run.stream_bytes * residual + run.value_bytes * adapters / split.tp
        return [
            # The constants of training were fitted without the routers' small matmuls.
            *(
                _matmul(e, run, tokens.count)
                for e in linears
                if not (run.trains and e.cut == "none")
            ),
            Elementwise(tokens.count * moved),
        ]

    def saved_around(self, run: Execution, *readers: str) -> float:
        """Returns the input that these linear layers keep, the adapters' values and the mask."""
        adapters = run.value_bytes * run.lora_rank * len(self.adapted(run.lora_targets))
        mask = run.code.dropout * run.mask_bytes * self.hidden / run.split.stream_parts
        return run.copies_kept(*readers) * run.input_bytes(self.hidden) + adapters + mask


def _matmul(linear: Linear, run: Execution, tokens: float) -> Matmul:
    split, copies = run.split, 1.0
    m: float = tokens
    n: float = linear.outputs
    k: float = linear.inputs
    if linear.experts > 1:
        # With even routing, an expert is idle only if every token of the group passes it over.
        idle = (1 - linear.experts_per_token / linear.experts) ** (tokens * split.ep)
        copies = linear.experts / split.ep * (1 - idle)
        m *= linear.experts_per_token / copies
    side = split.grid_side
    if split.tp_mode == "3d":
        m, n, k = m / side, n / side, k / side
    elif split.tp_mode != "1d":
        m, n = m / (side * split.tp_depth), n / side
    elif linear.cut == "inputs":
        k /= split.tp
    elif linear.cut == "outputs":
        n /= split.tp
    return Matmul(m, n, k, run.precision, copies, frozen=run.lora_rank > 0)
