"""DeepSpeed's JSON, with no "auto" in it. Checked against DeepSpeed 0.20.3."""

import re
from dataclasses import replace
from datetime import datetime
from typing import Any

from autotune.frameworks import transformers_model
from autotune.frameworks.deepspeed.reader import TOOL
from autotune.frameworks.export import (
    SCRIPT,
    Export,
    json_text,
    launch_notes,
    present,
    thread_variables,
    torchrun,
)
from autotune.frameworks.hyperparameters import LEARNING_RATE, MAX_GRAD_NORM, traits
from autotune.frameworks.logs import Reader, Step, count_after, larger, number_after
from autotune.frameworks.profile import Rules
from autotune.frameworks.rules import enforce
from autotune.frameworks.software import recomputed_layers, software_of
from autotune.frameworks.targets import SCRIPT_SETTINGS, Target
from autotune.frameworks.transformers_model import (
    adapter_files,
    model_notes,
    script_notes,
    task_arguments,
)
from autotune.specs.settings.training import Job, Layout
from autotune.trials.command import Line

FILE = "deepspeed.json"
BUCKET_ELEMENTS = 500_000_000  # DeepSpeed's defaults
PREFETCH_ELEMENTS = 50_000_000
BEYOND_AUTOTP = ("phi3", "olmo2")  # DeepSpeed 0.20.3 raises on their tp_plan
OWN_OPTIMIZERS = {
    "adamw-8bit": "bitsandbytes.optim.AdamW8bit",
    "adafactor": "transformers.Adafactor",
}


def _write(job: Job, layout: Layout) -> Export:
    arguments = ", ".join(f"{key}={value!r}" for key, value in task_arguments(job, layout).items())
    content = settings(job, layout)
    return Export(
        content=content,
        files={FILE: json_text(content)} | adapter_files(job),
        argv=[*torchrun(job), SCRIPT, "--deepspeed_config", FILE],
        env=thread_variables(layout),
        notes=(
            *launch_notes(job),
            *_notes(job, layout),
            *model_notes(job, layout),
            *script_notes(job),
            *present([arguments and f"Give TRL's trainer {arguments}."]),
        ),
    )


def checked(job: Job, layout: Layout) -> Layout:
    """Returns the layout as DeepSpeed runs it, or raises a Refusal."""
    if layout.pp > 1:  # the user's own PipelineModule
        layout = replace(layout, implementation="native")
    return enforce(job, layout, "deepspeed")


def uses_autotp(layout: Layout) -> bool:
    """In a pipeline, the model brings its own tensor-parallel layers."""
    return layout.tp > 1 and layout.pp == 1


def settings(job: Job, layout: Layout) -> dict[str, Any]:
    content = engine_settings(job, layout) | optimizer_settings(job, layout)
    if uses_autotp(layout):
        # DeepSpeed would check it against all the ranks, not the data-parallel ones.
        del content["train_batch_size"]
        content["tensor_parallel"] = {"autotp_size": layout.tp}
    if layout.pp > 1:
        content["pipeline"] = {"activation_checkpoint_interval": int(layout.recompute == "full")}
        content["pipeline"]["stages"] = layout.pp
        if layout.tp > 1:  # or each layer would have to return a tuple
            content["pipeline"] |= {"pipe_partitioned": False, "grad_partitioned": False}
    elif layout.recompute == "full":  # a record of the plan: the model's own code recomputes
        content["activation_checkpointing"] = {"partition_activations": False}
    # Without these two it never prints its throughput.
    return content | {"steps_per_print": 1, "log_level": "info"}


def engine_settings(job: Job, layout: Layout) -> dict[str, Any]:
    """All but the optimizer and the model's split."""
    content: dict[str, Any] = {
        "train_batch_size": job.global_batch,
        **TOOL.written(layout.settings(), "micro_batch", "accumulation"),
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16"},
        "zero_optimization": _zero(job, layout),
    }
    if job.optimizer == "adamw-bf16":
        content["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    wide = software_of(job, layout).grad_precision == "fp32"
    if wide and job.precision != "fp32" and layout.zero:
        content["data_types"] = {"grad_accum_dtype": "fp32"}
        content["communication_data_type"] = "fp32"
    if layout.cp > 1:
        content["sequence_parallel_size"] = layout.cp
    return content


def optimizer_settings(job: Job, layout: Layout) -> dict[str, Any]:
    if job.optimizer in OWN_OPTIMIZERS:
        return {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    params: dict[str, Any] = {"lr": LEARNING_RATE, "betas": [0.9, 0.999], "weight_decay": 0.0}
    if job.optimizer == "muon":
        return {"optimizer": {"type": "Muon", "params": params | {"torch_adam": True}}}
    if not compiles_cpu_adam(job, layout):
        # torch's fused kernel is built already. DeepSpeed's own needs nvcc and minutes.
        params |= {"torch_adam": True, "fused": True}
    return {"optimizer": {"type": "AdamW", "params": params}}


def compiles_cpu_adam(job: Job, layout: Layout) -> bool:
    return layout.offload != "none" and job.optimizer in ("adamw", "adamw-bf16") and not job.on_cpu


def _zero(job: Job, layout: Layout) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": layout.zero}
    if layout.zero == 0:
        return zero
    # Buckets are allocated whole, so none is made larger than the model.
    unknown = PREFETCH_ELEMENTS if job.on_cpu else BUCKET_ELEMENTS  # for a command with no model
    bucket = min(BUCKET_ELEMENTS, job.architecture.parameters or unknown)
    zero |= {"overlap_comm": software_of(job, layout).dp_overlap, "reduce_bucket_size": bucket}
    if layout.zero == 3 and job.optimizer == "muon":
        zero["reduce_scatter"] = False  # Muon needs each matrix's whole gradient
    if layout.zero == 3:
        zero["stage3_prefetch_bucket_size"] = min(PREFETCH_ELEMENTS, bucket)
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    else:
        zero["allgather_bucket_size"] = bucket
    host = {"device": "cpu", "pin_memory": not job.on_cpu}
    if layout.offload != "none":
        zero["offload_optimizer"] = dict(host)
    if layout.offload == "full":
        zero["offload_param"] = dict(host)
    return zero


def _notes(job: Job, layout: Layout) -> tuple[str, ...]:
    layers = ", ".join(map(str, layout.rank_layers(job.architecture.layers)))
    return present(
        [
            job.model.model_type
            and f"With the Trainer, export to {'accelerate' if layout.cp > 1 else 'transformers'} "
            "instead.",
            f"Pass {OWN_OPTIMIZERS[job.optimizer]} to deepspeed.initialize."
            if job.optimizer in OWN_OPTIMIZERS
            else f"Set your own learning rate in {FILE}.",
            layout.cp > 1
            and "Pass deepspeed.initialize the mpu that UlyssesSPAttentionHF."
            f"register_with_transformers returns for sequence_parallel_size={layout.cp}, and wrap "
            "the DataLoader in UlyssesSPDataLoaderAdapter.",
            layout.compile and "Call engine.compile().",
            layout.zero == 3
            and "Build the model under deepspeed.zero.Init, or each rank loads all of it.",
            uses_autotp(layout)
            and f"Give the {layout.tp} ranks of a tensor group the same data. AutoTP splits "
            "transformers models; for another, add a tensor_parallel.partition_config.",
            layout.pp > 1
            and f"The JSON cannot set the stages: build PipelineModule(num_stages={layout.pp}), "
            f"with {layers} layers on them.",
            layout.pp > 1
            and layout.tp > 1
            and f"Give it topology=PipeModelDataParallelTopology({layout.pp}, {layout.tp}, "
            f"{layout.dp}) and your own tensor-parallel layers.",
            compiles_cpu_adam(job, layout) and "The first launch compiles DeepSpeed's CPU Adam.",
        ]
    )


class Log(Reader):
    """Reads the lines of deepspeed/utils/timer.py and runtime/pipe/engine.py.

    DeepSpeed's own rate leaves out data loading, so the time between its lines is used.
    """

    hints = ("SamplesPerSec=", r"iter time \(s\)", "skipped=", "OVERFLOW!", "Overflow detected")
    _STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3})\]")
    _overflowed = False
    _skipped_steps = 0

    def read(self, line: Line) -> Step | None:
        skipped_steps = count_after(r"\bstep=\d+, skipped=", line) or 0
        if "OVERFLOW!" in line or "Overflow detected" in line:
            self._overflowed = True
        if skipped_steps > self._skipped_steps:
            self._overflowed, self._skipped_steps = True, skipped_steps
        self.tensor_memory_gib = larger(
            self.tensor_memory_gib, number_after("MaxMemAllocated=", line)
        )
        number = count_after(r"(?:global_step=|\bsteps: )", line)
        rate = number_after(r"(?:CurrSamplesPerSec=|samples/sec: )", line)
        if number is None or not rate:
            return None
        stamp = self._STAMP.search(line)
        at = datetime.fromisoformat(stamp[1].replace(",", ".")).timestamp() if stamp else line.at
        count, wall = self._since_last(number, at)
        if not count:
            return None
        skipped, self._overflowed = self._overflowed, False
        # The stamps have whole milliseconds, and the true time is never below DeepSpeed's own.
        seconds = max(wall or 0.0, self.global_batch / rate)
        return Step(number=number, seconds=seconds, count=count, skipped=skipped)


def _grid_refusal(job: Job, layout: Layout) -> str | None:
    if job.precision == "fp16" and job.on_cpu:
        return "DeepSpeed has no fp16 on CPU"
    if uses_autotp(layout) and job.model.model_type in BEYOND_AUTOTP:
        return f"DeepSpeed's AutoTP cannot split transformers' {job.model.model_type}"
    if layout.cp > 1 and not (
        transformers_model.is_used(job, layout) and layout.tp * layout.pp == 1
    ):
        return "DeepSpeed's context parallelism is for transformers models, without tp or pp"
    if job.weight_bits == 32 and job.lora_rank and job.precision != "fp32":
        return "DeepSpeed casts frozen weights to 16 bits"
    if layout.activation_offload and layout.pp > 1:
        return "activation_offload is not exported for DeepSpeed's pipeline"
    return None


def overlap_refusal(layout: Layout) -> str | None:
    if layout.dp_overlap and layout.zero < 2:
        return "DeepSpeed overlaps its reductions only from ZeRO-2 on"
    return None


def _states_refusal(job: Job, layout: Layout) -> str | None:
    if job.optimizer in ("adamw-bf16", "muon") and not layout.zero:
        return f"DeepSpeed runs {job.optimizer} only under ZeRO"
    if layout.grad_precision == "fp32" and job.precision != "fp32":
        if job.optimizer == "adamw-bf16":
            return "adamw-bf16 keeps nothing in fp32, so its gradients are bf16"
        if not layout.zero:
            return "DeepSpeed sums gradients in fp32 only under ZeRO"
    if layout.pp > 1 and recomputed_layers(job, layout):
        return "DeepSpeed's pipeline recomputes every layer or none"
    return overlap_refusal(layout)


def _unplanned(job: Job, layout: Layout) -> str | None:
    if layout.tp == 1:
        return None
    llama = job.shape.gated and not job.shape.is_moe and traits(job).splits_as_llama
    if transformers_model.is_used(job, layout) and not llama:
        return "DeepSpeed's AutoTP is planned for dense Llama-family models only"
    return "tp inside a DeepSpeed pipeline is Megatron-DeepSpeed" if layout.pp > 1 else None


RULES = Rules(grid=_grid_refusal, states=_states_refusal, planned=_unplanned)
TARGET = Target(
    name="deepspeed",
    title="your own loop on DeepSpeed",
    own_loop=True,
    check=checked,
    write=_write,
    settings=SCRIPT_SETTINGS,
    file_placeholder="deepspeed_config",
    carries=("zero", "offload", "micro_batch"),
    reader=Log,
)
