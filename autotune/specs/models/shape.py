"""The shape keys of a plain decoder, the blocks that they stand for, and a named model."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, Literal

from autotune.specs.inputs.settings import AnyPath, declared, plain, setting
from autotune.specs.inputs.values import given
from autotune.specs.models.architecture import Architecture, Block, Stack
from autotune.specs.models.gguf import Gguf
from autotune.specs.models.inspection import Reading
from autotune.specs.models.parts.attention import SelfAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.linear import WIDE
from autotune.specs.models.parts.part import Norm, Part
from autotune.specs.models.quantisation import Quantisation, quantised
from autotune.specs.operations import PRECISION_BYTES


@dataclass(frozen=True, kw_only=True)
class ModelName:
    model: AnyPath | None = setting(
        None,
        help="A preset, a Hub name, a config.json or its folder, a GGUF file to serve, "
        "or FILE.py:build for any module.",
        metavar="NAME",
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
            rotary=not self.learned_positions,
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
_PRECISIONS = {"fp8-block": "fp8", "mxfp8": "fp8", "w8a16": "int8"}  # as the setting calls them


@dataclass(frozen=True, kw_only=True)
class Model:
    """The formulas read its architecture. Its shape is the summary that stands in a config."""

    name: str | None  # as the user gave it; None for shape keys alone
    source: str  # preset, hub, file, dict, gguf or shape
    shape: Shape
    architecture: Architecture
    max_seq_len: int | None = None
    global_batch: int | None = None  # a preset's customary one
    hub_name: str | None = None  # what `from_pretrained` takes: a Hub name or a folder
    model_type: str | None = None  # transformers' name for the architecture
    hf_config: Mapping[str, Any] | None = None  # config.json as read, or a preset's
    quant_config: Mapping[str, Any] | None = None  # the hf_quant_config.json beside it
    quantisation: Quantisation | None = None
    reading: Reading | None = None  # where the architecture was read off the real model
    gguf: Gguf | None = None  # the header of its GGUF file
    notes: tuple[str, ...] = ()  # defaults taken and simplifications made, for the user to see

    def config(self) -> dict[str, Any]:
        """Returns its part of a config."""
        model = self.hf_config if self.source == "dict" else self.name
        return {"model": model, "model_type": self.model_type, **plain(self.shape)}

    def evidence(self) -> dict[str, Any]:
        """Returns what a config's evidence has to hold for `model_of_config` to rebuild it."""
        found = {
            "hf_config": self.hf_config,
            "hf_quant_config": self.quant_config,
            "inspected_model": self.reading and self.reading.as_json(),
            "gguf": self.gguf and self.gguf.as_json(),
        }
        return json_ready(given(found))

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is a plain decoder that its shape describes, norms and biases apart."""
        return _outline(self.shape.decoder) == _outline(self.architecture)

    @cached_property
    def weight_precision(self) -> str | None:
        """How most of a quantised checkpoint is stored: fp8, int8, int4, nvfp4 or mxfp4."""
        if not (self.quantisation and self.quantisation.schemes):
            return None
        stored, weights = self._as_stored, Counter[str]()
        for block, count in zip(stored.kinds, stored.counts, strict=True):
            for each in block.linears:
                weights[each.stored] += count * each.experts * each.weights
        del weights[WIDE]
        return next((_PRECISIONS.get(name, name) for name, _ in weights.most_common()), None)

    @property
    def fp8_block(self) -> int:
        """The side of the squares of fp8 weights that share a scale, or 0."""
        return self.quantisation.block if self.quantisation else 0

    def served_in(self, precision: str) -> Architecture:
        """Returns its architecture with each linear layer at its own width.

        In the checkpoint's own precision those are the checkpoint's widths. Those of a GGUF
        file or type are kept apart from the architecture.
        """
        if precision in ("bf16", "fp16", "fp32") or precision not in PRECISION_BYTES or self.gguf:
            return self.architecture
        if precision == self.weight_precision:
            return self._as_stored
        return quantised(self.architecture, precision)

    @cached_property
    def _as_stored(self) -> Architecture:
        return (self.quantisation or Quantisation(schemes=())).applied(self.architecture)

    @property
    def short_name(self) -> str:
        """Without its owner or its folders."""
        path = PurePath(self.name or "shape")
        if path.name == "config.json":
            return path.parent.name or "model"
        return path.name.removesuffix(".json").removesuffix(".gguf")

    def lacks_positions_for(self, tokens: int) -> bool:
        """A checkpoint's position table is fixed. A preset's or a bare shape's can be any size."""
        return bool(self.model_type) and 0 < self.shape.learned_positions < tokens

    @property
    def is_hugging_face(self) -> bool:
        return self.source in ("hub", "file", "dict")


def json_ready(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy that strict JSON holds. Some configs have `Infinity`, or dtypes as values."""
    return json.loads(json.dumps(dict(config), default=str), parse_constant=str)


def _outline(model: Architecture) -> Any:
    def outline(part: Part) -> Any:
        linears = [(e.name, e.inputs, e.outputs, e.experts) for e in part.linears]
        masks = isinstance(part, SelfAttention) and (part.window, part.chunked, part.causal)
        return type(part), linears, masks

    blocks = [[outline(p) for p in kind.parts if not isinstance(p, Norm)] for kind in model.kinds]
    return blocks, model.tower_parameters, model.labels
