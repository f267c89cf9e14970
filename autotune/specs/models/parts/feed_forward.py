"""The MLP of a block: plain or gated; dense, a mixture of experts, or the experts' shared one."""

from dataclasses import dataclass, replace

from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.parts.linear import Linear, routed_tokens
from autotune.specs.models.parts.part import Part, Saved
from autotune.specs.operations import Elementwise, Experts, Operation

# Shares of a GPT block's host time. benchmarks/host_time.py measures the first.
_GATED_LAUNCHES = 0.35  # with the rotary positions that such models have
_SHARED_LAUNCHES = 0.25


@dataclass(frozen=True, kw_only=True)
class FeedForward(Part):
    width: int  # of one expert
    gated: bool
    bias: bool = False
    experts: int = 1
    experts_per_token: int = 1
    clamped: bool = False  # gpt-oss clamps and shifts both inputs of its gate
    runs_every_expert: bool = False  # transformers' Llama 4 passes each token through them all
    shared: bool = False  # it stands beside routed experts, and shares their input and their sum

    def usual_linears(self) -> tuple[Linear, ...]:
        up = Linear("up", self.hidden, self.width, bias=self.bias, fused="up")
        up = up._replace(experts=self.experts, experts_per_token=self.experts_per_token)
        down = up._replace(name="down", inputs=self.width, outputs=self.hidden)
        return (
            *[Linear("router", self.hidden, self.experts, cut="none")] * (self.experts > 1),
            *[up._replace(name="gate")] * self.gated,
            up,
            down._replace(cut="inputs", fused=""),
        )

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        if self.runs_every_expert and run.code.in_transformers:
            return self._with_every_expert().operations(run, tokens)
        code = run.code
        trips = (3 if code.fused_gate else 5) if self.gated else 2 + 16 * code.written_gelu
        moved = trips * self._active_width(run.split)
        if self.experts == 1:
            traffic = Elementwise(tokens.count * moved * run.value_bytes)
            return [*self.linear_operations(run, tokens), traffic]
        unrouted = [each.matmul(run, tokens.count) for each in self.linears if each.experts == 1]
        found: list[Operation] = [*unrouted, self._experts(run, tokens)]
        found.append(self.stream_traffic(run, tokens))
        if run.trains:  # Tokens are copied to their experts and back. An engine's kernel does that.
            moved += 4 * self.experts_per_token * self.hidden / run.split.tp
            found.append(Elementwise(tokens.count * moved * run.value_bytes))
        return found

    def _experts(self, run: Execution, tokens: Tokens) -> Experts:
        split, first = run.split, next(each for each in self.linears if each.experts > 1)
        return Experts(
            tokens=routed_tokens(split, tokens.count) * split.ep / split.tp_depth,
            hidden=first.inputs,  # some models narrow a token before they route it
            width=self.width / split.expert_parts,
            experts=self.experts,
            experts_per_token=self.experts_per_token,
            precision=first.precision(run),
            ep=split.ep,
            gated=self.gated,
            kernel=("loop" if run.code.looped_experts else "grouped") if run.trains else "fused",
            frozen=run.frozen and not self.merged_weights(run),
        )

    def saved(self, run: Execution, seq_len: int) -> Saved:
        if self.runs_every_expert and run.code.in_transformers:  # no token is sorted or gathered
            unsorted = replace(run, code=replace(run.code, in_transformers=False))
            return self._with_every_expert().saved(unsorted, seq_len)
        code, value, width = run.code, run.value_bytes, self._active_width(run.split)
        tensors = (
            (2 if code.fused_gate else 3 + 3 * self.clamped)
            if self.gated
            else 1 + 3 * code.written_gelu
        )
        activated = value * run.copies_kept("down") * width
        inner = value * tensors * width + activated
        modules = {"shared_experts" if self.shared else "mlp": inner}
        if self.experts > 1:  # each chosen expert gets a copy of the token, and weights its output
            copies = 1 if code.fused_permute else 2 + code.in_transformers
            inner += copies * value * self.experts_per_token * self.hidden / run.split.stream_parts
            inner += 4 * self.hidden * code.in_transformers  # the router's input, in fp32
            modules = {"moe": inner, "moe_act": activated}
        around = self.saved_around(run, *(("gate", "up") if self.gated else ("up",)))
        if self.shared and not run.autocasts:
            around = self.saved_around(run)
        return Saved(
            whole=around + inner,
            per_operator=value * (width + self.hidden),  # the outputs of gate and down
            gradients=value * (1 + self.gated) * width,
            modules=modules,
        )

    def inner_width(self, split: Split) -> float:
        return (2 + self.gated) * self._active_width(split)

    def widths(self) -> dict[str, int]:
        return {"expert columns" if self.experts > 1 else "FFN columns": self.width}

    def exchanged(self, split: Split) -> dict[str, float]:
        if self.shared:
            return {}
        routed = {"ep": self.experts_per_token * self.hidden / split.tp}
        return {"tp": self.hidden} | (routed if self.experts > 1 else {})

    def launches(self, run: Execution) -> float:
        if self.shared:
            return _SHARED_LAUNCHES
        return super().launches(run) + _GATED_LAUNCHES * self.gated

    def _with_every_expert(self) -> "FeedForward":
        return replace(self, experts_per_token=self.experts, runs_every_expert=False)

    def _active_width(self, split: Split) -> float:
        """However the experts are spread, a rank of the group does an even share of the work."""
        return self.experts_per_token * self.width / split.tp
