"""LayerNorm and RMSNorm."""

from dataclasses import dataclass

from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.parts.part import Part, Saved
from autotune.specs.operations import Elementwise, Operation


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
