"""The shape keys of a plain decoder, the blocks that they stand for, and a named model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, Literal

from autotune.inputs.settings import AnyPath, declared, plain, setting
from autotune.models.architecture import Architecture, Block, Stack
from autotune.models.parts.attention import SelfAttention
from autotune.models.parts.feed_forward import FeedForward
from autotune.models.parts.norm import Norm


@dataclass(frozen=True, kw_only=True)
class ModelName:
    model: AnyPath | None = setting(
        None, help="A preset, a Hub name, or a config.json or its folder.", metavar="NAME"
    )
    model_type: str | None = setting(
        None, help="transformers' name for the architecture. It is read from the model.", flag=False
    )


@dataclass(frozen=True, kw_only=True)
class Shape:
    family: Literal["gpt", "llama"] = setting(
        help="Of a shape in place of a model: LayerNorm and a plain MLP, or RMSNorm and SwiGLU."
    )
    layers: int = setting(help="Transformer blocks.", high=1024)
    hidden: int = setting(help="Width of the residual stream.", high=2**17)
    heads: int = setting(help="Attention heads.", high=2048)
    kv_heads: int = setting(help="Key and value heads.", high=2048)
    head_dim: int = setting(help="Width of one head.", high=2**13)
    ffn_hidden: int = setting(help="Width of the MLP, or of one expert.", high=2**20)
    vocab: int = setting(help="Vocabulary size.", high=2**22)
    tied_embeddings: bool = setting(help="Whether the output layer shares the token table.")
    experts: int = setting(1, help="Experts in each layer.", high=4096)
    experts_per_token: int = setting(1, help="Experts that each token visits.", high=4096)
    bias: Literal["none", "qkv", "all"] = setting(
        "none", help="The linear layers that have a bias.", flag=False
    )
    qk_norm: bool = setting(False, help="Whether queries and keys are normalised.", flag=False)
    learned_positions: int = setting(
        0, help="Rows of the position table, or 0 without one.", low=0, flag=False
    )
    sliding_window: int = setting(
        0, help="Tokens that attention looks back, or 0 for all.", low=0, flag=False
    )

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
    def decoder(self) -> Architecture:
        """The model in which every layer has this shape."""
        hidden, norm = self.hidden, Norm(hidden=self.hidden, rms=self.gated)
        mixer = SelfAttention(
            hidden=hidden,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            window=self.sliding_window,
            bias=self.bias,
            qk_norm=Norm(hidden=self.head_dim, rms=True) if self.qk_norm else None,
            rotary=self.gated,
            packed_qkv=not self.gated,
        )
        mlp = FeedForward(
            hidden=hidden,
            width=self.ffn_hidden,
            gated=self.gated,
            bias=self.bias == "all",
            experts=self.experts,
            experts_per_token=self.experts_per_token,
        )
        return Architecture(
            stacks=(Stack((Block((norm, mixer, norm, mlp)),) * self.layers, norm),),
            hidden=hidden,
            vocab=self.vocab,
            tied_embeddings=self.tied_embeddings,
            learned_positions=self.learned_positions,
        )


SHAPE_KEYS = tuple(declared(Shape))


@dataclass(frozen=True, kw_only=True)
class Model:
    """The formulas read its architecture. Its shape is the summary that stands in a config."""

    name: str | None  # as the user gave it; None for shape keys alone
    source: str  # preset, hub, file or shape
    shape: Shape
    architecture: Architecture
    max_seq_len: int | None = None
    global_batch: int | None = None  # a preset's customary one
    hub_name: str | None = None  # what `from_pretrained` takes: a Hub name or a folder
    model_type: str | None = None  # transformers' name for the architecture
    hf_config: Mapping[str, Any] | None = None  # config.json as read, for hub and file models
    weight_precision: str | None = None  # fp8, int8 or int4, from a `quantization_config`
    notes: tuple[str, ...] = ()  # defaults taken and simplifications made, for the user to see

    def config(self) -> dict[str, Any]:
        """Returns its part of a config."""
        return {"model": self.name, "model_type": self.model_type, **plain(self.shape)}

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
