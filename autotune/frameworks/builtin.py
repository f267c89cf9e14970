"""What the built-in training workload can run, stated where the tuner can read it."""

from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from autotune.errors import missing_extra
from autotune.frameworks import transformers_model
from autotune.frameworks.deepspeed import export as deepspeed
from autotune.frameworks.export import Refusal, refuse
from autotune.frameworks.hyperparameters import hyperparameters
from autotune.frameworks.profile import framework
from autotune.frameworks.rules import partial_refusal
from autotune.frameworks.software import applying, expert_tp, shard_groups, software_of
from autotune.specs.settings.training import Job, Layout

# The features of a model that the workload builds where it has no config.json for transformers.
_FEATURES = ("qk_norm", "qkv_bias", "qkv_output_MLP_bias")
# Of these settings it runs one value. Another stands only where it is the framework's default.
_FIXED = {
    "cuda_graphs": "none",
    "dispatcher": "alltoall",
    "routing": "learned",
    "tp_overlap": False,
    "ep_overlap": False,
}


def runs_on_deepspeed(layout: Layout) -> bool:
    """Otherwise it runs on native torch."""
    return layout.framework == "deepspeed"


def runs_transformers(job: Job, layout: Layout) -> bool:
    """Whether the model is transformers' own. LoRA is always peft's, and so needs that."""
    whole = layout.pp * layout.ep == 1 and not layout.splits_sequence
    # torch's ring attention runs on GPUs alone, so the workload's own model stands in there.
    whole &= layout.tp * layout.cp == 1 or runs_on_deepspeed(layout)
    return transformers_model.is_used(job, layout) and whole and layout.recompute != "selective"


def own_loss(job: Job, layout: Layout) -> str:
    """The `fused_loss` of the workload's own model."""
    loss = software_of(job, layout).fused_loss or "none"
    has_logits = layout.tensor_grid or (runs_on_deepspeed(layout) and layout.pp > 1)
    return "cross_entropy" if has_logits and loss == "linear_cross_entropy" else loss


def refusal(job: Job, layout: Layout) -> str | None:
    """Why the built-in workload cannot measure this layout here."""
    try:
        _check_job(job, layout)
        _check_software(job, layout)
        _check_split(job, layout)
        _check_release(job, layout)
        if runs_on_deepspeed(layout):
            deepspeed.checked(job, layout)
    except Refusal as refused:
        return refused.reason
    return partial_refusal(job, layout)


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
    if not runs_transformers(job, layout) and software_of(job, layout).attention_kernel not in (
        None,
        "sdpa",
    ):
        return "Measured with PyTorch's attention and no CUDA graphs, in place of torchtitan's."
    return None


def _check_job(job: Job, layout: Layout) -> None:
    needs_bitsandbytes = job.weight_bits < 16 or job.optimizer == "adamw-8bit"
    theirs = runs_transformers(job, layout)
    attention = transformers_model.attention_implementation(job, layout) if theirs else ""
    package = "flash_attn_interface" if attention.endswith("3") else "flash_attn"
    own_command = "so only your own command can time this job"
    refuse(
        (job.task != "lm", f"the built-in workload has no {job.task.upper()}, {own_command}"),
        (
            job.sample_lengths or job.joins_samples or job.image_tokens,
            f"the built-in workload trains on full rows of text, {own_command}",
        ),
        (job.trained_parts, f"the built-in workload freezes no part of a model, {own_command}"),
        (layout.fused_loss == "chunked", f"the chunked loss is TRL's own, {own_command}"),
        (
            job.architecture.experts > 1 and not job.stacks_experts,
            f"the built-in workload has the experts of transformers 5, {own_command}",
        ),
        (
            "flash" in attention and (job.on_cpu or not find_spec(package)),
            f"{attention} needs a GPU and the package flash-attn; --attention eager does not",
        ),
        (
            not (theirs or job.model.is_plain),
            f"{job.model.short_name} is not a plain decoder, so the built-in workload runs it only "
            "through transformers: on torch or DeepSpeed, without pp, ep or ring attention",
        ),
        (job.architecture.labels, "the built-in workload does not train classifiers"),
        (job.mtp_layers, "the built-in workload has no extra prediction layers"),
        (job.optimizer == "adamw-bf16-moments", "the built-in workload has no bf16 moments"),
        (
            job.optimizer == "muon"
            and not runs_on_deepspeed(layout)
            and (layout.zero or layout.tp > 1),
            "torch's Muon needs whole matrices, so zero 0 and tp 1",
        ),
        (job.precision in ("fp8", "fp4"), f"the built-in workload has no {job.precision}"),
        (
            job.lora_rank and not runs_transformers(job, layout),
            "LoRA trials need data parallelism alone, or DeepSpeed's Ulysses",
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


def _check_release(job: Job, layout: Layout) -> None:
    if not runs_transformers(job, layout):
        return
    for feature, release in transformers_model.newer_features(job, layout).items():
        if _numbers(found := version("transformers")) < _numbers(release):
            raise Refusal(f"{feature} needs transformers {release} or later, and this is {found}")


def _numbers(release: str) -> list[int]:
    return [int(number) for number in release.split(".")[:2]]


def _check_software(job: Job, layout: Layout) -> None:
    named = applying(job, layout)
    blank: dict[str, Any] = dict.fromkeys(named.keys() - {"implementation"})
    usual = software_of(job, replace(layout, **blank))
    asked = {key: value for key, value in named.items() if value != getattr(usual, key)}
    fixed: dict[str, object] = dict(_FIXED)
    if layout.recompute == "selective":
        fixed["recompute_modules"] = usual.recompute_modules
    if not runs_on_deepspeed(layout):
        fixed |= {"grad_precision": usual.grad_precision, "dp_overlap": True, "cp_mode": "ring"}
    if not runs_transformers(job, layout):
        fixed |= {"attention_kernel": "sdpa", "fused_loss": own_loss(job, layout)}
    elif transformers_model.liger_kernels(job, layout) and (
        job.on_cpu or not find_spec("liger_kernel")
    ):
        raise Refusal("transformers' fused loss needs a GPU and the package liger-kernel")
    for key in fixed:
        if key in asked and asked[key] != fixed[key]:
            value = ",".join(asked[key]) if key == "recompute_modules" else str(asked[key]).lower()
            raise Refusal(f"the built-in workload cannot run {key} {value}")


def _check_split(job: Job, layout: Layout) -> None:
    shape, side = job.shape, layout.grid_side
    ring = layout.cp > 1 and not runs_on_deepspeed(layout)
    tensor = expert_tp(layout) if shape.is_moe else layout.tp
    splits = [("tokens", job.seq_len, layout.cp * (2 if ring else 1))]
    if layout.tensor_grid:
        batch_parts = side * (side if layout.tp_mode == "3d" else layout.tp_depth)
        splits += [("heads", shape.heads, side), ("sequences", layout.micro_batch, batch_parts)]
        widths = (shape.hidden, shape.q_width, shape.ffn_hidden)
        splits += [
            ("columns", width, side**2 if layout.tp_mode == "3d" else side) for width in widths
        ]
    elif not runs_transformers(job, layout):
        splits += [("heads", shape.heads, layout.tp), ("FFN columns", shape.ffn_hidden, tensor)]
        splits += [("KV columns", 2 * shape.kv_width, layout.tp)]
        splits += [("tokens", job.seq_len // layout.cp, layout.tp if layout.splits_sequence else 1)]
    splits += [
        ("experts", shape.experts, layout.ep),
        ("ranks", layout.shards * layout.tp // shard_groups(layout), layout.ep * tensor),
    ]
    refuse(
        *((n % parts, f"{n} {what} do not split {parts} ways") for what, n, parts in splits),
        (
            tensor != layout.tp and not (tensor == 1 and layout.splits_sequence),
            "the built-in workload runs expert_tp at tp, or at 1 with sequence parallelism",
        ),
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
