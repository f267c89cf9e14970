"""The flags of TRL's own scripts for SFT, DPO and GRPO. Checked against TRL 1.21.0."""

from pathlib import PurePath
from typing import Any

from autotune.frameworks import transformers_model
from autotune.frameworks.export import (
    Export,
    launch_notes,
    present,
    refuse,
    thread_variables,
    torchrun,
)
from autotune.frameworks.software import software_of
from autotune.frameworks.targets import DATA_SETTINGS, SHARED_SETTINGS, TASK_SETTINGS, Target
from autotune.frameworks.transformers import export as transformers
from autotune.frameworks.transformers_model import lora_settings, quantization_settings
from autotune.specs.inputs.shell import Variable
from autotune.specs.settings.training import Job, Layout

_RENAMED = {"bnb_4bit_use_double_quant": "use_bnb_nested_quant"}


def _write(job: Job, layout: Layout) -> Export:
    content = transformers.training_arguments(job, layout) | transformers.distribution(job, layout)
    model, script = _checkpoint(job), "sft" if job.task == "lm" else job.task
    line = ["--model_name_or_path", model or Variable("$MODEL")]
    line += ["--dataset_name", Variable("$DATASET")]
    line += ["--reward_funcs", Variable("$REWARD")] if job.task == "grpo" else []
    line += transformers.argument_flags(_model(job, layout) | _sft_data(job) | content)
    notes = [
        "Set DATASET to your data set's name or folder" + ("." if model else ", and MODEL too."),
        job.task == "grpo" and "Set REWARD to your reward function, as in rewards.accuracy.",
        *transformers_model.task_notes(job),
        software_of(job, layout).fused_loss == "none"
        and "TRL never holds the logits whole, so it needs less memory than was planned.",
        *transformers_model.checkpoint_warnings(job),
    ]
    return Export(
        content=content,
        files=transformers.argument_files(content),
        argv=[*torchrun(job), "-m", f"trl.scripts.{script}", *line],
        env=thread_variables(layout),
        notes=(*launch_notes(job, None), *present(notes), *transformers.package_notes(job, layout)),
    )


def _checkpoint(job: Job) -> str | None:
    """A config under any name but config.json does not make its folder a checkpoint."""
    file = PurePath(job.model.name or "")
    return None if file.suffix == ".json" and file.name != "config.json" else job.model.hub_name


def _sft_data(job: Job) -> dict[str, Any]:
    if job.task != "lm":
        return {}
    fields = {"packing": job.packing, "padding_free": job.padding_free}
    fields = {key: on for key, on in fields.items() if on}
    return {"max_length": job.seq_len, "pad_to_multiple_of": job.pad_to_multiple_of, **fields}


def _model(job: Job, layout: Layout) -> dict[str, Any]:
    """Returns the fields of its ModelConfig. Without a `dtype` it would load float32."""
    fields: dict[str, Any] = {
        "dtype": transformers_model.weight_dtype(job, layout),
        "attn_implementation": transformers_model.attention_implementation(job, layout),
    }
    if job.lora_rank:
        lora = lora_settings(job)
        fields |= {"use_peft": True, "lora_alpha": lora["lora_alpha"], "lora_dropout": 0}
        named = ("r", "target_modules", "target_parameters")
        fields |= {f"lora_{key}": lora[key] for key in named if lora.get(key)}
    if job.weight_bits < 16:
        fields |= {_RENAMED.get(key, key): v for key, v in quantization_settings(job).items()}
        fields.pop("bnb_4bit_compute_dtype", None)  # it follows `dtype`
    return fields


def _checked(job: Job, layout: Layout) -> Layout:
    refuse(
        (layout.fused_loss == "cross_entropy", "TRL's own chunked loss replaces cross_entropy"),
        (job.task == "dpo" and job.reference == "none", "TRL's DPO always has a reference"),
        (job.reference == "copy" and job.lora_rank, "TRL's script loads no reference beside LoRA"),
        (job.architecture.blocks[0].encodes, "TRL trains causal decoders only"),
        (
            job.lora_rank and job.architecture.tower_parameters,
            "TRL's script has no flag that keeps adapters off the vision tower",
        ),
    )
    return transformers.on_the_trainer(job, layout)


def _suits(job: Job, layout: Layout) -> bool:
    """Whether the plan needs something that TRL has and the Trainer lacks."""
    joins = job.joins_samples and transformers_model.is_used(job, layout)
    return joins or job.task != "lm" or layout.fused_loss == "chunked"


TARGET = Target(
    name="trl",
    title="TRL",
    check=_checked,
    write=_write,
    settings=(*SHARED_SETTINGS, *DATA_SETTINGS, *TASK_SETTINGS),
    suits=_suits,
)
