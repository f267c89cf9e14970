"""torchtitan's settings, and a recipe that holds them. Checked against torchtitan 0.4.0."""

import json
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from autotune.frameworks import transformers
from autotune.frameworks.adapters import DTYPES
from autotune.frameworks.base import Target
from autotune.frameworks.hyperparameters import UNPORTED, hyperparameters
from autotune.frameworks.logs import Reader, Step, count_after, larger, number_after
from autotune.frameworks.torch import check_fsdp, pipeline_schedule
from autotune.frameworks.torchrun import launch_notes, thread_variables, torchrun
from autotune.inputs.files import package_data
from autotune.launch.export import HERE, Export, present, refuse
from autotune.models.resolve import resolve_model
from autotune.models.shape import Shape
from autotune.settings.training import Job, Layout
from autotune.trials.command import Line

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


def export(job: Job, layout: Layout) -> Export:
    _check(job, layout)
    content = {
        "parallelism": _parallelism(job, layout),
        "training": _training(job, layout),
        "activation_remat": REMAT[layout.recompute],
    }
    launch = ["-m", "torchtitan.train", "--module", MODULE, "--config", "tuned"]
    return Export(
        content=content,
        files={f"{MODULE}.py": _recipe(job, layout, content)},
        argv=[*torchrun(job), *launch],
        env=thread_variables(layout) | {"PYTHONPATH": HERE},
        notes=(*launch_notes(job, None), *_notes(job, layout)),
    )


def _check(job: Job, layout: Layout) -> None:
    check_fsdp(layout)
    shape = job.shape
    refuse(
        (job.on_cpu, "torchtitan does not run on CPU"),
        (layout.tensor_grid, f"torchtitan has no {layout.tp_mode} tensor parallelism"),
        (job.precision in ("fp16", "fp8"), f"torchtitan 0.4 has no {job.precision} recipe"),
        (job.lora_rank, "LoRA is not exported for torchtitan"),
        (job.optimizer != "adamw", f"torchtitan has no {job.optimizer}"),
        (
            shape.kv_heads % layout.tp,
            f"{shape.kv_heads} KV heads do not split across tp {layout.tp}",
        ),
        (
            shape.is_moe and layout.ep < layout.tp,
            f"torchtitan needs ep to be at least tp, {layout.tp}",
        ),
        (
            layout.ep > 1 and not layout.zero,
            "torchtitan's expert parallelism needs FSDP (zero 2 or 3)",
        ),
        (
            layout.pp > 1 and shape.tied_embeddings and can_build(shape),
            "torchtitan's models cannot tie their embeddings across a pipeline",
        ),
    )
    if can_build(shape):
        _check_model(job, layout)


def _check_model(job: Job, layout: Layout) -> None:
    package, model = _package(job.shape), hyperparameters(job)
    model.check_buildable("torchtitan", _FEATURES[package])
    refuse(
        (
            job.seq_len > _LONGEST[package],
            f"torchtitan's {package} takes at most {_LONGEST[package]} tokens",
        ),
        remedy=UNPORTED,
    )
    refuse((model.window and layout.cp > 1, "the recipe has no sliding window under cp"))


def _parallelism(job: Job, layout: Layout) -> dict[str, Any]:
    settings = {
        "data_parallel_replicate_degree": 1 if layout.zero else layout.dp,
        "data_parallel_shard_degree": layout.dp if layout.zero else 1,
        "fsdp_reshard_after_forward": "always" if layout.zero == 3 else "never",
        "tensor_parallel_degree": layout.tp,
        "enable_sequence_parallel": layout.splits_sequence,
        "pipeline_parallel_degree": layout.pp,
        "context_parallel_degree": layout.cp,
        "expert_parallel_degree": layout.ep,
    }
    if layout.pp == 1:
        return settings
    parts = [
        [f"layers.{layer}" for layer in chunk] for chunk in layout.chunk_layers(job.shape.layers)
    ]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    return settings | {
        "pipeline_parallel_schedule": pipeline_schedule(layout),
        "num_pp_microbatches": layout.accumulation,
        "pipeline_parallel_module_fqns_per_model_part": parts,
    }


def _training(job: Job, layout: Layout) -> dict[str, Any]:
    return {
        "num_tokens_per_microbatch_per_dp_rank": layout.micro_batch * job.seq_len,
        "num_tokens_per_train_step": job.global_batch * job.seq_len,
        "max_context_length": job.seq_len,
        "mixed_precision_param": DTYPES[job.precision],
        "enable_cpu_offload": layout.offload != "none",
        # A captured graph cannot wait for the host, as these two must.
        "disable_cuda_graphs": layout.offload != "none" or job.shape.is_moe,
    }


@cache
def _shipped_models() -> dict[Shape, dict[str, Any]]:
    models = package_data("frameworks", "torchtitan_models.yaml")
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


def _uses_varlen(job: Job, layout: Layout) -> bool:
    """Otherwise FlexAttention. varlen is FlashAttention, which would round fp32 down to bf16."""
    return layout.cp == 1 and job.attention == "flash" and job.precision != "fp32"


def _recipe(job: Job, layout: Layout, content: dict[str, Any]) -> str:
    from jinja2 import StrictUndefined, Template

    source = files(__package__).joinpath("torchtitan_recipe.py.jinja").read_text("utf-8")
    template = Template(
        source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    shipped = _shipped(job.shape)
    model = hyperparameters(job) if can_build(job.shape) else None
    return template.render(
        **content,
        shape=job.shape,
        shipped=shipped,
        resized=not shipped and can_build(job.shape),
        model=model,
        unrotated=model and [layer for layer, rotated in enumerate(model.rotated) if not rotated],
        cp=layout.cp,
        varlen=_uses_varlen(job, layout),
        literal=lambda value: json.dumps(value) if isinstance(value, str | list) else repr(value),
    )


def _notes(job: Job, layout: Layout) -> tuple[str, ...]:
    return present(
        [
            not can_build(job.shape)
            and f"torchtitan has no model of this kind: fill in build_model in {MODULE}.py.",
            "The recipe trains on C4 and reads its tokenizer from hf_assets_path. Set both, and "
            "your learning rate, in it.",
            layout.pp > 1
            and job.shape.tied_embeddings
            and "torchtitan does not tie embeddings across a pipeline: your model must untie them.",
            job.attention == "eager"
            and "torchtitan has no eager attention: this is FlexAttention.",
            _uses_varlen(job, layout)
            and "Its varlen attention needs FlashAttention 3 on Hopper (flash_attn_interface) and "
            "FlashAttention 4 on Blackwell (flash_attn.cute), which torchtitan does not install. "
            "Without it the recipe warns, and uses FlexAttention.",
        ]
    )


class Log(Reader):
    """Its rate is tokens per second for each device, over wall-clock time."""

    hints = ("tps: ",)

    def read(self, line: Line) -> Step | None:
        number, rate = count_after(r"(?<!validate )step: *", line), number_after(r"\btps: *", line)
        if number is None or not rate:
            return None
        self.peak_memory_gib = larger(self.peak_memory_gib, number_after(r"memory: *", line))
        seconds = self.global_batch * self._seq_len / (rate * self._gpus)
        return Step(number=number, seconds=seconds, count=self._since_last(number, line.at)[0])


TARGET = Target(
    export=export,
    suits=lambda job, layout: not transformers.suits(job, layout) and can_build(job.shape),
    file_placeholder="torchtitan_recipe",
    reader=Log,
)
