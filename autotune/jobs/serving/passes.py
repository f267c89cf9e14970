"""The time of one forward pass: that of its kernels, and what a whole engine adds to them.

Nothing here depends on the serving constants, so a fit of those prices each pass only once.

It is that of its kernels, and what a whole engine adds to them.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import expm1, log, log1p, sqrt
from typing import NamedTuple

from autotune.costs.collectives import (
    Group,
    all_gather_seconds,
    all_reduce_seconds,
    dispatch_seconds,
    group_of,
    send_seconds,
)
from autotune.costs.constants import Constants
from autotune.costs.families import arithmetic_of
from autotune.costs.model import KernelCosts, overlapped
from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.constants import kernel_costs, rates_for
from autotune.jobs.serving.workload import traffic_of
from autotune.specs.models.architecture import Architecture, Block, Counts, spread, weighted
from autotune.specs.models.execution import Execution, ModelCode, Split, Tokens
from autotune.specs.operations import (
    PRECISION_BYTES,
    Attention,
    Elementwise,
    Experts,
    Matmul,
    Operation,
    Seconds,
)
from autotune.specs.settings.serving import Job, Sharding

_FUSED = ModelCode(fused_gate=True, fused_rotary=True)

# A trained router favours some experts. This is the deviation of their tokens over the mean.
_EXPERT_SKEW = 1.0
_PLAIN_MATMUL = Matmul(1, 1, 1, "bf16")

_HOST_ORDER = 4.0  # of the host's time beside the GPU's, by the published runs


@lru_cache(maxsize=256)
def execution_of(job: Job, sharding: Sharding) -> Execution:
    """Returns that of one copy of attention. The copies share their routed experts."""
    return Execution(
        split=Split(tp=sharding.attention_tp, ep=sharding.ep, expert_tp=sharding.expert_tp),
        code=_FUSED,
        precision=job.precision,
        value_bytes=job.value_bytes,
        cache_value_bytes=PRECISION_BYTES[job.kv_precision],
        trains=False,
    )


@lru_cache(maxsize=256)
def stage_counts(model: Architecture, pp: int) -> list[Counts]:
    """Returns how many blocks of each kind each stage holds."""
    return model.stage_counts(spread(model.layers, pp))


def padded_expert(precision: str, hidden: float, width: float) -> tuple[float, float]:
    """Returns an expert's two sizes on one rank, as the engines' mxfp4 kernels round them up."""
    if not precision.startswith("mxfp4"):
        return hidden, width
    return hidden + -hidden % 256, width + -width % 128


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


@dataclass(frozen=True, slots=True)
class Pass:
    parts: Seconds  # from entering the first stage to leaving the last
    seconds: float  # their sum
    stage_seconds: float  # on the slowest stage, which sets the pace of a full pipeline
    own_seconds: float  # what its sequences would still cost in a pass that carries prompts


def beside_host(gpu_seconds: float, host_seconds: float) -> float:
    """Returns what the host adds to GPU work that it runs beside."""
    return overlapped(gpu_seconds, host_seconds, _HOST_ORDER) - gpu_seconds


def _active_share(visits: float, skew: float) -> float:
    """Returns the experts that get any token from a real router, over those from an even one.

    Their popularity is taken to be gamma-distributed, with `skew` as its variance.
    """
    return expm1(-log1p(skew * visits) / skew) / expm1(-visits)


class Replica:
    """One copy of the model on its GPUs."""

    def __init__(self, job: Job, sharding: Sharding, constants: Constants) -> None:
        self.job, self.sharding, self.pp = job, sharding, sharding.pp
        self.costs, self.rates = kernel_costs(job, constants), rates_for(job, constants)
        self.traffic = traffic_of(job)

    def decode(self, sequences: float) -> Pass:
        """Returns one more token for each sequence, at the mean length that they run through."""
        busiest = max(1.0, sequences / self.sharding.attention_dp)
        tokens = Tokens(busiest, *self.traffic.decode_span, decoding=True)
        return self._through_stages(tokens, sequences, busiest)

    def prefill(
        self,
        tokens: float,
        busiest: float,
        decoding: float = 0.0,
        span: tuple[int, int] | None = None,
    ) -> Pass:
        """Returns a pass of so many prompt tokens, of which one copy of attention has `busiest`.

        The tokens of `decoding` sequences share its matmuls. Their other costs are not in it.
        """
        first, last = span or self.traffic.prompt_span
        count = busiest + decoding / self.sharding.attention_dp
        sampled = max(1.0, busiest / (last - first))
        return self._through_stages(Tokens(count, first, last), tokens + decoding, sampled)

    def _block(self, work: Work, decoding: bool) -> Seconds:
        rates, routed = self.rates, work.expert_reads > 0
        speed = rates.sustained_clock * rates.matmul_share
        reading = rates.sustained_reads
        active = _active_share(work.visits, rates.expert_skew) if routed else 0.0
        share = rates.unpacked_expert_share if work.unpacks else rates.expert_share
        arithmetic = work.arithmetic + active * work.expert_arithmetic / share
        kernels = rates.layer_kernels + rates.routing_kernels * routed
        floors = work.floors + work.helper_floors * rates.helper_share
        floors += kernels * self.costs.kernel_seconds
        parts = {
            "weights": (work.weight_reads + active * work.expert_reads)
            / (reading * rates.read_share),
            "matmuls": arithmetic / speed + work.traffic * rates.activation_passes,
            "kv_reads": 0.0,
            "all_reduce": work.collectives / rates.collective_share,
            "overhead": floors * rates.floor_factor * rates.gpu_floor_factor,
        }
        if self.sharding.attention_dp > 1:  # the copies meet at each layer, and wait for the last
            work = work._replace(attention=work.attention * rates.lockstep_factor)
            parts["all_reduce"] *= rates.lockstep_factor
        if decoding:
            parts["kv_reads"] = work.attention / (reading * rates.kv_read_share)
        else:
            parts["matmuls"] += work.attention / rates.sustained_clock
            # A prompt's size is not known beforehand, so no CUDA graph hides the cost of launching.
            host = (rates.eager_layer_us + rates.eager_routing_us * routed) * 1e-6
            parts["overhead"] += beside_host(sum(parts.values()), host)
        return parts

    def _head(self, work: Work) -> Seconds:
        """Returns the output layer, and sampling."""
        rates = self.rates
        return {
            "weights": work.weight_reads / (rates.sustained_reads * rates.read_share),
            "matmuls": work.arithmetic / rates.sustained_clock,
            "kv_reads": 0.0,
            "all_reduce": work.collectives / rates.collective_share,
            "overhead": work.traffic * rates.logit_passes,
        }

    def _through_stages(self, tokens: Tokens, total: float, sequences: float) -> Pass:
        model, rates = self.job.architecture, self.rates
        work = pass_work(self.job, self.sharding, self.costs, tokens, total, sequences)
        blocks, head = [self._block(e, tokens.decoding) for e in work.blocks], self._head(work.head)
        parts = {
            name: each + weighted(model.counts, [block[name] for block in blocks])
            for name, each in head.items()
        }
        hand_over = rates.hand_over_us * 1e-6 + work.send_seconds
        parts["hand_over"] = (self.pp - 1) * hand_over
        # The engine's work between two passes of a micro-batch hides behind the other ones.
        between = (rates.step_us + sequences * rates.sequence_us) * 1e-6
        parts["overhead"] += between
        whole = slowest = sum(parts.values())
        if self.pp > 1:
            seconds, stages = [sum(each.values()) for each in blocks], stage_counts(model, self.pp)
            slowest = max(weighted(counts, seconds) for counts in set(stages))
            slowest = max(slowest, weighted(stages[-1], seconds) + sum(head.values())) + hand_over
        own = parts["kv_reads"] + head["overhead"] + sequences * rates.sequence_us * 1e-6
        site = rates.site_time_factor
        parts = {name: site * seconds for name, seconds in parts.items()}
        return Pass(parts, site * whole, site * slowest, site * own)
