"""Settle a training job: the defaults that follow from its model and cluster, and its checks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.hardware.resolve import CLUSTER_KEYS, resolve_cluster
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import choice, integer
from autotune.specs.models.resolve import MODEL_KEYS, resolve_model
from autotune.specs.models.shape import Model
from autotune.specs.settings.training import LORA_TARGETS, Job

WITHOUT_SDPA = ("bloom", "gemma2", "gpt_oss")  # transformers runs these with eager attention
LONGEST_DEFAULT_SEQ_LEN = 4096
DEFAULT_GLOBAL_BATCH = 128
JOB_KEYS = (*MODEL_KEYS, *CLUSTER_KEYS, *declared(Job))


def resolve_job(values: Mapping[str, Any], detect: bool = True) -> Job:
    """Returns the job that `values` describe. Keys that belong to something else are left alone."""
    model, own = resolve_model(values), stated(Job, values)
    notes: list[str] = []
    cluster = _evenly_filled(resolve_cluster(values, detect=detect), notes)
    if model.weight_precision:
        notes.append(
            f"The checkpoint is stored in {model.weight_precision}. Training is planned from "
            "16-bit weights, so load a 16-bit copy of it."
        )
    own |= {
        "seq_len": _seq_len(own, model, notes),
        "global_batch": _global_batch(own, model, cluster, notes),
        "precision": _precision(own, cluster, notes),
        "attention": _attention(own, model, cluster, notes),
        "lora_targets": _lora_targets(own, model, notes),
    }
    job = Job(model=model, cluster=cluster, notes=tuple(notes), **own)
    integer("lora_rank", job.lora_rank, low=0, high=model.architecture.hidden)
    if job.weight_bits != 16 and not job.lora_rank:
        raise InvalidInput(
            f"{job.weight_bits}-bit weights are frozen, so they need a lora_rank, such as 16."
        )
    return job


def _evenly_filled(cluster: Cluster, notes: list[str]) -> Cluster:
    """Launchers start as many ranks on every node, so 12 GPUs are 6 and 6, not 8 and 4."""
    per_node, left_over = divmod(cluster.gpus, cluster.nodes)
    if cluster.nodes == 1 or left_over or per_node == cluster.gpus_per_node:
        return cluster
    notes.append(f"{per_node} GPUs of each node are used, since launchers fill nodes evenly.")
    return replace(cluster, gpus_per_node=per_node)


def _seq_len(values: Mapping[str, Any], model: Model, notes: list[str]) -> int:
    limit = model.max_seq_len or (model.shape.learned_positions if model.model_type else None)
    if "seq_len" in values:
        seq_len = values["seq_len"]
        if model.lacks_positions_for(seq_len):
            raise InvalidInput(
                f"{model.name} has learned {limit} positions, so it cannot run {seq_len} tokens. "
                f"Use seq_len {limit}."
            )
        if limit and seq_len > limit:
            notes.append(f"The sequence length {seq_len} is past the model's own {limit}.")
        return seq_len
    seq_len = min(limit or LONGEST_DEFAULT_SEQ_LEN, LONGEST_DEFAULT_SEQ_LEN)
    origin = "the model's limit" if seq_len == limit else "the default"
    notes.append(f"Sequence length {seq_len}, {origin} (--seq-len).")
    return seq_len


def _global_batch(
    values: Mapping[str, Any], model: Model, cluster: Cluster, notes: list[str]
) -> int:
    if "global_batch" in values:
        return values["global_batch"]
    usual = model.global_batch or DEFAULT_GLOBAL_BATCH
    # A batch that every GPU cannot share would rule out plain data parallelism.
    batch = -(-usual // cluster.gpus) * cluster.gpus
    notes.append(f"Global batch {batch} sequences (--global-batch).")
    return batch


def _precision(values: Mapping[str, Any], cluster: Cluster, notes: list[str]) -> str:
    gpu = cluster.gpu
    if "precision" not in values:
        precision = "fp32" if cluster.device == "cpu" else "bf16" if gpu.bf16 else "fp16"
        notes.append(f"Precision {precision} (--precision).")
        return precision
    precision = values["precision"]
    if cluster.device == "cpu":
        if precision in ("fp16", "fp8", "fp4"):
            raise InvalidInput(f"CPU ranks cannot train in {precision}. Use fp32 or bf16.")
    elif precision == "fp8" and not gpu.fp8_tflops:
        raise InvalidInput(f"{gpu.name} has no fp8 units. Use {'bf16' if gpu.bf16 else 'fp16'}.")
    elif precision == "fp4" and not gpu.fp4_tflops:
        raise InvalidInput(f"{gpu.name} has no fp4 units. Use {'bf16' if gpu.bf16 else 'fp16'}.")
    elif precision == "bf16" and not gpu.bf16:
        raise InvalidInput(f"{gpu.name} has no bf16 tensor cores. Use fp16.")
    return precision


def _attention(values: Mapping[str, Any], model: Model, cluster: Cluster, notes: list[str]) -> str:
    if "attention" in values:
        return values["attention"]
    # FlashAttention 2 needs Ampere or newer. Source: Dao-AILab/flash-attention, README.
    too_old = cluster.gpu.generation in ("volta", "turing")
    in_transformers = model.is_hugging_face or values.get("lora_rank")
    attention = (
        "eager" if too_old or (in_transformers and model.model_type in WITHOUT_SDPA) else "flash"
    )
    notes.append(f"{attention.capitalize()} attention (--attention).")
    return attention


def _lora_targets(values: Mapping[str, Any], model: Model, notes: list[str]) -> tuple[str, ...]:
    linears = {each.name for block in model.architecture.kinds for each in block.linears}
    others = sorted(linears - {*LORA_TARGETS, "router"})  # as latent attention and Mamba have
    present = [name for name in LORA_TARGETS if name in linears] + others
    named = values.get("lora_targets")
    if not values.get("lora_rank"):
        if named:
            raise InvalidInput("lora_targets needs a lora_rank, such as 16.")
        return ()
    if not named:
        notes.append("LoRA on every linear layer (--lora-targets).")
    if not named or named == ("all",):
        return tuple(present)
    chosen = {choice("lora_targets", name, present) for name in named}
    return tuple(name for name in present if name in chosen)
