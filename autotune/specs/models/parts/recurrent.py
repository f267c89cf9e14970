"""Mixers that keep a state of fixed size in place of a cache: Mamba and linear attention.

Each head holds a matrix of `key_dim` by `value_dim`, which every token decays, adds to and reads.
Training and prefill are priced as the chunked kernels of mamba_ssm and flash-linear-attention run
them. Sources: Dao and Gu, arXiv 2405.21060, section 6; Yang et al., arXiv 2412.06464, section 3.
"""

from dataclasses import dataclass

from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.parts.linear import Linear, wide_precision
from autotune.specs.models.parts.part import Part, Saved
from autotune.specs.operations import Elementwise, Matmul, Operation

_CHUNK = 64  # tokens
_LAUNCHES = 0.4  # of a GPT block's host time, for the convolution and the kernels of the scan


@dataclass(frozen=True, kw_only=True)
class Recurrent(Part):
    heads: int
    key_dim: int  # Mamba's state size; 0 for a convolution with no recurrence after it
    value_dim: int
    projected: int  # all that the input is projected to
    convolved: int = 0  # those among them that pass through a short convolution
    kernel: int = 0  # the tokens that it spans
    delta_rule: bool = False  # the state is also read before it is written
    state_value_bytes: int = 4

    def usual_linears(self) -> tuple[Linear, ...]:
        return (
            Linear("in", self.hidden, self.projected),
            Linear("o", self.heads * self.value_dim, self.hidden, cut="inputs"),
        )

    @property
    def other_parameters(self) -> int:
        return self.convolved * self.kernel + self.extra_parameters

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        ranks, count = run.split.tp, tokens.count
        # The convolution, the scan and the gated norm each read and write their values.
        moved = run.value_bytes * (3 * self.convolved + 4 * self.heads * self.value_dim) / ranks
        found = self.linear_operations(run, tokens)
        if tokens.decoding:  # each sequence's state is read and written
            return [*found, Elementwise(count * (moved + 2 * self.cache_bytes(run, 1)))]
        if self.key_dim:
            state = self.key_dim * self.value_dim
            products = (2 + self.delta_rule) * state + _CHUNK * (self.key_dim + self.value_dim)
            rows = count * self.heads / ranks
            found.append(Matmul(rows, products / self.key_dim, self.key_dim, wide_precision(run)))
            moved += 2 * 4 * self.heads * state / (ranks * _CHUNK)  # a state for each chunk
        return [*found, Elementwise(count * moved)]

    def saved(self, run: Execution, seq_len: int) -> Saved:
        value, tp, output = run.value_bytes, run.split.tp, self.heads * self.value_dim
        inner = self.projected + self.convolved + (1 + run.copies_kept("o")) * output
        states = 4 * output * self.key_dim / _CHUNK  # which the backward pass makes again
        written_out = self._written_out_bytes() * run.on_cpu
        return Saved(
            whole=self.saved_around(run, "in") + (value * inner + written_out) / tp,
            per_operator=value * self.projected / tp,
            gradients=(value * self.projected + 2 * states) / tp,
        )

    def _written_out_bytes(self) -> float:
        """Without the kernels, transformers keeps each step of the chunked scan, in fp32."""
        keys, values, scores, states = (8, 7, 4, 1) if self.delta_rule else (5, 10, 3, 2)
        each_head: float = keys * self.key_dim + values * self.value_dim + scores * _CHUNK
        each_head += states * self.key_dim * self.value_dim / _CHUNK
        return 4 * self.heads * each_head * bool(self.key_dim)

    def inner_width(self, split: Split) -> float:
        return (self.projected + self.convolved + self.heads * self.value_dim) / split.tp

    def cache_bytes(self, run: Execution, length: float, paged: bool = True) -> float:
        state = self.heads * self.key_dim * self.value_dim * self.state_value_bytes
        recent = self.convolved * max(0, self.kernel - 1) * run.value_bytes
        return (state + recent) / run.split.tp

    @property
    def cache_heads(self) -> int:
        return self.heads

    def widths(self) -> dict[str, int]:
        return {"recurrent heads": self.heads}

    def exchanged(self, split: Split) -> dict[str, float]:
        # A scan needs the whole sequence, so context ranks trade their tokens for heads.
        traded = (self.projected + self.heads * self.value_dim) / split.tp
        return {"tp": self.hidden, "cp": traded}

    def launches(self, run: Execution) -> float:
        return super().launches(run) + _LAUNCHES
