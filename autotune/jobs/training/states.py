"""Bytes of weights, gradients and optimizer state on one pipeline rank, and where they live."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from autotune.frameworks.profile import StateBytes, framework
from autotune.frameworks.software import model_code, software_of
from autotune.jobs.training.caching import reads
from autotune.jobs.training.stages import (
    GRID,
    PIPELINE,
    SHARDING,
    Stage,
    share_of,
    stages_of,
    upcasts,
)
from autotune.jobs.training.vision import trained_tower_parameters
from autotune.specs.models.architecture import weighted
from autotune.specs.models.execution import Split
from autotune.specs.settings.training import Job, Layout

# Adam keeps two fp32 moments. bitsandbytes keeps them in 8 bits with an fp32 scale for each block
# of 256. Adafactor keeps a row and a column of each matrix, and Muon one fp32 momentum.
MOMENT_BYTES = {
    "adamw": 8.0,
    "adamw-bf16-moments": 4.0,
    "adamw-bf16": 4.0,
    "adamw-8bit": 2 + 8 / 256,
    "adafactor": 0.0,
    "muon": 4.0,
}
# 4 bits come with 0.127 bits of twice-quantised scales (Dettmers et al., arXiv 2305.14314).
QUANTISED_BYTES = {8: 1.0, 4: 4.127 / 8}
# ZeRO-3 keeps what it will need again within stage3_max_reuse_distance, 1e9 parameters: at the turn
# from forward to backward, the last half of that.
REUSED_PARAMETERS = 5e8
STATES = ("zero", "offload", "accumulates")
SETTINGS = (*GRID, *PIPELINE, *SHARDING, *STATES)


class States(NamedTuple):
    stage: Stage
    weights: float
    gradients: float
    optimizer: float
    host: float
    # Gathered or cast weights, buckets and whole gradients, at each moment of a step:
    at_loss: float
    in_backward: float  # as it starts
    reducing: float  # on top of that, from its second layer on
    at_last_layer: float
    at_embedding: float
    in_update: float
    casts: float = 0.0  # more at the first two, which layers keep unless they are recomputed
    lazy_gradients: bool = False  # made by the first backward pass, and not at start-up


@reads("framework", "tp_mode", *STATES)
def bytes_per_parameter(job: Job, layout: Layout) -> StateBytes:
    profile = framework(layout.framework)
    each = profile.state_bytes(
        precision="bf16" if job.precision in ("fp8", "fp4") else job.precision,
        zero=layout.zero,
        offload=layout.offload,
        tp_mode=layout.tp_mode,
        accumulates=layout.accumulates,
    )
    if job.precision == "fp32":
        return each
    wide = software_of(job, layout).grad_precision == "fp32"
    if job.optimizer == "adamw-bf16":
        return StateBytes(weights=2, gradients=4 if wide else 2)
    if profile.fsdp or not each.gradients:  # a gradient has the type of its parameter
        return each
    if wide:
        return replace(each, gradients=max(4, each.gradients), step=0)
    # The optimizer works on an fp32 copy of 16-bit gradients.
    return replace(each, gradients=2, step=4) if each.gradients > 2 else each


@lru_cache(maxsize=64)
def wide_share(job: Job) -> float:
    """Returns the share of the blocks' weights that quantisation leaves in 16 bits.

    transformers 5 stacks a model's experts in plain parameters, which bitsandbytes passes over. A
    bare shape names no model code, and is taken to have linear layers for experts.
    """
    model = job.architecture
    if job.model.source == "shape" or not job.stacks_experts:
        return 0.0
    experts = weighted(model.counts, (b.expert_parameters_on_rank(Split()) for b in model.kinds))
    return experts / weighted(model.counts, (block.parameters for block in model.kinds))


def _layer_bytes(job: Job, unquantised: float) -> float:
    if job.weight_bits not in QUANTISED_BYTES:
        return unquantised
    wide = wide_share(job)
    return (1 - wide) * QUANTISED_BYTES[job.weight_bits] + wide * job.value_bytes


def frozen_bytes(
    job: Job, layout: Layout, layer_parameters: float, table_parameters: float
) -> float:
    """Of a frozen language model. The embedding and the output layer are never quantised."""
    if not job.frozen:
        return 0.0
    wide = 4 if job.weight_bits == 32 or upcasts(job, layout) else job.value_bytes
    return layer_parameters * _layer_bytes(job, wide) + table_parameters * wide


def gathered_bytes(job: Job, layer_parameters: float, table_parameters: float) -> float:
    """Of that base model as it is gathered for a pass, which casts any fp32 weights first."""
    if not job.frozen:
        return 0.0
    each = _layer_bytes(job, job.value_bytes)
    return layer_parameters * each + table_parameters * job.value_bytes


def frozen_shard_bytes(job: Job, layout: Layout, stage: Stage) -> float:
    return frozen_bytes(job, layout, stage.blocks_shard, stage.tables / layout.zero_ranks)


def _copy_bytes(job: Job, layout: Layout, parameters: float) -> float:
    """Returns a rank's part of frozen weights that are loaded and sharded like trained ones."""
    shards = layout.zero_ranks if layout.shards_weights else 1
    return bytes_per_parameter(job, layout).weights * parameters / shards


def reference_bytes(job: Job, layout: Layout) -> float:
    """Returns those of a reference model. Source: TRL 1.21, models/utils.py, prepare_deepspeed."""
    model = job.architecture
    if not job.frozen:
        return _copy_bytes(job, layout, model.parameters)
    tables = model.table_parameters * (2 - model.tied_embeddings)
    shards = layout.zero_ranks if layout.shards_weights else 1
    return frozen_bytes(job, layout, model.parameters - tables, tables) / shards


def _moment_bytes(job: Job, stage: Stage) -> float:
    """Returns the mean for a trained parameter. Muon leaves the tables to AdamW."""
    each = MOMENT_BYTES[job.optimizer]
    if job.optimizer != "muon" or job.frozen:
        return each
    return each + (MOMENT_BYTES["adamw"] - each) * stage.tables / max(1.0, stage.trained)


@reads(*SETTINGS)
def states_of(job: Job, layout: Layout) -> list[States]:
    formula = _torch_states if framework(layout.framework).fsdp else _zero_states
    first, *others = (formula(job, layout, stage) for stage in stages_of(job, layout))
    if not job.frozen and layout.offload != "full":  # a frozen tower beside a trained model
        tower = job.architecture.tower_parameters - trained_tower_parameters(job)
        first = first._replace(weights=first.weights + _copy_bytes(job, layout, tower))
    return [first, *others]


def _zero_states(job: Job, layout: Layout, stage: Stage) -> States:
    """Source: Rajbhandari et al., arXiv 1910.02054, and DeepSpeed's own estimators."""
    profile, each = framework(layout.framework), bytes_per_parameter(job, layout)
    share, zero = share_of(job, layout), layout.zero
    whole, shard = stage.trained, stage.trained_shard
    updated = shard if zero >= 1 else whole
    weights = each.weights * whole + frozen_bytes(job, layout, stage.blocks, stage.tables)
    if zero == 3:
        weights = each.weights * shard + frozen_shard_bytes(job, layout, stage)
    gradients = each.gradients * (shard if zero >= 2 else whole)
    optimizer = (each.master + _moment_bytes(job, stage)) * updated
    stepping = each.step * (min(updated, profile.step_elements) if zero == 3 else updated)
    host = 0.0
    if layout.offload != "none":
        host, optimizer, stepping = optimizer + 4 * updated, 0.0, 0.0
        if zero >= 2:
            gradients = 0.0
    if layout.offload == "full":
        host, weights = host + weights, 0.0
    value = job.value_bytes
    table = max(stage.first * share.embedding, stage.last * share.head)
    bucket = min(profile.bucket_elements, whole) if zero or layout.shards > 1 else 0.0
    # A gradient is whole until it is reduced, or added to the one already there. Transformer
    # Engine and DeepSpeed keep the room for it throughout.
    layer_gradient = value * max(share.trained)
    table_gradient = 0.0 if job.frozen else value * table
    # DeepSpeed gathers a module at a time. The others gather a layer, and the next one beside it.
    reused = max(
        *share.blocks, REUSED_PARAMETERS if profile.runs_zero_engine else 2 * max(share.blocks)
    )
    reused = min(stage.blocks, reused)
    gathered = (
        (gathered_bytes(job, reused, table) or value * (table + reused)) if zero == 3 else 0.0
    )
    # Stage 2 makes its buckets for each backward pass: one fills while another is reduced.
    held = value * bucket * (2 if zero == 2 else 1) + layer_gradient
    if zero == 2 and table > profile.bucket_elements > 0:
        table_gradient *= 3  # a gradient that no bucket holds is copied twice to be reduced
    return States(
        stage=stage,
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        host=host,
        at_loss=layer_gradient if zero == 2 else held + gathered,
        in_backward=held + gathered + stage.last * table_gradient,
        reducing=0.0,
        at_last_layer=held + gathered,
        at_embedding=held + table_gradient,
        in_update=stepping,
    )


def _torch_states(job: Job, layout: Layout, stage: Stage) -> States:
    """DDP and FSDP2, whose trained parameters are cast for each pass where they are fp32."""
    sharded, each = layout.zero > 0, bytes_per_parameter(job, layout)
    held = stage.trained_shard if sharded else stage.trained
    frozen = frozen_bytes(job, layout, stage.blocks, stage.tables)
    weights = each.weights * held + (frozen_shard_bytes(job, layout, stage) if sharded else frozen)
    gradients, optimizer = each.gradients * held, _moment_bytes(job, stage) * held
    host = 0.0
    if layout.offload != "none":
        host, weights, gradients, optimizer = weights + gradients + optimizer, 0.0, 0.0, 0.0
    # DDP's buckets are the gradients themselves, except under the Trainer.
    by_layer = sharded or (
        model_code(job, layout).casts_by_layer and each.weights > job.value_bytes
    )
    in_buckets = not by_layer and layout.shards > 1 and not _runs_trainer(job, layout)
    return States(
        stage=stage,
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        host=host,
        lazy_gradients=not in_buckets,
        **(_fsdp_buffers if by_layer else _ddp_buffers)(job, layout, stage),
    )


def _runs_trainer(job: Job, layout: Layout) -> bool:
    return software_of(job, layout).implementation == "transformers"


def _ddp_buffers(job: Job, layout: Layout, stage: Stage) -> dict[str, float]:
    share, value, each = share_of(job, layout), job.value_bytes, bytes_per_parameter(job, layout)
    cast, gradient = value if value < each.weights else 0, each.gradients
    trainer = _runs_trainer(job, layout)
    buckets = gradient * stage.trained if layout.shards > 1 and trainer else 0.0
    table = 0.0 if job.frozen else stage.first * share.embedding
    head = 0.0 if job.frozen else stage.last * share.head
    layers = stage.trained - (0.0 if job.frozen else stage.tables)
    one_layer = layers / max(1, stage.layers)
    # A gradient is whole until it is added to the one already there.
    adds = layout.accumulates or (layout.shards > 1 and not trainer)
    tied = gradient * head if job.architecture.tied_embeddings and stage.first else 0.0
    return {
        "at_loss": buckets + cast * (one_layer + head),
        "in_backward": buckets + cast * one_layer + (tied if adds else gradient * head),
        "casts": cast * (layers - one_layer),
        "reducing": 0.0,
        "at_last_layer": buckets + cast * one_layer + adds * tied,
        "at_embedding": buckets + (2 * tied + adds * tied if tied else adds * gradient * table),
        "in_update": buckets + _update_bytes(job, layout),
    }


def _fsdp_buffers(job: Job, layout: Layout, stage: Stage) -> dict[str, float]:
    """Source: torch 2.13, distributed/fsdp/_fully_shard/_fsdp_{param_group,collectives}.py."""
    share, value = share_of(job, layout), job.value_bytes
    code, trains = model_code(job, layout), not job.frozen
    trained_layer = max(share.trained)
    layer = value * trained_layer + gathered_bytes(job, max(share.blocks), 0.0)
    tied = job.architecture.tied_embeddings and layout.pp == 1
    in_root = tied or code.tables_in_root
    # A pipeline gathers once a step, and sums its micro-batches' gradients unsharded.
    stays = layout.zero in (1, 2) or layout.pp > 1
    gradient = bytes_per_parameter(job, layout).gradients
    sums = gradient * stage.trained if layout.pp > 1 else 0.0
    root = value * stage.tables if in_root or stays else 0.0
    head = trains * stage.last * share.head
    # To be reduced, a unit's gradients are copied into one tensor, which outlives them.
    reduced = gradient * (1 + 1 / layout.zero_ranks)
    head_gradient = (value if in_root else gradient) * head
    tables = trains * (stage.tables if in_root else max(head, stage.first * share.embedding))
    every_layer = value * (stage.trained - trains * stage.tables) + gathered_bytes(
        job, stage.blocks, 0
    )
    gathered = every_layer if stays else min(2 * layer, every_layer)
    return {
        # A loss that the model computes itself is already inside the root's backward pass.
        "at_loss": sums + root + (gathered if stays or code.tables_in_root else 0),
        "in_backward": sums + root + gathered + head_gradient,
        "reducing": max(0.0, reduced * trained_layer - (0 if in_root else head_gradient)),
        "at_last_layer": sums + root + in_root * head_gradient + layer + reduced * trained_layer,
        "at_embedding": sums + layer + (value + reduced) * tables,
        "in_update": _update_bytes(job, layout),
    }


def _update_bytes(job: Job, layout: Layout) -> float:
    """AdamW is one fused kernel. Adafactor works on two copies of a matrix at a time."""
    trains_tables = job.optimizer == "adafactor" and not job.frozen
    return 8 * share_of(job, layout).embedding if trains_tables else 0.0
