"""`TrainingArguments` for the Trainer, with the DeepSpeed or FSDP config that goes with them.

Checked against transformers 5.27.1. The Trainer rejects a DeepSpeed value that differs from its own
argument, so each one that it also knows is "auto".
"""

import json
import re
from dataclasses import replace
from typing import Any

from autotune.frameworks import unported
from autotune.frameworks.adapters import adapter_files, architecture
from autotune.frameworks.base import Target
from autotune.frameworks.deepspeed import export as deepspeed
from autotune.frameworks.export import Export, flags, json_text, present, refuse
from autotune.frameworks.logs import Reader, Step, count_after, number_after
from autotune.frameworks.model_notes import adapter_notes, loading_arguments
from autotune.frameworks.software import software_of
from autotune.frameworks.support import enforce, shard_groups
from autotune.frameworks.torch import export as torch
from autotune.frameworks.torchrun import (
    SCRIPT,
    flags_after,
    launch_notes,
    thread_variables,
    torchrun,
)
from autotune.specs.settings.training import Job, Layout
from autotune.trials.command import Line

FILE = "training_args.json"
NESTED_FILES = {"deepspeed": "deepspeed_trainer.json", "fsdp_config": "fsdp_config.json"}
_OPTIMIZERS = {"adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor"}


def export(job: Job, layout: Layout) -> Export:
    layout = _checked(job, layout)
    content = training_arguments(job, layout) | _distribution(job, layout)
    nested = {key: name for key, name in NESTED_FILES.items() if key in content}
    files = {FILE: json_text(content)} | {name: json_text(content[k]) for k, name in nested.items()}
    # --fsdp takes no value, and a false setting must be spelt out.
    options = {
        k: json.dumps(v) if v is False or isinstance(v, dict) else v for k, v in content.items()
    }
    # HfArgumentParser cannot read this argument from a flag.
    in_file = "liger_kernel_config" in content
    return Export(
        content=content,
        files=files | adapter_files(job),
        argv=[*torchrun(job), SCRIPT, *([FILE] if in_file else flags(options | nested))],
        env=thread_variables(layout),
        notes=(*launch_notes(job), *_notes(job, layout, in_file), *adapter_notes(job, layout)),
    )


def training_arguments(job: Job, layout: Layout) -> dict[str, Any]:
    """All but those that set up DDP, FSDP or DeepSpeed, which accelerate's YAML can do instead."""
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "optim": _optimizer(job, layout),
    }
    if precision := mixed_precision(job, layout):
        arguments["bf16" if precision == "fp8" else precision] = True
    if job.on_cpu:
        arguments["use_cpu"] = True
    if layout.recompute == "full" and not fsdp_recomputes(job, layout):
        arguments["gradient_checkpointing"] = True
        if partly := unported.checkpointing(job, layout):
            arguments["gradient_checkpointing_kwargs"] = partly
    if liger := unported.liger_kernels(job, layout):
        arguments["use_liger_kernel"] = True
        # Liger's default loss is the linear one, for every architecture but Granite.
        if liger["cross_entropy"] or architecture(job) == "granite":
            arguments["liger_kernel_config"] = liger
    if software_of(job, layout).compile:
        arguments["torch_compile"] = True
    if uses_fsdp(layout):
        # Otherwise each rank keeps whole gradients until the last micro-batch.
        syncing = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        arguments["accelerator_config"] = syncing
    return arguments


def _distribution(job: Job, layout: Layout) -> dict[str, Any]:
    if uses_deepspeed(layout):
        return {"deepspeed": _deepspeed(job, layout)}
    if uses_fsdp(layout):
        return {"fsdp": True, "fsdp_config": _fsdp(job, layout)}
    return {"ddp_find_unused_parameters": False} if job.cluster.gpus > 1 else {}


def mixed_precision(job: Job, layout: Layout) -> str | None:
    """With it, accelerate's FSDP would keep fp32 copies of the weights that adamw-bf16 trains."""
    pure = job.optimizer == "adamw-bf16" and job.precision == "bf16" and uses_fsdp(layout)
    return None if pure or job.precision == "fp32" else job.precision


def fsdp_recomputes(job: Job, layout: Layout) -> bool:
    """FSDP's own checkpointing covers every layer, and offloads nothing."""
    whole = layout.recompute == "full" and not unported.checkpointing(job, layout)
    return whole and uses_fsdp(layout)


def uses_deepspeed(layout: Layout) -> bool:
    """A layout of a third framework goes to FSDP, unless only DeepSpeed has its sharding."""
    beyond_fsdp = layout.zero == 1 or layout.offload == "optimizer" or layout.tp > 1
    return "deepspeed" in layout.framework or (layout.framework != "torch" and beyond_fsdp)


def uses_fsdp(layout: Layout) -> bool:
    return not uses_deepspeed(layout) and layout.zero > 0


def on_its_engine(job: Job, layout: Layout) -> Layout:
    """Returns the layout as DeepSpeed or torch runs it for accelerate, or raises a Refusal."""
    if uses_deepspeed(layout):
        return deepspeed.checked(job, layout)
    torch.check_fsdp(layout)
    own = enforce(job, layout, "torch", torch.states_refusal)
    if unported.holds(job, own):
        enforce(job, own, "torch", unported.grid_refusal, unported.states_refusal)
    return own


def _checked(job: Job, layout: Layout) -> Layout:
    refuse(
        (layout.implementation == "native", "the Trainer runs transformers' own model code"),
        (layout.pp > 1, "the Trainer has no pipeline parallelism"),
        (layout.ep > 1, "TrainingArguments cannot turn on ep"),
        (
            layout.cp > 1 or shard_groups(layout) > 1,
            "the Trainer takes cp and dp_shard only from accelerate's YAML",
        ),
        (
            layout.tp > 1 and not uses_deepspeed(layout),
            "TrainingArguments turn on tp only in DeepSpeed",
        ),
        (
            job.optimizer == "muon" and not uses_deepspeed(layout),
            "the Trainer has Muon only through DeepSpeed",
        ),
        (layout.recompute == "selective", "the Trainer recomputes whole layers or nothing"),
        (job.precision in ("fp8", "fp4"), f"TrainingArguments have no {job.precision}"),
        (
            job.on_cpu and (uses_deepspeed(layout) or uses_fsdp(layout)),
            "on CPU the Trainer runs plain DDP, whatever DeepSpeed or FSDP config it is given",
        ),
    )
    return on_its_engine(job, replace(layout, implementation="transformers"))


def _optimizer(job: Job, layout: Layout) -> str:
    if job.optimizer == "adamw-8bit" and uses_fsdp(layout):
        return "adamw_torch_8bit"  # bitsandbytes cannot update FSDP2's DTensors; torchao can
    return _OPTIMIZERS.get(job.optimizer, "adamw_torch_fused")


def _deepspeed(job: Job, layout: Layout) -> dict[str, Any]:
    settings = deepspeed.engine_settings(job, layout)
    known = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    settings |= dict.fromkeys((*known, "gradient_clipping"), "auto")
    settings |= {key: settings[key] | {"enabled": "auto"} for key in ("bf16", "fp16")}
    params: dict[str, Any] = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    if job.optimizer == "muon":
        settings["optimizer"] = {"type": "Muon", "params": params | {"torch_adam": True}}
    elif deepspeed.compiles_cpu_adam(job, layout):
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
        "activation_checkpointing": fsdp_recomputes(job, layout),
        # Only the first rank reads the weights. Quantised ones cannot be sent on to the others.
        "cpu_ram_efficient_loading": job.weight_bits >= 16,
        "state_dict_type": "SHARDED_STATE_DICT",
    }


def _notes(job: Job, layout: Layout, in_file: bool) -> tuple[str, ...]:
    source = (
        f"Read {FILE} with HfArgumentParser.parse_json_file: no flag takes liger_kernel_config."
        if in_file
        else f"The flags are for HfArgumentParser; {FILE} holds the same TrainingArguments."
    )
    return (
        f"{source} Make them first, then load the model with {loading_arguments(job, layout)}.",
        f"Keep sequences to {job.seq_len} tokens.",
        *package_notes(job, layout),
    )


def package_notes(job: Job, layout: Layout) -> tuple[str, ...]:
    attention = unported.attention_implementation(job, layout)
    return present(
        [
            _optimizer(job, layout) == "adamw_torch_8bit" and "adamw_torch_8bit needs torchao.",
            _optimizer(job, layout) == "adamw_bnb_8bit" and "adamw_bnb_8bit needs bitsandbytes.",
            unported.liger_kernels(job, layout) is not None
            and "The fused loss needs the package liger-kernel.",
            "flash" in attention and f"{attention} needs FlashAttention {attention[-1]} installed.",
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


def suits(job: Job, layout: Layout) -> bool:
    """Whether the user named a model or an implementation of transformers."""
    named = layout.implementation
    return named == "transformers" if named else bool(job.model.model_type)


TARGET = Target(
    export=export,
    suits=suits,
    file_placeholder="training_args_file",
    flags_placeholder="training_args",
    flags=lambda export: flags_after(SCRIPT, export),
    carries=("zero", "offload", "micro_batch", "recompute"),
    reader=Log,
)
