"""The logits of one micro-batch: what the loss holds of them, and how it moves them."""

from dataclasses import dataclass

from autotune.frameworks.software import model_code, software_of
from autotune.jobs.training.caching import reads
from autotune.jobs.training.stages import GRID, share_of, tokens_of
from autotune.specs.settings.training import Job, Layout

# torchtitan's ChunkedLossWrapper, as our export sets it.
_LEAST_CHUNKS = 8
_MOST_CHUNK_TOKENS = 1024


@dataclass(frozen=True, kw_only=True, slots=True)
class Loss:
    tokens: float
    chunks: float  # the output layer and the loss take the tokens in this many turns
    peak_bytes: float
    moved_bytes: float


@reads(*GRID, "cp", "micro_batch")
def loss_of(job: Job, layout: Layout) -> Loss:
    code, software, model = model_code(job, layout), software_of(job, layout), job.architecture
    tokens, vocab = tokens_of(job, layout).count / layout.tp_depth, share_of(job, layout).vocab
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
