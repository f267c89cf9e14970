"""torchtitan's settings, and a recipe that holds them. Checked against torchtitan 0.4.0."""

import json
from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from autotune.frameworks.export import (
    HERE,
    Export,
    Refusal,
    launch_notes,
    present,
    refuse,
    thread_variables,
    torchrun,
)
from autotune.frameworks.hyperparameters import TRY_TRANSFORMERS, hyperparameters
from autotune.frameworks.logs import Reader, Step, count_after, larger, number_after
from autotune.frameworks.rules import enforce
from autotune.frameworks.software import expert_tp, recomputed_layers, shard_groups, software_of
from autotune.frameworks.targets import Target
from autotune.frameworks.torch.export import pipeline_schedule
from autotune.frameworks.transformers import export as transformers
from autotune.frameworks.transformers_model import DTYPES
from autotune.specs.inputs.files import package_data
from autotune.specs.models.resolve import resolve_model
from autotune.specs.models.shape import Shape
from autotune.specs.settings.training import Job, Layout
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
# The tokens that build_model_config accepts.
_LONGEST = {"llama3": 131_072, "qwen3": 40_960, "deepseek_v3": 16_384, "gpt_oss": 131_072}
_DISPATCHERS = {"deepep": "DeepEPTokenDispatcher", "hybridep": "HybridEPTokenDispatcher"}
_LEAST_LOSS_CHUNKS, _LOSS_CHUNK_TOKENS = 8, 1024


def _write(job: Job, layout: Layout) -> Export:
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


def _checked(job: Job, layout: Layout) -> Layout:
    shape = job.shape
    refuse(
        (job.on_cpu, "torchtitan does not run on CPU"),
        (job.precision == "fp16", "torchtitan 0.4 has no fp16 recipe"),
        (layout.implementation == "transformers", "torchtitan runs its own model code"),
        (job.lora_rank, "LoRA is not exported for torchtitan"),
        (job.optimizer in ("adamw-8bit", "adafactor"), f"torchtitan has no {job.optimizer}"),
        (job.optimizer == "muon", "torchtitan's Muon needs a sharding plan for each model"),
        (
            shape.is_moe and layout.ep < layout.tp,
            f"torchtitan needs ep to be at least tp, {layout.tp}",
        ),
        (
            shape.is_moe and (layout.expert_tp or 1) > 1,
            "torchtitan does not split an expert, so it runs expert_tp 1",
        ),
        (
            layout.pp > 1 and shape.tied_embeddings and can_build(shape),
            "torchtitan's models cannot tie their embeddings across a pipeline",
        ),
    )
    if can_build(shape):
        _check_model(job)
        package, split = _package(shape), layout.cp > 1
        refuse(
            (split and package not in _FEATURES, f"the recipe has no cp for {package}"),
            (split and hyperparameters(job).window, "the recipe has no sliding window under cp"),
        )
    own = replace(layout, implementation="native", expert_tp=1)
    _check_software(job, replace(own, framework="torch"))
    return replace(enforce(job, own, "torch"), expert_tp=layout.expert_tp)


def _check_software(job: Job, layout: Layout) -> None:
    software, usual = software_of(job, layout), replace(layout, attention_kernel=None)
    kernel = software_of(job, usual).attention_kernel
    narrow = job.precision in ("fp8", "fp4")
    refuse(
        (
            job.precision == "fp8" and software.fp8_recipe != "mxfp8",
            "torchtitan 0.4 has no fp8 recipe but mxfp8, which needs Blackwell",
        ),
        (
            narrow and job.cluster.gpu.graphics_chip,
            "torchtitan's narrow formats need a B200's kind",
        ),
        (
            software.compile and not narrow,
            "torchtitan 0.4 compiles only regions of a block, as it does by default",
        ),
        (software.fused_loss == "chunked", "the chunked loss is TRL's own"),
        (software.activation_offload, "torchtitan's trainer does not offload activations"),
        (software.routing == "balanced", "torchtitan 0.4 cannot force its routers to be balanced"),
        (recomputed_layers(job, layout), "torchtitan recomputes the same in every layer"),
        (software.attention_kernel != kernel, f"torchtitan's attention kernel is {kernel} here"),
        (
            narrow and layout.ep > 1 and software.dispatcher != "alltoall",
            f"the recipe has no {job.precision} experts under {software.dispatcher}",
        ),
        (narrow and layout.tp > 1 and software.tp_overlap, "async tp has no narrow formats"),
    )


def has_model(job: Job) -> bool:
    try:
        _check_model(job)
    except Refusal:
        return False
    return can_build(job.shape) and not job.on_cpu


@lru_cache(maxsize=64)
def _check_model(job: Job) -> None:
    if (package := _package(job.shape)) in _FEATURES:
        hyperparameters(job).check_buildable("torchtitan", _FEATURES[package])
    else:
        _check_unchanged(job)
    refuse(
        (
            job.seq_len > _LONGEST[package],
            f"torchtitan's {package} takes at most {_LONGEST[package]} tokens",
        ),
        remedy=TRY_TRANSFORMERS,
    )


def _check_unchanged(job: Job) -> None:
    shipped = _shipped(job.shape) or {}
    preset = replace(job, model=resolve_model({"model": shipped["preset"]}))
    ours, theirs = (replace(hyperparameters(each), config={}) for each in (job, preset))
    refuse(
        (ours != theirs, f"the model differs from torchtitan's {shipped['preset']}"),
        remedy=TRY_TRANSFORMERS,
    )


def _parallelism(job: Job, layout: Layout) -> dict[str, Any]:
    replicas = shard_groups(layout) if layout.zero else layout.dp
    settings = {
        "data_parallel_replicate_degree": replicas,
        "data_parallel_shard_degree": layout.dp // replicas,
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
    narrow = {"dtype": "bfloat16", "mixed_precision_reduce": "bfloat16"}
    return (narrow if job.optimizer == "adamw-bf16" else {}) | {
        "num_tokens_per_microbatch_per_dp_rank": layout.micro_batch * job.seq_len,
        "num_tokens_per_train_step": job.global_batch * job.seq_len,
        "max_context_length": job.seq_len,
        "mixed_precision_param": DTYPES[job.precision],
        "enable_cpu_offload": layout.offload != "none",
        "disable_cuda_graphs": software_of(job, layout).cuda_graphs == "none",
    }


@cache
def _shipped_models() -> dict[Shape, dict[str, Any]]:
    models = package_data("frameworks/torchtitan", "models.yaml")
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

    source = files(__package__).joinpath("recipe.py.jinja").read_text("utf-8")
    template = Template(
        source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    shipped = _shipped(job.shape)
    editable = can_build(job.shape) and _package(job.shape) in _FEATURES
    model, software = hyperparameters(job) if editable else None, software_of(job, layout)
    tokens = layout.micro_batch * job.seq_len // layout.cp
    return template.render(
        **content,
        shape=job.shape,
        shipped=shipped,
        resized=not shipped and can_build(job.shape),
        model=model,
        unrotated=model and [layer for layer, rotated in enumerate(model.rotated) if not rotated],
        cp_mode=software.cp_mode if layout.cp > 1 else None,
        loss=software.fused_loss,
        loss_chunks=_loss_chunks(tokens),
        narrow={"fp8": "MXFP8", "fp4": "NVFP4"}.get(job.precision),
        narrow_moments=job.optimizer == "adamw-bf16-moments",
        async_tp=layout.tp > 1 and software.tp_overlap,
        dispatcher=layout.ep > 1 and _DISPATCHERS.get(software.dispatcher or ""),
        dispatched_tokens=tokens // layout.tp,
        varlen=_uses_varlen(job, layout),
        literal=lambda value: json.dumps(value) if isinstance(value, str | list) else repr(value),
    )


def _loss_chunks(tokens: int) -> int:
    """torchtitan needs the chunks to be of one length."""
    least = min(tokens, max(_LEAST_LOSS_CHUNKS, -(-tokens // _LOSS_CHUNK_TOKENS)))
    return next(count for count in range(least, tokens + 1) if tokens % count == 0)


def _notes(job: Job, layout: Layout) -> tuple[str, ...]:
    return present(
        [
            not can_build(job.shape)
            and f"torchtitan has no model of this kind: fill in build_model in {MODULE}.py.",
            "The recipe is for torchtitan 0.4, which needs torch 2.15 or later.",
            "The recipe trains on C4 and reads its tokenizer from hf_assets_path. Set both, and "
            "your learning rate, in it.",
            layout.pp > 1
            and job.shape.tied_embeddings
            and "torchtitan does not tie embeddings across a pipeline: your model must untie them.",
            job.shape.is_moe
            and expert_tp(layout) > 1
            and "torchtitan keeps each expert whole. Its figures are those of --expert-tp 1.",
            job.precision in ("fp8", "fp4") and "Its narrow formats need a nightly torchao.",
            layout.ep > 1
            and layout.dispatcher in _DISPATCHERS
            and f"The {layout.dispatcher} dispatcher needs the package DeepEP.",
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
    name="torchtitan",
    title="torchtitan",
    check=_checked,
    write=_write,
    suits=lambda job, layout: not transformers.suits(job, layout) and can_build(job.shape),
    file_placeholder="torchtitan_recipe",
    reader=Log,
)
