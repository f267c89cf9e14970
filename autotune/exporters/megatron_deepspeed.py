"""Flags for Megatron-DeepSpeed's pretrain_gpt.py, and the DeepSpeed JSON that they name."""

from collections.abc import Mapping
from typing import Any

from autotune.exporters import deepspeed, megatron
from autotune.exporters.base import Export, flags, json_text, refuse
from autotune.exporters.launch import launch_notes, torchrun
from autotune.exporters.megatron_model import SHARED_FEATURES, shared_model_options, whole
from autotune.exporters.rotary import USUAL_BASE
from autotune.exporters.run import TrainingRun

FILE = "deepspeed_megatron.json"


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    _check(run)
    # Megatron makes the optimizer and the tensor groups, so the JSON names neither.
    settings = deepspeed.engine_settings(run)
    if run.precision == "bf16" and run.zero == 1 and run.offload == "none":
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    words = flags(megatron.shared_options(run) | _model(run) | _options(run))
    notes = [
        "Run it in a checkout of Megatron-DeepSpeed, with your data, tokenizer and --lr flags.",
        "Megatron-DeepSpeed is unmaintained. It imports deepspeed.compression, which DeepSpeed "
        "0.20 no longer has, so install an older DeepSpeed.",
    ]
    return Export(
        content={"args": words, "deepspeed_config": settings},
        files={FILE: json_text(settings)},
        argv=[*torchrun(run), megatron.SCRIPT, *words],
        env=megatron.environment(run),
        notes=(*launch_notes(run, None), *notes),
    )


def _check(run: TrainingRun) -> None:
    shape = run.shape
    refuse(
        (shape.is_moe, "Megatron-DeepSpeed's experts do not start from this export"),
        remedy="search again with --framework megatron",
    )
    megatron.check_job(run, "Megatron-DeepSpeed")
    deepspeed.check_engine(run)
    refuse(
        (not run.is_even, "Megatron-DeepSpeed needs as many layers on every stage"),
        (
            run.splits_sequence and run.pp > 1,
            "Megatron-DeepSpeed has no sequence parallelism in a pipeline",
        ),
        (shape.kv_heads % run.tp, f"{shape.kv_heads} KV heads do not split across tp {run.tp}"),
    )
    refuse(
        (
            run.attention == "flash" and run.precision == "fp32",
            "Megatron-DeepSpeed's flash attention needs fp16 or bf16",
        ),
        remedy="search again in 16 bits or with --attention eager",
    )
    run.hyperparameters.check_buildable("Megatron-DeepSpeed", SHARED_FEATURES)


def _model(run: TrainingRun) -> dict[str, Any]:
    shape, model = run.shape, run.hyperparameters
    options = shared_model_options(run) | {
        "num-key-value-heads": shape.kv_heads if shape.kv_heads != shape.heads else None,
        "normalization": "rmsnorm" if shape.gated else None,
        "layernorm-epsilon": model.epsilon,
    }
    if model.rotary:
        options |= {"use-rotary-position-embeddings": True, "no-position-embedding": True}
        if model.rotary.base != USUAL_BASE:
            options["rotary-position-embeddings-theta"] = whole("rotary base", model.rotary.base)
    return options


def _options(run: TrainingRun) -> dict[str, Any]:
    return {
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
