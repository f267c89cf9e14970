"""The flags of TRL's own training script. Checked against TRL 1.21.0."""

from typing import Any

from autotune.frameworks import transformers_model
from autotune.frameworks.adapters import lora_settings, quantization_settings
from autotune.frameworks.export import Export, present, refuse
from autotune.frameworks.software import software_of
from autotune.frameworks.targets import Target
from autotune.frameworks.torchrun import launch_notes, thread_variables, torchrun
from autotune.frameworks.transformers import export as transformers
from autotune.specs.inputs.shell import Variable
from autotune.specs.settings.training import Job, Layout

# TRL turns these on unless it is told otherwise, and the Trainer does not.
_OFF = {"bf16": False, "gradient_checkpointing": False}
_RENAMED = {"bnb_4bit_use_double_quant": "use_bnb_nested_quant"}


def _write(job: Job, layout: Layout) -> Export:
    content = transformers.training_arguments(job, layout) | transformers.distribution(job, layout)
    content |= {key: off for key, off in _OFF.items() if key not in content}
    model = job.model.hub_name
    line = ["--model_name_or_path", model or Variable("$MODEL")]
    line += ["--dataset_name", Variable("$DATASET")]
    line += transformers.argument_flags(_model(job, layout) | {"max_length": job.seq_len} | content)
    notes = [
        "Set DATASET to your data set's name or folder" + ("." if model else ", and MODEL too."),
        software_of(job, layout).fused_loss == "none"
        and "TRL never holds the logits whole, so it needs less memory than was planned.",
        *transformers_model.checkpoint_warnings(job),
    ]
    return Export(
        content=content,
        files=transformers.argument_files(content),
        argv=[*torchrun(job), "-m", "trl.scripts.sft", *line],
        env=thread_variables(layout),
        notes=(*launch_notes(job, None), *present(notes), *transformers.package_notes(job, layout)),
    )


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
        (job.architecture.blocks[0].encodes, "TRL trains causal decoders only"),
        (
            job.lora_rank and job.architecture.tower_parameters,
            "TRL's script has no flag that keeps adapters off the vision tower",
        ),
    )
    return transformers.on_the_trainer(job, layout)


TARGET = Target(
    name="trl",
    title="TRL",
    check=_checked,
    write=_write,
    suits=lambda job, layout: layout.fused_loss == "chunked",
)
