"""The shape of a decoder-only transformer, and the parameter counts that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Shape:
    family: str  # gpt: LayerNorm and a plain MLP. llama: RMSNorm and a gated MLP
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_hidden: int  # of one expert
    vocab: int
    tied_embeddings: bool
    experts: int = 1
    experts_per_token: int = 1
    bias: str = "none"  # which linear layers have one: none, qkv or all
    qk_norm: bool = False
    learned_positions: int = 0  # rows of the position table; 0 for rotary or ALiBi positions
    sliding_window: int = 0  # tokens that attention looks back; 0 for all of them

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """The shape in a config that a search returned."""
        return cls(**{key: config[key] for key in SHAPE_KEYS if key in config})

    @property
    def gated(self) -> bool:
        return self.family == "llama"

    @property
    def is_moe(self) -> bool:
        return self.experts > 1

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """Of the keys alone. The values are as wide."""
        return self.kv_heads * self.head_dim

    @cached_property
    def attention_parameters(self) -> int:
        qkv_width = self.q_width + 2 * self.kv_width
        biases = {"none": 0, "qkv": qkv_width, "all": qkv_width + self.hidden}[self.bias]
        norms = 2 * self.head_dim if self.qk_norm else 0
        return self.hidden * (qkv_width + self.q_width) + biases + norms

    @cached_property
    def expert_parameters(self) -> int:
        """Of one MLP: the dense one, or one expert."""
        up_width = self.ffn_hidden * (2 if self.gated else 1)
        biases = up_width + self.hidden if self.bias == "all" else 0
        return self.hidden * (up_width + self.ffn_hidden) + biases

    @property
    def norm_parameters(self) -> int:
        return self.hidden * (1 if self.gated else 2)

    @property
    def router_parameters(self) -> int:
        return self.hidden * self.experts if self.is_moe else 0

    @cached_property
    def layer_parameters(self) -> int:
        mlp = self.experts * self.expert_parameters + self.router_parameters
        return self.attention_parameters + mlp + 2 * self.norm_parameters

    @property
    def embedding_parameters(self) -> int:
        """Of the token table. An untied output head has as many."""
        return self.vocab * self.hidden

    @cached_property
    def parameters(self) -> int:
        tables = self.embedding_parameters * (1 if self.tied_embeddings else 2)
        positions = self.learned_positions * self.hidden
        return self.layers * self.layer_parameters + tables + positions + self.norm_parameters

    @cached_property
    def active_parameters(self) -> int:
        """Those that one token passes through."""
        idle_experts = self.experts - self.experts_per_token
        return self.parameters - self.layers * idle_experts * self.expert_parameters


SHAPE_KEYS = tuple(field.name for field in fields(Shape))


@dataclass(frozen=True, kw_only=True)
class Model:
    """A shape, and what else is known of the model that has it."""

    name: str | None  # as the user gave it; None for shape keys alone
    source: str  # preset, hub, file or shape
    shape: Shape
    max_seq_len: int | None = None
    global_batch: int | None = None  # a preset's customary one
    hub_name: str | None = None  # what `from_pretrained` takes: a Hub name or a folder
    model_type: str | None = None  # transformers' name for the architecture
    hf_config: Mapping[str, Any] | None = None  # config.json as read, for hub and file models
    weight_precision: str | None = None  # fp8, int8 or int4, from a `quantization_config`
    notes: tuple[str, ...] = ()  # defaults taken and simplifications made, for the user to see

    @property
    def short_name(self) -> str:
        """Without its owner or its folders."""
        path = PurePath(self.name or "shape")
        if path.name == "config.json":
            return path.parent.name or "model"
        return path.name.removesuffix(".json")

    def lacks_positions_for(self, tokens: int) -> bool:
        """A checkpoint's position table is fixed. A preset's or a bare shape's can be any size."""
        return bool(self.model_type) and 0 < self.shape.learned_positions < tokens

    @property
    def is_hugging_face(self) -> bool:
        return self.source in ("hub", "file")
