"""Bytes that a forward pass keeps for the backward pass, for each token of a micro-batch.

The count follows Korthikanti et al., arXiv 2205.05198, section 4, and extends it to gated MLPs,
grouped queries, flash attention, experts and frozen weights.
"""

from dataclasses import dataclass

from autotune.training.frameworks import Code, code_of, frameworks
from autotune.training.job import Job
from autotune.training.layout import Layout
from autotune.training.memo import reads
from autotune.training.stages import GRID, share_of


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenBytes:
    kept: float  # by one layer, from its forward pass to its backward pass
    working: float  # on top of that, during one layer's backward pass
    boundary: float  # one layer's input
    loss: float  # at the peak of the loss
    head: float  # kept by the last norm and the output layer


def stream_parts(layout: Layout) -> int:
    """Ranks over which the residual stream is split. Plain 1d repeats it on every one."""
    return layout.tp if layout.sequence_parallel or layout.tp_mode != "1d" else 1


def stream_value_bytes(job: Job, layout: Layout) -> int:
    """Under autocast the embedding stays fp32, and with it every residual sum."""
    return 4 if _autocasts(job, layout) and not job.lora_rank else job.value_bytes


def _autocasts(job: Job, layout: Layout) -> bool:
    fp32_weights = frameworks()[layout.framework].fsdp or layout.tp_mode != "1d"
    mixed = fp32_weights and layout.zero == 0 and job.value_bytes == 2
    return mixed and code_of(job, layout.framework).autocast


@reads(*GRID, "cp", "sequence_parallel", "recompute", "zero")
def token_bytes(job: Job, layout: Layout) -> TokenBytes:
    shape, code, value = job.shape, code_of(job, layout.framework), job.value_bytes
    boundary = stream_value_bytes(job, layout) * shape.hidden / stream_parts(layout)
    scores = _score_bytes(job, layout, code)
    norm = _norm_bytes(job, layout, code)
    whole = 2 * norm + _attention_bytes(job, layout, code) + scores + _mlp_bytes(job, layout, code)
    kept = whole
    if layout.recompute == "full":
        kept = boundary
    elif layout.recompute == "selective":
        operators = frameworks()[layout.framework].selective == "operators"
        kept = boundary + _every_other_matmul_bytes(job, layout) if operators else whole - scores
    ffn = value * shape.experts_per_token * shape.ffn_hidden / layout.tp
    score_gradients = 2 * value * _scores(job, layout) * (1 if code.fused_softmax else 4 / value)
    repeated = whole - kept if layout.recompute != "none" else 0.0
    working = repeated + boundary + max((1 + shape.gated) * ffn, score_gradients)
    if shape.gated and code.rms_norm != "fused":  # the last norm's own, in four fp32 steps
        working = max(working, norm + 16 * shape.hidden / stream_parts(layout))
    share = share_of(job, layout)
    return TokenBytes(
        kept=kept,
        working=working,
        boundary=boundary,
        loss=share.vocab * share.logit_bytes / (layout.tp_depth * code.loss_chunks),
        head=norm + (0 if job.lora_rank else _input_bytes(job, layout, code)),
    )


def _norm_bytes(job: Job, layout: Layout, code: Code) -> float:
    each = _normed_value_bytes(job, code, stream_value_bytes(job, layout))
    return each * job.shape.hidden / stream_parts(layout)


def _normed_value_bytes(job: Job, code: Code, input_bytes: int) -> int:
    if not job.shape.gated or code.rms_norm == "fused":
        return input_bytes
    normalised = input_bytes if code.rms_norm == "written" else 4
    return 4 + (0 if job.lora_rank else normalised)  # only the scale's gradient needs them


def _input_bytes(job: Job, layout: Layout, code: Code) -> float:
    """A norm's output, as the linear layers after it keep it."""
    parts = stream_parts(layout) if code.regathers or layout.tp_mode != "1d" else 1
    return job.value_bytes * job.shape.hidden / parts


def _readers(job: Job, layout: Layout, names: tuple[str, ...]) -> int:
    """Copies of an input that these layers keep. A frozen layer keeps none."""
    trained = sum(name in job.lora_targets for name in names) if job.lora_rank else len(names)
    each_casts_its_own = _autocasts(job, layout) and (job.shape.gated or job.lora_rank)
    return trained if each_casts_its_own else min(trained, 1)


def _dropout_mask_bytes(job: Job, layout: Layout, code: Code) -> float:
    return code.dropout * _mask_bytes(job) * job.shape.hidden / stream_parts(layout)


def _mask_bytes(job: Job) -> int:
    return job.value_bytes if job.on_cpu else 1


def _attention_bytes(job: Job, layout: Layout, code: Code) -> float:
    shape = job.shape
    q = shape.q_width / layout.tp
    kv = q if job.attention == "eager" else max(shape.kv_width / layout.tp, shape.head_dim)
    inner = 2 * q + 2 * kv
    normed = shape.qk_norm * (shape.q_width + shape.kv_width) / layout.tp
    if code.keeps_unrotated and not shape.learned_positions and job.attention == "flash":
        inner += q + kv
    if layout.cp > 1:  # the output is kept as attention laid it out, and again by token
        inner += q
    inputs = _readers(job, layout, ("q", "k", "v")) * _input_bytes(job, layout, code)
    norms = normed * _normed_value_bytes(job, code, job.value_bytes)
    return inputs + job.value_bytes * inner + norms + _dropout_mask_bytes(job, layout, code)


def _scores(job: Job, layout: Layout) -> float:
    return job.shape.heads * job.seq_len / layout.tp if job.attention == "eager" else 0.0


def _score_bytes(job: Job, layout: Layout, code: Code) -> float:
    value = job.value_bytes
    if job.on_cpu and code.attention_dropout and job.attention == "flash":
        # torch's fused CPU kernel has no dropout, so attention is written out in fp32.
        return 12 * job.shape.heads * job.seq_len / layout.tp
    each = value if code.fused_softmax or value == 4 else 4 + value
    if code.attention_dropout:
        each += _mask_bytes(job) + (value if code.fused_softmax else 0)
    return each * _scores(job, layout)


def _mlp_bytes(job: Job, layout: Layout, code: Code) -> float:
    shape = job.shape
    wide = (2 if code.fused_gate else 3) if shape.gated else 1 + 3 * code.written_gelu
    wide += _readers(job, layout, ("down",))
    inner = job.value_bytes * wide * shape.ffn_hidden / layout.tp
    entries = ("gate", "up") if shape.gated else ("up",)
    inputs = _readers(job, layout, entries) * _input_bytes(job, layout, code)
    if shape.is_moe:  # each chosen expert gets a copy of the token, and its output is weighted
        inner += 2 * job.value_bytes * shape.hidden / stream_parts(layout)
    adapters = job.value_bytes * job.lora_rank * len(job.lora_targets)
    mask = _dropout_mask_bytes(job, layout, code)
    return inputs + shape.experts_per_token * inner + adapters + mask


def _every_other_matmul_bytes(job: Job, layout: Layout) -> float:
    """torchtitan's policy keeps attention's output and those of q, v, gate and down."""
    shape = job.shape
    inner = 2 * shape.q_width + shape.kv_width + shape.experts_per_token * shape.ffn_hidden
    return job.value_bytes * (inner / layout.tp + shape.hidden)
