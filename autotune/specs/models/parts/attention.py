"""Softmax attention: with grouped queries, over all tokens or a window, and latent (MLA).

The saved bytes follow Korthikanti et al., arXiv 2205.05198, section 4, extended to grouped
queries, flash attention and frozen weights.

Sources: DeepSeek-V2, arXiv 2405.04434, section 2.1; transformers, modeling_deepseek_v32.py.
"""

from dataclasses import dataclass

from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.parts.linear import Linear, wide_precision
from autotune.specs.models.parts.part import Norm, Part, Saved
from autotune.specs.operations import Attention, Elementwise, Matmul, Operation

_INDEX_KEY_BYTES = 1 + 4 / 128  # engines cache the indexer's keys in fp8, with fp32 scales
_LAUNCHES = 0.25  # of a GPT block's host time, for two more projections and norms


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Part):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int = 0  # of a head's values, where they are not as wide as its keys
    window: int = 0  # tokens that it looks back; 0 for all of them
    chunked: bool = False  # the window does not slide: it starts afresh every `window` tokens
    causal: bool = True
    bias: str = "none"  # which linear layers have one: none, qkv or all
    qk_norm: Norm | None = None  # of each head's queries and keys
    rotary: bool = True
    packed_qkv: bool = False  # q, k and v are one module, as in GPT-2
    gated: bool = False  # q also yields a gate on the output
    keys_as_values: bool = False  # the values come from k's projection, and are cached apart
    borrows_cache: bool = False  # it reads the keys and values of an earlier layer

    def usual_linears(self) -> tuple[Linear, ...]:
        hidden, bias, value_dim = self.hidden, self.bias != "none", self._value_dim
        q = Linear("q", hidden, self.heads * self.head_dim * (1 + self.gated), bias=bias)
        k = q._replace(name="k", outputs=self.kv_heads * self.head_dim, least_outputs=self.head_dim)
        v = q._replace(name="v", outputs=self.kv_heads * value_dim, least_outputs=value_dim)
        inputs = [q] if self.borrows_cache else [q, k] if self.keys_as_values else [q, k, v]
        return (
            *(each._replace(fused="qkv") for each in inputs),
            Linear("o", self.heads * value_dim, hidden, cut="inputs", bias=self.bias == "all"),
        )

    @property
    def other_parameters(self) -> int:
        norms = (2 - self.borrows_cache) * self.qk_norm.parameters if self.qk_norm else 0
        return norms + self.extra_parameters

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        split, (q, kv) = run.split, self._widths(run.split)
        moved = self.inner_width(split)
        if run.trains:
            rotated = self.rotary * (q + self.kv_heads * self.head_dim / split.tp)
            moved = (2 + 5 * self.gated) * q + rotary_trips(run) * rotated
        if self.qk_norm:
            moved += self.qk_norm.trips(run) * (q + kv)
        traffic = Elementwise(tokens.count * moved * run.value_bytes)
        return [*self.linear_operations(run, tokens), self._core(run, tokens), traffic]

    def _core(self, run: Execution, tokens: Tokens) -> Attention:
        split = run.split
        core = Attention(
            tokens.count,
            self.attended(tokens),
            self.heads / split.tp,
            self.head_dim,
            kv_heads=max(1, self.kv_heads / split.tp),
            value_dim=self.value_dim,
            causal=self.causal,
        )
        if self._is_masked(run, tokens.last):
            core = core._replace(keys=tokens.last, causal=False)
        return as_run(core, run, tokens, self._token_bytes(run))

    def _is_masked(self, run: Execution, seq_len: int) -> bool:
        """SDPA knows no window or padding: it gets a mask for them, and computes every score."""
        is_sdpa = run.flash and run.attention_kernel in (None, "sdpa")
        return run.code.in_transformers and is_sdpa and (run.masked or 0 < self.window < seq_len)

    def attended(self, tokens: Tokens) -> float:
        """Returns how many keys a query looks at, on average."""
        if not self.causal:
            return min(tokens.last, self.window or tokens.last)
        if not (self.chunked and self.window):
            return tokens.mean_attended(self.window)
        areas = [
            position // self.window * self.window**2 / 2 + (position % self.window) ** 2 / 2
            for position in (tokens.first, tokens.last)
        ]
        return (areas[1] - areas[0]) / max(1, tokens.last - tokens.first)

    def saved(self, run: Execution, seq_len: int) -> Saved:
        split, value, (q, kv) = run.split, run.value_bytes, self._widths(run.split)
        own_kv = self.kv_heads * self.head_dim / split.tp
        inner = (1 + self._value_dim / self.head_dim) * (q + (kv if run.flash else q))
        if run.code.keeps_unrotated and self.rotary and run.flash:
            inner += q + kv
        if self._is_masked(run, seq_len):  # it keeps the mask, and the keys of every head
            inner += seq_len + 2 * (q - kv)
        if split.cp > 1:  # the output is kept as attention laid it out, and again by token
            inner += q
        inner += 2 * q * self.gated  # the gate after its sigmoid, and the gated output
        norms = (q + own_kv) * self.qk_norm.kept_bytes(run, value) if self.qk_norm else 0.0
        readers = ("q",) if self.packed_qkv and not run.frozen else ("q", "k", "v")
        scores, gradients = score_bytes(run, self.heads * seq_len / split.tp)
        return Saved(
            whole=self.saved_around(run, *readers) + value * inner + norms + scores,
            scores=scores,
            per_operator=value * (2 * q + own_kv),  # the outputs of q, v and attention itself
            gradients=gradients,
            modules={"core_attn": scores},
        )

    def inner_width(self, split: Split) -> float:
        return 2 * sum(self._widths(split))

    def cache_bytes(self, run: Execution, length: float, paged: bool = True) -> float:
        kept = min(length, self.window) if paged and self.window else length
        return kept * self._token_bytes(run) if self.cache_heads else 0.0

    @property
    def cache_heads(self) -> int:
        return self.kv_heads if self.causal and not self.borrows_cache else 0

    def widths(self) -> dict[str, int]:
        return {"heads": self.heads, "KV heads": self.kv_heads}

    def exchanged(self, split: Split) -> dict[str, float]:
        q, kv = self._widths(split)
        return {"tp": self.hidden, "cp": 2 * kv + 2 * q * (split.cp_mode == "ulysses")}

    @property
    def _value_dim(self) -> int:
        return self.value_dim or self.head_dim

    def _token_bytes(self, run: Execution) -> float:
        heads = max(1, self.kv_heads / run.split.tp)
        return heads * (self.head_dim + self._value_dim) * run.cache_value_bytes

    def _widths(self, split: Split) -> tuple[float, float]:
        """Returns a rank's widths of queries and keys. It keeps at least one whole KV head."""
        ranks = split.tp
        return self.heads / ranks * self.head_dim, max(1, self.kv_heads / ranks) * self.head_dim


@dataclass(frozen=True, kw_only=True)
class CrossAttention(SelfAttention):
    """A decoder's attention to the encoder's output, which in training is as long as its own.

    While serving, the decoder's self-attention is priced over the prompt and the answer together.
    That covers what this part caches and reads, so here it is only its linear layers.
    """

    causal: bool = False
    rotary: bool = False

    def operations(self, run: Execution, tokens: Tokens) -> list[Operation]:
        if run.trains:
            return super().operations(run, tokens)
        # The prompt's pass makes the keys and values. Each later token makes only its query.
        running = [e for e in self.linears if (e.name in ("k", "v")) != tokens.decoding]
        return [*(e.matmul(run, tokens.count) for e in running), self.stream_traffic(run, tokens)]


def rotary_trips(run: Execution) -> int:
    """Returns the trips through memory of a value that is rotated."""
    return 2 if run.code.fused_rotary else 8


def as_run(core: Attention, run: Execution, tokens: Tokens, cached_bytes: float) -> Attention:
    """Returns it with its phase, its kernel and its precision."""
    core = core._replace(kernel=run.attention_kernel or "best", precision=wide_precision(run))
    if tokens.decoding:
        precision = "fp8" if run.cache_value_bytes == 1 else core.precision
        return core._replace(phase="decode", cached_bytes=cached_bytes, precision=precision)
    if run.flash:
        return core
    # Every score is written, softmaxed and read. Scaling, masking and casts add more trips.
    trips = (4 if run.code.fused_softmax else 14) + 2.5 * run.code.attention_dropout
    return core._replace(keys=tokens.last, kernel="eager", score_bytes=trips * run.value_bytes)


def score_bytes(run: Execution, scores: float) -> tuple[float, float]:
    """Returns the bytes that are saved of so many scores, and those of their gradients."""
    code, value = run.code, run.value_bytes
    if run.flash:
        # torch's fused CPU kernel has no dropout, so attention is written out in fp32.
        return scores * (12 if run.on_cpu and code.attention_dropout else 0), 0.0
    each = value if code.fused_softmax or value == 4 else 4 + value
    each += code.attention_dropout * (run.mask_bytes + code.fused_softmax * value)
    return scores * each, 2 * scores * (value if code.fused_softmax else 4)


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
