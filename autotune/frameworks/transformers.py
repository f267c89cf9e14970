"""`TrainingArguments` for the Trainer, with the DeepSpeed or FSDP config that goes with them.

Checked against transformers 5.27.1. The Trainer rejects a DeepSpeed value that differs from its own
argument, so each one that it also knows is "auto".
"""

import json
import re
from typing import Any

from autotune.frameworks import deepspeed
from autotune.frameworks.adapters import DTYPES, adapter_files, adapter_notes
from autotune.frameworks.base import Target
from autotune.frameworks.logs import Reader, Step, count_after, number_after
from autotune.frameworks.torchrun import (
    SCRIPT,
    flags_after,
    launch_notes,
    thread_variables,
    torchrun,
)
from autotune.launch.export import Export, flags, json_text, present, refuse
from autotune.settings.training import Job, Layout
from autotune.trials.command import Line

FILE = "training_args.json"
NESTED_FILES = {"deepspeed": "deepspeed_trainer.json", "fsdp_config": "fsdp_config.json"}
_WITHOUT_SDPA = {"bloom": "eager", "gemma2": "flash_attention_2"}


def export(job: Job, layout: Layout) -> Export:
    _check(job, layout)
    content = training_arguments(job, layout)
    nested = {key: name for key, name in NESTED_FILES.items() if key in content}
    files = {FILE: json_text(content)} | {name: json_text(content[k]) for k, name in nested.items()}
    # --fsdp takes no value, and a false setting must be spelt out.
    options = {
        k: json.dumps(v) if v is False or isinstance(v, dict) else v for k, v in content.items()
    }
    return Export(
        content=content,
        files=files | adapter_files(job),
        argv=[*torchrun(job), SCRIPT, *flags(options | nested)],
        env=thread_variables(layout),
        notes=(*launch_notes(job), *_notes(job, layout), *adapter_notes(job)),
    )


def training_arguments(job: Job, layout: Layout) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "optim": _optimizer(job, layout),
    }
    if job.precision != "fp32":
        arguments[job.precision] = True
    if job.on_cpu:
        arguments["use_cpu"] = True
    if layout.recompute == "full" and not uses_fsdp(layout):
        arguments["gradient_checkpointing"] = True
    if uses_deepspeed(layout):
        arguments["deepspeed"] = _deepspeed(job, layout)
    elif uses_fsdp(layout):
        arguments |= {"fsdp": True, "fsdp_config": _fsdp(job, layout)}
        # Otherwise each rank keeps whole gradients until the last micro-batch.
        syncing = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        arguments["accelerator_config"] = syncing
    elif job.cluster.gpus > 1:
        arguments["ddp_find_unused_parameters"] = False
    return arguments


def uses_deepspeed(layout: Layout) -> bool:
    """A layout of a third framework goes to FSDP, unless only DeepSpeed has its sharding."""
    beyond_fsdp = layout.zero == 1 or layout.offload == "optimizer" or layout.tp > 1
    return "deepspeed" in layout.framework or (layout.framework != "torch" and beyond_fsdp)


def uses_fsdp(layout: Layout) -> bool:
    return not uses_deepspeed(layout) and layout.zero > 0


def weight_dtype(job: Job, layout: Layout) -> str:
    """To load the model in. DeepSpeed keeps its own fp32 copy, and frozen weights need none."""
    return DTYPES[job.precision] if uses_deepspeed(layout) or job.lora_rank else "float32"


def attention_implementation(job: Job) -> str:
    return (
        "eager"
        if job.attention == "eager"
        else _WITHOUT_SDPA.get(job.model.model_type or "", "sdpa")
    )


def _check(job: Job, layout: Layout) -> None:
    refuse(
        (layout.pp > 1, "the Trainer has no pipeline parallelism"),
        (layout.cp > 1 or layout.ep > 1, "TrainingArguments cannot turn on cp or ep"),
        (
            layout.tp > 1 and not uses_deepspeed(layout),
            "TrainingArguments turn on tp only in DeepSpeed",
        ),
        (layout.recompute == "selective", "the Trainer recomputes whole layers or nothing"),
        (job.precision == "fp8", "TrainingArguments have no fp8"),
        (
            job.on_cpu and (uses_deepspeed(layout) or uses_fsdp(layout)),
            "on CPU the Trainer runs plain DDP, whatever DeepSpeed or FSDP config it is given",
        ),
    )
    if uses_deepspeed(layout):
        deepspeed.check(job, layout)
    else:
        check_fsdp(layout)


def check_fsdp(layout: Layout) -> None:
    refuse(
        (layout.zero == 1, "FSDP has no ZeRO-1: it shards the gradients too"),
        (layout.offload == "optimizer", "FSDP offloads the weights with the optimizer, or nothing"),
        (layout.offload != "none" and layout.zero == 0, "offload needs FSDP (zero 2 or 3)"),
    )


def _optimizer(job: Job, layout: Layout) -> str:
    if job.optimizer == "adamw-8bit":
        # bitsandbytes cannot update FSDP2's DTensors; torchao can.
        return "adamw_torch_8bit" if uses_fsdp(layout) else "adamw_bnb_8bit"
    return "adamw_torch_fused" if job.optimizer == "adamw" else job.optimizer


def _deepspeed(job: Job, layout: Layout) -> dict[str, Any]:
    settings = deepspeed.engine_settings(job, layout)
    settings |= dict.fromkeys(
        [key for key, v in settings.items() if not isinstance(v, dict)], "auto"
    )
    settings |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    if deepspeed.compiles_cpu_adam(job, layout):
        params = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        settings["optimizer"] = {"type": "AdamW", "params": params}
    if layout.tp > 1:
        settings["tensor_parallel"] = {"autotp_size": layout.tp}
    return settings


def _fsdp(job: Job, layout: Layout) -> dict[str, Any]:
    return {
        "version": 2,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "reshard_after_forward": layout.zero == 3,
        "cpu_offload": layout.offload != "none",
        "activation_checkpointing": layout.recompute == "full",
        # Only the first rank reads the weights. Quantised ones cannot be sent on to the others.
        "cpu_ram_efficient_loading": job.weight_bits == 16,
        "state_dict_type": "SHARDED_STATE_DICT",
    }


def _notes(job: Job, layout: Layout) -> tuple[str, ...]:
    return present(
        [
            f"The flags are for HfArgumentParser; {FILE} holds the same TrainingArguments. Make "
            f'them first, then load the model with dtype="{weight_dtype(job, layout)}" and '
            f'attn_implementation="{attention_implementation(job)}".',
            f"Keep sequences to {job.seq_len} tokens.",
            _optimizer(job, layout) == "adamw_torch_8bit" and "adamw_torch_8bit needs torchao.",
            _optimizer(job, layout) == "adamw_bnb_8bit" and "adamw_bnb_8bit needs bitsandbytes.",
        ]
    )


class Log(Reader):
    """The Trainer prints no step time, so its progress bar is timed as it moves."""

    hints = (r"%\|", "'loss': ", "train_runtime", "Running training", "Total train batch size")
    # The Trainer's bar has no title, unlike those for loading weights and mapping data.
    _BAR = re.compile(r"^(?:\[\w+\]:)? *\d+%\|.*\| *(\d+)/(\d+) \[")
    _total: str | None = None

    def __init__(self, global_batch: int, seq_len: int, gpus: int) -> None:
        super().__init__(global_batch, seq_len, gpus)
        self.recognised = False  # anyone's bar looks the same, and may count micro-batches

    def read(self, line: Line) -> Step | None:
        if re.search(r"\{'loss': .*'epoch': |train_runtime|\* Running training \*", line):
            self.recognised = True
        self.global_batch = count_after(r"Total train batch size .*= ", line) or self.global_batch
        if rate := number_after(r"train_samples_per_second['\"]?\s*[:=] *['\"]?", line):
            self.whole_run_seconds = self.global_batch / rate
        bar = self._BAR.match(line)
        if bar is None or (self._total not in (None, bar[2]) and not self._may_be_next(bar)):
            return None  # such as an evaluation's bar
        self._total = bar[2]
        count, seconds = self._since_last(int(bar[1]), line.at)
        if not count or seconds is None:
            return None
        return Step(number=int(bar[1]), seconds=seconds, count=count)

    def _may_be_next(self, bar: re.Match[str]) -> bool:
        """Whether the bar that has been followed so far was some earlier phase's."""
        return not self.recognised and bar[1] == "0"


TARGET = Target(
    export=export,
    suits=lambda job: bool(job.model.model_type),
    file_placeholder="training_args_file",
    flags_placeholder="training_args",
    flags=lambda export: flags_after(SCRIPT, export),
    carries=("zero", "offload", "micro_batch", "recompute"),
    reader=Log,
)
