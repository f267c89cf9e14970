"""The targets that a config can be exported to, and which one it gets by default."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from autotune.errors import InvalidInput
from autotune.exporters.base import Export, Refusal
from autotune.exporters.run import TrainingRun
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
# The frameworks under each target that is not named after one.
_FRAMEWORKS = {
    "transformers": ("deepspeed", "torch"),
    "accelerate": ("deepspeed", "torch"),
    "torchtitan": ("torch",),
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
    framework = config.get("framework")
    ported = target in TRAINING_TARGETS and framework not in _FRAMEWORKS.get(target, (target,))
    try:
        export = _export(config, target)
    except Refusal as refusal:
        others = [name for name in defaults if name != target and not refusal_of(config, name)]
        change = f"--framework {_FRAMEWORKS.get(target, (target,))[0]}" if ported else "without it"
        again = refusal.remedy or f"search again {'with ' * ported}{change}"
        advice = f"Export it to {others[0]}, or {again}" if others else again[0].upper() + again[1:]
        raise InvalidInput(
            f"Cannot export this layout to {target}: {refusal.reason}. {advice}."
        ) from None
    warning = f"This layout was chosen for {framework}. Its speed and memory here will differ."
    return replace(export, notes=(warning, *export.notes)) if ported else export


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
        from autotune.exporters.torchtitan import can_build

        if config.get("model_type"):
            return ["transformers", "torch"]
        return ["torchtitan", "torch"] if can_build(TrainingRun.of(config).shape) else ["torch"]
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
