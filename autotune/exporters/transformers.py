"""`TrainingArguments` for the Trainer, with the DeepSpeed or FSDP config that goes with them.

Checked against transformers 5.27.1. The Trainer rejects a DeepSpeed value that differs from its own
argument, so each one that it also knows is "auto".
"""

import json
from collections.abc import Mapping
from typing import Any

from autotune.exporters import deepspeed
from autotune.exporters.adapters import DTYPES, adapter_files, adapter_notes
from autotune.exporters.base import Export, flags, json_text, present, refuse
from autotune.exporters.launch import SCRIPT, launch_notes, thread_variables, torchrun
from autotune.exporters.run import TrainingRun

FILE = "training_args.json"
NESTED_FILES = {"deepspeed": "deepspeed_trainer.json", "fsdp_config": "fsdp_config.json"}
_WITHOUT_SDPA = {"bloom": "eager", "gemma2": "flash_attention_2"}


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    _check(run)
    content = training_arguments(run)
    nested = {key: name for key, name in NESTED_FILES.items() if key in content}
    files = {FILE: json_text(content)} | {name: json_text(content[k]) for k, name in nested.items()}
    # --fsdp takes no value, and a false setting must be spelt out.
    options = {
        k: json.dumps(v) if v is False or isinstance(v, dict) else v for k, v in content.items()
    }
    return Export(
        content=content,
        files=files | adapter_files(run),
        argv=[*torchrun(run), SCRIPT, *flags(options | nested)],
        env=thread_variables(run),
        notes=(*launch_notes(run), *_notes(run), *adapter_notes(run)),
    )


def training_arguments(run: TrainingRun) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": run.micro_batch,
        "gradient_accumulation_steps": run.accumulation,
        "optim": _optimizer(run),
    }
    if run.precision != "fp32":
        arguments[run.precision] = True
    if run.on_cpu:
        arguments["use_cpu"] = True
    if run.recompute == "full" and not uses_fsdp(run):
        arguments["gradient_checkpointing"] = True
    if uses_deepspeed(run):
        arguments["deepspeed"] = _deepspeed(run)
    elif uses_fsdp(run):
        arguments |= {"fsdp": True, "fsdp_config": _fsdp(run)}
        # Otherwise each rank keeps whole gradients until the last micro-batch.
        syncing = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        arguments["accelerator_config"] = syncing
    elif run.gpus > 1:
        arguments["ddp_find_unused_parameters"] = False
    return arguments


def uses_deepspeed(run: TrainingRun) -> bool:
    """A layout of a third framework goes to FSDP, unless only DeepSpeed has its sharding."""
    beyond_fsdp = run.zero == 1 or run.offload == "optimizer" or run.tp > 1
    return "deepspeed" in run.framework or (run.framework != "torch" and beyond_fsdp)


def uses_fsdp(run: TrainingRun) -> bool:
    return not uses_deepspeed(run) and run.zero > 0


def weight_dtype(run: TrainingRun) -> str:
    """To load the model in. DeepSpeed keeps its own fp32 copy, and frozen weights need none."""
    return DTYPES[run.precision] if uses_deepspeed(run) or run.lora_rank else "float32"


def attention_implementation(run: TrainingRun) -> str:
    return "eager" if run.attention == "eager" else _WITHOUT_SDPA.get(run.model_type or "", "sdpa")


def _check(run: TrainingRun) -> None:
    refuse(
        (run.pp > 1, "the Trainer has no pipeline parallelism"),
        (run.cp > 1 or run.ep > 1, "TrainingArguments cannot turn on cp or ep"),
        (run.tp > 1 and not uses_deepspeed(run), "TrainingArguments turn on tp only in DeepSpeed"),
        (run.recompute == "selective", "the Trainer recomputes whole layers or nothing"),
        (run.precision == "fp8", "TrainingArguments have no fp8"),
        (
            run.on_cpu and (uses_deepspeed(run) or uses_fsdp(run)),
            "on CPU the Trainer runs plain DDP, whatever DeepSpeed or FSDP config it is given",
        ),
    )
    if uses_deepspeed(run):
        deepspeed.check(run)
    else:
        check_fsdp(run)


def check_fsdp(run: TrainingRun) -> None:
    refuse(
        (run.zero == 1, "FSDP has no ZeRO-1: it shards the gradients too"),
        (run.offload == "optimizer", "FSDP offloads the weights with the optimizer, or nothing"),
        (run.offload != "none" and run.zero == 0, "offload needs FSDP (zero 2 or 3)"),
    )


def _optimizer(run: TrainingRun) -> str:
    if run.optimizer == "adamw-8bit":
        # bitsandbytes cannot update FSDP2's DTensors; torchao can.
        return "adamw_torch_8bit" if uses_fsdp(run) else "adamw_bnb_8bit"
    return "adamw_torch_fused" if run.optimizer == "adamw" else run.optimizer


def _deepspeed(run: TrainingRun) -> dict[str, Any]:
    settings = deepspeed.engine_settings(run)
    settings |= dict.fromkeys(
        [key for key, v in settings.items() if not isinstance(v, dict)], "auto"
    )
    settings |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    if deepspeed.compiles_cpu_adam(run):
        params = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        settings["optimizer"] = {"type": "AdamW", "params": params}
    if run.tp > 1:
        settings["tensor_parallel"] = {"autotp_size": run.tp}
    return settings


def _fsdp(run: TrainingRun) -> dict[str, Any]:
    return {
        "version": 2,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "reshard_after_forward": run.zero == 3,
        "cpu_offload": run.offload != "none",
        "activation_checkpointing": run.recompute == "full",
        # Only the first rank reads the weights. Quantised ones cannot be sent on to the others.
        "cpu_ram_efficient_loading": run.weight_bits == 16,
        "state_dict_type": "SHARDED_STATE_DICT",
    }


def _notes(run: TrainingRun) -> tuple[str, ...]:
    return present(
        [
            f"The flags are for HfArgumentParser; {FILE} holds the same TrainingArguments. Make "
            f'them first, then load the model with dtype="{weight_dtype(run)}" and '
            f'attn_implementation="{attention_implementation(run)}".',
            f"Keep sequences to {run.seq_len} tokens.",
            _optimizer(run) == "adamw_torch_8bit" and "adamw_torch_8bit needs torchao.",
            _optimizer(run) == "adamw_bnb_8bit" and "adamw_bnb_8bit needs bitsandbytes.",
        ]
    )
