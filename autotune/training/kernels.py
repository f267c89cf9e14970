"""Seconds that one GPU computes for one micro-batch, forward and backward."""

from dataclasses import dataclass

from autotune.training.activations import stream_parts, stream_value_bytes
from autotune.training.frameworks import code_of, frameworks
from autotune.training.job import Job
from autotune.training.layout import Layout
from autotune.training.memo import reads
from autotune.training.rates import Rates
from autotune.training.stages import GRID, Linear, linears, share_of
from autotune.training.states import QUANTISED_BYTES, bytes_per_parameter

TILE_ELEMENTS = 128 * 256  # of the output, for one multiprocessor at a time
TENSOR_CORE_MULTIPLE = 8
UNALIGNED_SLOWDOWN = 3
FLASH_HEAD_MULTIPLE = 32
SETTINGS = (*GRID, "cp", "micro_batch", "sequence_parallel")


@dataclass(frozen=True, slots=True)
class Passes:
    forward: float
    backward: float

    def total(self, repeated: float) -> float:
        """With this share of the forward pass recomputed."""
        return self.forward * (1 + repeated) + self.backward


def matmul_seconds(rows: float, columns: float, depth: float, flops: float, rates: Rates) -> float:
    """Tiles of the output run in waves, and the last wave is never full."""
    padded_outputs = rows * columns + rates.tail_tiles * TILE_ELEMENTS
    compute = 2 * padded_outputs * (depth + rates.ramp_depth) / flops
    traffic = 2 * (rows * depth + depth * columns + rows * columns) / rates.bytes_per_second
    return (compute**2 + traffic**2) ** 0.5


def _linear(
    job: Job, rows: float, inputs: float, outputs: float, flops: float, rates: Rates
) -> Passes:
    forward = matmul_seconds(rows, outputs, inputs, flops, rates)
    backward = matmul_seconds(rows, inputs, outputs, flops, rates)
    if not job.lora_rank:  # a frozen weight needs no gradient
        backward += matmul_seconds(inputs, outputs, rows, flops, rates)
    return Passes(forward, backward)


def _tokens(job: Job, layout: Layout) -> float:
    return layout.micro_batch * job.seq_len / layout.cp


def _local_shape(layout: Layout, tokens: float, linear: Linear) -> tuple[float, float, float]:
    """Rows, inputs and outputs of one rank's part of a linear layer."""
    side = layout.grid_side
    if layout.tp_mode == "3d":
        return tokens / side, linear.inputs / side, linear.outputs / side
    if layout.tp_mode != "1d":
        return tokens / (side * layout.tp_depth), linear.inputs, linear.outputs / side
    if linear.splits_inputs:
        return tokens, linear.inputs / layout.tp, linear.outputs
    return tokens, linear.inputs, linear.outputs / layout.tp


@reads(*SETTINGS)
def layer_matmuls(job: Job, layout: Layout, rates: Rates) -> Passes:
    shape, tokens = job.shape, _tokens(job, layout)
    hidden, ffn = shape.hidden, shape.ffn_hidden
    fused = (
        Linear("q", hidden, shape.q_width + 2 * shape.kv_width),
        Linear("o", shape.q_width, hidden),
        Linear("up", hidden, ffn * (2 if shape.gated else 1)),
        Linear("down", ffn, hidden),
    )
    forward = backward = 0.0
    for linear in fused:
        copies = shape.experts / layout.ep if linear.in_mlp else 1
        rows = tokens * shape.experts_per_token / copies if linear.in_mlp else tokens
        passes = _linear(job, *_local_shape(layout, rows, linear), rates.layer_flops, rates)
        forward += copies * passes.forward
        backward += copies * passes.backward
    return Passes(forward, backward)


@reads(*SETTINGS)
def layer_attention(job: Job, layout: Layout, rates: Rates) -> Passes:
    shape, tokens = job.shape, _tokens(job, layout)
    heads = shape.heads / layout.tp
    if job.attention == "flash":
        window = min(shape.sliding_window or job.seq_len, job.seq_len)
        keys = window * (1 - window / (2 * job.seq_len)) + rates.attention_ramp_tokens / 2
        width = shape.head_dim + (0 if job.on_cpu else -shape.head_dim % FLASH_HEAD_MULTIPLE)
        forward = 4 * tokens * keys * heads * width / rates.attention_flops
        return Passes(forward, 2.5 * forward)  # five matmuls to the forward pass's two
    code, scores = code_of(job, layout.framework), tokens * job.seq_len * heads
    aligned = shape.head_dim % TENSOR_CORE_MULTIPLE == 0
    matmuls = 4 * scores * shape.head_dim / (rates.flops if aligned else rates.unaligned_flops)
    # The scores are written, softmaxed and read. Written out, scaling, masking and casts add more.
    trips = (4 if code.fused_softmax else 14) + (2.5 if code.attention_dropout else 0)
    traffic = scores * job.value_bytes * trips * rates.score_traffic_factor / rates.bytes_per_second
    return Passes(matmuls + traffic, 2 * matmuls + 1.5 * traffic)


@reads(*SETTINGS, "zero", "offload", "accumulates")
def layer_traffic(job: Job, layout: Layout, rates: Rates) -> Passes:
    """Norms, residual sums, activation functions, rotations and the summing of gradients."""
    shape, code, value = job.shape, code_of(job, layout.framework), job.value_bytes
    norm_trips = 18 if shape.gated and code.rms_norm != "fused" else 2
    dropout_trips = 2.5 if code.dropout else 0
    stream = 2 * (norm_trips + 3 + dropout_trips) * shape.hidden / stream_parts(layout)
    ffn_trips = (3 if code.fused_gate else 5) if shape.gated else 2 + 16 * code.written_gelu
    inner = ffn_trips * shape.experts_per_token * shape.ffn_hidden + 2 * shape.q_width
    if shape.gated:
        inner += (2 if code.fused_gate else 8) * (shape.q_width + shape.kv_width)
    if shape.is_moe:
        inner += 4 * shape.experts_per_token * shape.hidden
    # An adapter reads its layer's input, and writes, scales and adds an output as wide as its own.
    inner += sum(e.inputs + 6 * e.outputs for e in linears(shape) if e.name in job.lora_targets)
    per_token = stream_value_bytes(job, layout) * stream + value * inner / layout.tp
    forward = _tokens(job, layout) * per_token * rates.traffic_factor
    share = share_of(job, layout)
    trained = share.layer_adapters if job.lora_rank else share.layer
    summing = trained * _summing_bytes(job, layout, rates)
    unpacking = 0.0
    if job.weight_bits < 16:
        unpacking = share.layer * (QUANTISED_BYTES[job.weight_bits] + value)
    speed = rates.bytes_per_second
    return Passes((forward + unpacking) / speed, (1.5 * forward + unpacking + summing) / speed)


@reads(*SETTINGS)
def output_layer_seconds(job: Job, layout: Layout, rates: Rates) -> float:
    tokens, vocab = _tokens(job, layout) / layout.tp_depth, share_of(job, layout).vocab
    # GPT-2's 50,257 columns, unpadded, keep cuBLAS from its fast kernels.
    aligned = job.on_cpu or vocab * layout.tp % TENSOR_CORE_MULTIPLE == 0
    flops = rates.flops if aligned else max(rates.unaligned_flops, rates.flops / UNALIGNED_SLOWDOWN)
    matmuls = _linear(job, tokens, job.shape.hidden, vocab, flops, rates).total(0)
    # Each copy of the logits that the loss holds is written once and read about twice.
    loss_bytes = 3 * tokens * vocab * share_of(job, layout).logit_bytes
    return matmuls + loss_bytes * rates.loss_traffic_factor / rates.bytes_per_second


@reads(*GRID, "zero", "offload", "accumulates")
def embedding_seconds(job: Job, layout: Layout, rates: Rates) -> float:
    """Each micro-batch clears, fills and adds a dense gradient as large as the table."""
    table = 0.0 if job.lora_rank else share_of(job, layout).embedding
    return table * (job.value_bytes + _summing_bytes(job, layout, rates)) / rates.bytes_per_second


def _summing_bytes(job: Job, layout: Layout, rates: Rates) -> float:
    held = bytes_per_parameter(job, layout).gradients
    return (job.value_bytes + 2 * held) * rates.summing_traffic_factor


def recomputed(job: Job, layout: Layout) -> tuple[float, float, float]:
    """Shares of the forward matmuls, attention and element-wise work that run twice."""
    shape, profile = job.shape, frameworks()[layout.framework]
    if layout.recompute == "none":
        return 0.0, 0.0, 0.0
    if layout.recompute == "selective" and profile.selective == "attention":
        return 0.0, 1.0, 0.0
    mlp = shape.experts_per_token * shape.hidden * shape.ffn_hidden
    matrices = shape.attention_parameters + shape.experts_per_token * shape.expert_parameters
    if layout.recompute == "selective":  # k, o and up
        return (mlp + shape.hidden * (shape.kv_width + shape.q_width)) / matrices, 0.0, 1.0
    # torch's checkpoint stops once it has what the backward pass needs: before the last matmul.
    return 1 - profile.stops_recomputing_early * mlp / matrices, 1.0, 1.0
