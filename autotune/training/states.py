"""Bytes of weights, gradients and optimizer state on one pipeline rank, and where they live."""

from dataclasses import dataclass

from autotune.frameworks.profile import StateBytes, framework
from autotune.frameworks.software import model_code
from autotune.settings.training import Job, Layout
from autotune.training.caching import reads
from autotune.training.stages import GRID, PIPELINE, Stage, share_of, stages_of

# Adam keeps two fp32 moments. bitsandbytes keeps them in 8 bits with an fp32 scale for each block
# of 256. Adafactor keeps a row and a column of each matrix.
MOMENT_BYTES = {"adamw": 8.0, "adamw-8bit": 2 + 8 / 256, "adafactor": 0.0}
# 4 bits come with 0.127 bits of twice-quantised scales (Dettmers et al., arXiv 2305.14314).
QUANTISED_BYTES = {8: 1.0, 4: 4.127 / 8}
# ZeRO-3 keeps what it will need again within stage3_max_reuse_distance, 1e9 parameters: at the turn
# from forward to backward, the last half of that.
REUSED_PARAMETERS = 5e8
STATES = ("zero", "offload", "accumulates")
SETTINGS = (*GRID, *PIPELINE, "dp", "cp", *STATES)


@dataclass(frozen=True, kw_only=True, slots=True)
class States:
    stage: Stage
    weights: float
    gradients: float
    optimizer: float
    host: float
    lazy_gradients: bool = False  # made by the first backward pass, and not at start-up
    # Gathered or cast weights, buckets and whole gradients, at each moment of a step:
    at_loss: float
    in_backward: float  # as it starts
    reducing: float  # on top of that, from its second layer on
    at_last_layer: float
    at_embedding: float
    in_update: float


@reads("framework", "tp_mode", *STATES)
def bytes_per_parameter(job: Job, layout: Layout) -> StateBytes:
    precision = "bf16" if job.precision == "fp8" else job.precision
    return framework(layout.framework).state_bytes(
        precision=precision,
        zero=layout.zero,
        offload=layout.offload,
        tp_mode=layout.tp_mode,
        accumulates=layout.accumulates,
    )


def frozen_bytes(job: Job, layer_parameters: float, table_parameters: float) -> float:
    """Of a LoRA job's base model. The embedding and the output layer are never quantised."""
    if not job.lora_rank:
        return 0.0
    each = QUANTISED_BYTES.get(job.weight_bits, job.value_bytes)
    return layer_parameters * each + table_parameters * job.value_bytes


@reads(*SETTINGS)
def states_of(job: Job, layout: Layout) -> list[States]:
    formula = _torch_states if framework(layout.framework).fsdp else _zero_states
    return [formula(job, layout, stage) for stage in stages_of(job, layout)]


def _zero_states(job: Job, layout: Layout, stage: Stage) -> States:
    """Source: Rajbhandari et al., arXiv 1910.02054, and DeepSpeed's own estimators."""
    profile, each = framework(layout.framework), bytes_per_parameter(job, layout)
    share, zero = share_of(job, layout), layout.zero
    whole, shard = stage.trained, stage.trained_shard
    frozen = frozen_bytes(job, stage.blocks, stage.tables)
    updated = shard if zero >= 1 else whole
    weights = each.weights * whole + frozen
    if zero == 3:
        weights = each.weights * shard + frozen / layout.shards
    gradients = each.gradients * (shard if zero >= 2 else whole)
    optimizer = (each.master + MOMENT_BYTES[job.optimizer]) * updated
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
    table_gradient = 0.0 if job.lora_rank else value * table
    reused = min(stage.blocks, max(*share.blocks, REUSED_PARAMETERS))
    gathered = value * (table + reused) if zero == 3 else 0.0
    # Stage 2 makes its buckets for each backward pass: one fills while another is reduced.
    held = value * bucket * (2 if zero == 2 else 1) + layer_gradient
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
    """DDP and FSDP2, whose trained parameters are fp32 and are cast for each pass."""
    sharded = layout.zero > 0
    held = stage.trained_shard if sharded else stage.trained
    frozen = frozen_bytes(job, stage.blocks, stage.tables)
    weights = 4 * held + (frozen / layout.shards if sharded else frozen)
    gradients, optimizer = 4 * held, MOMENT_BYTES[job.optimizer] * held
    host = 0.0
    if layout.offload != "none":
        host, weights, gradients, optimizer = weights + gradients + optimizer, 0.0, 0.0, 0.0
    # DDP's buckets are the gradients themselves, except under the Trainer.
    in_buckets = not sharded and layout.shards > 1 and not job.runs_transformers
    return States(
        stage=stage,
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        host=host,
        lazy_gradients=not in_buckets,
        **(_fsdp_buffers if sharded else _ddp_buffers)(job, layout, stage),
    )


def _ddp_buffers(job: Job, layout: Layout, stage: Stage) -> dict[str, float]:
    share, value = share_of(job, layout), job.value_bytes
    cast = value if value < 4 else 0
    buckets = 4 * stage.trained if layout.shards > 1 and job.runs_transformers else 0.0
    table = 0.0 if job.lora_rank else stage.first * share.embedding
    head = 0.0 if job.lora_rank else stage.last * share.head
    layers = stage.trained - (0.0 if job.lora_rank else stage.tables)
    # A gradient is whole until it is added to the one already there.
    adds = layout.accumulates or (layout.shards > 1 and not job.runs_transformers)
    tied = 4 * head if job.architecture.tied_embeddings and stage.first else 0.0
    return {
        "at_loss": buckets + cast * (layers + head),
        "in_backward": buckets + cast * layers + (tied if adds else 4 * head),
        "reducing": 0.0,
        "at_last_layer": buckets + cast * layers / max(1, stage.layers) + adds * tied,
        "at_embedding": buckets + (2 * tied + adds * tied if tied else adds * 4 * table),
        "in_update": buckets + _update_bytes(job, layout),
    }


def _fsdp_buffers(job: Job, layout: Layout, stage: Stage) -> dict[str, float]:
    """Source: torch 2.13, distributed/fsdp/_fully_shard/_fsdp_{param_group,collectives}.py."""
    share, value = share_of(job, layout), job.value_bytes
    code, trains = model_code(job, layout), not job.lora_rank
    trained_layer = max(share.trained)
    layer = value * trained_layer + frozen_bytes(job, max(share.blocks), 0.0)
    tied = job.architecture.tied_embeddings and layout.pp == 1
    in_root = tied or code.tables_in_root
    # A pipeline gathers once a step, and sums its micro-batches' gradients unsharded.
    stays = layout.zero < 3 or layout.pp > 1
    sums = 4 * stage.trained if layout.pp > 1 else 0.0
    root = value * stage.tables if in_root or stays else 0.0
    head = trains * stage.last * share.head
    # To be reduced, a unit's gradients are copied into one fp32 tensor, which outlives them.
    reduced = 4 + 4 / layout.shards
    head_gradient = value * head if in_root else 4 * head
    tables = trains * (stage.tables if in_root else max(head, stage.first * share.embedding))
    every_layer = value * (stage.trained - trains * stage.tables) + frozen_bytes(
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
    trains_tables = job.optimizer == "adafactor" and not job.lora_rank
    return 8 * share_of(job, layout).embedding if trains_tables else 0.0
