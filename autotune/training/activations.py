"""Bytes that a forward pass keeps for the backward pass, for each token of a micro-batch."""

from dataclasses import dataclass

from autotune.frameworks.profile import framework
from autotune.models.architecture import weighted
from autotune.settings.training import Job, Layout
from autotune.training.caching import reads
from autotune.training.stages import GRID, PIPELINE, execution_of, share_of, stages_of

_SETTINGS = (*GRID, "cp", "sequence_parallel", "recompute", "unsharded")


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenBytes:
    kept: list[float]  # by a block of each kind, from its forward pass to its backward pass
    most_kept: float  # the largest of those
    working: float  # on top of that, during one block's backward pass
    loss: float  # at the peak of the loss
    head: float  # kept by the last norm and the output layer


@reads(*_SETTINGS)
def token_bytes(job: Job, layout: Layout) -> TokenBytes:
    model, run = job.architecture, execution_of(job, layout)
    boundary = run.stream_bytes * model.hidden / run.split.stream_parts
    by_operator = framework(layout.framework).selective == "operators"
    kept, working = [], model.norm.backward_bytes(run)
    for block in model.kinds:
        saved = [part.saved(run, job.seq_len) for part in block.parts]
        whole = sum(each.whole for each in saved)
        selective = whole - sum(each.scores for each in saved)
        if by_operator:
            selective = boundary + sum(each.per_operator for each in saved)
        kept.append({"none": whole, "selective": selective, "full": boundary}[layout.recompute])
        working = max(working, whole - kept[-1] + boundary + max(e.gradients for e in saved))
    share = share_of(job, layout)
    head_input = 0 if job.lora_rank else run.input_bytes(model.hidden)
    return TokenBytes(
        kept=kept,
        most_kept=max(kept),
        working=working,
        loss=share.vocab * share.logit_bytes / (layout.tp_depth * run.code.loss_chunks),
        head=model.norm.saved(run, job.seq_len).whole + head_input,
    )


@reads(*_SETTINGS, *PIPELINE)
def kept_by_stage(job: Job, layout: Layout) -> list[float]:
    """Returns the bytes for each token, in the order of `stages_of`."""
    kept = token_bytes(job, layout).kept
    return [weighted(stage.counts, kept) for stage in stages_of(job, layout)]
