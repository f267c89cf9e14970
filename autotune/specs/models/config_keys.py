"""The keys of a config.json as its architecture reads them, and those that nothing here reads."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import boolean, given, integer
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
