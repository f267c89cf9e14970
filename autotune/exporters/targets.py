"""The targets that a config can be exported to, and which one it gets by default."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from autotune.errors import InvalidInput
from autotune.exporters.base import Export, Refusal
from autotune.inputs.values import choice

TRAINING_TARGETS = {
    "deepspeed": "deepspeed",
    "transformers": "transformers",
    "accelerate": "accelerate",
    "torchtitan": "torchtitan",
    "torch": "native",
    "megatron": "megatron",
    "megatron-deepspeed": "megatron_deepspeed",
    "colossalai": "colossalai",
    "patrickstar": "patrickstar",
}
ENGINE_TARGETS = {name: f"engines.{name}" for name in ("trtllm", "vllm", "sglang", "llamacpp")}
TARGETS = {
    name: f"autotune.exporters.{module}"
    for name, module in (TRAINING_TARGETS | ENGINE_TARGETS | {"slurm": "slurm"}).items()
}


def export_for(config: Mapping[str, Any], target: str | None = None) -> Export:
    """Raises InvalidInput, with the reason, where the target cannot express the config."""
    defaults = _defaults(config)
    if target is None:
        return _first_able(config, defaults)[1]
    target = choice("target", target, TARGETS)
    if target in (TRAINING_TARGETS if "engine" in config else ENGINE_TARGETS):
        job = "serving" if "engine" in config else "training"
        raise InvalidInput(
            f"This is a {job} config, which {target} does not take. Use {defaults[0]}."
        )
    try:
        return _export(config, target)
    except Refusal as refusal:
        others = [name for name in defaults if name != target and not refusal_of(config, name)]
        advice = f" Export it to {others[0]}, or search again" if others else " Search again"
        raise InvalidInput(
            f"{target} cannot express this layout: {refusal.reason}.{advice} with that setting "
            "pinned to another value."
        ) from None


def default_target(config: Mapping[str, Any]) -> str:
    return _first_able(config, _defaults(config))[0]


def refusal_of(config: Mapping[str, Any], target: str) -> str | None:
    try:
        _export(config, target)
    except Refusal as refusal:
        return refusal.reason
    return None


def _export(config: Mapping[str, Any], target: str) -> Export:
    return import_module(TARGETS[target]).export(config)


def _defaults(config: Mapping[str, Any]) -> list[str]:
    """The targets that run the config as it was planned, the most usual first."""
    if not isinstance(config, Mapping) or not (config.get("engine") or config.get("framework")):
        raise InvalidInput("Only a config from `search` or `inference` can be exported.")
    if "engine" in config:
        return [choice("engine", config["engine"], ENGINE_TARGETS)]
    framework = config["framework"]
    if framework == "torch":
        return ["transformers" if config.get("model_type") else "torchtitan", "torch"]
    return [framework] if framework in TRAINING_TARGETS else ["megatron", "torch"]


def _first_able(config: Mapping[str, Any], targets: list[str]) -> tuple[str, Export]:
    notes: list[str] = []
    for target in targets[:-1]:
        try:
            return target, _export(config, target)
        except Refusal as refusal:
            notes.append(f"This is not for {target}: {refusal.reason}.")
    export = export_for(config, targets[-1])
    return targets[-1], replace(export, notes=(*notes, *export.notes))
