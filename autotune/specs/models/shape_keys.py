"""Check shape keys, fill in those that follow from them, and change a named model by them."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.settings import stated
from autotune.specs.models.config_blocks import ALIASES
from autotune.specs.models.hugging_face import language_config, model_from_config
from autotune.specs.models.shape import Model, Shape


def shape_from_keys(values: Mapping[str, Any]) -> tuple[Shape, dict[str, Any]]:
    """The shape, and the defaults that were taken for it."""
    keys = stated(Shape, values)
    missing = [key for key in ("layers", "hidden", "heads") if key not in keys]
    if missing:
        raise InvalidInput(
            f"A shape needs layers, hidden and heads, and has no {' or '.join(missing)}. "
            "Give them, or name a model, as in --model llama-3-8b."
        )
    hidden, heads = keys["hidden"], keys["heads"]
    if "head_dim" not in keys and hidden % heads:
        raise InvalidInput(
            f"hidden {hidden} does not split into {heads} heads. "
            f"The nearest that does is heads {_nearest_divisor(hidden, heads)}; or give head_dim."
        )
    is_gpt = keys.get("family", "gpt") == "gpt"
    defaults = {
        "family": "gpt",
        "kv_heads": heads,
        # Llama's own rule: two thirds of 4 x hidden, rounded up to a multiple of 256.
        "ffn_hidden": 4 * hidden if is_gpt else -(-8 * hidden // (3 * 256)) * 256,
        "vocab": 50304 if is_gpt else 32000,
        "tied_embeddings": is_gpt,
    }
    if keys.get("experts", 1) > 1:
        defaults["experts_per_token"] = 2
    taken = {key: value for key, value in defaults.items() if key not in keys}
    implied = {"head_dim": hidden // heads, "bias": "all" if is_gpt else "none"}
    shape = Shape(**(implied | taken | keys))
    if heads % shape.kv_heads:
        raise InvalidInput(
            f"{heads} heads do not share {shape.kv_heads} kv_heads evenly. "
            f"The nearest that works is kv_heads {_nearest_divisor(heads, shape.kv_heads)}."
        )
    if shape.experts_per_token > shape.experts:
        raise InvalidInput(
            f"experts_per_token is {shape.experts_per_token}, but experts is only {shape.experts}."
        )
    return shape, taken


def _nearest_divisor(total: int, wanted: int) -> int:
    divisors = (count for count in range(1, total + 1) if total % count == 0)
    return min(divisors, key=lambda count: abs(count - wanted))


def reshaped(model: Model, keys: Mapping[str, Any]) -> Model:
    own = asdict(model.shape)
    changed = {key: value for key, value in stated(Shape, keys).items() if value != own[key]}
    if not changed:
        return model
    return _as_shape(model, keys) if model.is_plain else _with_config_changed(model, changed)


def _as_shape(model: Model, keys: Mapping[str, Any]) -> Model:
    own = asdict(model.shape)
    base = dict(own)
    # What followed from a replaced key follows from its new value.
    if own["head_dim"] * own["heads"] == own["hidden"]:
        del base["head_dim"]
    if own["kv_heads"] == own["heads"]:
        del base["kv_heads"]
    if own["family"] == "gpt" and own["ffn_hidden"] == 4 * own["hidden"]:
        del base["ffn_hidden"]
    shape, _ = shape_from_keys(base | dict(keys))
    changes = [f"{key} {new}" for key, new in asdict(shape).items() if new != own[key]]
    note = f"{model.name} is changed to {', '.join(changes)}."
    # It is no longer the model that transformers would load.
    return replace(
        model,
        source="shape",
        shape=shape,
        architecture=shape.decoder,
        model_type=None,
        hf_config=None,
        reading=None,
        notes=(*model.notes, note),
    )


def _with_config_changed(model: Model, changed: dict[str, Any]) -> Model:
    """A shape cannot describe this model, so the keys go into its config, which is read again."""
    config = dict(model.hf_config or {})
    text = language_config(config)
    for key, value in changed.items():
        names = ALIASES.get(key, ())
        if key == "ffn_hidden" and "moe_intermediate_size" in text:
            names = ("moe_intermediate_size",)
        text |= dict.fromkeys([name for name in names if name in text] or names[:1], value)
    if layers := changed.get("layers"):
        for key, value in text.items():  # what is listed for each layer is cut, or repeated
            per_layer = isinstance(value, list) or key == "hybrid_override_pattern"
            if per_layer and len(value) == model.shape.layers and key != "architectures":
                text[key] = (value * layers)[:layers]
    new = model_from_config(
        config | {"text_config": text} if "text_config" in config else text,
        name=model.name or "",
        source=model.source,
        hub_name=model.hub_name,
        quant_config=model.quant_config,
    )
    if fixed := [key for key, value in changed.items() if getattr(new.shape, key) != value]:
        raise InvalidInput(
            f"{model.name} is not a plain decoder, so its {fixed[0]} cannot be set to "
            f"{changed[fixed[0]]}. Change a copy of its config.json, and give that as the model."
        )
    changes = ", ".join(f"{key} {value}" for key, value in changed.items())
    return replace(new, notes=(*new.notes, f"{model.name} is changed to {changes}."))
