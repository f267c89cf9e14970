"""Seconds that one GPU communicates. Ranks are laid out as tp, then cp, then dp, then pp."""

from dataclasses import dataclass

from autotune.costs.collectives import (
    Group,
    all_gather_seconds,
    all_reduce_seconds,
    all_to_all_seconds,
    group_of,
    send_seconds,
)
from autotune.costs.operations import Costs
from autotune.frameworks.profile import framework
from autotune.frameworks.software import model_code
from autotune.models.architecture import Block
from autotune.settings.training import Job, Layout
from autotune.training.caching import reads
from autotune.training.stages import GRID, Stage, share_of, stages_of
from autotune.training.states import SETTINGS, bytes_per_parameter, frozen_bytes

LEAST_BUCKET_BYTES = 25 * 2**20  # DDP's default


@dataclass(frozen=True, kw_only=True, slots=True)
class Communication:
    """Of one block and one micro-batch."""

    tensor: float
    context: float
    expert: float
    calls: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Reduction:
    """Traffic among the replicas of one stage, before any of it is hidden."""

    each_pass: float
    each_step: float
    after_step: float  # updated weights, which nothing is left to hide behind


@reads(*GRID, "cp", "micro_batch", "sequence_parallel", "recompute")
def block_communication(job: Job, layout: Layout, costs: Costs) -> list[Communication]:
    """Returns that of a block of each kind."""
    kinds = zip(job.architecture.kinds, share_of(job, layout).blocks, strict=True)
    return [_of_block(job, layout, costs, block, held) for block, held in kinds]


def _of_block(job: Job, layout: Layout, costs: Costs, block: Block, held: float) -> Communication:
    cluster, split = job.cluster, layout.split
    token_bytes = job.value_bytes * layout.micro_batch * job.seq_len / layout.cp
    passes = 3 if layout.recompute == "full" else 2
    tensor = context = expert = calls = 0.0
    if layout.tp_mode != "1d":
        one_pass, matmuls = _grid_pass(job, layout, costs, block, token_bytes, held)
        tensor, calls = (passes + 1) * one_pass, (passes + 1) * matmuls
    elif layout.tp > 1:
        group = group_of(cluster, layout.tp, 1, costs.links)
        for width in block.exchanged(split, "tp"):
            if layout.sequence_parallel:  # a gather and a scatter in place of each all-reduce
                tensor += 2 * passes * all_gather_seconds(token_bytes * width, group)
                # The gather of a sharded input is hidden behind that input's gradient.
                calls += 2 * passes + model_code(job, layout).regathers
            else:
                tensor += passes * all_reduce_seconds(token_bytes * width, group)
                calls += passes
    if layout.cp > 1:
        # Keys and values go round a ring, and in the backward pass their gradients go with them.
        group = group_of(cluster, layout.cp, layout.tp, costs.links)
        for width in block.exchanged(split, "cp"):
            context += (passes + 1) * all_gather_seconds(token_bytes * layout.cp * width, group)
            calls += (passes + 1) * (layout.cp - 1)
    if layout.ep > 1:
        group = group_of(cluster, layout.ep, layout.tp, costs.links)
        for width in block.exchanged(split, "ep"):
            expert += 2 * passes * all_to_all_seconds(token_bytes * width, group)
            calls += 2 * passes
    return Communication(tensor=tensor, context=context, expert=expert, calls=calls)


def _grid_pass(
    job: Job, layout: Layout, costs: Costs, block: Block, token_bytes: float, held: float
) -> tuple[float, int]:
    """SUMMA (arXiv 2104.05343) passes inputs along a grid's rows and weights along its columns.

    3d (arXiv 2105.14450) also scatters the outputs along its third axis, once they are gated.
    """
    side = layout.grid_side
    row = group_of(job.cluster, side, 1, costs.links)
    column = group_of(job.cluster, side, side, costs.links)
    matmuls = [each for part in block.parts for each in part.fused_linears() if each.cut != "none"]
    widths = sum(each.inputs for each in matmuls)
    if layout.tp_mode == "3d":
        widths += sum(e.outputs for e in block.linears if e.name not in ("gate", "router"))
    inputs = token_bytes * widths * side / layout.tp / len(matmuls)
    weights = job.value_bytes * held * side / len(matmuls)
    each = all_gather_seconds(inputs, row) + all_gather_seconds(weights, column)
    exposed = 1.0 if layout.tp_mode == "3d" else costs.rates.exposed_exchange
    return len(matmuls) * each * exposed, len(matmuls)


@reads("framework", "tp", "cp", "dp", "pp", "micro_batch", "sequence_parallel", "tp_mode")
def boundary_send_seconds(job: Job, layout: Layout, costs: Costs) -> float:
    """One micro-batch's activations, from one stage to the next."""
    payload = (
        job.value_bytes * layout.micro_batch * job.seq_len / layout.cp * job.architecture.hidden
    )
    group = group_of(job.cluster, layout.pp, layout.tp * layout.shards, costs.links)
    if layout.sequence_parallel or layout.tp_mode != "1d":
        return send_seconds(payload / layout.tp, group)
    if framework(layout.framework).splits_sends:
        regather = all_gather_seconds(payload, group_of(job.cluster, layout.tp, 1, costs.links))
        return send_seconds(payload / layout.tp, group) + regather
    return send_seconds(payload, group)


@reads(*GRID, "cp", "dp", "pp")
def tied_table_seconds(job: Job, layout: Layout, costs: Costs) -> float:
    """The first and last stages each hold a tied embedding, and sum its gradients once a step."""
    if not job.architecture.tied_embeddings:
        return 0.0
    group = group_of(job.cluster, layout.pp, layout.tp * layout.shards, costs.links)
    return send_seconds(job.value_bytes * share_of(job, layout).head, group)


@reads(*SETTINGS)
def reductions_of(job: Job, layout: Layout, costs: Costs) -> list[Reduction]:
    """In the order of `stages_of`."""
    group = group_of(job.cluster, layout.shards, layout.tp, costs.links)
    return [_reduction(job, layout, stage, group) for stage in stages_of(job, layout)]


def _reduction(job: Job, layout: Layout, stage: Stage, group: Group) -> Reduction:
    fsdp, zero = framework(layout.framework).fsdp, layout.zero
    gradient_bytes = max(2, min(4, bytes_per_parameter(job, layout).gradients))
    gradients = gradient_bytes * stage.trained
    weights = job.value_bytes * stage.trained
    buckets = max(1.0, min(stage.layers, gradients / LEAST_BUCKET_BYTES))
    if zero == 0:
        reduction = buckets * all_reduce_seconds(gradients / buckets, group)
        return Reduction(each_pass=0.0, each_step=reduction, after_step=0.0)
    if zero < 3 and not fsdp:
        scatter = buckets * all_gather_seconds(gradients / buckets, group)
        gather = all_gather_seconds(weights, group)
        if zero == 1:
            return Reduction(each_pass=0.0, each_step=scatter, after_step=gather)
        return Reduction(each_pass=scatter, each_step=0.0, after_step=gather)
    weights += frozen_bytes(job, stage.blocks, stage.tables)
    units = max(1, stage.layers)
    scatter = units * all_gather_seconds(gradients / units, group)
    gather = units * all_gather_seconds(weights / units, group)
    if layout.pp > 1:
        return Reduction(each_pass=0.0, each_step=scatter + gather, after_step=0.0)
    return Reduction(each_pass=scatter + (zero - 1) * gather, each_step=0.0, after_step=0.0)
