"""Settle a training job: the defaults that follow from its model and cluster, and its checks."""

import os
from collections.abc import Mapping
from dataclasses import replace
from math import lcm
from operator import sub
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.profile import frameworks
from autotune.jobs.training.lengths import longest_sample, summarised
from autotune.jobs.training.rules import has_own_data
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.hardware.resolve import CLUSTER_KEYS, resolve_cluster
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import choice, integer
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.resolve import MODEL_KEYS, resolve_model
from autotune.specs.models.shape import Model, Shape
from autotune.specs.models.towers import tower_of
from autotune.specs.settings.training import LORA_TARGETS, Job

WITHOUT_SDPA = ("bloom", "gemma2", "gpt_oss")  # transformers runs these with eager attention
LONGEST_DEFAULT_SEQ_LEN = 4096
DEFAULT_GLOBAL_BATCH = 128
_GRPO_DEFAULTS = {"num_generations": 8, "num_iterations": 1, "max_completion_length": 512}  # TRL's
_OF_GRPO = (*_GRPO_DEFAULTS, "generation", "generation_batch", "completion_lengths")
JOB_KEYS = (*MODEL_KEYS, *CLUSTER_KEYS, *declared(Job))

# It has no blocks and no parameters, so no rule finds a width that fails to split.
UNKNOWN_MODEL = Model(
    name=None,
    source="none",
    shape=Shape(
        family="gpt",
        layers=0,
        hidden=0,
        heads=0,
        kv_heads=0,
        head_dim=0,
        ffn_hidden=0,
        vocab=0,
        tied_embeddings=True,
    ),
    architecture=Architecture(stacks=(), hidden=0, vocab=0, tied_embeddings=True),
)


def resolve_job(values: Mapping[str, Any], detect: bool = True) -> Job:
    """Returns the job that `values` describe. Keys that belong to something else are left alone."""
    model, own = resolve_model(values), stated(Job, values)
    if "target" in own:
        known = dict.fromkeys(name for each in frameworks().values() for name in each.targets)
        own["target"] = choice("target", own["target"], known)
    notes: list[str] = []
    cluster = evenly_filled(resolve_cluster(values, detect=detect), notes)
    if model.weight_precision:
        notes.append(
            f"The checkpoint is stored in {model.weight_precision}. Training is planned from "
            "16-bit weights, so load a 16-bit copy of it."
        )
    own |= _lengths(own)
    own["seq_len"] = _seq_len(own, model, notes)
    own |= _task_settings(own, model, cluster, notes)
    own |= {
        "global_batch": _global_batch(own, model, cluster, notes),
        "precision": _precision(own, cluster, notes),
        "attention": _attention(own, model, cluster, notes),
        "lora_targets": _lora_targets(own, model, notes),
    }
    job = Job(model=model, cluster=cluster, **own)
    _check_images(job)
    if job.generated % (job.num_generations or 1):
        raise InvalidInput(
            f"GRPO generates {job.generated} completions at once, which num_generations "
            f"{job.num_generations} does not divide. Change that, or the batch."
        )
    integer("lora_rank", job.lora_rank, low=0, high=model.architecture.hidden)
    if job.weight_bits != 16 and not job.lora_rank:
        raise InvalidInput(
            f"{job.weight_bits}-bit weights are frozen, so they need a lora_rank, such as 16."
        )
    return replace(job, notes=(*notes, *_lengths_notes(job)))


def _lengths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that stand for the samples' lengths, from a workload or as given."""
    lengths, completions = values.get("sample_lengths"), values.get("completion_lengths")
    found: dict[str, Any] = {}
    if path := values.get("workload"):
        from autotune.jobs.serving.workload import read_workload  # no other job needs it loaded

        generates = values.get("task") == "grpo"
        rows = [row for row in read_workload(path, least=1 if generates else 0) if sum(row)]
        if not rows:
            raise InvalidInput(f"{path} has no sample with any tokens.")
        lengths = [row.input_tokens + row.output_tokens for row in rows]
        completions = [row.output_tokens for row in rows] if generates else None
        longest = max(row.input_tokens for row in rows) if generates else max(lengths)
        found["workload"] = os.path.abspath(os.path.expanduser(path))
        found["longest_sample"] = values.get("longest_sample", longest)
    if completions and len(completions) != len(lengths or ()):
        raise InvalidInput("completion_lengths needs one count for each of sample_lengths.")
    if lengths and completions and "max_completion_length" not in values:
        # Where seq_len cannot hold the longest of both, the prompts keep up to half of it.
        seq_len, prompt = values.get("seq_len", 2**24), max(map(sub, lengths, completions))
        room = seq_len - max(1, min(prompt, seq_len // 2))
        found["max_completion_length"] = max(1, min(max(completions), room))
    return found | summarised(lengths, completions) if lengths else found


def _lengths_notes(job: Job) -> list[str]:
    if not job.sample_lengths:
        # A model without a checkpoint is pretrained, which fills its rows.
        may_vary = job.model.hub_name or job.runs_transformers or has_own_data(job)
        return ["Every sample is as long as the limit (--workload)."] if may_vary else []
    mean = sum(job.sample_lengths) / len(job.sample_lengths)
    if job.packing:
        return [f"Samples of {mean:,.0f} tokens on average are packed into full sequences."]
    longest = sum(longest_sample(job))
    known = "the longest" if job.longest_sample else "the limit, as the longest is unknown"
    return [f"Samples have {mean:,.0f} tokens on average. Memory is for {longest:,}, {known}."]


def _task_settings(
    values: Mapping[str, Any], model: Model, cluster: Cluster, notes: list[str]
) -> dict[str, Any]:
    """Returns those of DPO or GRPO, with TRL's defaults but for what generates."""
    task = values.get("task", "lm")
    if task != "grpo" and (stray := [key for key in _OF_GRPO if values.get(key)]):
        raise InvalidInput(f"{stray[0]} belongs to GRPO. Add --task grpo, or leave it out.")
    if task == "lm":
        if values.get("reference", "none") != "none":
            raise InvalidInput("reference belongs to DPO and GRPO. Name the task, or leave it out.")
        return {}
    if values.get("packing"):
        raise InvalidInput(f"No trainer packs {task.upper()}'s samples. Leave packing out.")
    if not model.architecture.generates or model.architecture.blocks[0].encodes:
        raise InvalidInput(f"{task.upper()} is planned for decoders, which {model.name} is not.")
    found: dict[str, Any] = {"reference": "online" if task == "dpo" else "none"}
    if task == "grpo":
        found |= _GRPO_DEFAULTS
        found["generation"] = "transformers" if cluster.device == "cpu" else "colocate"
        half = max(1, values["seq_len"] // 2)
        found["max_completion_length"] = min(found["max_completion_length"], half)
        _check_grpo(found | dict(values), cluster)
    found = {key: value for key, value in found.items() if key not in values}
    taken = "".join(f", {key} {value}" for key, value in found.items())
    notes.append(f"{task.upper()}{taken}.")
    if values.get("generation") == "server":
        notes.append("vLLM's server has the fewest further GPUs that hold the model.")
    if values.get("padding_free"):
        notes.append(f"TRL's {task.upper()} pads its samples, whatever padding_free says.")
    return found | {"padding_free": False}


def _check_grpo(values: Mapping[str, Any], cluster: Cluster) -> None:
    if values["max_completion_length"] >= values["seq_len"]:
        raise InvalidInput(
            f"seq_len {values['seq_len']} has to hold a prompt and a completion of "
            f"{values['max_completion_length']} tokens (max_completion_length). Raise it."
        )
    if values["reference"] == "precomputed":
        raise InvalidInput("GRPO's completions are new, so its reference cannot be precomputed.")
    if cluster.device == "cpu" and values["generation"] != "transformers":
        raise InvalidInput("vLLM is planned on GPUs only. Use generation transformers.")


def _check_images(job: Job) -> None:
    if job.image_tokens or job.trained_parts:
        tower_of(job.model.hf_config or {}, job.architecture)
    if job.image_tokens > job.seq_len:
        raise InvalidInput(
            f"image_tokens {job.image_tokens} are a part of a sample, which seq_len ends at "
            f"{job.seq_len}. Raise that."
        )
    if job.lora_rank and not job.trains("language"):
        raise InvalidInput("LoRA's adapters are in the language model. Add it to trained_parts.")


def evenly_filled(cluster: Cluster, notes: list[str]) -> Cluster:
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
    if "workload" in values and not values.get("packing"):
        completion = values.get("max_completion_length", 0)
        seq_len = min(values["longest_sample"] + completion, limit or 2**24)
        notes.append(f"Sequence length {seq_len}, from the workload (--seq-len).")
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
    unit = lcm(cluster.gpus, values.get("num_generations", 1))
    batch = -(-usual // unit) * unit
    counted = {"dpo": "pairs", "grpo": "completions"}.get(values.get("task", "lm"), "sequences")
    notes.append(f"Global batch {batch} {counted} (--global-batch).")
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
    too_old = not cluster.gpu.capabilities.flash_attention
    in_transformers = model.is_hugging_face or values.get("lora_rank") or values.get("reference")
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


def usual_batch(cluster: Cluster) -> int:
    return -(-DEFAULT_GLOBAL_BATCH // cluster.gpus) * cluster.gpus


def usual_precision(cluster: Cluster) -> str:
    return "fp32" if cluster.device == "cpu" else "bf16" if cluster.gpu.bf16 else "fp16"
