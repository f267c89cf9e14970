"""DeepSpeed's JSON, with no "auto" in it. Checked against DeepSpeed 0.20.3."""

from collections.abc import Mapping
from typing import Any

from autotune.exporters.adapters import adapter_files, adapter_notes
from autotune.exporters.base import Export, json_text, present, refuse
from autotune.exporters.launch import SCRIPT, launch_notes, thread_variables, torchrun
from autotune.exporters.run import LEARNING_RATE, MAX_GRAD_NORM, TrainingRun
from autotune.training.rules import BEYOND_AUTOTP

FILE = "deepspeed.json"
BUCKET_ELEMENTS = 500_000_000  # DeepSpeed's defaults
PREFETCH_ELEMENTS = 50_000_000
OWN_OPTIMIZERS = {
    "adamw-8bit": "bitsandbytes.optim.AdamW8bit",
    "adafactor": "transformers.Adafactor",
}


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    check(run)
    content = settings(run)
    return Export(
        content=content,
        files={FILE: json_text(content)} | adapter_files(run),
        argv=[*torchrun(run), SCRIPT, "--deepspeed_config", FILE],
        env=thread_variables(run),
        notes=(*launch_notes(run), *_notes(run), *adapter_notes(run)),
    )


def check(run: TrainingRun) -> None:
    check_engine(run)
    refuse(
        (run.splits_sequence, "DeepSpeed's AutoTP has no sequence parallelism"),
        (
            uses_autotp(run) and run.model_type in BEYOND_AUTOTP,
            f"DeepSpeed's AutoTP cannot split transformers' {run.model_type}",
        ),
        (run.recompute == "selective", "DeepSpeed recomputes whole layers or nothing"),
    )


def check_engine(run: TrainingRun) -> None:
    """What the engine cannot run, or would accept and then ignore."""
    refuse(
        (run.tensor_grid, f"DeepSpeed has no {run.tp_mode} tensor parallelism"),
        (run.chunks_per_rank > 1, "DeepSpeed's pipeline has no virtual stages"),
        (run.pp > 1 and run.zero > 1, f"DeepSpeed has no ZeRO-{run.zero} in a pipeline"),
        (run.cp > 1, "DeepSpeed's JSON cannot turn on context parallelism"),
        (run.ep > 1, "DeepSpeed's expert parallelism needs its own MoE layers"),
        (run.offload != "none" and run.zero == 0, "DeepSpeed's offload needs a ZeRO stage"),
        (run.offload == "full" and run.zero < 3, "DeepSpeed offloads weights only at ZeRO-3"),
        (run.precision == "fp8", "DeepSpeed does not train in fp8"),
        (run.precision == "fp16" and run.on_cpu, "DeepSpeed has no fp16 on CPU"),
    )


def uses_autotp(run: TrainingRun) -> bool:
    """In a pipeline, the model brings its own tensor-parallel layers."""
    return run.tp > 1 and run.pp == 1


def settings(run: TrainingRun) -> dict[str, Any]:
    content = engine_settings(run) | optimizer_settings(run)
    if uses_autotp(run):
        # DeepSpeed would check it against all the ranks, not the data-parallel ones.
        del content["train_batch_size"]
        content["tensor_parallel"] = {"autotp_size": run.tp}
    if run.pp > 1:
        content["pipeline"] = {"activation_checkpoint_interval": int(run.recompute == "full")}
        if run.tp > 1:  # or each layer would have to return a tuple
            content["pipeline"] |= {"pipe_partitioned": False, "grad_partitioned": False}
    # Without these two it never prints its throughput.
    return content | {"steps_per_print": 1, "log_level": "info"}


def engine_settings(run: TrainingRun) -> dict[str, Any]:
    """All but the optimizer and the model's split."""
    return {
        "train_batch_size": run.global_batch,
        "train_micro_batch_size_per_gpu": run.micro_batch,
        "gradient_accumulation_steps": run.accumulation,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": run.precision == "bf16"},
        "fp16": {"enabled": run.precision == "fp16"},
        "zero_optimization": _zero(run),
    }


def optimizer_settings(run: TrainingRun) -> dict[str, Any]:
    if run.optimizer != "adamw":
        return {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    params: dict[str, Any] = {"lr": LEARNING_RATE, "betas": [0.9, 0.999], "weight_decay": 0.0}
    if not compiles_cpu_adam(run):
        # torch's fused kernel is built already. DeepSpeed's own needs nvcc and minutes.
        params |= {"torch_adam": True, "fused": True}
    return {"optimizer": {"type": "AdamW", "params": params}}


def compiles_cpu_adam(run: TrainingRun) -> bool:
    return run.offload != "none" and run.optimizer == "adamw" and not run.on_cpu


def _zero(run: TrainingRun) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": run.zero}
    if run.zero == 0:
        return zero
    # Buckets are allocated whole, so none is made larger than the model.
    bucket = min(BUCKET_ELEMENTS, run.shape.parameters)
    zero |= {"overlap_comm": run.zero > 1, "reduce_bucket_size": bucket}
    if run.zero == 3:
        zero["stage3_prefetch_bucket_size"] = min(PREFETCH_ELEMENTS, bucket)
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    else:
        zero["allgather_bucket_size"] = bucket
    host = {"device": "cpu", "pin_memory": not run.on_cpu}
    if run.offload != "none":
        zero["offload_optimizer"] = dict(host)
    if run.offload == "full":
        zero["offload_param"] = dict(host)
    return zero


def _notes(run: TrainingRun) -> tuple[str, ...]:
    layers = ", ".join(map(str, run.rank_layers))
    recomputing = (
        "model.gradient_checkpointing_enable()"
        if run.model_type
        else "torch.utils.checkpoint around each layer"
    )
    return present(
        [
            run.model_type and "With the Trainer, export to transformers instead.",
            f"Set your own learning rate in {FILE}."
            if run.optimizer == "adamw"
            else f"Pass {OWN_OPTIMIZERS[run.optimizer]} to deepspeed.initialize.",
            run.recompute == "full"
            and run.pp == 1
            and f"The JSON cannot turn on recomputation: use {recomputing}.",
            run.zero == 3
            and "Build the model under deepspeed.zero.Init, or each rank loads all of it.",
            uses_autotp(run)
            and f"Give the {run.tp} ranks of a tensor group the same data. AutoTP splits "
            "transformers models; for another, add a tensor_parallel.partition_config.",
            run.pp > 1
            and f"The JSON cannot set the stages: build PipelineModule(num_stages={run.pp}), with "
            f"{layers} layers on them.",
            run.pp > 1
            and run.tp > 1
            and f"Give it topology=PipeModelDataParallelTopology({run.pp}, {run.tp}, {run.dp}) and "
            "your own tensor-parallel layers.",
            compiles_cpu_adam(run) and "The first launch compiles DeepSpeed's CPU Adam.",
        ]
    )
