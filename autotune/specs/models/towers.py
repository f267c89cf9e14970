"""Vision towers: the blocks of any, and the parameters of those in architectures.yaml.

Each count follows the model's modeling_*.py in transformers, with the defaults of its config.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import given, integer
from autotune.specs.models.architecture import Architecture, Block
from autotune.specs.models.parts.attention import SelfAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.part import Norm

_Size = Callable[[str, int], int]
_GATED_TOWERS = ("qwen2_5_vl", "pixtral", "glm4v", "gemma4")
# How each family cuts and pools its images, where its config.json does not say.
_IMAGE_DEFAULTS: dict[str, dict[str, float]] = {
    "gemma3": {"mm_tokens_per_image": 256},
    "gemma4": {"pooling_kernel_size": 3},
    "llama4": {"pixel_shuffle_ratio": 0.5, "image_size": 448, "patch_size": 14},
    "qwen": {"spatial_merge_size": 2},
}


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A vision transformer, and the projector that turns its patches into the model's tokens."""

    block: Block
    layers: int
    hidden: int
    patches_per_token: float
    image_patches: int  # of a tile, where images are cut into tiles of one size; else 0
    projectors: int  # Qwen3-VL has further ones after some of its layers
    projector: float  # the parameters of them all

    def span(self, image_tokens: int) -> int:
        """Returns the patches that attend to each other. Untiled, a sample has one image."""
        patches = round(image_tokens * self.patches_per_token)
        return min(self.image_patches or patches, patches)


def tower_of(config: Mapping[str, Any], model: Architecture) -> Tower:
    """Reads a multimodal model's config.json. What it leaves out is as in SigLIP's base model."""
    vision = config.get("vision_config")
    if not (model.tower_parameters and isinstance(vision, Mapping)):
        raise InvalidInput(
            "image_tokens and trained_parts need a model with a vision tower, which its "
            "config.json describes in vision_config."
        )
    family = (
        each for name, each in _IMAGE_DEFAULTS.items() if name in str(config.get("model_type"))
    )
    values = next(family, {}) | given(config) | given(vision)

    def size(*keys: str, default: float, among: Mapping[str, Any] = vision) -> Any:
        found = (among[key] for key in keys if isinstance(among.get(key), int | float))
        return next((each for each in found if each > 0), default)

    hidden = size("embed_dim", "hidden_size", "vt_hidden_size", default=768)
    heads = size("num_heads", "num_attention_heads", "vt_num_attention_heads", default=12)
    layers = size("depth", "num_hidden_layers", "vt_num_hidden_layers", default=12)
    width = size("intermediate_size", "vt_intermediate_size", default=4 * hidden)
    kind = str(vision.get("model_type") or config.get("model_type"))
    tiled = "spatial_merge_size" not in values
    pixels = size("image_size", default=0, among=values) if tiled else 0
    patches = int(pixels // size("patch_size", default=16, among=values)) ** 2
    # Neighbouring patches are joined into one token, by a side or a ratio that has many names.
    side = size(
        "spatial_merge_size", "pooling_kernel_size", "scale_factor", default=1, among=values
    )
    side /= size("pixel_shuffle_ratio", "downsample_ratio", default=1, among=values)
    pooled = patches / size("mm_tokens_per_image", default=float("inf"), among=values)
    norm = Norm(hidden=hidden, rms=False)
    attention = SelfAttention(
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        causal=False,
        bias="all",
    )
    mlp = FeedForward(hidden=hidden, width=width, gated=kind.startswith(_GATED_TOWERS), bias=True)
    block = Block((norm, attention, norm, mlp))
    return Tower(
        block=block,
        layers=layers,
        hidden=hidden,
        patches_per_token=pooled or side**2,
        image_patches=patches,
        projectors=1 + len(vision.get("deepstack_visual_indexes") or ()),
        # The tower's own embeddings are small, and are counted with it.
        projector=max(hidden * model.hidden, model.tower_parameters - layers * block.parameters),
    )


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
