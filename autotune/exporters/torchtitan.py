"""torchtitan's settings, and a recipe that holds them. Checked against torchtitan 0.4.0."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from autotune.exporters.adapters import DTYPES
from autotune.exporters.base import HERE, Export, present, refuse
from autotune.exporters.hyperparameters import UNPORTED
from autotune.exporters.launch import launch_notes, thread_variables, torchrun
from autotune.exporters.native import pipeline_schedule
from autotune.exporters.run import TrainingRun
from autotune.exporters.transformers import check_fsdp
from autotune.inputs.files import package_data
from autotune.models.resolve import resolve_model
from autotune.models.shape import Shape

MODULE = "torchtitan_recipe"
REMAT = {
    "none": None,
    "selective": "DefaultActivationRematConfig",
    "full": "FullActivationRematConfig",
}
# The features of a model that the recipe sets, in the layers of each of torchtitan's packages.
_FEATURES = {
    "llama3": ("epsilon", "rotary_base", "llama3_scaling", "unrotated_layers", "window"),
    "qwen3": ("epsilon", "rotary_base", "qk_norm", "raw_scores", "aux_loss", "window"),
}
_LONGEST = {"llama3": 131_072, "qwen3": 40_960}  # tokens that build_model_config accepts


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    _check(run)
    content = {
        "parallelism": _parallelism(run),
        "training": _training(run),
        "activation_remat": REMAT[run.recompute],
    }
    launch = ["-m", "torchtitan.train", "--module", MODULE, "--config", "tuned"]
    return Export(
        content=content,
        files={f"{MODULE}.py": _recipe(run, content)},
        argv=[*torchrun(run), *launch],
        env=thread_variables(run) | {"PYTHONPATH": HERE},
        notes=(*launch_notes(run, None), *_notes(run)),
    )


def _check(run: TrainingRun) -> None:
    check_fsdp(run)
    shape = run.shape
    refuse(
        (run.on_cpu, "torchtitan does not run on CPU"),
        (run.tensor_grid, f"torchtitan has no {run.tp_mode} tensor parallelism"),
        (run.precision in ("fp16", "fp8"), f"torchtitan 0.4 has no {run.precision} recipe"),
        (run.lora_rank, "LoRA is not exported for torchtitan"),
        (run.optimizer != "adamw", f"torchtitan has no {run.optimizer}"),
        (shape.kv_heads % run.tp, f"{shape.kv_heads} KV heads do not split across tp {run.tp}"),
        (shape.is_moe and run.ep < run.tp, f"torchtitan needs ep to be at least tp, {run.tp}"),
        (run.ep > 1 and not run.zero, "torchtitan's expert parallelism needs FSDP (zero 2 or 3)"),
        (
            run.pp > 1 and shape.tied_embeddings and can_build(shape),
            "torchtitan's models cannot tie their embeddings across a pipeline",
        ),
    )
    if can_build(shape):
        _check_model(run)


def _check_model(run: TrainingRun) -> None:
    package, model = _package(run.shape), run.hyperparameters
    model.check_buildable("torchtitan", _FEATURES[package])
    refuse(
        (
            run.seq_len > _LONGEST[package],
            f"torchtitan's {package} takes at most {_LONGEST[package]} tokens",
        ),
        remedy=UNPORTED,
    )
    refuse((model.window and run.cp > 1, "the recipe has no sliding window under cp"))


def _parallelism(run: TrainingRun) -> dict[str, Any]:
    settings = {
        "data_parallel_replicate_degree": 1 if run.zero else run.dp,
        "data_parallel_shard_degree": run.dp if run.zero else 1,
        "fsdp_reshard_after_forward": "always" if run.zero == 3 else "never",
        "tensor_parallel_degree": run.tp,
        "enable_sequence_parallel": run.splits_sequence,
        "pipeline_parallel_degree": run.pp,
        "context_parallel_degree": run.cp,
        "expert_parallel_degree": run.ep,
    }
    if run.pp == 1:
        return settings
    parts = [[f"layers.{layer}" for layer in chunk] for chunk in run.chunk_layers]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    return settings | {
        "pipeline_parallel_schedule": pipeline_schedule(run),
        "num_pp_microbatches": run.accumulation,
        "pipeline_parallel_module_fqns_per_model_part": parts,
    }


def _training(run: TrainingRun) -> dict[str, Any]:
    return {
        "num_tokens_per_microbatch_per_dp_rank": run.micro_batch * run.seq_len,
        "num_tokens_per_train_step": run.global_batch * run.seq_len,
        "max_context_length": run.seq_len,
        "mixed_precision_param": DTYPES[run.precision],
        "enable_cpu_offload": run.offload != "none",
        # A captured graph cannot wait for the host, as these two must.
        "disable_cuda_graphs": run.offload != "none" or run.shape.is_moe,
    }


@cache
def _shipped_models() -> dict[Shape, dict[str, Any]]:
    models = package_data("exporters", "torchtitan_models.yaml")
    return {resolve_model({"model": model["preset"]}).shape: model for model in models}


def _shipped(shape: Shape) -> dict[str, Any] | None:
    return _shipped_models().get(replace(shape, sliding_window=0))


def _package(shape: Shape) -> str:
    shipped = _shipped(shape)
    return shipped["package"] if shipped else "llama3"


def can_build(shape: Shape) -> bool:
    """Whether torchtitan ships the model, or its Llama layers can be given the model's sizes."""
    extras = shape.is_moe or shape.qk_norm or shape.bias != "none" or shape.learned_positions
    return bool(_shipped(shape)) or (shape.gated and not extras and shape.q_width == shape.hidden)


def _uses_varlen(run: TrainingRun) -> bool:
    """Otherwise FlexAttention. varlen is FlashAttention, which would round fp32 down to bf16."""
    return run.cp == 1 and run.attention == "flash" and run.precision != "fp32"


def _recipe(run: TrainingRun, content: dict[str, Any]) -> str:
    from jinja2 import StrictUndefined, Template

    source = files(__package__).joinpath("torchtitan_recipe.py.jinja").read_text("utf-8")
    template = Template(
        source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    shipped = _shipped(run.shape)
    model = run.hyperparameters if can_build(run.shape) else None
    return template.render(
        **content,
        shape=run.shape,
        shipped=shipped,
        resized=not shipped and can_build(run.shape),
        model=model,
        unrotated=model and [layer for layer, rotated in enumerate(model.rotated) if not rotated],
        cp=run.cp,
        varlen=_uses_varlen(run),
        literal=lambda value: json.dumps(value) if isinstance(value, str | list) else repr(value),
    )


def _notes(run: TrainingRun) -> tuple[str, ...]:
    return present(
        [
            not can_build(run.shape)
            and f"torchtitan has no model of this kind: fill in build_model in {MODULE}.py.",
            "The recipe trains on C4 and reads its tokenizer from hf_assets_path. Set both, and "
            "your learning rate, in it.",
            run.pp > 1
            and run.shape.tied_embeddings
            and "torchtitan does not tie embeddings across a pipeline: your model must untie them.",
            run.attention == "eager"
            and "torchtitan has no eager attention: this is FlexAttention.",
            _uses_varlen(run)
            and "Its varlen attention needs FlashAttention 3 on Hopper (flash_attn_interface) and "
            "FlashAttention 4 on Blackwell (flash_attn.cute), which torchtitan does not install. "
            "Without it the recipe warns, and uses FlexAttention.",
        ]
    )
