"""What the built-in training workload can run, stated where the tuner can read it."""

from importlib.util import find_spec

from autotune.errors import missing_extra
from autotune.frameworks import deepspeed
from autotune.frameworks.hyperparameters import hyperparameters
from autotune.frameworks.profile import framework
from autotune.frameworks.unported import attention_implementation
from autotune.launch.export import Refusal, refuse
from autotune.settings.training import Job, Layout

# The features of a model that the workload builds where it has no config.json for transformers.
_FEATURES = ("qk_norm", "qkv_bias", "qkv_output_MLP_bias")


def runs_on_deepspeed(layout: Layout) -> bool:
    """Otherwise it runs on native torch."""
    return layout.framework == "deepspeed"


def runs_transformers(job: Job, layout: Layout) -> bool:
    """Whether the model is transformers' own. LoRA is always peft's, and so needs that."""
    unported = layout.framework in ("deepspeed", "torch") and not layout.splits_sequence
    whole = layout.pp * layout.cp * layout.ep == 1 and (layout.tp == 1 or runs_on_deepspeed(layout))
    return job.runs_transformers and unported and whole and layout.recompute != "selective"


def refusal(job: Job, layout: Layout) -> str | None:
    """Why the built-in workload cannot measure this layout here."""
    try:
        _check_job(job, layout)
        _check_split(job, layout)
        if runs_on_deepspeed(layout):
            deepspeed.checked(job, layout)
    except Refusal as refused:
        return refused.reason
    return None


def left_out(job: Job, layout: Layout) -> str:
    """In words, what the model has that the workload's own lacks. Empty if it lacks nothing."""
    if not runs_transformers(job, layout):
        return hyperparameters(job).beyond((*_FEATURES, "window"))
    return "" if job.model.model_type else hyperparameters(job).beyond(_FEATURES)


def stands_in(job: Job, layout: Layout) -> str | None:
    """A sentence, where a trial does not run the code that the user will."""
    if layout.framework not in ("deepspeed", "torch"):
        title = framework(layout.framework).title
        return f"Measured on native torch in place of {title}, which only your own command can run."
    if job.model.model_type and not runs_transformers(job, layout):
        kind = job.model.model_type
        return f"Measured on a model of the same shape in place of transformers' {kind}."
    return None


def _check_job(job: Job, layout: Layout) -> None:
    needs_bitsandbytes = job.weight_bits < 16 or job.optimizer == "adamw-8bit"
    needs_flash_attn = runs_transformers(job, layout) and "flash" in attention_implementation(
        job, layout
    )
    refuse(
        (
            needs_flash_attn and (job.on_cpu or not find_spec("flash_attn")),
            f"{job.model.model_type} needs --attention eager, or a GPU and the package flash-attn",
        ),
        (job.precision in ("fp8", "fp4"), f"the built-in workload has no {job.precision}"),
        (
            job.lora_rank and not runs_transformers(job, layout),
            "LoRA trials need data parallelism alone",
        ),
        (
            (runs_transformers(job, layout) or job.optimizer == "adafactor")
            and not (find_spec("transformers") and find_spec("peft")),
            f"these trials need {missing_extra('transformers')}",
        ),
        (
            runs_on_deepspeed(layout) and not find_spec("deepspeed"),
            f"DeepSpeed trials need {missing_extra('deepspeed')}",
        ),
        (
            needs_bitsandbytes and not find_spec("bitsandbytes"),
            "quantised weights and 8-bit Adam need the package bitsandbytes",
        ),
    )


def _check_split(job: Job, layout: Layout) -> None:
    shape, side = job.shape, layout.grid_side
    splits = [("tokens", job.seq_len, 2 * layout.cp if layout.cp > 1 else 1)]
    if layout.tensor_grid:
        batch_parts = side * (side if layout.tp_mode == "3d" else layout.tp_depth)
        splits += [("heads", shape.heads, side), ("sequences", layout.micro_batch, batch_parts)]
        widths = (shape.hidden, shape.q_width, shape.ffn_hidden)
        splits += [
            ("columns", width, side**2 if layout.tp_mode == "3d" else side) for width in widths
        ]
    elif not runs_transformers(job, layout):
        splits += [("heads", shape.heads, layout.tp), ("FFN columns", shape.ffn_hidden, layout.tp)]
        splits += [("KV columns", 2 * shape.kv_width, layout.tp)]
        splits += [("tokens", job.seq_len // layout.cp, layout.tp if layout.splits_sequence else 1)]
    splits += [
        ("experts", shape.experts, layout.ep),
        ("replicas", layout.dp * layout.cp, layout.ep),
    ]
    refuse(
        *((n % parts, f"{n} {what} do not split {parts} ways") for what, n, parts in splits),
        (
            layout.tensor_grid and shape.is_moe,
            f"the built-in workload has no experts in {layout.tp_mode}",
        ),
        (not all(layout.chunk_layers(job.shape.layers)), "a virtual stage would have no layers"),
        (
            layout.chunks_per_rank > 1
            and layout.accumulation % max(1, layout.accumulation // layout.pp),
            f"interleaving needs the micro-batches in rounds of pp {layout.pp}",
        ),
    )
