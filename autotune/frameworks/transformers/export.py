"""`TrainingArguments` for the Trainer, with the DeepSpeed or FSDP config that goes with them.

Checked against transformers 5.27.1. The Trainer rejects a DeepSpeed value that differs from its own
argument, so each one that it also knows is "auto".
"""

import json
import re
from dataclasses import replace
from typing import Any

from autotune.frameworks import transformers_model
from autotune.frameworks.deepspeed import export as deepspeed
from autotune.frameworks.export import (
    SCRIPT,
    Export,
    flags,
    flags_after,
    json_text,
    launch_notes,
    present,
    refuse,
    thread_variables,
    torchrun,
)
from autotune.frameworks.hyperparameters import traits
from autotune.frameworks.logs import Reader, Step, count_after, number_after
from autotune.frameworks.profile import Rules
from autotune.frameworks.rules import enforce
from autotune.frameworks.software import recomputed_layers, shard_groups, software_of
from autotune.frameworks.targets import SCRIPT_SETTINGS, Target
from autotune.frameworks.transformers.reader import TOOL
from autotune.frameworks.transformers_model import (
    adapter_files,
    adapter_notes,
    architecture,
    loading_arguments,
    script_notes,
)
from autotune.specs.settings.training import Job, Layout
from autotune.trials.command import Line

FILE = "training_args.json"
NESTED_FILES = {"deepspeed": "deepspeed_trainer.json", "fsdp_config": "fsdp_config.json"}
_OPTIMIZERS = {"adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor"}
# TRL turns these on unless it is told otherwise, and the Trainer does not.
_OFF_IN_TRL = {"bf16": False, "gradient_checkpointing": False}


def _write(job: Job, layout: Layout) -> Export:
    content = training_arguments(job, layout) | distribution(job, layout)
    # HfArgumentParser cannot read this argument from a flag.
    in_file = "liger_kernel_config" in content
    return Export(
        content=content,
        files=argument_files(content) | adapter_files(job),
        argv=[*torchrun(job), SCRIPT, *([FILE] if in_file else argument_flags(content))],
        env=thread_variables(layout),
        notes=(*launch_notes(job), *_notes(job, layout, in_file), *adapter_notes(job, layout)),
    )


def argument_files(arguments: dict[str, Any]) -> dict[str, str]:
    nested = {name: arguments[key] for key, name in NESTED_FILES.items() if key in arguments}
    return {name: json_text(value) for name, value in ({FILE: arguments} | nested).items()}


def argument_flags(arguments: dict[str, Any]) -> list[str]:
    """Returns them for HfArgumentParser. Switches get a value, since TRL takes no bare --bf16."""
    spelt = {
        key: json.dumps(value) if isinstance(value, bool | dict) else value
        for key, value in arguments.items()
    }
    return flags(spelt | {key: name for key, name in NESTED_FILES.items() if key in arguments})


def training_arguments(job: Job, layout: Layout) -> dict[str, Any]:
    """All but those that set up DDP, FSDP or DeepSpeed, which accelerate's YAML can do instead."""
    arguments = TOOL.written(layout.settings(), "micro_batch", "accumulation")
    arguments["optim"] = _optimizer(job, layout)
    if precision := mixed_precision(job, layout):
        arguments["bf16" if precision == "fp8" else precision] = True
    if job.on_cpu:
        arguments["use_cpu"] = True
    if layout.recompute == "full" and not fsdp_recomputes(job, layout):
        arguments["gradient_checkpointing"] = True
        if partly := transformers_model.checkpointing(job, layout):
            arguments["gradient_checkpointing_kwargs"] = partly
    if liger := transformers_model.liger_kernels(job, layout):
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
    if job.group_by_length:
        arguments["train_sampling_strategy"] = "group_by_length"
    arguments |= {key: off for key, off in _OFF_IN_TRL.items() if key not in arguments}
    return arguments | transformers_model.task_arguments(job, layout)


def distribution(job: Job, layout: Layout) -> dict[str, Any]:
    if uses_deepspeed(layout):
        return {"deepspeed": _deepspeed(job, layout)}
    if uses_fsdp(layout):
        # Before transformers 5.10, only these words wrap the layers and turn on offload.
        words = "full_shard auto_wrap" if layout.zero == 3 else "shard_grad_op auto_wrap"
        words += "" if layout.offload == "none" else " offload"
        return {"fsdp": words, "fsdp_config": _fsdp(job, layout)}
    return {"ddp_find_unused_parameters": False} if job.cluster.gpus > 1 else {}


def mixed_precision(job: Job, layout: Layout) -> str | None:
    """With it, accelerate's FSDP would keep fp32 copies of the weights that adamw-bf16 trains."""
    pure = job.optimizer == "adamw-bf16" and job.precision == "bf16" and uses_fsdp(layout)
    return None if pure or job.precision == "fp32" else job.precision


def fsdp_recomputes(job: Job, layout: Layout) -> bool:
    """FSDP's own checkpointing covers every layer, and offloads nothing."""
    whole = layout.recompute == "full" and not transformers_model.checkpointing(job, layout)
    return whole and uses_fsdp(layout)


def uses_deepspeed(layout: Layout) -> bool:
    """A layout of a third framework goes to FSDP, unless only DeepSpeed has its sharding."""
    beyond_fsdp = layout.zero == 1 or layout.offload == "optimizer" or layout.tp > 1
    return "deepspeed" in layout.framework or (layout.framework != "torch" and beyond_fsdp)


def uses_fsdp(layout: Layout) -> bool:
    return not uses_deepspeed(layout) and layout.zero > 0


def on_its_engine(job: Job, layout: Layout) -> Layout:
    """Returns the layout as DeepSpeed or torch runs it for accelerate, or raises a Refusal."""
    return enforce(job, layout, "deepspeed" if uses_deepspeed(layout) else "torch")


def _checked(job: Job, layout: Layout) -> Layout:
    refuse((layout.fused_loss == "chunked" and job.task == "lm", "the chunked loss is TRL's own"))
    return on_the_trainer(job, layout)


def on_the_trainer(job: Job, layout: Layout) -> Layout:
    """Returns the layout as `TrainingArguments` alone can set it up, or raises a Refusal."""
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
    kind = (
        "TrainingArguments" if job.task == "lm" else f"arguments of TRL's {job.task.upper()}Config"
    )
    source = (
        f"Read {FILE} with HfArgumentParser.parse_json_file: no flag takes liger_kernel_config."
        if in_file
        else f"The flags are for HfArgumentParser; {FILE} holds the same {kind}."
    )
    return (
        f"{source} Make them first, then load the model with {loading_arguments(job, layout)}.",
        f"Keep sequences to {job.seq_len} tokens.",
        *script_notes(job, groups=True),
        *package_notes(job, layout),
    )


def package_notes(job: Job, layout: Layout) -> tuple[str, ...]:
    attention = transformers_model.attention_implementation(job, layout)
    return present(
        [
            _optimizer(job, layout) == "adamw_torch_8bit" and "adamw_torch_8bit needs torchao.",
            _optimizer(job, layout) == "adamw_bnb_8bit" and "adamw_bnb_8bit needs bitsandbytes.",
            transformers_model.liger_kernels(job, layout) is not None
            and "The fused loss needs the package liger-kernel.",
            *transformers_model.release_notes(job, layout),
            job.frozen
            and uses_fsdp(layout)
            and "Use accelerate 1.13 or later: older ones widen the frozen weights under FSDP.",
            "flash" in attention and f"{attention} needs FlashAttention {attention[-1]} installed.",
        ]
    )


def _grid_refusal(job: Job, layout: Layout) -> str | None:
    if layout.pp * layout.ep > 1 or layout.sequence_parallel:
        return "a transformers model must be ported for pp, ep or sequence parallelism"
    kind = architecture(job)
    if layout.fused_loss not in (None, "none", "chunked"):
        if kind not in transformers_model.architectures("liger"):
            return f"transformers' fused loss comes from Liger, which has none for {kind}"
        if job.on_cpu:
            return "transformers' fused loss comes from Liger, which needs a GPU"
        if layout.tp > 1:
            return "Liger's kernels read whole weights, which tp would split"
    if layout.attention_kernel and kind in transformers_model.architectures("eager_only"):
        return f"transformers runs {kind} with eager attention only"
    if layout.cuda_graphs not in (None, "none"):
        return "transformers does not train in CUDA graphs"
    if layout.routing == "balanced" and job.architecture.experts > 1:
        return "transformers cannot force its routers to be balanced"
    if job.optimizer == "adamw-bf16-moments":
        return "the Trainer has no AdamW with bf16 moments beside fp32 weights"
    if job.precision == "fp4":
        return "neither the Trainer nor accelerate trains in fp4"
    if job.precision == "fp8" and layout.fp8_recipe not in (None, "tensorwise"):
        return f"accelerate's fp8 is tensorwise, not {layout.fp8_recipe}"
    return _context_refusal(job, layout) if layout.cp > 1 else None


def _context_refusal(job: Job, layout: Layout) -> str | None:
    model, software = traits(job), software_of(job, layout)
    if model.recurrences:
        return "transformers cannot pass a recurrent layer's state between context ranks"
    if model.sparse:
        return "transformers' sparse indexer sees only its own rank's tokens under cp"
    if architecture(job) in transformers_model.architectures("own_attention"):
        return f"transformers' {architecture(job)} computes attention itself, so it has no cp"
    if layout.framework == "deepspeed":
        if model.latent:
            return "DeepSpeed's Ulysses needs values as wide as keys, which latent attention lacks"
        if 0 < model.window < job.seq_len and software.attention_kernel == "sdpa":
            return "Ulysses drops sdpa's mask, so a sliding window needs attention_kernel fa2"
    elif software.cp_mode != "ring":
        return "accelerate runs Ulysses on DeepSpeed only"
    elif model.window:
        return "accelerate's ring attention has no sliding window"
    elif software.attention_kernel != "sdpa":
        return "accelerate's ring attention needs attention_kernel sdpa"
    return None


def _states_refusal(job: Job, layout: Layout) -> str | None:
    if layout.recompute == "selective":
        return "transformers recomputes whole layers or nothing"
    if layout.activation_offload and layout.recompute != "full":
        return "transformers offloads only the inputs of recomputed layers"
    if count := recomputed_layers(job, layout):
        layers = job.architecture.layers
        given = -(-layers // transformers_model.checkpointing(job, layout)["every_n_layers"])
        if given != count:
            return f"transformers recomputes every nth of {layers} layers: {given}, not {count}"
    return None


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
    """Whether the job, or an implementation that the user named, calls for transformers."""
    named = layout.implementation
    return named == "transformers" if named else job.runs_transformers


# These hold wherever transformers' model code runs, in a loop of the user's own too.
RULES = Rules(grid=_grid_refusal, states=_states_refusal)
TARGET = Target(
    name="transformers",
    title="the transformers Trainer",
    check=_checked,
    write=_write,
    settings=SCRIPT_SETTINGS,
    suits=suits,
    file_placeholder="training_args_file",
    flags_placeholder="training_args",
    flags=lambda export: flags_after(SCRIPT, export),
    carries=(
        *("zero", "offload", "micro_batch", "recompute"),
        *("gpu_memory_utilization", "vllm_tp", "vllm_sleep"),
    ),
    reader=Log,
)
