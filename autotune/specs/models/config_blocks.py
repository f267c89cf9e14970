"""Build the blocks of an architecture in architectures.yaml from the keys of its config.json."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import boolean, given, integer
from autotune.specs.models.architecture import Architecture, Block, Stack
from autotune.specs.models.parts.attention import CrossAttention, LatentAttention, SelfAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.linear import Linear
from autotune.specs.models.parts.part import Norm, Part
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.models.shape import Shape

# Each shape key's names in config.json, the preferred one first.
ALIASES = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "num_heads"),
    "vocab": ("vocab_size",),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim", "d_kv"),
    "ffn_hidden": ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "d_ff"),
    "tied_embeddings": ("tie_word_embeddings",),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "experts_per_token": ("num_experts_per_tok", "top_k_experts"),
    "sliding_window": ("sliding_window",),
}
LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len")
PREDICTION_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_READ_BY_ALL = frozenset(
    [name for key in ("layers", "hidden", "heads", "vocab") for name in ALIASES[key]]
    + [*LENGTH_KEYS, *PREDICTION_KEYS, "model_type", "architectures", "auto_map"]
)
_MOST = 2**24  # of any size that is not a shape key
# Keys that change no size: of tokens, training, generation, positions, routing and scaling.
_HARMLESS = re.compile(
    r"""^_|token(_ids?|_index|izer_class)$|drop|_eps|init|dtype|quantiz|^rope_|_rope$|^rotary_
    |rotary_factor|interleave$|^use_cache|^cache_impl|_version$|label|^output_|^return_|^summary_
    |_act(ivation|_fn)?$|^activation|_loss|^router_|^topk_|^n_group$|scal(e|ing|ar)|multiplier
    |softcap|softmax|^swiglu|^time_step|chunk_size|^pretraining_tp|^ep_size|^norm_topk|^scoring
    |^seq_aux|^task_spec|^problem_type|^prefix|^n_ctx|^original_max|^gradient_check|^unsloth|alibi
    |^reorder_|residual|_fusion$|^skip_bias|^slow_but|^use_mamba_k|^num_logits|^mtp_|_distance$
    |^position_embedding_type|^do_layer_norm|^mlp_type|^norm_type|tokens_per_image|_temperature
    |overlap$|^for_llm|^pad_vocab|^use_flash|^m(ax|in)_length|^num_(beam|return)|^top_[kp]$
    |^temperature|^typical_p|_penalty$|^do_sample|^no_repeat|^early_stop
    |^is_llama_config|\.js_config$""",
    re.VERBOSE,
)

_PATTERN = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_SAME_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}


class BeyondTheTable(InvalidInput):
    """The config may be sound, though architectures.yaml cannot read it."""


@cache
def table_entry(model_type: str) -> dict[str, Any] | None:
    """Returns an architecture's entry, with all that it takes over from others."""
    entry = package_data("specs/models", "architectures.yaml").get(model_type)
    if entry is None:
        return None
    base = table_entry(entry.get("like", "")) or {}
    tables = ("defaults", "renamed", "fixed", "unread")
    return base | entry | {name: base.get(name, {}) | entry.get(name, {}) for name in tables}


def unread_keys(config: Mapping[str, Any], entry: Mapping[str, Any]) -> list[str]:
    """Returns the keys that might change the model's size, and that its entry does not read."""
    stated = given(entry["unread"] | dict(config))
    keys = [
        key
        for key, value in stated.items()
        if value and key not in _READ_BY_ALL and key not in entry["defaults"]
        if not _HARMLESS.search(key) and (key, value) != ("moe_layer_freq", 1)
    ]
    if config.get("word_embed_proj_dim") not in (None, config.get("hidden_size")):
        keys.append("word_embed_proj_dim")
    return keys


class Keys:
    """Checked values, by a shape key, a key of config.json or a word of architectures.yaml."""

    def __init__(self, config: Mapping[str, Any], entry: Mapping[str, Any]) -> None:
        read = {k: v for k, v in config.items() if k in _READ_BY_ALL or k in entry["defaults"]}
        values = entry["defaults"] | read
        renamed = {word: values[key] for word, key in entry["renamed"].items()}
        self._values = given(values | entry["fixed"] | renamed)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(self._name(key), default)

    def size(self, key: str, default: int | None = None) -> int:
        """Without a default, the key has to be there. With one, 0 stands for the default too."""
        name = self._name(key)
        if name not in self._values:
            if default is None:
                raise InvalidInput(f"it has no {name}.")
            return default
        most = min(declared(Shape)[key].high, _MOST) if key in ALIASES else _MOST
        low = 1 if default is None else 0
        return integer(name, self._values[name], low=low, high=most) or default or 0

    def switch(self, key: str, default: bool = False) -> bool:
        return boolean(self._name(key), self.get(key, default))

    def listed(self, key: str, length: int = 0) -> list[Any] | None:
        """Returns a list, which has to hold a value for each of `length` layers."""
        values = self.get(key)
        if values is not None and not isinstance(values, list | tuple):
            raise InvalidInput(f"{key} must be a list, not {values!r:.60}.")
        if values and len(values) < length:
            raise InvalidInput(f"{key} lists {len(values)} layers, but the model has {length}.")
        return None if values is None else list(values)

    def _name(self, key: str) -> str:
        names = ALIASES.get(key, (key,))
        return next((name for name in names if name in self._values), names[0])


def first_size(config: Mapping[str, Any], names: tuple[str, ...]) -> int:
    """Returns the first of these keys that holds a positive number, or 0."""
    name = next((name for name in names if config.get(name) not in (None, -1)), None)
    return integer(name, config[name], low=0) if name else 0


def architecture_of(keys: Keys) -> Architecture:
    hidden, vocab, design = keys.size("hidden"), keys.size("vocab"), keys.get("design", "decoder")
    stacks = _DESIGNS[design](keys)
    extra = keys.size("extra_rows", 0) * hidden + keys.switch("output_bias") * vocab
    if design == "t5":  # each stack has a table of position biases
        extra += 2 * keys.size("relative_attention_num_buckets") * keys.size("heads")
    if design == "bert":  # segment embeddings, and the dense layer and norm before the output
        extra += (keys.size("type_vocab_size") + hidden + 3) * hidden + vocab
    lengths = [keys.size(key, 0) for key in LENGTH_KEYS]
    return Architecture(
        stacks=stacks,
        hidden=hidden,
        vocab=vocab,
        tied_embeddings=keys.switch("tied_embeddings"),
        learned_positions=keys.switch("learned_positions") * next(filter(None, lengths), 0),
        extra_parameters=extra,
    )


def _decoder(keys: Keys) -> tuple[Stack, ...]:
    norm, layers = _norm(keys), keys.size("layers")
    count = keys.size("norms", 2)
    if keys.switch("parallel_attn"):
        count = keys.size("num_ln_in_parallel_attn", 1 + keys.switch("new_decoder_architecture"))
    after = (replace(norm, feeds_linear=False),) * (count == 4)
    indexers = keys.listed("indexer_types", layers) or ["full"] * layers
    kinds = list(zip(_layer_types(keys), _sparse_layers(keys), map(str, indexers), strict=False))
    blocks = {}
    for kind in dict.fromkeys(kinds):
        layer_type, sparse, indexer = kind
        mixer = _mixer(keys, layer_type, indexes=indexer == "full")
        mlp = _experts(keys) if sparse else (_dense(keys),)
        blocks[kind] = Block((norm, mixer, *after, *(norm,) * (count > 1), *mlp, *after))
    return (Stack(tuple(blocks[kind] for kind in kinds), norm),)


def _single_parts(keys: Keys) -> tuple[Stack, ...]:
    """Each of Nemotron-H's layers is a mixer or an MLP, and not both."""
    pattern = [_PATTERN.get(each, each) for each in str(keys.get("hybrid_override_pattern", ""))]
    listed = map(str, keys.listed("layers_block_type") or pattern)
    if not (kinds := [_SAME_LAYERS.get(each, each) for each in listed]):
        raise InvalidInput("it has no hybrid_override_pattern.")
    norm = _norm(keys)
    makers = {
        "mamba": lambda: (_mamba(keys),),
        "attention": lambda: (_attention(keys),),
        "moe": lambda: _experts(keys),
        "mlp": lambda: (_dense(keys),),
    }
    if unknown := set(kinds) - set(makers):
        raise BeyondTheTable(f"it has layers of the unknown type {min(unknown):.40}.")
    blocks = {kind: Block((norm, *makers[kind]())) for kind in set(kinds)}
    return (Stack(tuple(blocks[kind] for kind in kinds), norm),)


def _t5(keys: Keys) -> tuple[Stack, ...]:
    norm, attention, layers = _norm(keys), _attention(keys), keys.size("layers")
    gated = keys.switch("is_gated_act", str(keys.get("feed_forward_proj")).startswith("gated"))
    mlp = replace(_dense(keys), gated=gated)
    both_ways = replace(attention, causal=False)
    encoder = Block((norm, both_ways, norm, mlp), encodes=True)
    decoder = Block((norm, attention, norm, CrossAttention(**asdict(both_ways)), norm, mlp))
    decoders = keys.size("num_decoder_layers", layers)
    return Stack((encoder,) * layers, norm), Stack((decoder,) * decoders, norm)


def _bert(keys: Keys) -> tuple[Stack, ...]:
    norm, attention = _norm(keys), replace(_attention(keys), causal=False, packed_qkv=False)
    block = Block((norm, attention, norm, _dense(keys)), encodes=True)
    return (Stack((block,) * keys.size("layers"), norm),)


_DESIGNS = {"decoder": _decoder, "single_parts": _single_parts, "t5": _t5, "bert": _bert}


def _norm(keys: Keys) -> Norm:
    rms = keys.get("family") == "llama"
    return Norm(hidden=keys.size("hidden"), rms=rms, keeps_fp32=keys.switch("fp32_norms"))


def _layer_types(keys: Keys) -> list[str]:
    layers = keys.size("layers")
    if listed := keys.listed("layer_types", layers):
        types = [str(each) for each in listed[:layers]]
    else:
        other = keys.get("other_layers", "sliding_attention")
        types = ["full_attention" if full else other for full in _full_layers(keys, layers)]
    return [*types[:-1], "full_attention"] if keys.switch("ends_in_full") else types


def _full_layers(keys: Keys, layers: int) -> list[bool]:
    rule, rotated = keys.get("windows"), keys.listed("no_rope_layers", layers)
    if rule == "last_layers":
        return [layer < keys.size("max_window_layers", 0) for layer in range(layers)]
    if rule == "without_rope":
        every = keys.size("no_rope_layer_interval")
        return [bool(each) for each in rotated or [(n + 1) % every for n in range(layers)]][:layers]
    if rotated:
        return [not each for each in rotated[:layers]]
    every = keys.size("full_every", layers + 1)
    return [(layer + 1) % every == 0 for layer in range(layers)]


def _sparse_layers(keys: Keys) -> list[bool]:
    layers = keys.size("layers")
    if keys.size("experts", 1) == 1 or not keys.switch("enable_moe_block", True):
        return [False] * layers
    if types := keys.listed("mlp_layer_types", layers):
        return [each == "sparse" for each in types]
    if (chosen := keys.listed("moe_layers")) is not None:
        return [layer in chosen for layer in range(layers)]
    first, step = keys.size("first_k_dense_replace", 0), keys.size("decoder_sparse_step", 1)
    dense = keys.listed("mlp_only_layers") or ()
    return [n >= first and (n + 1) % step == 0 and n not in dense for n in range(layers)]


def _mixer(keys: Keys, layer_type: str, *, indexes: bool) -> Part:
    if keys.get("kv_lora_rank"):
        return _latent(keys, indexes=indexes)
    if layer_type == "linear_attention":
        return _gated_delta(keys)
    attention = _attention(keys)
    if layer_type == "sliding_attention":
        slides = keys.switch("use_sliding_window", True)
        return replace(attention, window=slides * keys.size("sliding_window", 0))
    if layer_type == "chunked_attention":
        if keys.switch("use_qk_norm"):  # Llama 4's has no weights
            width = attention.head_dim
            attention = replace(
                attention, qk_norm=Norm(hidden=width, rms=True, extra_parameters=-width)
            )
        return replace(attention, window=keys.size("attention_chunk_size", 0), chunked=True)
    if layer_type != "full_attention":
        raise BeyondTheTable(f"it has layers of the unknown type {layer_type:.40}.")
    if head_dim := keys.size("global_head_dim", 0):
        norm = replace(_norm(keys), hidden=head_dim)
        attention = replace(attention, head_dim=head_dim, qk_norm=norm)
    if keys.switch("attention_k_eq_v"):
        kv_heads = keys.size("num_global_key_value_heads", attention.kv_heads)
        attention = replace(attention, kv_heads=kv_heads, keys_as_values=True)
    return attention


def _attention(keys: Keys) -> SelfAttention:
    hidden, heads = keys.size("hidden"), keys.size("heads")
    kv_heads = keys.size("kv_heads", heads)
    if keys.get("multi_query") is not None and not keys.switch("new_decoder_architecture"):
        kv_heads = 1 if keys.switch("multi_query") else heads
    if heads % kv_heads:
        raise InvalidInput(f"its {heads} heads do not share {kv_heads} KV heads evenly.")
    if hidden % heads and not keys.size("head_dim", 0):
        raise BeyondTheTable(f"its hidden size of {hidden} does not split into {heads} heads.")
    head_dim = keys.size("head_dim", hidden // heads)
    qk_norm = keys.get("qk_norm")
    return SelfAttention(
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        bias="all" if keys.switch("o_bias") else "qkv" if keys.switch("qkv_bias") else "none",
        qk_norm=replace(_norm(keys), hidden=head_dim) if qk_norm else None,
        rotary=keys.switch("rotary", not keys.switch("learned_positions")),
        packed_qkv=keys.get("family") == "gpt",
        gated=keys.switch("gated_attention"),
        extra_parameters=keys.switch("sinks") * heads
        + (qk_norm == "whole") * (heads + kv_heads - 2) * head_dim,
    )


def _latent(keys: Keys, *, indexes: bool) -> LatentAttention:
    return LatentAttention(
        hidden=keys.size("hidden"),
        heads=keys.size("heads"),
        q_rank=keys.size("q_lora_rank", 0),
        kv_rank=keys.size("kv_lora_rank"),
        nope_dim=keys.size("qk_nope_head_dim"),
        rope_dim=keys.size("qk_rope_head_dim", 0),
        value_dim=keys.size("v_head_dim"),
        bias=keys.switch("qkv_bias"),
        selected=keys.size("index_topk", 0),
        index_heads=indexes * keys.size("index_n_heads", 0),
        index_dim=keys.size("index_head_dim", 0),
    )


def _gated_delta(keys: Keys) -> Recurrent:
    heads, key_dim = keys.size("linear_num_value_heads"), keys.size("linear_key_head_dim")
    value_dim = keys.size("linear_value_head_dim")
    convolved = 2 * keys.size("linear_num_key_heads") * key_dim + heads * value_dim
    return Recurrent(
        hidden=keys.size("hidden"),
        heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        projected=convolved + heads * (value_dim + 2),  # with the output's gate and two rates
        convolved=convolved,
        kernel=keys.size("linear_conv_kernel_dim"),
        delta_rule=True,
        extra_parameters=2 * heads + value_dim,  # the decay, its bias and the norm
    )


def _mamba(keys: Keys) -> Recurrent:
    heads, state = keys.size("mamba_num_heads"), keys.size("ssm_state_size")
    inner = heads * keys.size("mamba_head_dim")
    convolved = inner + 2 * keys.size("n_groups") * state
    return Recurrent(
        hidden=keys.size("hidden"),
        heads=heads,
        key_dim=state,
        value_dim=inner // heads,
        projected=convolved + inner + heads,  # with the output's gate and the step size
        convolved=convolved,
        kernel=keys.size("conv_kernel"),
        # The decay, the step's bias, the skip connection, the norm and the convolution's bias.
        extra_parameters=3 * heads + inner + keys.switch("use_conv_bias") * convolved,
    )


def _dense(keys: Keys, width: int = 0) -> FeedForward:
    hidden, is_gpt = keys.size("hidden"), keys.get("family") == "gpt"
    width = width or keys.size("dense_width", 0)
    return FeedForward(
        hidden=hidden,
        width=width or keys.size("ffn_hidden", 4 * hidden if is_gpt else None),
        gated=keys.switch("gated", not is_gpt),
        bias=keys.switch("mlp_bias"),
        clamped=keys.switch("clamped"),
    )


def _experts(keys: Keys) -> tuple[Part, ...]:
    experts, chosen = keys.size("experts"), keys.size("experts_per_token")
    if chosen > experts:
        raise InvalidInput(f"each token visits {chosen} experts, but there are only {experts}.")
    one = _dense(keys, keys.size("moe_intermediate_size", 0) or keys.size("ffn_hidden"))
    router_bias = keys.switch("router_bias") * experts
    routed = replace(one, experts=experts, experts_per_token=chosen, extra_parameters=router_bias)
    routed = replace(routed, runs_every_expert=keys.switch("runs_every_expert"))
    if keys.switch("experts_beside_mlp"):  # Gemma 4 has three more norms, and scales in its router
        norm = _norm(keys)
        after = replace(norm, feeds_linear=False)
        routed = replace(routed, extra_parameters=one.hidden + experts)
        return replace(_dense(keys), shared=True), after, norm, routed, after
    width = keys.size("shared_expert_intermediate_size", 0)
    if not (width := width or keys.size("n_shared_experts", 0) * one.width):
        return (routed,)
    shared = replace(one, width=width, shared=True)
    if keys.switch("shared_gate"):
        gate = Linear("router", one.hidden, 1, cut="none")
        shared = replace(shared, stated_linears=(gate, *shared.linears))
    return shared, routed
