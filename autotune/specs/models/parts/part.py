"""What every part of a block answers, and the two simplest parts: norms and plain projections."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from types import MappingProxyType
from typing import NamedTuple

from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.parts.linear import Linear
from autotune.specs.operations import Elementwise, Operation

_ADAPTER_LAUNCHES = 0.15  # of a GPT block's host time; benchmarks/host_time.py measures it

_LAUNCHES = 0.05  # of a GPT block's host time, for each linear layer


class Saved(NamedTuple):
    """Bytes for each token that a part's forward pass leaves to its backward pass."""

    whole: float
    scores: float = 0.0  # those among them that recomputing attention drops
    per_operator: float = 0.0  # all that is kept under torchtitan's selective policy
    gradients: float = 0.0  # what its backward pass holds on top
    # What recomputing each of Megatron's modules drops. `moe` includes `moe_act`.
    modules: Mapping[str, float] = MappingProxyType({})


@dataclass(frozen=True, kw_only=True)
class Part(ABC):
    """A mixer, a feed-forward part or a norm. The figures of a pass are those of one rank."""

    hidden: int
    extra_parameters: int = 0  # beyond those that its other fields imply, such as scales
    # In place of the usual ones, where a checkpoint or the real module says more about them.
    stated_linears: tuple[Linear, ...] | None = None

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return self.usual_linears() if self.stated_linears is None else self.stated_linears

    def usual_linears(self) -> tuple[Linear, ...]:
        return ()

    @property
    def other_parameters(self) -> int:
        """Those outside its linear layers."""
        return self.extra_parameters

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

    @property
    def cache_heads(self) -> int:
        """The most ranks that can divide its cache, or 0 without one. Further ranks repeat it."""
        return 0

    def widths(self) -> dict[str, int]:
        """Returns what tensor parallelism has to divide, by the name that a refusal gives it."""
        return {}

    def exchanged(self, split: Split) -> dict[str, float]:
        """Returns the values for each token that it sends, by axis: tp, cp or ep."""
        return {"tp": self.hidden}

    def launches(self, run: Execution) -> float:
        """Returns the host time of its forward pass, as a share of a GPT block's."""
        return 0.5 + _ADAPTER_LAUNCHES * len(self.adapted(run))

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
        return linears + self.others_on_rank(split)

    def others_on_rank(self, split: Split) -> float:
        return self.other_parameters / split.weight_parts

    def weight_bytes(self, run: Execution) -> float:
        """Returns what a rank holds of it while serving, each weight at its own width."""
        linears = sum(each.bytes_on_rank(run) for each in self.linears)
        return linears + self.others_on_rank(run.split) * run.value_bytes

    def adapted(self, run: Execution) -> list[Linear]:
        """Returns the layers that get an adapter. Stacked experts have one for gate and up."""
        targets = run.lora_targets
        routed = [each for each in self.linears if each.experts > 1 and run.stacked_experts]
        stacked = {"gate", "up"} & set(targets) and any(each.name == "gate" for each in routed)
        found = [each for each in self.linears if each.name in targets]
        if not stacked:
            return found
        up = next(each for each in routed if each.name == "up")
        others = [each for each in found if each.experts == 1 or each.name not in ("gate", "up")]
        return [*others, *[up._replace(outputs=2 * up.outputs)] * run.gate_up_ranks]

    def merged_weights(self, run: Execution) -> int:
        """Returns the weights of stacked experts to which peft adds an adapter for each pass.

        The sum is a new tensor with a whole gradient. Source: peft 0.22, ParamWrapper.
        """
        adapted = set(self.adapted(run)) if run.stacked_experts else ()
        return sum(each.experts * each.weights for each in adapted if each.experts > 1)

    def fused_linears(self, split: Split | None = None) -> list[Linear]:
        """Returns its matmuls. Given a split, a head that ranks repeat counts on each of them."""
        found, ranks = [], split.tp if split else 0
        for _, group in groupby(self.linears, lambda e: (e.fused or id(e), e.stored, e.inputs)):
            linears = list(group)
            outputs = sum(max(each.outputs, each.least_outputs * ranks) for each in linears)
            found.append(linears[0]._replace(outputs=outputs))
        return found

    def matmul_linears(self, run: Execution) -> Iterable[Linear]:
        """Returns its linear layers, joined as this code joins them."""
        if not run.trains:  # Engines repeat a shared head's projection. Trainers gather its output.
            return self.fused_linears(run.split)
        return self.fused_linears() if run.code.fused_qkv else self.linears

    def linear_operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        """Returns its matmuls, their adapters, and the sum of its output into the stream."""
        matmuls = [each.matmul(run, tokens.count) for each in self.matmul_linears(run)]
        return [*matmuls, self.stream_traffic(run, tokens)]

    def stream_traffic(self, run: Execution, tokens: Tokens) -> Elementwise:
        split = run.split
        # An adapter reads its layer's input, and writes, scales and adds an output as wide.
        adapters = sum(each.inputs + 6 * each.outputs for each in self.adapted(run))
        residual = (3 + 2.5 * run.code.dropout) * self.hidden / split.stream_parts
        moved = run.stream_bytes * residual + run.value_bytes * adapters / split.tp
        return Elementwise(tokens.count * moved)

    def saved_around(self, run: Execution, *readers: str) -> float:
        """Returns the input that these linear layers keep, the adapters' values and the mask."""
        adapters = run.value_bytes * run.lora_rank * len(self.adapted(run))
        mask = run.code.dropout * run.mask_bytes * self.hidden / run.split.stream_parts
        return run.copies_kept(*readers) * run.input_bytes(self.hidden) + adapters + mask


@dataclass(frozen=True, kw_only=True)
class Norm(Part):
    rms: bool
    keeps_fp32: bool = False  # written out, it keeps the normalised values in fp32
    feeds_linear: bool = True  # False where its output is added to the stream

    @property
    def other_parameters(self) -> int:
        return self.hidden * (1 if self.rms else 2) + self.extra_parameters

    def others_on_rank(self, split: Split) -> float:
        return self.other_parameters

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        values = tokens.count * self.hidden / run.split.stream_parts
        return [Elementwise(self.trips(run) * values * run.stream_bytes)]

    def trips(self, run: Execution) -> int:
        """Returns how often a value travels to or from the memory."""
        return 2 if self._is_fused(run) else 18

    def saved(self, run: Execution, seq_len: int) -> Saved:
        kept = self.kept_bytes(run, run.stream_bytes) * self.hidden / run.split.stream_parts
        # Recomputing a norm drops its output, which the linear layer after it would keep.
        return Saved(kept, modules={"layernorm": self.feeds_linear * run.input_bytes(self.hidden)})

    def kept_bytes(self, run: Execution, input_bytes: int) -> int:
        """Returns what it keeps for each value that it normalises."""
        if self._is_fused(run):
            return input_bytes
        normalised = input_bytes if run.code.rms_norm == "written" and not self.keeps_fp32 else 4
        trains_scale = self.parameters and not run.frozen  # only its gradient needs them
        return 4 + (normalised if trains_scale else 0)

    def backward_bytes(self, run: Execution) -> float:
        """Returns a token's peak in its backward pass, which takes four fp32 steps unless fused."""
        steps = 16 * self.hidden / run.split.stream_parts
        return 0.0 if self._is_fused(run) else self.saved(run, 1).whole + steps

    def exchanged(self, split: Split) -> dict[str, float]:
        return {}

    def launches(self, run: Execution) -> float:
        return 0.0  # it is counted with the part that it serves

    def _is_fused(self, run: Execution) -> bool:
        return not self.rms or run.code.rms_norm == "fused"


@dataclass(frozen=True, kw_only=True)
class Projection(Part):
    """Its `stated_linears` are plain matmuls, each of which keeps its input."""

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        return self.linear_operations(run, tokens) if self.linears else []

    def saved(self, run: Execution, seq_len: int) -> Saved:
        return Saved(sum(run.copies_kept(e.name) * run.input_bytes(e.inputs) for e in self.linears))

    def inner_width(self, split: Split) -> float:
        return sum(each.outputs / each.parts(split) for each in self.linears)

    def exchanged(self, split: Split) -> dict[str, float]:
        return {}

    def launches(self, run: Execution) -> float:
        return _LAUNCHES * len(self.linears)
