"""Bytes that a forward pass keeps for the backward pass: those of the blocks, and the logits."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.frameworks.profile import framework
from autotune.frameworks.software import model_code, software_of
from autotune.jobs.training.caching import reads
from autotune.jobs.training.lengths import Rows
from autotune.jobs.training.stages import (
    GRID,
    PIPELINE,
    attended,
    execution_of,
    recomputed_share,
    share_of,
    stages_of,
)
from autotune.specs.models.architecture import Block, weighted
from autotune.specs.models.execution import Execution
from autotune.specs.models.parts.part import Saved
from autotune.specs.settings.training import Job, Layout

_SETTINGS = (*GRID, "cp", "sequence_parallel", "recompute", "recompute_modules", "zero")
_NARROW_BYTES = {"fp8": 1.0, "fp4": 0.5625}
# Offloading checkpoints moves them all. Without them, Megatron's recipes move over half of what
# the layers keep, since the link to the host carries no more during a forward pass.
_OFFLOADED_SHARE = 0.6
_RESIDENT_CHECKPOINTS = 2  # one in use, and one on its way

# torchtitan's ChunkedLossWrapper, as our export sets it.
_LEAST_CHUNKS = 8
_MOST_CHUNK_TOKENS = 1024
# TRL 1.21, kernels/chunked_logprob.py. Without Triton, a tile takes a mask and seven fp32 copies.
_TILE_TOKENS, _TILE_VOCAB = 4096, 32768
_WRITTEN_TILE_BYTES = 1 + 7 * 4


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenBytes:
    whole: list[float]  # kept by a block of each kind that recomputes nothing
    kept: list[float]  # by one that recomputes as the layout says
    most_kept: float  # the largest of those
    working: float  # on top of that, during one block's backward pass
    head: float  # kept by the last norm and the output layer


class StageBytes(NamedTuple):
    """For each token of one micro-batch, over all of a stage's layers."""

    kept: float
    offloaded: float
    lingering: float  # still held as the backward pass ends


@reads(*_SETTINGS)
def token_bytes(job: Job, layout: Layout, rows: Rows) -> TokenBytes:
    model, (run, length) = job.architecture, attended(job, execution_of(job, layout), rows)
    boundary = run.stream_bytes * model.hidden / run.split.stream_parts
    modules = software_of(job, layout).recompute_modules or ()
    wholes, kept, working = [], [], model.norm.backward_bytes(run)
    for block in model.kinds:
        saved = [part.saved(run, length) for part in block.parts]
        wide = sum(each.whole for each in saved)
        narrowed = 1 - _narrowed_bytes(block, run) / wide
        wholes.append(wide * narrowed)
        if layout.recompute == "none":
            kept.append(wholes[-1])
        elif layout.recompute == "full":
            kept.append(boundary)
        elif "per_op" in modules:
            kept.append(boundary + sum(each.per_operator for each in saved))
        else:
            dropped = sum(_dropped_bytes(each, modules) for each in saved)
            kept.append(max(boundary, (wide - dropped) * narrowed))
        gradients = max(each.gradients for each in saved)
        if job.frozen and layout.recompute == "full":
            gradients += _unsaved_inputs(block, run)
        working = max(working, wholes[-1] - kept[-1] + boundary + gradients)
    head_input = 0 if job.frozen else run.input_bytes(model.hidden)
    return TokenBytes(
        whole=wholes,
        kept=kept,
        most_kept=max(kept),
        working=working,
        head=model.norm.saved(run, length).whole + head_input,
    )


def forward_bytes(job: Job, layout: Layout, length: int) -> float:
    """Returns a token's peak in a pass without gradients: the stream, and one part's tensors."""
    model, run = job.architecture, execution_of(job, layout)
    parts = [part for block in model.kinds for part in block.parts]
    inner = max(
        run.value_bytes * part.inner_width(run.split) + part.saved(run, length).scores
        for part in parts
    )
    # An adapter's output waits beside its layer's, to be added.
    adapted = max((each.outputs for part in parts for each in part.adapted(run)), default=0)
    return 4 * run.stream_bytes * model.hidden + inner + run.value_bytes * adapted


@reads("framework")
def merged_bytes(job: Job, layout: Layout) -> tuple[float, float]:
    """Returns the size of all the experts with their adapters added, and that of one block's."""
    model, run = job.architecture, execution_of(job, layout)
    sizes = [job.value_bytes * block.merged_weights(run) for block in model.kinds]
    return weighted(model.counts, sizes), max(sizes)


def _unsaved_inputs(block: Block, run: Execution) -> float:
    """Returns the inputs of its matmuls, which a frozen layer makes again though it saves none."""
    merges = block.merged_weights(run)  # so those of its experts are saved
    frozen = (each for each in block.linears if each.experts == 1 or not merges)
    values = sum(each.experts_per_token * each.inputs for each in frozen)
    return run.value_bytes * values / run.split.tp


def _dropped_bytes(saved: Saved, modules: tuple[str, ...]) -> float:
    """A part's modules may lie one inside another, so the largest of those named counts."""
    named = [saved.modules.get(name, 0.0) for name in modules if name != "core_attn"]
    return max(named, default=0.0) + ("core_attn" in modules) * saved.scores


def _narrowed_bytes(block: Block, run: Execution) -> float:
    """Returns what Transformer Engine saves by keeping its matmuls' inputs in fp8 or fp4."""
    if run.precision not in _NARROW_BYTES or not run.code.saves_narrow or run.frozen:
        return 0.0
    split, values = run.split, 0.0
    for part in block.parts:
        # Attention keeps its output in 16 bits for itself.
        for each in (e for e in part.fused_linears() if e.name not in ("o", "router")):
            cut = each.cut == "inputs" or each.experts > 1
            values += (
                each.experts_per_token * each.inputs / (split.tp if cut else split.stream_parts)
            )
    return values * (run.value_bytes - _NARROW_BYTES[run.precision])


@reads(*_SETTINGS, *PIPELINE, "recompute_layers")
def bytes_by_stage(job: Job, layout: Layout, rows: Rows) -> list[StageBytes]:
    """In the order of `stages_of`."""
    each, software, found = token_bytes(job, layout, rows), software_of(job, layout), []
    # Under FSDP1, the hook that reshards a frozen layer holds its input and that input's gradient.
    # FSDP2 does not, but no setting tells the two apart, so this errs on the safe side.
    # Source: torch, distributed/fsdp/_runtime_utils.py, _register_post_backward_reshard_only_hook.
    hooked = job.frozen and layout.zero and framework(layout.framework).fsdp
    hooked = hooked and software.implementation == "transformers" and layout.recompute == "full"
    for stage in stages_of(job, layout):
        share = recomputed_share(layout, stage)
        recomputed = share * weighted(stage.counts, each.kept)
        kept = recomputed + (1 - share) * weighted(stage.counts, each.whole)
        offloaded = 0.0
        if software.activation_offload and layout.recompute == "full":
            offloaded = max(0.0, recomputed - _RESIDENT_CHECKPOINTS * each.most_kept)
        elif software.activation_offload:
            offloaded = _OFFLOADED_SHARE * kept
        lingering = 2 * (recomputed - offloaded) if hooked else 0.0
        found.append(StageBytes(kept - offloaded, offloaded, lingering))
    return found


@dataclass(frozen=True, kw_only=True, slots=True)
class Loss:
    tokens: float
    chunks: float  # the output layer and the loss take the tokens in this many turns
    peak_bytes: float
    moved_bytes: float
    recomputed: bool = False  # the backward pass makes the logits again


@reads(*GRID)
def loss_of(job: Job, layout: Layout, rank_tokens: float) -> Loss:
    code, software, model = model_code(job, layout), software_of(job, layout), job.architecture
    tokens, vocab = rank_tokens / layout.tp_depth, share_of(job, layout).vocab
    if software.fused_loss == "chunked":
        return _tiled_loss(job, layout, tokens)
    unfused = (vocab < model.vocab and code.split_logit_bytes) or code.logit_bytes
    held = moved = unfused
    if software.fused_loss != "none":  # a fused kernel writes the gradient over the logits
        held = code.fused_logit_bytes
        moved = held - job.value_bytes if job.value_bytes == 2 else held
    chunks, kept = 1.0, 0.0
    if software.fused_loss == "linear_cross_entropy":
        kept = tokens * model.hidden * job.value_bytes  # the gradient of the output layer's input
        if software.implementation == "transformers":
            # Liger sizes a chunk's logits like that input, and writes their gradient over them.
            chunks, moved = min(tokens, max(1.0, vocab / model.hidden)), job.value_bytes
        else:
            chunks, held = min(tokens, max(_LEAST_CHUNKS, tokens / _MOST_CHUNK_TOKENS)), unfused
    logits = tokens * vocab
    held = max(held, 2 * job.value_bytes)
    if layout.tp_mode in ("2d", "2.5d"):  # SUMMA double-buffers the output layer's blocks
        held += 2 * job.value_bytes
    # Each prediction layer has logits of its own, of which one copy waits for the backward pass.
    waiting = job.mtp_layers * (kept or logits * min(4, held / 2))
    return Loss(
        tokens=tokens,
        chunks=chunks,
        peak_bytes=logits * held / chunks + kept + waiting,
        # Each copy of the logits is written once and read about twice.
        moved_bytes=3 * logits * moved,
    )


def _tiled_loss(job: Job, layout: Layout, tokens: float) -> Loss:
    model, value = job.architecture, job.value_bytes
    rows, columns = min(tokens, _TILE_TOKENS), min(model.vocab, _TILE_VOCAB)
    tile = rows * (value * _TILE_VOCAB + job.on_cpu * _WRITTEN_TILE_BYTES * columns)
    # The gradients of its input and of its weights are summed in fp32.
    sums = 4 * (tokens * model.hidden + (0 if job.frozen else share_of(job, layout).head))
    return Loss(
        tokens=tokens,
        chunks=tokens / rows,
        peak_bytes=tile + sums + value * tokens * model.hidden,
        moved_bytes=6 * value * tokens * model.vocab,
        recomputed=True,
    )
