"""The MLP of a block: plain or gated, dense or a mixture of experts."""

from dataclasses import dataclass
from functools import cached_property

from autotune.costs.operations import Elementwise, Operation
from autotune.models.execution import Execution, Split, Tokens
from autotune.models.parts.part import Linear, Part, Saved

# Shares of a GPT block's host time. benchmarks/host_time.py measures the first.
_GATED_LAUNCHES = 0.35  # with the rotary positions that such models have
_EXPERT_LAUNCHES = 0.1


@dataclass(frozen=True, kw_only=True)
class FeedForward(Part):
    width: int  # of one expert
    gated: bool
    bias: bool = False
    experts: int = 1
    experts_per_token: int = 1

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        up = Linear("up", self.hidden, self.width, bias=self.bias, fused="up")
        up = up._replace(experts=self.experts, experts_per_token=self.experts_per_token)
        return (
            *[Linear("router", self.hidden, self.experts, cut="none")] * (self.experts > 1),
            *[up._replace(name="gate")] * self.gated,
            up,
            up._replace(
                name="down", inputs=self.width, outputs=self.hidden, cut="inputs", fused=""
            ),
        )

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        code = run.code
        trips = (3 if code.fused_gate else 5) if self.gated else 2 + 16 * code.written_gelu
        moved = trips * self._active_width(run.split)
        if self.experts > 1 and run.trains:  # tokens are copied to their experts and back
            moved += 4 * self.experts_per_token * self.hidden / run.split.tp
        traffic = Elementwise(tokens.count * moved * run.value_bytes)
        return [*self.linear_operations(run, tokens), traffic]

    def saved(self, run: Execution, seq_len: int) -> Saved:
        code, value, width = run.code, run.value_bytes, self._active_width(run.split)
        tensors = (2 if code.fused_gate else 3) if self.gated else 1 + 3 * code.written_gelu
        inner = (tensors + run.copies_kept("down")) * width
        if self.experts > 1:  # each chosen expert gets a copy of the token, and weights its output
            inner += 2 * self.experts_per_token * self.hidden / run.split.stream_parts
        readers = ("gate", "up") if self.gated else ("up",)
        return Saved(
            whole=self.saved_around(run, *readers) + value * inner,
            per_operator=value * (width + self.hidden),  # the outputs of gate and down
            gradients=value * (1 + self.gated) * width,
        )

    def inner_width(self, split: Split) -> float:
        return (2 + self.gated) * self._active_width(split)

    def widths(self) -> dict[str, int]:
        return {"FFN columns": self.width}

    def exchanged(self, split: Split) -> dict[str, float]:
        routed = {"ep": self.experts_per_token * self.hidden / split.tp}
        return {"tp": self.hidden} | (routed if self.experts > 1 else {})

    def launches(self, run: Execution) -> float:
        routing = 1 + _EXPERT_LAUNCHES * self.experts / run.split.ep if self.experts > 1 else 0
        return super().launches(run) + _GATED_LAUNCHES * self.gated + routing

    def _active_width(self, split: Split) -> float:
        return self.experts_per_token * self.width / split.tp
