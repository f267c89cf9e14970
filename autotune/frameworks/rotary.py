"""A model's rotary positions, read as transformers reads them (modeling_rope_utils.py, 5.27.1)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import given, integer, number

USUAL_BASE = 10_000


@dataclass(frozen=True, kw_only=True)
class Rotary:
    base: float = USUAL_BASE
    fraction: float = 1.0  # of each head's width that is rotated
    scaling: str | None = None  # transformers' rope_type: linear, llama3, yarn, longrope, ...
    factor: float = 1.0
    original_length: int = 0  # tokens, before scaling
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # yarn
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies the cosines and the sines
    score_mscale: float = 0.0  # mscale_all_dim, by which latent attention also scales its scores

    @classmethod
    def of(cls, values: Mapping[str, Any], seq_len: int) -> Self:
        """transformers 5 keeps it all in `rope_parameters`. Older files have keys of their own."""
        nested = values.get("rope_scaling") or values.get("rope_parameters") or {}
        if not isinstance(nested, dict):
            raise InvalidInput(f"rope_scaling must be an object, not {nested!r:.40}.")
        stated = {
            "rope_theta": values.get("rope_theta", values.get("rotary_emb_base", USUAL_BASE)),
            "partial_rotary_factor": values.get(
                "partial_rotary_factor", values.get("rotary_pct", 1)
            ),
        } | given(nested)
        plain = cls(
            base=number("rope_theta", stated["rope_theta"]),
            fraction=number("partial_rotary_factor", stated["partial_rotary_factor"], high=1),
        )
        scaling = str(stated.get("rope_type", stated.get("type", "default")))
        length = integer("max_position_embeddings", values.get("max_position_embeddings", 2048))
        # Dynamic scaling begins past the model's own length.
        if scaling == "default" or (scaling == "dynamic" and seq_len <= length):
            return plain
        key = "original_max_position_embeddings"
        original = integer(key, values.get(key, stated.get(key, length)))
        factor = number("rope_scaling's factor", stated.get("factor", length / original))
        tuning = ("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow")
        tuned: dict[str, Any] = {key: number(key, stated[key]) for key in tuning if key in stated}
        return replace(
            plain,
            scaling=scaling,
            factor=factor,
            original_length=original,
            truncate=bool(stated.get("truncate", True)),
            attention_factor=_attention_factor(stated, factor) if scaling == "yarn" else 1.0,
            score_mscale=number("mscale_all_dim", stated.get("mscale_all_dim", 0), low=0),
            **tuned,
        )

    def frequencies(self, head_dim: int) -> list[float]:
        """Radians a position for each pair of a head. Only linear and llama3 scaling apply."""
        firsts = range(0, head_dim, 2)
        return [self._scaled(self.base ** (-first / head_dim)) for first in firsts]

    def _scaled(self, frequency: float) -> float:
        if self.scaling != "llama3":
            return frequency / self.factor if self.scaling == "linear" else frequency
        turns = self.original_length * frequency / (2 * math.pi)
        if turns >= self.high_freq_factor:
            return frequency
        if turns <= self.low_freq_factor:
            return frequency / self.factor
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return frequency * (kept + (1 - kept) / self.factor)


def yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _attention_factor(stated: Mapping[str, Any], factor: float) -> float:
    if "attention_factor" in stated:
        return number("attention_factor", stated["attention_factor"])
    if not (stated.get("mscale") and stated.get("mscale_all_dim")):
        return yarn_attention_factor(factor)
    above, below = (
        yarn_attention_factor(factor, number(key, stated[key]))
        for key in ("mscale", "mscale_all_dim")
    )
    return above / below
