"""Turn a transformers config.json into a model. It is read as data: no code of its own runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.inputs.files import package_data
from autotune.inputs.values import given, integer
from autotune.models.shape import Model
from autotune.models.shape_keys import shape_from_keys

# Each shape key's names in config.json, the preferred one first.
_ALIASES = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd", "n_embed"),
    "heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim",),
    "ffn_hidden": (
        "moe_intermediate_size",
        "intermediate_size",
        "ffn_dim",
        "ffn_hidden_size",
        "n_inner",
    ),
    "vocab": ("vocab_size",),
    "tied_embeddings": ("tie_word_embeddings",),
    "experts": ("num_local_experts", "num_experts"),
    "experts_per_token": ("num_experts_per_tok",),
    "sliding_window": ("sliding_window",),
}
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_length")


def model_from_config(config: Any, *, name: str, source: str, hub_name: str) -> Model:
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise InvalidInput(f"{name} is not a transformers config.json: it has no model_type.")
    architectures = package_data("models", "architectures.yaml")
    model_type = config["model_type"]
    features = list(_unmodelled_features(config))
    if features or model_type not in architectures:
        cause = (
            f"has {', '.join(features)}, which autotune does not model"
            if features
            else f"is not an architecture that autotune knows ({', '.join(architectures)})"
        )
        raise InvalidInput(
            f"{name} ({model_type}) {cause}. To plan for a plain decoder of about its size, "
            "give --family, --layers, --hidden, --heads, --ffn-hidden and --vocab instead."
        )
    architecture = architectures[model_type]
    values = given(architecture["defaults"] | config)
    try:
        length = _first(values, _LENGTH_KEYS)
        max_seq_len = None if length is None else integer("max_position_embeddings", length)
        keys = _shape_keys(values, architecture["shape"])
        if architecture.get("learned_positions"):
            keys["learned_positions"] = max_seq_len
        shape, _ = shape_from_keys(given(keys))
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None
    notes = [f"{model_type}: {architecture['note']}"] if "note" in architecture else []
    if values.get("use_sliding_window"):
        notes.append(f"{model_type}: its sliding-window layers are priced as full attention.")
    if "auto_map" in config:
        notes.append(f"The config names remote code, which is not run: it is read as {model_type}.")
    return Model(
        name=name,
        source=source,
        shape=shape,
        architecture=shape.decoder,
        max_seq_len=max_seq_len,
        hub_name=hub_name,
        model_type=model_type,
        hf_config=config,
        weight_precision=_weight_precision(name, config.get("quantization_config")),
        notes=tuple(notes),
    )


def _first(values: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((values[name] for name in names if name in values), None)


def _shape_keys(values: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: _first(values, names) for key, names in _ALIASES.items()}
    required = ["layers", "hidden", "heads", "vocab"]
    for key in required + (["ffn_hidden"] if fixed["family"] == "llama" else []):
        if keys[key] is None:
            wanted = "intermediate_size" if key == "ffn_hidden" else _ALIASES[key][0]
            raise InvalidInput(f"it has no {wanted}.")
    if "multi_query" in values and not values.get("new_decoder_architecture"):
        keys["kv_heads"] = 1 if values["multi_query"] else keys["heads"]
    if "use_sliding_window" in values:
        keys["sliding_window"] = 0
    if fixed["family"] == "llama" and values.get("attention_bias"):
        keys["bias"] = "all" if values.get("mlp_bias") else "qkv"
    return keys | dict(fixed)


def _unmodelled_features(config: Mapping[str, Any]) -> Iterator[str]:
    if config.get("is_encoder_decoder") or config.get("add_cross_attention"):
        yield "an encoder-decoder design with cross-attention"
    if config.get("vision_config") or config.get("audio_config"):
        yield "a vision or audio tower (multimodal)"
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if text.get("kv_lora_rank"):
        yield "multi-head latent attention (MLA)"
    if text.get("n_shared_experts") or text.get("shared_expert_intermediate_size"):
        yield "shared experts"
    sparse_step = text.get("decoder_sparse_step", 1)
    if text.get("first_k_dense_replace") or text.get("mlp_only_layers") or sparse_step != 1:
        yield "dense layers among expert layers"
    if text.get("global_head_dim") not in (None, text.get("head_dim")):
        yield "two head sizes"
    if text.get("word_embed_proj_dim") not in (None, text.get("hidden_size")):
        yield "embeddings narrower than its layers"


def _weight_precision(name: str, quantization: Any) -> str | None:
    """The format of the stored weights, as transformers' quantization configs state it."""
    if not quantization:
        return None
    scheme = quantization if isinstance(quantization, dict) else {}
    method = str(scheme.get("quant_method", "")).lower()
    if "fp8" in method or str(scheme.get("quant_algo", "")).lower() == "fp8":
        return "fp8"
    if scheme.get("load_in_4bit") or "fp4" in method + str(scheme.get("quant_algo")).lower():
        return "int4"
    if scheme.get("load_in_8bit"):
        return "int8"
    if isinstance(groups := scheme.get("config_groups"), dict) and groups:  # compressed-tensors
        group = next(iter(groups.values()))
        scheme = (group.get("weights") if isinstance(group, dict) else None) or {}
    bits = _first(scheme, ("bits", "num_bits", "w_bit"))
    if bits == 8:
        return "fp8" if scheme.get("type") == "float" else "int8"
    if bits == 4:
        return "int4"
    raise InvalidInput(
        f"{name} is quantised in a way that autotune does not model ({method or 'no method'}, "
        f"{bits or 'unknown'} bits). It models fp8, 8-bit and 4-bit weights."
    )
