"""Multi-head latent attention (MLA), and the indexer that makes it sparse.

Sources: DeepSeek-V2, arXiv 2405.04434, section 2.1; transformers, modeling_deepseek_v32.py.
"""

from dataclasses import dataclass

from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.parts.attention import as_run, rotary_trips, score_bytes
from autotune.specs.models.parts.linear import Linear, wide_precision
from autotune.specs.models.parts.norm import Norm
from autotune.specs.models.parts.part import Part, Saved
from autotune.specs.operations import Attention, Elementwise, Matmul, Operation

_INDEX_KEY_BYTES = 1 + 4 / 128  # engines cache the indexer's keys in fp8, with fp32 scales
_LAUNCHES = 0.25  # of a GPT block's host time, for two more projections and norms


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Part):
    heads: int
    q_rank: int  # 0 where the queries are not compressed
    kv_rank: int
    nope_dim: int  # of a head's keys, apart from the rotary share that all heads have in common
    rope_dim: int
    value_dim: int
    bias: bool = False
    window: int = 0  # tokens that it looks back; 0 for all of them
    selected: int = 0  # keys that an indexer picks for each query; 0 for all of them
    index_heads: int = 0  # 0 where it has no indexer, or takes the picks of an earlier layer
    index_dim: int = 0
    compression: int = 0  # beside its window it sees one summary of every so many tokens

    @property
    def head_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    def usual_linears(self) -> tuple[Linear, ...]:
        hidden, heads, query = self.hidden, self.heads, self.q_rank or self.hidden
        down = Linear("q_down", hidden, self.q_rank, cut="none", bias=self.bias, fused="down")
        indexer = (
            Linear("index_q", query, self.index_heads * self.index_dim, cut="none"),
            Linear("index_k", hidden, self.index_dim, cut="none"),
            Linear("index_weights", hidden, self.index_heads, cut="none"),
        )
        return (
            *[down] * bool(self.q_rank),
            down._replace(name="kv_down", outputs=self.kv_rank + self.rope_dim),
            Linear("q", query, heads * self.head_dim),
            Linear("kv_up", self.kv_rank, heads * (self.nope_dim + self.value_dim)),
            *(indexer if self.index_heads else ()),
            Linear("o", heads * self.value_dim, hidden, cut="inputs", bias=self.bias),
        )

    @property
    def other_parameters(self) -> int:
        norms = self.q_rank + self.kv_rank + 2 * self.index_dim * bool(self.index_heads)
        return norms + self.extra_parameters

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        split = run.split
        count, heads = tokens.count, self.heads / split.tp
        keys = self.attended(tokens)
        latent = self.kv_rank + self.rope_dim
        core = Attention(count, keys, heads, self.head_dim, value_dim=self.value_dim)
        if tokens.decoding:
            # The keys stay compressed. `kv_up` is applied to the query and the output instead.
            core = core._replace(head_dim=latent, value_dim=self.kv_rank, kv_heads=1, latent=True)
        # The norms of the latents, the rotation, and the joining of each head's two shares.
        moved = self._norm.trips(run) * (self.q_rank + self.kv_rank) / split.stream_parts
        moved += (rotary_trips(run) if run.trains else 2) * (heads + 1) * self.rope_dim
        moved += 2 * heads * (2 * self.head_dim + self.value_dim)
        return [
            *self.linear_operations(run, tokens),
            as_run(core, run, tokens, latent * run.cache_value_bytes),
            *self._indexing(run, tokens),
            Elementwise(count * moved * run.value_bytes),
        ]

    def attended(self, tokens: Tokens) -> float:
        """Returns how many keys a query looks at, on average."""
        if not self.compression:
            return tokens.mean_attended(self.selected or self.window)
        summaries = tokens.mean_attended(self.selected * self.compression) / self.compression
        return tokens.mean_attended(self.window) + summaries

    def _indexing(self, run: Execution, tokens: Tokens) -> list[Operation]:
        """Every rank scores all earlier tokens, and picks the best of them."""
        if not self.index_heads:
            return []
        count, keys = tokens.count, tokens.mean_attended(0) / (self.compression or 1)
        scores = Matmul(count * self.index_heads, keys, self.index_dim, wide_precision(run))
        read = tokens.decoding * self.index_dim * _INDEX_KEY_BYTES
        # The summed fp32 score of each key is written, and read again to find the best.
        return [scores._replace(frozen=True), Elementwise(count * keys * (8 + read))]

    def saved(self, run: Execution, seq_len: int) -> Saved:
        split, value, heads = run.split, run.value_bytes, self.heads / run.split.tp
        latents = (self.q_rank + self.kv_rank) / split.stream_parts
        latents *= self._norm.kept_bytes(run, value) + value * run.copies_kept("q", "kv_up")
        expanded = value * heads * (2 * self.head_dim + self.value_dim)
        if run.code.in_transformers and run.flash:  # the values are a view of `kv_up`'s output
            expanded += value * heads * self.nope_dim
        output = value * heads * self.value_dim * (1 + (split.cp > 1 or run.code.in_transformers))
        scores, gradients = score_bytes(run, heads * seq_len)
        around = self.saved_around(run, "q_down" if self.q_rank else "q", "kv_down")
        return Saved(
            whole=around + latents + expanded + output + scores,
            scores=scores,
            per_operator=value * (self.q_rank + self.kv_rank + self.hidden) + output,
            gradients=gradients or expanded,
            modules={"core_attn": scores, "mla_up_proj": expanded},
        )

    def inner_width(self, split: Split) -> float:
        return 2 * self.heads / split.tp * (self.head_dim + self.value_dim)

    def cache_bytes(self, run: Execution, length: float, paged: bool = True) -> float:
        kept = min(length, self.window) if paged and self.window else length
        index = bool(self.index_heads) * self.index_dim * _INDEX_KEY_BYTES
        entry = (self.kv_rank + self.rope_dim) * run.cache_value_bytes
        if self.compression:
            return kept * entry + length / self.compression * (entry + index)
        return kept * (entry + index)

    @property
    def cache_heads(self) -> int:
        return 1

    def widths(self) -> dict[str, int]:
        return {"heads": self.heads}

    def exchanged(self, split: Split) -> dict[str, float]:
        width = self.heads / split.tp * (self.head_dim + self.value_dim)
        return {"tp": self.hidden, "cp": width * (2 if split.cp_mode == "ulysses" else 1)}

    def launches(self, run: Execution) -> float:
        return super().launches(run) + _LAUNCHES * (1 + bool(self.index_heads))

    @property
    def _norm(self) -> Norm:
        return Norm(hidden=self.kv_rank, rms=True)
