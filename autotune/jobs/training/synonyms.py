"""Read other programs' names for a framework or an attention kernel as our settings."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import fold, several

_TRAINER: dict[str, Any] = {"framework": ["torch", "deepspeed"], "implementation": "transformers"}
_FRAMEWORKS: dict[str, dict[str, Any]] = {
    "fsdp": {"framework": "torch", "zero": 3},
    "fsdp2": {"framework": "torch", "zero": 3},
    "ddp": {"framework": "torch", "zero": 0},
    "pytorch": {"framework": "torch"},
    "torchtitan": {"framework": "torch", "implementation": "native", "target": "torchtitan"},
    **dict.fromkeys(("transformers", "hf", "trainer"), _TRAINER | {"target": "transformers"}),
    "accelerate": _TRAINER | {"target": "accelerate"},
    "trl": _TRAINER | {"target": "trl", "fused_loss": "chunked"},
    "megatron-lm": {"framework": "megatron"},
    "megatron-core": {"framework": "megatron"},
    "megatron-bridge": {"framework": "megatron"},
    "nemo": {"framework": "megatron"},
    "colossal-ai": {"framework": "colossalai"},
}
_ATTENTION: dict[str, dict[str, Any]] = {
    **{name: {"attention_kernel": name} for name in ("sdpa", "fa2", "fa3", "fa4")},
    **{f"flash-attention-{n}": {"attention_kernel": f"fa{n}"} for n in (2, 3, 4)},
}
_ONLY_REWRITTEN = ("axolotl", "llama-factory")


def in_our_words(values: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that the user gave outright wins over one that a name implies."""
    found = dict(values)
    if isinstance(name := values.get("attention"), str) and fold(name) in _ATTENTION:
        found = _ATTENTION[fold(name)] | found | {"attention": "flash"}
    names = [fold(each) for each in several(values.get("framework")) if isinstance(each, str)]
    if tool := next((each for each in names if each in _ONLY_REWRITTEN), None):
        raise InvalidInput(
            f"To plan for {tool}, give its YAML as --baseline in place of --framework, and export "
            "the answer to baseline."
        )
    meant = [_FRAMEWORKS.get(each, {"framework": each}) for each in names]
    if len(meant) == 1 and names[0] in _FRAMEWORKS:
        return meant[0] | found | {"framework": meant[0]["framework"]}
    if _FRAMEWORKS.keys() & names:
        named = (name for each in meant for name in several(each["framework"]))
        found["framework"] = list(dict.fromkeys(named))
    return found
