"""Linear layers and other weights that belong to no mixer and no MLP."""

from dataclasses import dataclass

from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.parts.part import Part, Saved
from autotune.specs.operations import Operation

_LAUNCHES = 0.05  # of a GPT block's host time, for each linear layer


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
