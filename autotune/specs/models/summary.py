"""The shape keys that sum up any architecture."""

from collections import Counter
from typing import Any, TypeVar

from autotune.errors import InvalidInput
from autotune.specs.inputs.settings import stated
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.parts.attention import LatentAttention, SelfAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.part import Part
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.models.shape import Shape

_P = TypeVar("_P", bound=Part)


def shape_of(model: Architecture) -> Shape:
    """Returns the sizes of its commonest mixer and MLP. Routed experts come before a dense MLP."""
    mlps = _commonest(model, FeedForward)
    mlp = next((each for each in mlps if each.experts > 1), mlps[0] if mlps else None)
    is_llama = model.norm.rms or bool(mlp and mlp.gated)
    keys = {
        "family": "llama" if is_llama else "gpt",
        "layers": model.layers,
        "hidden": model.hidden,
        "vocab": model.vocab,
        "tied_embeddings": model.tied_embeddings,
        "learned_positions": model.learned_positions,
        "ffn_hidden": mlp.width if mlp else model.hidden,
        "experts": mlp.experts if mlp else 1,
        "experts_per_token": mlp.experts_per_token if mlp else 1,
    } | _mixer_keys(model)
    if mlp and mlp.bias and (keys.get("bias") == "qkv" or not is_llama):
        keys["bias"] = "all"
    return Shape(**stated(Shape, keys))


def _mixer_keys(model: Architecture) -> dict[str, Any]:
    if attentions := _commonest(model, SelfAttention):
        first, windows = attentions[0], {each.window for each in attentions}
        return {
            "heads": first.heads,
            "kv_heads": first.kv_heads,
            "head_dim": first.head_dim,
            "bias": "none" if first.bias == "none" else "qkv",
            "qk_norm": first.qk_norm is not None,
            "sliding_window": first.window if len(windows) == 1 else 0,
        }
    for latent in _commonest(model, LatentAttention):
        return {"heads": latent.heads, "kv_heads": latent.heads, "head_dim": latent.head_dim}
    for each in _commonest(model, Recurrent):
        heads = each.heads if each.value_dim > 1 else 1
        return {"heads": heads, "kv_heads": heads, "head_dim": each.value_dim}
    raise InvalidInput("it has neither attention nor a recurrence that autotune can price.")


def _commonest(model: Architecture, kind: type[_P]) -> list[_P]:
    found = Counter[_P]()
    for block, count in zip(model.kinds, model.counts, strict=True):
        found.update({part: count for part in block.parts if isinstance(part, kind)})
    return [part for part, _ in found.most_common()]
