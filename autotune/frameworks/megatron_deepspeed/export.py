"""Flags for Megatron-DeepSpeed's pretrain_gpt.py, and the DeepSpeed JSON that they name."""

from typing import Any

from autotune.frameworks.deepspeed import export as deepspeed
from autotune.frameworks.export import Export, flags, flags_after, json_text, launch_notes, torchrun
from autotune.frameworks.hyperparameters import USUAL_BASE, hyperparameters
from autotune.frameworks.megatron import export as megatron
from autotune.frameworks.megatron.model import SHARED_FEATURES, shared_model_options, whole
from autotune.frameworks.profile import Rules
from autotune.frameworks.rules import enforce, fixed_gradients
from autotune.frameworks.targets import Target
from autotune.specs.settings.training import Job, Layout

FILE = "deepspeed_megatron.json"


def _write(job: Job, layout: Layout) -> Export:
    # Megatron makes the optimizer and the tensor groups, so the JSON names neither.
    settings = deepspeed.engine_settings(job, layout)
    words = flags(megatron.shared_options(job, layout) | _model(job) | _options(job, layout))
    notes = [
        "Run it in a checkout of Megatron-DeepSpeed, with your data, tokenizer and --lr flags.",
        "Megatron-DeepSpeed is unmaintained. It imports deepspeed.compression, which DeepSpeed "
        "0.20 no longer has, so install an older DeepSpeed.",
    ]
    return Export(
        content={"args": words, "deepspeed_config": settings},
        files={FILE: json_text(settings)},
        argv=[*torchrun(job), megatron.SCRIPT, *words],
        env=megatron.environment(layout),
        notes=(*launch_notes(job, None), *notes),
    )


def _checked(job: Job, layout: Layout) -> Layout:
    own = enforce(job, layout, "megatron-deepspeed")
    check_model(job)
    return own


def check_model(job: Job) -> None:
    hyperparameters(job).check_buildable("Megatron-DeepSpeed", SHARED_FEATURES)
    _model(job)


def _model(job: Job) -> dict[str, Any]:
    shape, model = job.shape, hyperparameters(job)
    options = shared_model_options(job) | {
        "num-key-value-heads": shape.kv_heads if shape.kv_heads != shape.heads else None,
        "normalization": "rmsnorm" if shape.gated else None,
        "layernorm-epsilon": model.epsilon,
    }
    if model.rotary:
        options |= {"use-rotary-position-embeddings": True, "no-position-embedding": True}
        if model.rotary.base != USUAL_BASE:
            options["rotary-position-embeddings-theta"] = whole("rotary base", model.rotary.base)
    return options


def _options(job: Job, layout: Layout) -> dict[str, Any]:
    return {
        "use-flash-attn-v2": job.attention == "flash",
        "recompute-granularity": "selective" if layout.recompute == "selective" else None,
        "checkpoint-activations": layout.recompute == "full",
        "deepspeed-activation-checkpointing": layout.recompute == "full",
        "cpu-optimizer": layout.offload != "none",
        "no-pipeline-parallel": layout.pp == 1,
        "zero-stage": layout.zero,
        "deepspeed": True,
        "deepspeed_config": FILE,
    }


def _grid_refusal(job: Job, layout: Layout) -> str | None:
    if job.shape.is_moe:
        return "Megatron-DeepSpeed's experts do not start on today's DeepSpeed"
    if job.attention == "flash" and job.precision == "fp32":
        return "Megatron-DeepSpeed's flash attention needs 16 bits"
    if layout.splits_sequence and layout.pp > 1:
        return "Megatron-DeepSpeed has no sequence parallelism in a pipeline"
    if layout.stage_layers:
        return f"{job.shape.layers} layers do not split evenly over {layout.pp} stages"
    return None


def _states_refusal(job: Job, layout: Layout) -> str | None:
    return deepspeed.overlap_refusal(layout) or fixed_gradients(job, layout)


RULES = Rules(grid=_grid_refusal, states=_states_refusal)
TARGET = Target(
    name="megatron-deepspeed",
    title="Megatron-DeepSpeed",
    check=_checked,
    write=_write,
    flags_placeholder="megatron_deepspeed_args",
    flags=lambda export: flags_after(megatron.SCRIPT, export),
)
