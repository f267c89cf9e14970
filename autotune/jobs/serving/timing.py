"""The life of one request on a replica that keeps a steady number of them in flight.

While one request is served, the replica prefills the prompts of a whole batch and takes a decode
step for each output token. That holds both for a server under steady load and for one batch timed
from start to end, so one formula serves both.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import expm1, log, sqrt
from typing import NamedTuple

from autotune.frameworks.engines.memory import step_tokens
from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.passes import Pass, Replica, beside_host
from autotune.jobs.serving.workload import uncached
from autotune.specs.operations import Seconds

TIME_PARTS = (
    "prefill",  # the prompts of the whole batch, apart from their communication
    "weights",
    "kv_reads",
    "matmuls",
    "all_reduce",
    "hand_over",
    "pipeline_wait",
    "overhead",
    "queue",
)
_COMMUNICATION = ("all_reduce", "hand_over")
_SHARED_PASS_TOKENS = 1024  # about where a pass stops being bound by reading its weights


@dataclass(frozen=True, kw_only=True, slots=True)
class Timing:
    parts: Seconds  # they sum to the mean request's latency
    first_token_seconds: float
    token_seconds: float  # between later tokens, with the stalls for others' prompts


class Steady(NamedTuple):
    """What a replica does for one request while it runs so many."""

    parts: Seconds  # its whole life in the batch
    step_seconds: float  # of a step that only decodes
    prefill_seconds: float  # what the whole batch's prompts add to those steps
    own_seconds: float  # the passes that carry its own prompt


def time_request(replica: Replica, running: float, offered: float) -> Timing:
    """`offered` requests are in flight, of which `running` have a place in the batch."""
    job, rates = replica.job, replica.rates
    life = steady(replica, running, waves := not job.workload)
    steps, served = job.output_tokens - 1, sum(life.parts.values())
    queue = served * (offered / running - 1)  # Little's law

    # The first token also waits for the passes ahead of it, which carry others' prompts, and for
    # the prompts that came in the same burst.
    others = max(0.0, life.prefill_seconds - life.own_seconds)
    wait = others
    if engine(job.engine).continuous and steps:
        met = life.step_seconds + life.prefill_seconds / served * life.own_seconds  # on average
        ahead = rates.first_token_passes * met + rates.first_token_prompts * life.own_seconds
        wait = (1 - 1 / running) * ahead + waves * rates.burst_share * others
    outside = request_seconds(replica)
    first = (
        min(life.own_seconds + wait, served - steps * life.step_seconds / 2) if steps else served
    )
    return Timing(
        parts=life.parts | {"overhead": life.parts["overhead"] + outside, "queue": queue},
        first_token_seconds=first + queue + outside,
        token_seconds=(served - first) / steps if steps else life.step_seconds,
    )


def request_seconds(replica: Replica) -> float:
    """Returns the time that the server's front end takes over a request, before the engine."""
    rates, job = replica.rates, replica.job
    if not engine(job.engine).paged or job.output_tokens == 1:  # one token times a prefill alone
        return 0.0
    return (rates.request_us + rates.tokenise_us * job.input_tokens) * 1e-6


def first_token_at(replica: Replica, running: float, mean: float, percentile: int) -> float:
    """Returns a percentile of a steady load's times to a first token, from their mean.

    It takes the wait for other requests to be exponential, and to add to the prompt of that rank.
    """
    job, own = replica.job, steady(replica, running, not replica.job.workload).own_seconds
    prompts = sorted(each.input_tokens for each in job.lengths)
    longer = lone_prefill(replica, prompts[len(prompts) * percentile // 100])
    wait = max(0.0, mean - own - request_seconds(replica))
    wait_there = -wait * log(1 - percentile / 100)
    return mean - wait + wait_there + longer - lone_prefill(replica, job.input_tokens)


def lone_prefill(replica: Replica, input_tokens: int) -> float:
    """Returns the time of one prompt on an idle replica."""
    tokens = uncached(replica.job, input_tokens)
    chunk = min(tokens, step_tokens(replica.job, replica.sharding))
    each = replica.prefill(chunk, chunk, span=(input_tokens - round(tokens), input_tokens))
    return each.seconds + (tokens / chunk - 1) * each.stage_seconds


@lru_cache(maxsize=4096)
def steady(replica: Replica, running: float, waves: bool) -> Steady:
    """Requests of one length under a steady load come in `waves`, since they end together."""
    job, rates = replica.job, replica.rates
    # One micro-batch for each stage keeps them all busy, but each reads the weights anew.
    micro_batches = min(replica.pp, running) if engine(job.engine).micro_batches else 1
    lap = replica.decode(running / micro_batches)
    round_seconds = micro_batches * lap.stage_seconds * rates.pipeline_factor
    wait = max(0.0, round_seconds - lap.seconds) if micro_batches > 1 else 0.0
    prompts, own_seconds = _prefills(replica, running, lap, micro_batches, waves)
    steps = job.output_tokens - 1  # prefill yields the first token

    # The host prepares a step while the GPU runs the last one, which prompts may have lengthened.
    sequences = running / replica.sharding.attention_dp
    host, busy = (
        (rates.host_step_us + sequences * rates.host_sequence_us) * 1e-6,
        lap.seconds + wait,
    )
    carrying = -expm1(-running / job.output_tokens)  # the share of the steps that have prompts
    longer = busy + sum(prompts.values()) / (carrying * job.output_tokens)
    exposed = (1 - carrying) * beside_host(busy, host) + carrying * beside_host(longer, host)
    if not job.async_scheduling:
        exposed = host
    step = lap.parts | {"pipeline_wait": wait, "overhead": lap.parts["overhead"] + exposed}
    names = (*TIME_PARTS, *step)  # llama.cpp adds the time of its CPU
    parts = {name: steps * step.get(name, 0.0) + prompts.get(name, 0.0) for name in names}
    return Steady(parts, sum(step.values()), sum(prompts.values()), own_seconds)


def _pass_tokens(replica: Replica, running: float, waves: bool) -> tuple[float, float]:
    """Returns the prompt tokens of a pass that has any, and those of its busiest copy."""
    job, prompt, copies = replica.job, replica.traffic.prefilled, replica.sharding.attention_dp
    profile, limit = engine(job.engine), step_tokens(job, replica.sharding)
    shared = max(prompt, _SHARED_PASS_TOKENS)
    if profile.whole_prefill:
        tokens = running * prompt if replica.pp == 1 else min(running * prompt, shared)
        return tokens, tokens
    prompts = max(1.0, running / replica.pp)
    if profile.continuous:
        # A server prefills the prompts that came during its last step. Short ones come in groups.
        arrivals = prompts / job.output_tokens * max(1.0, prompt / limit)
        together = max(arrivals / -expm1(-arrivals), shared / prompt, copies * waves)
        prompts = min(prompts, together)
    # Requests are dealt out to the copies in turn. At random, the busiest has one more than most.
    share = prompts / copies
    busiest = min(limit, prompt * (max(1.0, share) if waves else sqrt(1 + share**2 - copies**-2)))
    return min(prompts * prompt, min(prompts, copies) * busiest), busiest


def _prefills(
    replica: Replica, running: float, lap: Pass, micro_batches: float, waves: bool
) -> tuple[Seconds, float]:
    """Returns the time that all the batch's prompts add, and the time that one takes."""
    job, profile = replica.job, engine(replica.job.engine)
    tokens, busiest = _pass_tokens(replica, running, waves)
    chunks = running * replica.traffic.prefilled / tokens
    own_chunks = max(1.0, replica.traffic.prefilled / busiest)
    # A pass that carries prompts decodes the other sequences too, and so saves most of a step.
    mixed = 0.0
    if profile.continuous and profile.mixed_steps:
        mixed = min(1.0, (job.output_tokens - 1) * micro_batches / chunks) * (1 - 1 / running)
    chunk = replica.prefill(tokens, busiest, mixed * running / micro_batches)
    added = max(0.1, 1 - mixed * (lap.seconds - lap.own_seconds) / chunk.seconds)
    # Chunks follow each other at the pace of the slowest stage, but the first of each train must
    # cross all the stages while the decode steps behind it wait. On a server, prompts come at
    # random over the decode steps, and each step that meets one has a train.
    trains = 1.0
    if profile.continuous:
        steps_met = -job.output_tokens * expm1(-chunks / own_chunks / job.output_tokens)
        trains += (replica.rates.scattered_share if waves else 1.0) * max(0.0, steps_met - 1)
    filling = max(0.0, chunk.seconds - chunk.stage_seconds)
    total = added * (chunks * chunk.stage_seconds + trains * filling)

    busy = min(total, added * chunks * chunk.seconds / min(replica.pp, chunks))
    parts = {name: busy * chunk.parts[name] / chunk.seconds for name in _COMMUNICATION}
    parts["prefill"] = busy - sum(parts.values())
    parts["pipeline_wait"] = total - busy if replica.pp > 1 else 0.0
    return parts, own_chunks * (chunk.stage_seconds + mixed * lap.own_seconds) + filling
