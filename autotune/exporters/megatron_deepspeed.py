"""Flags for Megatron-DeepSpeed's pretrain_gpt.py, and the DeepSpeed JSON that they name."""

from collections.abc import Mapping
from typing import Any

from autotune.exporters import deepspeed, megatron
from autotune.exporters.base import Export, flags, json_text, refuse
from autotune.exporters.launch import launch_notes, torchrun
from autotune.exporters.run import TrainingRun

FILE = "deepspeed_megatron.json"


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    megatron.check_job(run, "Megatron-DeepSpeed")
    deepspeed.check_engine(run)
    refuse(
        (not run.is_even, "Megatron-DeepSpeed needs as many layers on every stage"),
        (
            run.splits_sequence and run.pp > 1,
            "Megatron-DeepSpeed has no sequence parallelism in a pipeline",
        ),
    )
    # Megatron makes the optimizer and the tensor groups, so the JSON names neither.
    settings = deepspeed.engine_settings(run)
    if run.precision == "bf16" and run.zero == 1 and run.offload == "none":
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    words = flags(megatron.shared_options(run) | _options(run))
    shape = run.shape
    unmatched = shape.qk_norm or shape.bias == "qkv" or 0 < shape.sliding_window < run.seq_len
    notes = [
        "Run it in a checkout of Megatron-DeepSpeed, with your data, tokenizer and --lr flags."
    ]
    if unmatched:
        notes.append("It has no flag for this model's QKV bias, QK norm or sliding window.")
    return Export(
        content={"args": words, "deepspeed_config": settings},
        files={FILE: json_text(settings)},
        argv=[*torchrun(run), megatron.SCRIPT, *words],
        env=megatron.environment(run),
        notes=(*launch_notes(run, None), *notes),
    )


def _options(run: TrainingRun) -> dict[str, Any]:
    shape = run.shape
    options = {
        "num-key-value-heads": shape.kv_heads if shape.kv_heads != shape.heads else None,
        "normalization": "rmsnorm" if shape.gated else None,
        "use-rotary-position-embeddings": not shape.learned_positions,
        "use-flash-attn-v2": run.attention == "flash",
        "recompute-granularity": "selective" if run.recompute == "selective" else None,
        "checkpoint-activations": run.recompute == "full",
        "deepspeed-activation-checkpointing": run.recompute == "full",
        "cpu-optimizer": run.offload != "none",
        "no-pipeline-parallel": run.pp == 1,
        "zero-stage": run.zero,
        "deepspeed": True,
        "deepspeed_config": FILE,
    }
    if shape.is_moe:
        options |= {"num-experts": shape.experts, "topk": shape.experts_per_token}
        options["expert-interval"] = 1
    return options
