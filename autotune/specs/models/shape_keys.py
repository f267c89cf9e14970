"""Check shape keys and fill in the ones that follow from the rest."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.settings import stated
from autotune.specs.models.shape import Shape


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
