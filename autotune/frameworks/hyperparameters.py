"""What decides a model's mathematics beyond its shape, and which of it a target cannot build.

A target that builds the model lists the features that it carries over, and `check_buildable`
refuses every other. A feature added here is therefore refused until a target learns it.
"""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self, TypeVar

from autotune.errors import InvalidInput
from autotune.frameworks.export import Refusal
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.values import given, integer, number
from autotune.specs.models.architecture import Architecture, Block
from autotune.specs.models.hugging_face import language_config, native_type
from autotune.specs.models.parts.attention import LatentAttention, SelfAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.part import Part
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.models.resolve import presets, resolve_model
from autotune.specs.models.shape import Model, Shape
from autotune.specs.settings.training import LORA_TARGETS, Job

LEARNING_RATE = 1e-4  # a placeholder: speed and memory do not depend on it
MAX_GRAD_NORM = 1.0
USUAL_BASE = 10_000
USUAL_EPSILON = 1e-5
USUAL_INIT_STD = 0.02
# The Trainer and DeepSpeed run transformers' own model, whatever it has.
TRY_TRANSFORMERS = "search again with --framework deepspeed, which runs transformers' own model"

# Each setting's names in config.json. An architecture reads one of them.
_ACTIVATION = (
    "hidden_act",
    "mlp_hidden_act",
    "hidden_activation",
    "activation_function",
    "activation",
)
_EPSILON = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_epsilon")
_ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop")
_RESIDUAL_DROPOUT = ("resid_pdrop", "residual_dropout", "hidden_dropout", "dropout")
_EMBEDDING_DROPOUT = ("embd_pdrop", "embedding_dropout")
_READ_BY_ALL = (
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    *("max_position_embeddings", "original_max_position_embeddings", "initializer_range"),
)
_TANH_GELU = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
_ACTIVATIONS = dict.fromkeys(_TANH_GELU, "gelu_tanh") | {"swish": "silu", "gelu_python": "gelu"}
_BIASED_LAYERS = {"none": (), "qkv": ("qkv",), "all": ("qkv", "output", "MLP")}
_P = TypeVar("_P", bound=Part)


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Rotary positions, read as in modeling_rope_utils.py of transformers 5.27.1."""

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


@dataclass(frozen=True, kw_only=True)
class Dropout:
    attention: float = 0.0
    residual: float = 0.0
    embedding: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Router:
    renormalises: bool  # the chosen experts' weights are made to sum to 1
    aux_loss: float = 0.0  # the coefficient of the load-balancing loss
    jitter: float = 0.0
    scale: float = 1.0  # multiplies the chosen experts' weights
    groups: int = 1  # of experts, among which a token first chooses
    groups_per_token: int = 1


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    shape: Shape
    architecture: Architecture  # without extra prediction layers
    config: Mapping[str, Any]  # config.json, or the part that holds; empty for a bare shape
    activation: str  # silu, gelu, gelu_tanh, or transformers' name for another
    epsilon: float
    init_std: float
    rotary: Rotary | None  # None with learned positions
    dropout: Dropout | None  # None where nothing states it, so that a target's own applies
    biased: tuple[str, ...]  # of qkv, output and MLP
    window: int  # 0 where there is none, or it covers the whole sequence
    windowed: tuple[bool, ...]  # for each layer
    rotated: tuple[bool, ...]  # for each layer
    router: Router | None
    unusual: tuple[str, ...]  # what no target builds
    always: Mapping[str, str]  # the features that come with its architecture, by name and in words
    swiglu_limit: float  # at which a clamped SwiGLU's inputs are cut off

    @property
    def model_type(self) -> str | None:
        return self.config.get("model_type")

    def parts(self, kind: type[_P]) -> list[_P]:
        """Returns its distinct parts of one class."""
        found = (part for block in self.architecture.kinds for part in parts_of(block, kind))
        return list(dict.fromkeys(found))

    def features(self) -> dict[str, str]:
        """Each way in which it differs from the plain decoder of its shape, by name and in words.

        That has SwiGLU or a tanh GELU, an epsilon of 1e-5, a rotary base of 10,000, no dropout, and
        a router that renormalises if it has several experts to weigh.
        """
        shape, rotary, router = self.shape, self.rotary or Rotary(), self.router
        dropout = self.dropout or Dropout()
        gated = "gated " * any(each.gated for each in self.parts(FeedForward))
        rows = [
            (
                gated + self.activation,
                gated + self.activation not in ("gated silu", "gelu_tanh"),
                f"a {gated}{self.activation} activation",
            ),
            ("epsilon", self.epsilon != USUAL_EPSILON, f"a norm epsilon of {self.epsilon:g}"),
            ("rotary_base", rotary.base != USUAL_BASE, f"a rotary base of {rotary.base:,.10g}"),
            ("rotary_fraction", rotary.fraction < 1, f"{rotary.fraction:.0%} of a head rotated"),
            (f"{rotary.scaling}_scaling", rotary.scaling, f"{rotary.scaling} rotary scaling"),
            ("unrotated_layers", not all(self.rotated), "layers without rotary positions"),
            ("attention_dropout", dropout.attention, "attention dropout"),
            ("hidden_dropout", dropout.residual, "residual dropout"),
            (
                "embedding_dropout",
                dropout.embedding != dropout.residual,
                "an embedding dropout that differs from its residual dropout",
            ),
            (
                f"{'_'.join(self.biased)}_bias",
                self.biased,
                f"biases in its {_listed(self.biased)} layers",
            ),
            ("qk_norm", shape.qk_norm, "q and k norms"),
            ("window", self.window, f"a sliding window of {self.window} tokens"),
            ("some_windows", self.window and not all(self.windowed), "a window in some layers"),
        ]
        if router:
            several = shape.experts_per_token > 1
            rows += [
                ("raw_scores", several and not router.renormalises, "unnormalised expert weights"),
                ("unit_score", router.renormalises and not several, "one expert of weight 1"),
                ("aux_loss", router.aux_loss, "a load-balancing loss"),
                ("jitter", router.jitter, "router jitter"),
                ("router_scale", router.scale != 1, "scaled expert weights"),
                ("router_groups", router.groups > 1, "routing by groups of experts"),
            ]
        found = {name: words for name, holds, words in (*self._blocks(), *rows) if holds}
        return {words: words for words in self.unusual} | dict(self.always) | found

    def _blocks(self) -> list[tuple[str, object, str]]:
        """The same rows, for the kinds of block that it has."""
        attentions, latents = self.parts(SelfAttention), self.parts(LatentAttention)
        recurrences, mlps = self.parts(Recurrent), self.parts(FeedForward)
        dense = [each for each in mlps if each.experts == 1 and not each.shared]
        return [
            ("latent", latents, "latent attention"),
            ("indexer", any(each.selected for each in latents), "a sparse indexer"),
            ("varied_latent", len(latents) > 1, "latent attention that differs between layers"),
            ("gated_attention", any(each.gated for each in attentions), "gated attention"),
            ("delta_rule", any(each.delta_rule for each in recurrences), "gated DeltaNet layers"),
            ("mamba", any(not each.delta_rule for each in recurrences), "Mamba layers"),
            ("unpositioned", not (self.rotary or self.shape.learned_positions), "no positions"),
            ("shared_experts", any(each.shared for each in mlps), "shared experts"),
            ("dense_layers", self.router and dense, "dense layers among its expert layers"),
            ("tower", self.architecture.tower_parameters, "a vision or audio tower"),
            ("classifier", self.architecture.labels, "a classifier in place of its output layer"),
        ]

    def beyond(self, carried: Collection[str]) -> str:
        """In words, its features that are not among `carried`. Empty if there are none."""
        return _listed([words for name, words in self.features().items() if name not in carried])

    def check_buildable(self, target: str, carried: Collection[str]) -> None:
        if missing := self.beyond(carried):
            raise Refusal(
                f"the model has {missing}, which {target} would not build", TRY_TRANSFORMERS
            )


@lru_cache(maxsize=8)
def hyperparameters(job: Job) -> Hyperparameters:
    """A model that has no config.json with it is looked up by its name, which may be refused.

    A named model that shape keys have changed keeps its own settings, unless its family changed.
    """
    model, unchanged = job.model, job.model.model_type is not None
    config, architecture = model.hf_config, model.architecture
    if not config and (named := _named(model, unchanged=unchanged)):
        config = named.hf_config
        architecture = named.architecture if unchanged else architecture
    elif not config and model.name in presets():
        same_family = presets()[model.name]["family"] == model.shape.family
        config = _data()["presets"][model.name] if same_family else None
    try:
        read = _from_config(config, job.shape, architecture, job.seq_len, unchanged=unchanged)
    except InvalidInput as error:
        raise Refusal(f"in {model.name}, {str(error).rstrip('.')}", "correct that file") from None
    # The sizes in the file no longer hold once shape keys have changed the model.
    if not (config and unchanged):
        return read
    # Training is planned on wide weights, however the checkpoint stores them.
    return replace(read, config={k: v for k, v in config.items() if k != "quantization_config"})


def parts_of(block: Block, kind: type[_P]) -> list[_P]:
    return [part for part in block.parts if isinstance(part, kind)]


def model_type(job: Job) -> str | None:
    """transformers' name for the architecture, a preset's too. It reads no file."""
    preset = _data()["presets"].get(job.model.name) or {}
    return job.model.model_type or preset.get("model_type")


def _named(model: Model, *, unchanged: bool) -> Model | None:
    """Reads the config.json that the model was named by, if it has one of the same family."""
    name = model.name
    if name is None or name in presets():
        return None
    try:
        read = resolve_model({"model": name}) if os.path.exists(name) else _from_the_hub(name)
    except InvalidInput as error:
        reason = f"it needs the model's config.json, which cannot be read ({error})"
        raise Refusal(reason, "run this where the search ran") from None
    if unchanged and read.shape != model.shape:
        raise Refusal(f"{name} no longer has the shape that was searched", "search again")
    return read if read.shape.family == model.shape.family else None


@lru_cache(maxsize=8)
def _from_the_hub(name: str) -> Model:
    """A search asks once for each layout."""
    return resolve_model({"model": name})


def _data() -> dict[str, Any]:
    return package_data("frameworks", "hyperparameters.yaml")


def _entry(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The language model's type, and what hyperparameters.yaml says of it."""
    kind = native_type(config)
    text = package_data("specs/models", "architectures.yaml").get(kind, {}).get("text", kind)
    if text not in _data()["architectures"] and "model_type" in (inner := language_config(config)):
        text = native_type(inner)
    unknown = {"defaults": {}, "unusual": [f"the layers of {kind}"]}
    return text, _data()["architectures"].get(text, unknown)


def _from_config(
    config: Mapping[str, Any] | None,
    shape: Shape,
    architecture: Architecture,
    seq_len: int,
    *,
    unchanged: bool,
) -> Hyperparameters:
    kind, entry = _entry(config) if config else (None, {"defaults": {}})
    text, defaults = language_config(config or {}), entry["defaults"]
    stated = {key: text[key] for key in (*defaults, *_READ_BY_ALL) if key in text}
    values = given({"model_type": kind}) | given(defaults) | given(stated)
    if "rope_parameters" in values and not stated.get("rope_scaling"):
        values.pop("rope_scaling", None)  # the architecture's default gives way
    switches = _data()["switches"].items()
    unusual = [*entry.get("unusual", ())]
    unusual += [words for key, (usual, words) in switches if values.get(key, usual) != usual]
    scale = _number(values, ("attention_multiplier",), shape.head_dim**-0.5)
    if not math.isclose(scale, shape.head_dim**-0.5):
        unusual.append("an attention multiplier")
    activation = next((str(values[key]) for key in _ACTIVATION if key in values), None)
    attentions = [parts_of(block, SelfAttention) for block in architecture.blocks]
    windows = [each[0].window if each else 0 for each in attentions]
    unpositioned = shape.gated and any(each and not each[0].rotary for each in attentions)
    return Hyperparameters(
        shape=shape,
        architecture=architecture,
        config=values,
        activation=_ACTIVATIONS.get(activation, activation)
        if activation
        else ("silu" if shape.gated else "gelu_tanh"),
        epsilon=_number(values, _EPSILON, USUAL_EPSILON),
        init_std=_number(values, ("initializer_range",), USUAL_INIT_STD),
        rotary=None if shape.learned_positions or unpositioned else Rotary.of(values, seq_len),
        dropout=_dropout(values) if values or shape.gated else None,
        biased=_biased(shape, architecture if unchanged else None),
        window=max(windows) if max(windows) < seq_len else 0,
        windowed=tuple(map(bool, windows)),
        rotated=_rotated(values, shape.layers),
        router=_router(values, shape) if shape.is_moe else None,
        unusual=tuple(unusual),
        always=entry.get("has", {}),
        swiglu_limit=_number(values, ("swiglu_limit",)),
    )


def _number(values: Mapping[str, Any], keys: tuple[str, ...], default: float = 0.0) -> float:
    return next((number(key, values[key], low=0) for key in keys if key in values), default)


def _dropout(values: Mapping[str, Any]) -> Dropout:
    residual = _number(values, _RESIDUAL_DROPOUT)
    shared = values.get("model_type") == "gpt_neox"
    return Dropout(
        attention=_number(values, _ATTENTION_DROPOUT),
        residual=residual,
        embedding=residual if shared else _number(values, _EMBEDDING_DROPOUT),
    )


def _biased(shape: Shape, read: Architecture | None) -> tuple[str, ...]:
    """A shape's `bias` has only the three usual cases, so the blocks that were `read` decide."""
    if read is None:
        return _BIASED_LAYERS[shape.bias]
    places = {"q": "qkv", "q_down": "qkv", "o": "output", "down": "MLP"}
    found = {places.get(each.name) for kind in read.kinds for each in kind.linears if each.bias}
    return tuple(place for place in _BIASED_LAYERS["all"] if place in found)


def _by_layer(values: Mapping[str, Any], key: str, layers: int) -> list[Any]:
    """The list is cut or repeated where a shape key has changed the number of layers."""
    listed = values[key]
    if not isinstance(listed, list) or not listed:
        raise InvalidInput(f"{key} must be a list with an entry for each layer.")
    return [listed[layer % len(listed)] for layer in range(layers)]


def _rotated(values: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if "no_rope_layers" in values:  # despite its name, 1 is a layer with rotary positions
        return tuple(map(bool, _by_layer(values, "no_rope_layers", layers)))
    interval = integer("no_rope_layer_interval", values.get("no_rope_layer_interval", layers + 1))
    return tuple((layer + 1) % interval != 0 for layer in range(layers))


def _router(values: Mapping[str, Any], shape: Shape) -> Router:
    # Mixtral always renormalises. Done to a single expert's weight, it would leave no gradient.
    usual = values.get("model_type") == "mixtral" or shape.experts_per_token > 1
    return Router(
        renormalises=bool(values.get("norm_topk_prob", usual)),
        aux_loss=_number(values, ("router_aux_loss_coef",)),
        jitter=_number(values, ("router_jitter_noise",)),
        scale=_number(values, ("routed_scaling_factor",), 1),
        groups=integer("n_group", values.get("n_group", 1)),
        groups_per_token=integer("topk_group", values.get("topk_group", 1)),
    )


def _listed(words: Collection[str]) -> str:
    *others, last = words or [""]
    return f"{', '.join(others)} and {last}" if others else last


@dataclass(frozen=True, kw_only=True)
class Traits:
    dense_gpt: bool
    splits_as_llama: bool  # its linear layers are a Llama's, and no others
    causal: bool  # a decoder alone
    window: int  # the shortest window or chunk that a layer sees, or 0
    recurrences: tuple[Recurrent, ...]
    latent: bool  # some layer has multi-head latent attention
    sparse: bool  # and an indexer picks its keys
    expert_bias: bool
    widths: tuple[tuple[str, int], ...]  # what tp has to divide, by name
    expert_widths: tuple[int, ...]  # what expert_tp has to divide


@lru_cache(maxsize=64)
def traits(job: Job) -> Traits:
    model, shape = job.architecture, job.shape
    parts = [part for block in model.kinds for part in block.parts]
    linears = [each for part in parts for each in part.linears]
    latents = [part for part in parts if isinstance(part, LatentAttention)]
    llama = {each.name for each in linears} <= set(LORA_TARGETS) and not model.tower_parameters
    causal = not any(block.encodes for block in model.kinds)
    return Traits(
        dense_gpt=job.model.is_plain and not (shape.gated or shape.is_moe),
        splits_as_llama=llama and causal,
        causal=causal,
        window=min(filter(None, (getattr(part, "window", 0) for part in parts)), default=0),
        recurrences=tuple({part for part in parts if isinstance(part, Recurrent)}),
        latent=bool(latents),
        sparse=any(part.selected for part in latents),
        expert_bias=any(each.bias and each.experts > 1 for each in linears),
        widths=tuple(each for each in model.widths if each[0] != "expert columns"),
        expert_widths=tuple(width for name, width in model.widths if name == "expert columns"),
    )


def key_heads(part: Recurrent) -> int:
    """Those that have keys of their own, which Mamba calls groups."""
    keys_and_queries = part.convolved - part.heads * part.value_dim
    return max(1, keys_and_queries // max(1, 2 * part.key_dim))
