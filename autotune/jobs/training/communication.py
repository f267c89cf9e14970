"""Seconds that one GPU communicates.

Ranks are laid out as tp, then cp, then dp, then pp. For the experts, a stage's ranks are laid out
again as expert_tp, then ep, then their replicas.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import sqrt

from autotune.costs.collectives import (
    Group,
    all_gather_seconds,
    all_reduce_seconds,
    all_to_all_seconds,
    dispatch_seconds,
    group_of,
    send_seconds,
)
from autotune.costs.model import KernelCosts, total
from autotune.frameworks.profile import framework
from autotune.frameworks.software import model_code, software_of
from autotune.jobs.training.caching import BLOCK_SOFTWARE, reads
from autotune.jobs.training.kernels import has_expert_modules, imbalance
from autotune.jobs.training.stages import (
    GRID,
    PIPELINE,
    SHARDING,
    Stage,
    expert_replicas,
    share_of,
    split_of,
    stages_of,
    tokens_of,
)
from autotune.jobs.training.states import bytes_per_parameter, gathered_bytes
from autotune.specs.models.architecture import Block
from autotune.specs.operations import Elementwise
from autotune.specs.settings.training import Job, Layout

LEAST_BUCKET_BYTES = 25 * 2**20  # DDP's default


@dataclass(kw_only=True, slots=True)
class Communication:
    """Of one block and one micro-batch, before any of it is hidden."""

    tensor: float = 0.0
    tensor_beside: float = 0.0  # which runs beside matmuls
    context: float = 0.0
    context_beside: float = 0.0  # beside attention
    expert: float = 0.0
    expert_beside: float = 0.0  # beside another micro-batch
    calls: float = 0.0


@dataclass(kw_only=True, slots=True)
class Reduction:
    """Traffic among the replicas of one stage, by the passes that it can run beside."""

    each_forward: float = 0.0
    each_backward: float = 0.0
    first_forward: float = 0.0
    last_backward: float = 0.0
    alone: float = 0.0  # which nothing runs beside
    exposed: float = 1.0  # share of the rest that it costs even where there is enough to hide it


@lru_cache(maxsize=4096)
def _group(job: Job, costs: KernelCosts, ranks: int, stride: int) -> Group:
    return group_of(job.cluster, ranks, stride, costs.links)


@reads(*GRID, *BLOCK_SOFTWARE, "cp", "micro_batch", "sequence_parallel")
def block_communication(
    job: Job, layout: Layout, costs: KernelCosts, recompute: str
) -> list[Communication]:
    """Returns that of a block of each kind."""
    split, software, found = split_of(job, layout), software_of(job, layout), []
    token_bytes = job.value_bytes * tokens_of(job, layout)
    passes = 3 if recompute == "full" else 2
    modules = (software.recompute_modules or ()) if recompute == "selective" else ()
    for block, held in zip(job.architecture.kinds, share_of(job, layout).blocks, strict=True):
        sent = Communication()
        found.append(sent)
        if layout.tp_mode != "1d":
            one_pass, matmuls = _grid_pass(job, layout, costs, block, token_bytes, held)
            sent.tensor, sent.calls = (passes + 1) * one_pass, (passes + 1) * matmuls
            continue
        for part in block.parts:
            widths = part.exchanged(split)
            if "ep" in widths:
                per_token = max(each.experts_per_token for each in part.linears)
                payload, repeats = token_bytes * widths["ep"], passes + ("moe" in modules)
                _add_experts(sent, job, layout, costs, payload, per_token, repeats)
            elif "tp" in widths and layout.tp > 1:
                _add_tensor(sent, job, layout, costs, token_bytes * widths["tp"], passes)
            if "cp" in widths and layout.cp > 1:
                repeats = passes + ("core_attn" in modules)
                _add_context(sent, job, layout, costs, token_bytes * widths["cp"], repeats)
    return found


def _add_tensor(
    sent: Communication, job: Job, layout: Layout, costs: KernelCosts, payload: float, passes: int
) -> None:
    group = _group(job, costs, layout.tp, 1)
    # Megatron's linear layers send their input's gradient while they compute their weights'.
    asynchronous = model_code(job, layout).regathers and not job.frozen
    if layout.sequence_parallel:  # a gather and a scatter in place of each all-reduce
        each, calls = all_gather_seconds(payload, group), 2 * passes
        if framework(layout.framework).fsdp and layout.micro_batch > 1:
            # DTensor gathers along the batch, and then copies the pieces into their sequences.
            each += total(costs, Elementwise(2 * payload))
    else:
        each, calls = all_reduce_seconds(payload, group), passes
    beside = calls if software_of(job, layout).tp_overlap else asynchronous
    sent.tensor += each * (calls - beside)
    sent.tensor_beside += each * beside
    # The second gather of a sharded input is hidden behind that input's gradient.
    sent.calls += calls + (asynchronous and layout.sequence_parallel)


def _add_context(
    sent: Communication, job: Job, layout: Layout, costs: KernelCosts, payload: float, passes: int
) -> None:
    group = _group(job, costs, layout.cp, layout.tp)
    if software_of(job, layout).cp_mode == "ulysses":
        # Queries, keys, values and the output each go through an all-to-all (arXiv 2309.14509).
        sent.context += passes * 4 * all_to_all_seconds(payload / 4, group)
        sent.calls += passes * 4
    else:
        # Keys and values go round a ring, and in the backward pass their gradients go with them.
        sent.context_beside += (passes + 1) * all_gather_seconds(payload * layout.cp, group)
        sent.calls += (passes + 1) * (layout.cp - 1)


def _add_experts(
    sent: Communication,
    job: Job,
    layout: Layout,
    costs: KernelCosts,
    payload: float,
    per_token: int,
    passes: int,
) -> None:
    """The payload has a copy of each of a rank's tokens for each expert that it visits."""
    software, parts = software_of(job, layout), split_of(job, layout).expert_parts
    # Every rank sends as much, and only the receiving is uneven.
    payload *= sqrt(imbalance(job, layout, costs))
    if layout.ep > 1:
        group = _group(job, costs, layout.ep, parts)
        if software.dispatcher == "alltoall":
            each = all_to_all_seconds(payload, group)
        else:
            token_bytes = job.value_bytes * job.architecture.hidden
            tokens = payload / (token_bytes * per_token)
            each = dispatch_seconds(tokens, token_bytes, per_token, group)
            if software.dispatcher == "hybridep" and group.nodes == 1:
                # It fills NVLink as NCCL does, and sends a token to each of its ranks only once.
                reached = layout.ep * (1 - (1 - 1 / layout.ep) ** per_token)
                each = min(each, all_to_all_seconds(payload * reached / per_token, group))
        if software.ep_overlap:
            sent.expert_beside += 2 * passes * each
        else:
            sent.expert += 2 * passes * each
        sent.calls += 2 * passes
    if parts > 1:
        # The ranks that cut an expert gather its tokens: Megatron's after they are copied for each
        # expert, and the others' before.
        copied = layout.ep > 1 or model_code(job, layout).fused_permute
        gathered = payload * parts / (1 if copied else per_token)
        group = _group(job, costs, parts, 1)
        sent.tensor += 2 * passes * all_gather_seconds(gathered, group)
        sent.calls += 2 * passes


def _grid_pass(
    job: Job, layout: Layout, costs: KernelCosts, block: Block, token_bytes: float, held: float
) -> tuple[float, int]:
    """SUMMA (arXiv 2104.05343) passes inputs along a grid's rows and weights along its columns.

    3d (arXiv 2105.14450) also scatters the outputs along its third axis, once they are gated.
    """
    side = layout.grid_side
    row = _group(job, costs, side, 1)
    column = _group(job, costs, side, side)
    matmuls = [each for part in block.parts for each in part.fused_linears() if each.cut != "none"]
    widths = sum(each.inputs for each in matmuls)
    if layout.tp_mode == "3d":
        widths += sum(e.outputs for e in block.linears if e.name not in ("gate", "router"))
    inputs = token_bytes * widths * side / layout.tp / len(matmuls)
    weights = job.value_bytes * held * side / len(matmuls)
    each = all_gather_seconds(inputs, row) + all_gather_seconds(weights, column)
    exposed = 1.0 if layout.tp_mode == "3d" else costs.rates.exposed_exchange
    return len(matmuls) * each * exposed, len(matmuls)


@reads("framework", "tp", "tp_mode", "tp_depth", "cp", "pp", "micro_batch", "sequence_parallel")
def stage_sends(job: Job, layout: Layout, costs: KernelCosts) -> tuple[float, float]:
    """Returns the seconds of one send between stages, and of summing a tied table's gradients."""
    call = costs.rates.collective_call_us * 1e-6
    return _send_seconds(job, layout, costs) + call, _tied_table_seconds(job, layout, costs)


def _send_seconds(job: Job, layout: Layout, costs: KernelCosts) -> float:
    """One micro-batch's activations, from one stage to the next."""
    payload = job.value_bytes * tokens_of(job, layout) * job.architecture.hidden
    group = _group(job, costs, layout.pp, layout.tp * layout.shards)
    if layout.sequence_parallel or layout.tp_mode != "1d":
        return send_seconds(payload / layout.tp, group)
    if framework(layout.framework).splits_sends:
        regather = all_gather_seconds(payload, _group(job, costs, layout.tp, 1))
        return send_seconds(payload / layout.tp, group) + regather
    return send_seconds(payload, group)


def _tied_table_seconds(job: Job, layout: Layout, costs: KernelCosts) -> float:
    """The first and last stages each hold a tied embedding, and sum its gradients once a step."""
    if not job.architecture.tied_embeddings:
        return 0.0
    group = _group(job, costs, layout.pp, layout.tp * layout.shards)
    return send_seconds(job.value_bytes * share_of(job, layout).head, group)


@reads(*GRID, *PIPELINE, *SHARDING, "zero", "offload")
def reductions_of(job: Job, layout: Layout, costs: KernelCosts) -> list[Reduction]:
    """In the order of `stages_of`."""
    return [_reduction(job, layout, costs, stage) for stage in stages_of(job, layout)]


def _reduction(job: Job, layout: Layout, costs: KernelCosts, stage: Stage) -> Reduction:
    """Experts have fewer replicas than the other weights, so each has its own groups."""
    traffic, sharded = Reduction(), layout.zero_ranks if layout.zero else layout.shards
    if software_of(job, layout).dp_overlap:
        traffic.exposed = costs.rates.exposed_reduction
    trained = stage.trained - stage.trained_experts
    frozen = gathered_bytes(job, stage.blocks - stage.experts, stage.tables)
    groups = _replica_groups(job, costs, sharded, layout.shards, layout.tp)
    _add_reduction(traffic, job, layout, costs, trained, frozen, stage.layers, *groups)
    if stage.experts:
        shards, replicas = (
            round(expert_replicas(job, layout, n)) for n in (sharded, layout.shards)
        )
        stride = layout.ep * split_of(job, layout).expert_parts
        groups = _replica_groups(job, costs, shards, replicas, stride)
        frozen = gathered_bytes(job, stage.experts, 0.0)
        units = stage.layers
        if (
            layout.zero == 3
            and framework(layout.framework).runs_zero_engine
            and has_expert_modules(job, layout)
        ):
            # DeepSpeed gathers each matrix by itself. It prefetches by the order of the last step,
            # which the routing changes, so nothing hides that.
            units, traffic.exposed = units * job.architecture.experts * (2 + job.shape.gated), 1.0
        _add_reduction(traffic, job, layout, costs, stage.trained_experts, frozen, units, *groups)
    return traffic


def _replica_groups(
    job: Job, costs: KernelCosts, shards: int, replicas: int, stride: int
) -> tuple[Group, Group]:
    """Returns the ranks that shard one copy of the state, and those that hold the same shard."""
    return (
        _group(job, costs, shards, stride),
        _group(job, costs, max(1, replicas // shards), stride * shards),
    )


def _add_reduction(
    traffic: Reduction,
    job: Job,
    layout: Layout,
    costs: KernelCosts,
    trained: float,
    frozen: float,
    layers: int,
    group: Group,
    copies: Group,
) -> None:
    profile, software, zero = framework(layout.framework), software_of(job, layout), layout.zero
    # accelerate has FSDP reduce in the type that it computes in.
    narrow = profile.fsdp and zero and software.implementation == "transformers"
    wide = software.grad_precision == "fp32" and not narrow
    if profile.fsdp and not zero:  # DDP reduces the gradients as they are
        wide = bytes_per_parameter(job, layout).gradients == 4
    gradients, weights = (4 if wide else job.value_bytes) * trained, job.value_bytes * trained
    buckets = max(1.0, min(layers, gradients / LEAST_BUCKET_BYTES))
    # Below stage 3 DeepSpeed all-reduces whole buckets, of which each rank keeps its part.
    whole = zero == 0 or (zero < 3 and profile.runs_zero_engine)
    reduce = all_reduce_seconds if whole else all_gather_seconds
    reduction = buckets * reduce(gradients / buckets, group)
    if profile.runs_zero_engine and group.ranks > 1:  # it fills, divides and empties its buckets
        reduction += total(costs, Elementwise(6 * gradients, "copy"))
    if copies.ranks > 1:
        reduction += buckets * all_reduce_seconds(gradients / buckets / group.ranks, copies)
    if zero < 2 or layout.pp > 1:
        traffic.last_backward += reduction
    else:
        traffic.each_backward += reduction
    if zero == 0:
        return
    if zero < 3 and not profile.fsdp:
        if profile.runs_zero_engine:
            traffic.alone += all_gather_seconds(weights, group)
        else:
            traffic.first_forward += all_gather_seconds(weights, group)
        return
    units = max(1, layers)
    gather = units * all_gather_seconds((weights + frozen) / units, group)
    if layout.pp > 1:
        traffic.first_forward += gather
    else:
        traffic.each_forward += gather * (1 + job.scoring_passes)
        traffic.each_backward += (zero == 3) * gather
