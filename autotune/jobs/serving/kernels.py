"""The kernels and collectives of one forward pass, priced as they run alone.

Nothing here depends on the serving constants, so a fit of those prices each pass only once.
"""

from dataclasses import replace
from functools import lru_cache
from math import log, sqrt
from typing import NamedTuple

from autotune.costs.collectives import (
    Group,
    all_gather_seconds,
    all_reduce_seconds,
    dispatch_seconds,
    group_of,
    send_seconds,
)
from autotune.costs.families import arithmetic_of
from autotune.costs.model import KernelCosts
from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.stages import execution_of, padded_expert
from autotune.specs.models.architecture import Block
from autotune.specs.models.execution import Tokens
from autotune.specs.operations import (
    PRECISION_BYTES,
    Attention,
    Elementwise,
    Experts,
    Matmul,
    Operation,
)
from autotune.specs.settings.serving import Job, Sharding

# A trained router favours some experts. This is the deviation of their tokens over the mean.
_EXPERT_SKEW = 1.0
_PLAIN_MATMUL = Matmul(1, 1, 1, "bf16")


class Work(NamedTuple):
    """The seconds of one block, or of the output layer, on its busiest GPU."""

    weight_reads: float = 0.0
    arithmetic: float = 0.0
    expert_reads: float = 0.0
    expert_arithmetic: float = 0.0
    attention: float = 0.0
    # What its kernels take however little they do, which those above leave out: the matmuls and
    # attention themselves, and the helpers that quantise, unpack and sort for them.
    floors: float = 0.0
    helper_floors: float = 0.0
    traffic: float = 0.0  # one trip of its activations through memory
    collectives: float = 0.0
    unpacks: bool = False  # the experts' weights are widened to 16 bits before they are multiplied
    visits: float = 0.0  # the tokens that an expert gets, on average


class PassWork(NamedTuple):
    blocks: tuple[Work, ...]  # one of each kind
    head: Work
    send_seconds: float  # from one stage to the next


class _Groups(NamedTuple):
    stage: Group  # all the GPUs of a stage
    attention: Group  # those of one copy of attention
    pipeline: Group


@lru_cache(maxsize=2**14)
def pass_work(
    job: Job, sharding: Sharding, costs: KernelCosts, tokens: Tokens, total: float, sequences: float
) -> PassWork:
    """`tokens` and the `sequences` that sample are the busiest copy's, of `total` tokens in all."""
    model, groups = job.architecture, _groups(job, sharding, costs)
    blocks = (_block(job, sharding, costs, block, tokens, total) for block in model.kinds)
    # The output layer is never quantised.
    precision = "bf16" if job.value_bytes == 2 else "fp32"
    columns, logits = model.vocab / sharding.attention_tp, sequences * model.vocab
    matmul = Matmul(sequences, columns, model.hidden, precision, output_layer=True)
    seconds = costs.seconds_by_limit([matmul])
    head = Work(
        weight_reads=seconds["weights"],
        arithmetic=seconds["matmuls"],
        traffic=4 * logits / costs.bytes_per_second,
        collectives=all_gather_seconds(logits * job.value_bytes, groups.attention),
    )
    # Each tensor rank sends its slice of the hidden state, and the next stage gathers it.
    payload = tokens.count * model.hidden * job.value_bytes
    send = send_seconds(payload / sharding.attention_tp, groups.pipeline)
    return PassWork(tuple(blocks), head, send + all_gather_seconds(payload, groups.attention))


@lru_cache(maxsize=4096)
def _groups(job: Job, sharding: Sharding, costs: KernelCosts) -> _Groups:
    own = replace(job.cluster, gpus=sharding.gpus)
    return _Groups(
        stage=group_of(own, sharding.tp, 1, costs.links),
        attention=group_of(own, sharding.attention_tp, 1, costs.links),
        pipeline=group_of(own, sharding.pp, sharding.tp, costs.links),
    )


def _block(
    job: Job, sharding: Sharding, costs: KernelCosts, block: Block, tokens: Tokens, total: float
) -> Work:
    run, groups = execution_of(job, sharding), _groups(job, sharding, costs)
    matmuls: list[Operation] = []
    experts: list[Experts] = []
    attention: list[Operation] = []
    moved, dispatched = 0.0, sharding.attention_dp > 1 and sharding.expert_tp == 1
    for each in block.operations(run, tokens):
        if isinstance(each, Elementwise):
            moved += each.bytes
        elif isinstance(each, Experts):
            hidden, width = padded_expert(each.precision, each.hidden, each.width)
            each = each._replace(tokens=total, hidden=hidden, width=width, dispatched=dispatched)
            experts.append(_on_busiest_rank(each))
        else:
            (attention if isinstance(each, Attention) else matmuls).append(each)
    dense, routed = costs.seconds_by_limit(matmuls), costs.seconds_by_limit(experts)
    floors = [
        sum(_floor_seconds(costs, _smallest(each)) for each in group)
        for group in (matmuls, experts, attention)
    ]
    plain = floors[2] + (len(matmuls) + 2 * len(experts)) * _floor_seconds(costs, _PLAIN_MATMUL)

    widths, collectives = block.exchanged(run.split, "tp"), 0.0
    if experts and sharding.attention_dp > 1:  # the experts' exchange replaces their all-reduce
        widths = widths[: -len(experts)]
        collectives = sum(_exchange_seconds(job, e, tokens.count, groups.stage) for e in experts)
    custom = engine(job.engine).custom_all_reduce
    for width in widths:
        payload = tokens.count * width * job.value_bytes
        collectives += all_reduce_seconds(payload, groups.attention, custom=custom)
    return Work(
        weight_reads=dense["weights"],
        arithmetic=max(0.0, dense["matmuls"] - floors[0]),
        expert_reads=routed["weights"],
        expert_arithmetic=max(0.0, routed["matmuls"] - floors[1]),
        attention=max(0.0, sum(costs.seconds_by_limit(attention).values()) - floors[2]),
        floors=plain,
        helper_floors=max(0.0, sum(floors) - plain),
        traffic=moved / costs.bytes_per_second,
        collectives=collectives,
        unpacks=any(_unpacks(job, each.precision) for each in experts),
        visits=max((e.rows * e.ep / e.experts for e in experts), default=0.0),
    )


def _unpacks(job: Job, precision: str) -> bool:
    return PRECISION_BYTES[precision] < 2 and arithmetic_of(job.cluster.gpu, precision) == "16-bit"


def _smallest(each: Operation) -> Operation:
    """Returns the same kernel with next to nothing to do."""
    if isinstance(each, Attention):
        return each._replace(queries=1, keys=1)
    if isinstance(each, Experts):
        return Experts(1, 1, 1, 1, 1, each.precision, kernel=each.kernel)
    return Matmul(1, 1, 1, each.precision) if isinstance(each, Matmul) else each


@lru_cache(maxsize=1024)
def _floor_seconds(costs: KernelCosts, smallest: Operation) -> float:
    return costs.price(smallest)[0]


def _on_busiest_rank(experts: Experts) -> Experts:
    """All ranks wait for the one whose experts got the most tokens, by chance and by favour."""
    if experts.ep == 1:
        return experts
    rows, held = (
        experts.tokens * experts.experts_per_token / experts.ep,
        experts.experts / experts.ep,
    )
    deviation = sqrt((1 - 1 / experts.ep) * (1 / rows + _EXPERT_SKEW**2 / held))
    largest = sqrt(1.1 * log(experts.ep))  # about the expected largest of ep normal values
    return experts._replace(imbalance=min(experts.ep, 1 + largest * deviation))


def _exchange_seconds(job: Job, experts: Experts, tokens: float, group: Group) -> float:
    """Every copy's tokens go to the experts and back: to all ranks, or to those that they chose."""
    token_bytes = experts.hidden * job.value_bytes
    everywhere = 2 * all_gather_seconds(experts.tokens * token_bytes, group)
    if experts.ep < group.ranks or group.nodes > 1 or job.cluster.gpu.link == "pcie":
        return everywhere
    return min(
        everywhere, 2 * dispatch_seconds(tokens, token_bytes, experts.experts_per_token, group)
    )
