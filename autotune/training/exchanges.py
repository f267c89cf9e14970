"""Seconds that one GPU communicates. Ranks are laid out as tp, then cp, then dp, then pp."""

from dataclasses import dataclass

from autotune.hardware.links import (
    Group,
    all_gather_seconds,
    all_reduce_seconds,
    all_to_all_seconds,
    group_of,
    send_seconds,
)
from autotune.training.frameworks import code_of, frameworks
from autotune.training.job import Job
from autotune.training.layout import Layout
from autotune.training.memo import reads
from autotune.training.rates import Rates
from autotune.training.stages import GRID, Stage, share_of, stages_of
from autotune.training.states import SETTINGS, bytes_per_parameter, frozen_bytes

LEAST_BUCKET_BYTES = 25 * 2**20  # DDP's default


@dataclass(frozen=True, kw_only=True, slots=True)
class LayerExchanges:
    """Of one layer and one micro-batch."""

    tensor: float
    context: float
    expert: float
    calls: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Sharing:
    """Traffic among the replicas of one stage, before any of it is hidden."""

    each_pass: float
    each_step: float
    after_step: float  # updated weights, which nothing is left to hide behind


@reads(*GRID, "cp", "micro_batch", "sequence_parallel", "recompute")
def layer_exchanges(job: Job, layout: Layout, rates: Rates) -> LayerExchanges:
    shape, cluster = job.shape, job.cluster
    token_bytes = job.value_bytes * layout.micro_batch * job.seq_len / layout.cp
    forwards = 2 if layout.recompute == "full" else 1
    tensor = context = expert = calls = 0.0
    if layout.tp_mode != "1d":
        tensor, calls = _grid_exchanges(job, layout, rates, token_bytes, forwards)
    elif layout.tp > 1:
        group = group_of(cluster, layout.tp, 1, rates.links)
        calls = 2 * (forwards + 1)  # after attention and after the MLP, in each direction
        each = all_reduce_seconds(token_bytes * shape.hidden, group)
        if layout.sequence_parallel:  # a gather and a scatter in place of each
            calls, each = 2 * calls, all_gather_seconds(token_bytes * shape.hidden, group)
        tensor = calls * each
        if layout.sequence_parallel and code_of(job, layout.framework).regathers:
            calls += 2  # hidden behind the input's gradient
    if layout.cp > 1:
        # Keys and values go round a ring, and in the backward pass their gradients go with them.
        group = group_of(cluster, layout.cp, layout.tp, rates.links)
        payload = token_bytes * layout.cp * 2 * max(shape.kv_width / layout.tp, shape.head_dim)
        context = (forwards + 2) * all_gather_seconds(payload, group)
        calls += (forwards + 2) * (layout.cp - 1)
    if layout.ep > 1:
        group = group_of(cluster, layout.ep, layout.tp, rates.links)
        payload = token_bytes * shape.experts_per_token * shape.hidden / layout.tp
        expert = 2 * (forwards + 1) * all_to_all_seconds(payload, group)
        calls += 2 * (forwards + 1)
    return LayerExchanges(tensor=tensor, context=context, expert=expert, calls=calls)


def _grid_exchanges(
    job: Job, layout: Layout, rates: Rates, token_bytes: float, forwards: int
) -> tuple[float, float]:
    """SUMMA (arXiv 2104.05343) passes inputs along a grid's rows and weights along its columns.

    3d (arXiv 2105.14450) also scatters the outputs along its third axis.
    """
    shape, side = job.shape, layout.grid_side
    row = group_of(job.cluster, side, 1, rates.links)
    column = group_of(job.cluster, side, side, rates.links)
    widths = 2 * shape.hidden + shape.q_width + shape.ffn_hidden
    if layout.tp_mode == "3d":
        widths += 2 * shape.hidden + shape.q_width + 2 * shape.kv_width + shape.ffn_hidden
    inputs = token_bytes * widths * side / layout.tp
    weights = job.value_bytes * share_of(job, layout).layer * side
    one_pass = 4 * (all_gather_seconds(inputs / 4, row) + all_gather_seconds(weights / 4, column))
    exposed = 1.0 if layout.tp_mode == "3d" else rates.exposed_exchange
    return (forwards + 2) * one_pass * exposed, (forwards + 2) * 4


@reads("framework", "tp", "cp", "dp", "pp", "micro_batch", "sequence_parallel", "tp_mode")
def boundary_send_seconds(job: Job, layout: Layout, rates: Rates) -> float:
    """One micro-batch's activations, from one stage to the next."""
    payload = job.value_bytes * layout.micro_batch * job.seq_len / layout.cp * job.shape.hidden
    group = group_of(job.cluster, layout.pp, layout.tp * layout.shards, rates.links)
    if layout.sequence_parallel or layout.tp_mode != "1d":
        return send_seconds(payload / layout.tp, group)
    if frameworks()[layout.framework].splits_sends:
        regather = all_gather_seconds(payload, group_of(job.cluster, layout.tp, 1, rates.links))
        return send_seconds(payload / layout.tp, group) + regather
    return send_seconds(payload, group)


@reads(*GRID, "cp", "dp", "pp")
def tied_table_seconds(job: Job, layout: Layout, rates: Rates) -> float:
    """The first and last stages each hold a tied embedding, and sum its gradients once a step."""
    if not job.shape.tied_embeddings:
        return 0.0
    group = group_of(job.cluster, layout.pp, layout.tp * layout.shards, rates.links)
    return send_seconds(job.value_bytes * share_of(job, layout).head, group)


@reads(*SETTINGS)
def sharing_of(job: Job, layout: Layout, rates: Rates) -> list[Sharing]:
    """In the order of `stages_of`."""
    group = group_of(job.cluster, layout.shards, layout.tp, rates.links)
    return [_sharing(job, layout, stage, group) for stage in stages_of(job, layout)]


def _sharing(job: Job, layout: Layout, stage: Stage, group: Group) -> Sharing:
    fsdp, zero = frameworks()[layout.framework].fsdp, layout.zero
    gradient_bytes = max(2, min(4, bytes_per_parameter(job, layout).gradients))
    gradients = gradient_bytes * stage.trained
    weights = job.value_bytes * stage.trained
    buckets = max(1.0, min(stage.layers, gradients / LEAST_BUCKET_BYTES))
    if zero == 0:
        reduction = buckets * all_reduce_seconds(gradients / buckets, group)
        return Sharing(each_pass=0.0, each_step=reduction, after_step=0.0)
    if zero < 3 and not fsdp:
        scatter = buckets * all_gather_seconds(gradients / buckets, group)
        gather = all_gather_seconds(weights, group)
        if zero == 1:
            return Sharing(each_pass=0.0, each_step=scatter, after_step=gather)
        return Sharing(each_pass=scatter, each_step=0.0, after_step=gather)
    weights += frozen_bytes(job, stage.parameters - stage.tables, stage.tables)
    units = max(1, stage.layers)
    scatter = units * all_gather_seconds(gradients / units, group)
    gather = units * all_gather_seconds(weights / units, group)
    if layout.pp > 1:
        return Sharing(each_pass=0.0, each_step=scatter + gather, after_step=0.0)
    return Sharing(each_pass=scatter + (zero - 1) * gather, each_step=0.0, after_step=0.0)
