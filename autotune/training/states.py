"""Bytes of weights, gradients and optimizer state on one pipeline rank, and where they live."""

from dataclasses import dataclass

from autotune.training.frameworks import StateBytes, frameworks
from autotune.training.job import Job
from autotune.training.layout import Layout
from autotune.training.memo import reads
from autotune.training.stages import GRID, Stage, share_of, stages_of

# Adam keeps two fp32 moments. bitsandbytes keeps them in 8 bits with an fp32 scale for each block
# of 256. Adafactor keeps a row and a column of each matrix.
MOMENT_BYTES = {"adamw": 8.0, "adamw-8bit": 2 + 8 / 256, "adafactor": 0.0}
# 4 bits come with 0.127 bits of twice-quantised scales (Dettmers et al., arXiv 2305.14314).
QUANTISED_BYTES = {8: 1.0, 4: 4.127 / 8}
SETTINGS = (*GRID, "pp", "stage_layers", "dp", "cp", "zero", "offload")


@dataclass(frozen=True, kw_only=True, slots=True)
class States:
    stage: Stage
    weights: float
    gradients: float
    optimizer: float
    copies: float  # gathered or cast weights, held only while the passes run
    reducing: float  # buffers of the backward pass
    finishing: float  # buffers at its end, when the embedding's gradient is made and reduced
    stepping: float  # temporaries of the optimizer step
    host: float


@reads("framework", "zero", "offload")
def bytes_per_parameter(job: Job, layout: Layout) -> StateBytes:
    precision = "bf16" if job.precision == "fp8" else job.precision
    return frameworks()[layout.framework].state_bytes(
        precision=precision, zero=layout.zero, offload=layout.offload
    )


def frozen_bytes(job: Job, layer_parameters: float, table_parameters: float) -> float:
    """Of a LoRA job's base model. The embedding and the output layer are never quantised."""
    if not job.lora_rank:
        return 0.0
    each = QUANTISED_BYTES.get(job.weight_bits, job.value_bytes)
    return layer_parameters * each + table_parameters * job.value_bytes


@reads(*SETTINGS)
def states_of(job: Job, layout: Layout) -> list[States]:
    formula = _fsdp_states if frameworks()[layout.framework].fsdp else _zero_states
    return [formula(job, layout, stage) for stage in stages_of(job, layout)]


def _zero_states(job: Job, layout: Layout, stage: Stage) -> States:
    """Source: Rajbhandari et al., arXiv 1910.02054, and DeepSpeed's own estimators."""
    profile, each = frameworks()[layout.framework], bytes_per_parameter(job, layout)
    share, zero = share_of(job, layout), layout.zero
    whole, shard = stage.trained, stage.trained_shard
    frozen = frozen_bytes(job, stage.parameters - stage.tables, stage.tables)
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
    table = max(stage.first * share.embedding, stage.last * share.head)
    bucket = min(profile.bucket_elements, whole) if zero or layout.shards > 1 else 0.0
    # A gradient is whole until it is reduced, or added to the one already there.
    layer_gradient = job.value_bytes * (share.layer_adapters if job.lora_rank else share.layer)
    return States(
        stage=stage,
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        copies=job.value_bytes * (table + 2 * share.layer) if zero == 3 else 0.0,
        reducing=job.value_bytes * bucket + (layer_gradient if zero >= 2 else 0.0),
        finishing=job.value_bytes * (bucket + (0.0 if job.lora_rank else table)),
        stepping=stepping,
        host=host,
    )


def _fsdp_states(job: Job, layout: Layout, stage: Stage) -> States:
    """DDP and FSDP2, whose parameters are fp32 and are cast for each pass."""
    share, value = share_of(job, layout), job.value_bytes
    sharded = layout.zero > 0
    held = stage.trained_shard if sharded else stage.trained
    frozen = frozen_bytes(job, stage.parameters - stage.tables, stage.tables)
    weights = 4 * held + (frozen / layout.shards if sharded else frozen)
    gradients, optimizer = 4 * held, MOMENT_BYTES[job.optimizer] * held
    trained_layer = share.layer_adapters if job.lora_rank else share.layer
    trained_tables = 0.0 if job.lora_rank else stage.tables
    if not sharded:
        copies = value * stage.trained if value < 4 else 0.0
        reducing, finishing = 0.0, 4 * min(trained_tables, share.embedding)
    else:
        layer = value * trained_layer + frozen_bytes(job, share.layer, 0.0)
        # A pipeline gathers once a step, and sums its micro-batches' gradients unsharded.
        gathered = stage.layers if layout.zero < 3 or layout.pp > 1 else min(2, stage.layers)
        copies = value * stage.tables + gathered * layer
        reducing = (value + 4) * trained_layer + (4 * stage.trained if layout.pp > 1 else 0.0)
        finishing = (value + 4) * trained_tables + reducing
    host = 0.0
    if layout.offload != "none":
        host, weights, gradients, optimizer = weights + gradients + optimizer, 0.0, 0.0, 0.0
    return States(
        stage=stage,
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        copies=copies,
        reducing=reducing,
        finishing=finishing,
        stepping=0.0,
        host=host,
    )
