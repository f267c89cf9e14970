"""TRL's commands and its presets for accelerate.

Source: TRL 1.21.0, trainer/*_config.py, cli/commands/training.py and accelerate_configs.
"""

from dataclasses import replace
from typing import Any

from autotune.frameworks.accelerate import reader as accelerate
from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Link,
    Raws,
    Tool,
    choice,
    count,
    is_on,
    presets,
    switch,
    truth,
    word,
)
from autotune.frameworks.user_files.sections import Value

_PRESETS: dict[str, Config] = {
    "multi_gpu": {"framework": "torch", "zero": 0},
    "single_gpu": {"framework": "torch", "zero": 0},
    "fsdp2": {"framework": "torch", "zero": 3},
    "fsdp1": {"framework": "torch", "zero": 3},
    "zero2": {"framework": "deepspeed", "zero": 2},
    "zero3": {"framework": "deepspeed", "zero": 3},
    # It also fixes the accumulation, and the Trainer refuses any other.
    "zero1": {"framework": "deepspeed", "zero": 1, "accumulation": 1},
}
_PRESET_GPUS = 8
# The settings that only one task heeds.
_TASK_KEYS = {
    "lm": ("packing", "padding_free"),
    "dpo": ("reference",),
    "grpo": ("num_generations", "num_iterations", "max_completion_length", "generation_batch"),
}


def _steps_per_generation(config: Config, raws: Raws) -> Value:
    """The generation batch is part of the algorithm, so it stays when the micro-batch changes."""
    steps, rest = divmod(config["generation_batch"], config["micro_batch"] * config["dp"])
    return None if rest else int(steps)


def grpo_keys(prefix: str = "", vllm: str = "vllm_") -> tuple[Key, ...]:
    """Axolotl has them too, in blocks of their own."""

    def is_grpo(raws: Raws) -> bool:
        return word(raws.get("rl", "grpo")) == "grpo"

    def colocates(raws: Raws) -> bool:
        return is_on(raws, f"{prefix}use_vllm") and raws.get(f"{prefix}vllm_mode") != "server"

    keys = (
        count(f"{prefix}num_generations", "num_generations"),
        count(f"{prefix}num_iterations", "num_iterations"),
        count(f"{prefix}max_completion_length", "max_completion_length"),
        count("max_prompt_length", "prompt_length"),
        count("vllm_max_model_length", "vllm_length"),
        count(f"{prefix}generation_batch_size", "generation_batch", adds=False),
        replace(
            count(f"{prefix}steps_per_generation", "generation_steps", adds=False),
            write=_steps_per_generation,
            serves="generation_batch",
        ),
        Key(f"{prefix}beta rl_beta", "has_reference", lambda raw: float(word(raw)) > 0),
        switch(f"{prefix}use_vllm", "uses_vllm"),
        choice(f"{prefix}vllm_mode", "vllm_mode", {"colocate": "colocate", "server": "server"}),
    )
    layout = (
        Key(
            f"{vllm}gpu_memory_utilization",
            "gpu_memory_utilization",
            lambda raw: float(word(raw)),
            lambda config, _: config["gpu_memory_utilization"],
        ),
        count(f"{vllm}tensor_parallel_size", "vllm_tp", usual=1),
        switch(f"{prefix}vllm_enable_sleep_mode", "vllm_sleep"),
    )
    return (
        *(replace(k, when=is_grpo) for k in keys),
        *(replace(k, when=colocates) for k in layout),
    )


def settle_task(found: Found, vllm_share: float = 0.3) -> None:
    task = found.setdefault("task", "grpo" if "num_generations" in found else "lm")
    for key in (key for other, keys in _TASK_KEYS.items() if other != task for key in keys):
        found.pop(key, None)
    if task != "grpo":
        return
    completion = found.setdefault("max_completion_length", 512)
    prompt = found.get("prompt_length")  # where nothing caps a prompt, the length is assumed
    found["seq_len"] = prompt + completion if prompt else found.get("vllm_length")
    found["reference"] = "online" if found.get("has_reference") else "none"
    found["generation"] = (
        found.get("vllm_mode", "colocate") if found.get("uses_vllm") else "transformers"
    )
    if found["generation"] == "colocate":
        usual = {"gpu_memory_utilization": vllm_share, "vllm_tp": 1, "vllm_sleep": False}
        found |= usual | found


def _settle(found: Found) -> list[str]:
    settle_task(found)
    if found["task"] != "lm":
        found["fused_loss"] = "chunked"
    if preset := found.get("preset"):
        found.setdefault("gpus", 1 if preset == "single_gpu" else _PRESET_GPUS)
        found["saves_whole_weights"] = True
        deepspeed.settle_overlap(found)
    notes = trainer.settle(found)
    is_wide = found.get("weights_dtype") == "fp32" and found.get("framework") == "torch"
    if is_wide and found.get("lora_rank"):
        found.setdefault("weight_bits", 32)
    return notes


def _limits(found: Found) -> Config:
    return {**trainer.limits(found), **(accelerate.limits(found) if "preset" in found else {})}


_KEYS = (*grpo_keys(), switch("precompute_ref_log_probs", "reference", "precomputed"))
# A script of the user's own that has TRL's arguments. Which defaults it has is not known.
OWN_SCRIPT = replace(
    trainer.TOOL,
    marks="use_peft|num_generations|max_(prompt|completion)_length|beta|dataset_text_field|packing",
    defaults={k: v for k, v in trainer.TOOL.defaults.items() if k != "precision"},
    keys=(*trainer.TOOL.keys, *_KEYS),
    settle=_settle,
)


def _command(task: str) -> Tool:
    def adapted(key: Key) -> Key:
        changes: dict[str, Any] = {"usual": None} if key.setting == "recompute" else {}
        if key.names == "fsdp":  # a preset has its own sharding
            changes["when"] = lambda raws: "accelerate_config" not in raws
        return replace(key, **changes)

    return replace(
        OWN_SCRIPT,
        title="TRL",
        marks="(?!)",
        defaults={
            **trainer.TOOL.defaults,
            "task": task,
            "precision": "bf16",
            "recompute": "full",
            "seq_len": 1024,
            "weights_dtype": "fp32",
            "fused_loss": "chunked",  # with or without Liger
        },
        keys=(
            *(adapted(key) for key in OWN_SCRIPT.keys if key.setting != "fused_loss"),
            Key(
                "no_gradient_checkpointing",
                "recompute",
                lambda raw: "none" if truth(raw) else None,
                lambda config, _: config["recompute"] == "none" or None,
                adds=False,
            ),
            count(
                "num_processes",
                "gpus",
                when=lambda raws: raws.keys() & {"num_processes", "accelerate_config"},
            ),
            *presets("accelerate_config", _PRESETS),
        ),
        links=(*trainer.TOOL.links, Link("accelerate_config", accelerate.TOOL, presets=_PRESETS)),
        suspects={},
        limits=_limits,
    )


COMMANDS = {"sft": _command("lm"), "dpo": _command("dpo"), "grpo": _command("grpo")}
