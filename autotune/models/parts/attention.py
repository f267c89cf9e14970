"""Softmax attention, with grouped queries and an optional sliding window.

The saved bytes follow Korthikanti et al., arXiv 2205.05198, section 4, extended to grouped
queries, flash attention and frozen weights.
"""

from dataclasses import dataclass
from functools import cached_property

from autotune.costs.operations import Attention, Elementwise, Operation
from autotune.models.execution import Execution, Split, Tokens
from autotune.models.parts.norm import Norm
from autotune.models.parts.part import Linear, Part, Saved


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Part):
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0  # tokens that it looks back; 0 for all of them
    bias: str = "none"  # which linear layers have one: none, qkv or all
    qk_norm: Norm | None = None  # of each head's queries and keys
    rotary: bool = True
    packed_qkv: bool = False  # q, k and v are one module, as in GPT-2

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        q, kv, bias = self.heads * self.head_dim, self.kv_heads * self.head_dim, self.bias != "none"
        k = Linear("k", self.hidden, kv, bias=bias, fused="qkv", least_outputs=self.head_dim)
        return (
            Linear("q", self.hidden, q, bias=bias, fused="qkv"),
            k,
            k._replace(name="v"),
            Linear("o", q, self.hidden, cut="inputs", bias=self.bias == "all"),
        )

    @property
    def other_parameters(self) -> int:
        return 2 * self.qk_norm.hidden if self.qk_norm else 0

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        code, (q, kv) = run.code, self._widths(run.split)
        core = Attention(
            tokens.count, tokens.mean_attended(self.window), q / self.head_dim, self.head_dim
        )
        if tokens.decoding:
            core = core._replace(phase="decode", cached_bytes=2 * kv * run.cache_value_bytes)
        elif not run.flash:
            # Scores are written, softmaxed and read. Scaling, masking and casts add more trips.
            trips = (4 if code.fused_softmax else 14) + 2.5 * code.attention_dropout
            core = core._replace(keys=tokens.last, score_bytes=trips * run.value_bytes)
        moved = self.inner_width(run.split)
        if run.trains:
            rotated = self.rotary * (q + self.kv_heads * self.head_dim / run.split.tp)
            moved = 2 * q + (2 if code.fused_gate else 8) * rotated
        traffic = Elementwise(tokens.count * moved * run.value_bytes)
        return [*self.linear_operations(run, tokens), core, traffic]

    def saved(self, run: Execution, seq_len: int) -> Saved:
        split, value, (q, kv) = run.split, run.value_bytes, self._widths(run.split)
        own_kv = self.kv_heads * self.head_dim / split.tp
        inner = 2 * q + 2 * (kv if run.flash else q)
        if run.code.keeps_unrotated and self.rotary and run.flash:
            inner += q + kv
        if split.cp > 1:  # the output is kept as attention laid it out, and again by token
            inner += q
        norms = (q + own_kv) * self.qk_norm.kept_bytes(run, value) if self.qk_norm else 0.0
        readers = ("q",) if self.packed_qkv and not run.lora_rank else ("q", "k", "v")
        each_token = self.heads * seq_len / split.tp
        scores = each_token * self._score_bytes(run)
        return Saved(
            whole=self.saved_around(run, *readers) + value * inner + norms + scores,
            scores=scores,
            per_operator=value * (2 * q + own_kv),  # the outputs of q, v and attention itself
            gradients=0 if run.flash else 2 * each_token * (value if run.code.fused_softmax else 4),
        )

    def inner_width(self, split: Split) -> float:
        return 2 * sum(self._widths(split))

    def cache_bytes(self, run: Execution, length: float, paged: bool = True) -> float:
        kept = min(length, self.window) if paged and self.window else length
        return kept * 2 * self._widths(run.split)[1] * run.cache_value_bytes

    def widths(self) -> dict[str, int]:
        return {"heads": self.heads, "KV heads": self.kv_heads}

    def exchanged(self, split: Split) -> dict[str, float]:
        return {"tp": self.hidden, "cp": 2 * self._widths(split)[1]}

    def _widths(self, split: Split) -> tuple[float, float]:
        """Returns a rank's widths of queries and keys. It keeps at least one whole KV head."""
        return self.heads / split.tp * self.head_dim, max(
            1, self.kv_heads / split.tp
        ) * self.head_dim

    def _score_bytes(self, run: Execution) -> float:
        code, value = run.code, run.value_bytes
        if run.flash:
            # torch's fused CPU kernel has no dropout, so attention is written out in fp32.
            return 12 if run.on_cpu and code.attention_dropout else 0
        each = value if code.fused_softmax or value == 4 else 4 + value
        return each + code.attention_dropout * (run.mask_bytes + code.fused_softmax * value)
