"""The parameters of the vision towers of the multimodal models in architectures.yaml.

Each formula follows the model's modeling_*.py in transformers, with the defaults of its config.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from autotune.specs.inputs.values import given, integer

_Size = Callable[[str, int], int]


def tower_parameters(formula: str, config: Mapping[str, Any], text_hidden: int) -> int:
    """Returns those of the tower and of its projection into the language model."""
    values = given(config)

    def size(key: str, default: int) -> int:
        value = values.get(key, default)
        return len(value) if isinstance(value, list) else integer(key, value, low=0, high=2**24)

    if formula == "siglip" and values.get("vision_use_head", True):
        formula = "siglip_with_pooling"
    return _FORMULAS[formula](size, text_hidden)


def _vit_layer(hidden: int, width: int) -> int:
    """Attention and a plain MLP, with biases, each behind a LayerNorm."""
    return 4 * hidden * (hidden + 1) + 2 * hidden * width + width + 5 * hidden


def _siglip(size: _Size, text_hidden: int) -> int:
    hidden, width = size("hidden_size", 768), size("intermediate_size", 3072)
    patch = size("patch_size", 16) or 1
    rows = size("num_channels", 3) * patch**2 + 1 + (size("image_size", 224) // patch) ** 2
    layers = size("num_hidden_layers", 12) * _vit_layer(hidden, width)
    return layers + (rows + 3 + text_hidden) * hidden


def _siglip_with_pooling(size: _Size, text_hidden: int) -> int:
    hidden = size("hidden_size", 768)
    return _siglip(size, text_hidden) + _vit_layer(hidden, size("intermediate_size", 3072)) - hidden


def _qwen(size: _Size, text_hidden: int, *, taps: int) -> int:
    hidden, output = size("hidden_size", 1152), size("out_hidden_size", 3584)
    merged = hidden * size("spatial_merge_size", 2) ** 2
    patch = size("in_channels", 3) * size("temporal_patch_size", 2) * size("patch_size", 16) ** 2
    merger = (merged + 1) * (merged + output)
    tapped = taps and size("deepstack_visual_indexes", taps)  # layers with a merger of their own
    return (
        (patch + 3 + size("num_position_embeddings", 2304)) * hidden
        + size("depth", 27) * _vit_layer(hidden, size("intermediate_size", 4304))
        + merger
        + tapped * (merger + 2 * merged)
    )


def _llama4(size: _Size, text_hidden: int) -> int:
    hidden, width = size("hidden_size", 768), size("intermediate_size", 5632)
    patch = size("patch_size", 14) or 1
    rows = size("num_channels", 3) * patch**2 + (size("image_size", 448) // patch) ** 2 + 6
    return (
        rows * hidden
        + size("num_hidden_layers", 34) * _vit_layer(hidden, width)
        + width * size("projector_input_dim", 4096)
        + size("projector_output_dim", 4096) ** 2
        + size("vision_output_dim", 7680) * text_hidden
    )


def _gemma4(size: _Size, text_hidden: int) -> int:
    hidden, head_dim = size("hidden_size", 768), size("head_dim", 64)
    heads = size("num_attention_heads", 12) + size("num_key_value_heads", 12)
    layer = (2 * heads * head_dim + 3 * size("intermediate_size", 3072) + 4) * hidden + 2 * head_dim
    rows = 2 * size("position_embedding_size", 10240) + 3 * size("patch_size", 16) ** 2
    return size("num_hidden_layers", 16) * layer + (rows + text_hidden) * hidden


def _any_vit(size: _Size, text_hidden: int) -> int:
    """Returns an estimate, for a tower whose code is not at hand."""
    hidden = size("hidden_size", size("vt_hidden_size", 0))
    layers = size("num_hidden_layers", size("depth", size("vt_num_hidden_layers", 0)))
    width = size("intermediate_size", size("vt_intermediate_size", 4 * hidden))
    return layers * _vit_layer(hidden, width) + hidden * text_hidden


_FORMULAS: dict[str, Callable[[_Size, int], int]] = {
    "any_vit": _any_vit,
    "siglip": _siglip,
    "siglip_with_pooling": _siglip_with_pooling,
    "qwen3_vl": partial(_qwen, taps=3),
    "qwen3_5": partial(_qwen, taps=0),
    "llama4": _llama4,
    "gemma4": _gemma4,
}
