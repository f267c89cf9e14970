"""What a vision tower and its projector train, compute and keep, for one of a batch's samples."""

from dataclasses import replace
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from autotune.costs.model import KernelCosts, total
from autotune.jobs.training.lengths import samples_of
from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.towers import Tower, tower_of
from autotune.specs.operations import Matmul, backward_of
from autotune.specs.settings.training import Job


class TowerBytes(NamedTuple):
    kept: float  # until the backward pass has left the language model
    working: float  # on top of that, within one of its blocks


def trained_tower_parameters(job: Job) -> float:
    """Returns those of the towers and the projector that the optimizer updates."""
    whole = job.architecture.tower_parameters
    if job.trains("tower") == job.trains("projector"):
        return whole if job.trains("tower") else 0
    tower = _tower(job)
    return whole - tower.projector if job.trains("tower") else tower.projector


@lru_cache(maxsize=256)
def tower_seconds(
    job: Job, run: Execution, recomputes: bool, rows: float, costs: KernelCosts
) -> float:
    """Returns its time in a micro-batch of so many rows. Every tensor rank runs all of it."""
    tower, run, tokens = _tower(job), _as_run(job, run), rows * _tokens_in_a_row(job)
    patches = Tokens(tokens * tower.patches_per_token, 0, tower.span(job.image_tokens))
    block = tower.block.operations(run, patches)
    projector = Matmul(
        tokens,
        job.architecture.hidden,
        tower.projector / job.architecture.hidden,
        run.precision,
        frozen=not job.trains("projector"),
    )
    blocks, projecting = total(costs, *block), total(costs, projector)
    if job.trains("tower"):
        blocks += recomputes * blocks + total(costs, *backward_of(block))
    if job.trains("tower") or job.trains("projector"):
        projecting += total(costs, *projector.backward())
    return tower.layers * blocks + projecting


@lru_cache(maxsize=256)
def tower_bytes(job: Job, run: Execution, recomputes: bool) -> TowerBytes:
    """Returns those for one row of a micro-batch. A frozen tower keeps only its output."""
    tower, run = _tower(job), _as_run(job, run)
    patches = _tokens_in_a_row(job) * tower.patches_per_token
    saved = [part.saved(run, tower.span(job.image_tokens)) for part in tower.block.parts]
    whole, stream = sum(each.whole for each in saved), run.stream_bytes * tower.hidden
    gradients = max(each.gradients for each in saved)
    # Each projector keeps its input, that input's norm, and both sides of its activation.
    projector = (
        4 * stream * tower.projectors if job.trains("projector") or job.trains("tower") else 0
    )
    if not job.trains("tower"):
        return TowerBytes(patches * projector, patches * (3 * stream + 2 * gradients))
    kept = tower.layers * (stream if recomputes else whole) + projector
    return TowerBytes(patches * kept, patches * (recomputes * whole + stream + gradients))


@lru_cache(maxsize=64)
def _tower(job: Job) -> Tower:
    return tower_of(job.model.hf_config or {}, job.architecture)


def _tokens_in_a_row(job: Job) -> float:
    samples = job.seq_len / fmean(map(sum, samples_of(job))) if job.packing else 1
    return job.image_tokens * samples


def _as_run(job: Job, run: Execution) -> Execution:
    """It gets no adapters, no narrow matmuls and no padding."""
    precision = "bf16" if run.precision in ("fp8", "fp4") else run.precision
    code = replace(run.code, dropout=False, attention_dropout=False, written_gelu=False)
    # The towers that take whole images rotate q and k out of one tensor, which v keeps alive.
    code = replace(code, keeps_unrotated=not _tower(job).image_patches)
    run = replace(run, split=Split(), code=code, precision=precision, masked=False)
    return replace(run, frozen=not job.trains("tower"), lora_rank=0, lora_targets=())
