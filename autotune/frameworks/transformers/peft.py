"""LoRA and quantised weights: peft's and bitsandbytes' own files, and the flags named after them.

Sources: peft's LoraConfig; transformers' BitsAndBytesConfig; TRL 1.20, trainer/model_config.py.
"""

from typing import Any

from autotune.frameworks.user_files.keys import Key, Tool, count, switch, words
from autotune.frameworks.user_files.sections import Raw

_ALL = ("q", "k", "v", "o", "gate", "up", "down")
# The modules that transformers names otherwise than q_proj and its like.
_MODULES = {
    **dict.fromkeys(("qkv_proj", "query_key_value", "c_attn", "W_pack", "wqkv"), ("q", "k", "v")),
    **dict.fromkeys(("dense", "out_proj", "attn.c_proj"), ("o",)),
    **dict.fromkeys(("dense_h_to_4h", "c_fc", "fc1", "fc_in"), ("up",)),
    **dict.fromkeys(("dense_4h_to_h", "mlp.c_proj", "fc2", "fc_out"), ("down",)),
    "c_proj": ("o", "down"),
    "gate_up_proj": ("gate", "up"),
    **{f"{name}_proj": (name,) for name in _ALL},
}


def _targets(raw: Raw) -> tuple[str, ...] | None:
    modules = words(raw)
    if {"all", "all-linear"} & set(modules):
        return ("all",)
    known = (_MODULES.get(m) or _MODULES.get(m.rpartition(".")[2], ()) for m in modules)
    found = {name for names in known for name in names}
    if modules and not found:
        raise ValueError(raw)
    return tuple(name for name in _ALL if name in found) or None


def targets(names: str, setting: str = "lora_targets", **more: Any) -> Key:
    return Key(names, setting, _targets, **more)


def quantised(**more: Any) -> tuple[Key, ...]:
    return (
        switch("load_in_8bit", "weight_bits", 8, **more),
        switch("load_in_4bit", "weight_bits", 4, **more),
    )


LORA = Tool(
    title="peft",
    marks="target_modules|peft_type|target_parameters",
    keys=(
        count("r", "lora_rank"),
        targets("target_modules"),
        targets("target_parameters", "expert_targets"),
    ),
    unmodelled="use_dora|modules_to_save|layers_to_transform",
)
QUANTIZATION = Tool(title="bitsandbytes", marks=r"load_in_[48]bit|bnb_4bit_\w+", keys=quantised())
