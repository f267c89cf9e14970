"""What the built-in training workload can run, stated where the tuner can read it."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from autotune.errors import missing_extra
from autotune.exporters import deepspeed
from autotune.exporters.base import Refusal, refuse
from autotune.exporters.run import TrainingRun
from autotune.exporters.transformers import attention_implementation
from autotune.models.resolve import presets
from autotune.training.frameworks import frameworks

# The features of a model that the workload builds where it has no config.json for transformers.
_FEATURES = ("qk_norm", "qkv_bias", "qkv_output_MLP_bias")


def workload_run(config: Mapping[str, Any], hf_config: Mapping[str, Any] | None) -> TrainingRun:
    """The run as a rank sees it: one that reads no file and asks no Hub about its model."""
    run = TrainingRun.of(config)
    hf_config = hf_config or run.hf_config
    known = hf_config or run.model in presets()
    return replace(run, hf_config=hf_config, model=run.model if known else None)


def runs_on_deepspeed(run: TrainingRun) -> bool:
    """Otherwise it runs on native torch."""
    return run.framework == "deepspeed"


def runs_transformers(run: TrainingRun) -> bool:
    """Whether the model is transformers' own. LoRA is always peft's, and so needs that."""
    unported = run.framework in ("deepspeed", "torch") and not run.splits_sequence
    whole = run.pp * run.cp * run.ep == 1 and (run.tp == 1 or runs_on_deepspeed(run))
    wanted = run.model_type is not None or run.lora_rank > 0
    return wanted and unported and whole and run.recompute != "selective"


def unsupported(config: Mapping[str, Any]) -> str | None:
    """Why the built-in workload cannot measure this config here."""
    run = TrainingRun.of(config)
    try:
        _check_job(run)
        _check_split(run)
        if runs_on_deepspeed(run):
            deepspeed.check(run)
    except Refusal as refusal:
        return refusal.reason
    return None


def left_out(run: TrainingRun) -> str:
    """In words, what the model has that the workload's own lacks. Empty if it lacks nothing."""
    if not runs_transformers(run):
        return run.hyperparameters.beyond((*_FEATURES, "window"))
    return "" if run.model_type else run.hyperparameters.beyond(_FEATURES)


def stands_in(config: Mapping[str, Any]) -> str | None:
    """A sentence, where a trial does not run the code that the user will."""
    run = TrainingRun.of(config)
    if run.framework not in ("deepspeed", "torch"):
        title = frameworks()[run.framework].title
        return f"Measured on native torch in place of {title}, which only your own command can run."
    if run.model_type and not runs_transformers(run):
        return f"Measured on a model of the same shape in place of transformers' {run.model_type}."
    return None


def _check_job(run: TrainingRun) -> None:
    needs_bitsandbytes = run.weight_bits < 16 or run.optimizer == "adamw-8bit"
    needs_flash_attn = runs_transformers(run) and "flash" in attention_implementation(run)
    refuse(
        (
            needs_flash_attn and (run.on_cpu or not find_spec("flash_attn")),
            f"{run.model_type} needs --attention eager, or a GPU and the package flash-attn",
        ),
        (run.precision == "fp8", "the built-in workload has no fp8"),
        (run.lora_rank and not runs_transformers(run), "LoRA trials need data parallelism alone"),
        (
            (runs_transformers(run) or run.optimizer == "adafactor")
            and not (find_spec("transformers") and find_spec("peft")),
            f"these trials need {missing_extra('transformers')}",
        ),
        (
            runs_on_deepspeed(run) and not find_spec("deepspeed"),
            f"DeepSpeed trials need {missing_extra('deepspeed')}",
        ),
        (
            needs_bitsandbytes and not find_spec("bitsandbytes"),
            "quantised weights and 8-bit Adam need the package bitsandbytes",
        ),
    )


def _check_split(run: TrainingRun) -> None:
    shape, side = run.shape, run.grid_side
    splits = [("tokens", run.seq_len, 2 * run.cp if run.cp > 1 else 1)]
    if run.tensor_grid:
        batch_parts = side * (side if run.tp_mode == "3d" else run.tp_depth)
        splits += [("heads", shape.heads, side), ("sequences", run.micro_batch, batch_parts)]
        widths = (shape.hidden, shape.q_width, shape.ffn_hidden)
        splits += [("columns", width, side**2 if run.tp_mode == "3d" else side) for width in widths]
    elif not runs_transformers(run):
        splits += [("heads", shape.heads, run.tp), ("FFN columns", shape.ffn_hidden, run.tp)]
        splits += [("KV columns", 2 * shape.kv_width, run.tp)]
        splits += [("tokens", run.seq_len // run.cp, run.tp if run.splits_sequence else 1)]
    splits += [("experts", shape.experts, run.ep), ("replicas", run.dp * run.cp, run.ep)]
    refuse(
        *((n % parts, f"{n} {what} do not split {parts} ways") for what, n, parts in splits),
        (
            run.tensor_grid and shape.is_moe,
            f"the built-in workload has no experts in {run.tp_mode}",
        ),
        (not all(run.chunk_layers), "a virtual stage would have no layers"),
        (
            run.chunks_per_rank > 1 and run.accumulation % max(1, run.accumulation // run.pp),
            f"interleaving needs the micro-batches in rounds of pp {run.pp}",
        ),
    )
