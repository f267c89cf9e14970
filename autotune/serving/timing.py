"""The life of one request on a replica that keeps a steady number of them in flight.

While one request is served, the replica prefills the prompts of a whole batch and takes a decode
step for each output token. That holds both for a server under steady load and for one batch timed
from start to end, so one formula serves both.
"""

from dataclasses import dataclass
from math import expm1

from autotune.costs.operations import Seconds
from autotune.engines.profile import engine
from autotune.serving.memory import prefill_tokens
from autotune.serving.passes import Replica, beside_host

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


@dataclass(frozen=True, kw_only=True, slots=True)
class Timing:
    parts: Seconds  # they sum to the request's latency
    first_token_seconds: float
    token_seconds: float  # between later tokens, with the stalls for others' prompts
    decode_step_seconds: float  # without them


def time_request(replica: Replica, running: float, offered: float) -> Timing:
    """`offered` requests are in flight, of which `running` have a place in the batch."""
    job, rates = replica.job, replica.rates
    parts = dict.fromkeys(TIME_PARTS, 0.0)
    steps = job.output_tokens - 1  # prefill yields the first token

    step = _decode_step(replica, running)
    step_seconds = sum(step.values())
    for name, seconds in step.items():
        parts[name] += steps * seconds

    prompts, own_seconds = _prefills(replica, running)
    for name, seconds in prompts.items():
        parts[name] += seconds
    served = sum(parts.values())
    parts["queue"] = served * (offered / running - 1)  # Little's law

    # The first token also waits for the passes ahead of it, which carry others' prompts, and for
    # the prompts that came in the same burst.
    others = max(0.0, sum(prompts.values()) - own_seconds)
    wait = rates.first_token_passes * (step_seconds + own_seconds) + rates.burst_share * others
    first = own_seconds + (min(wait, others) if engine(job.engine).continuous and steps else others)
    return Timing(
        parts=parts,
        first_token_seconds=first + parts["queue"],
        token_seconds=(served - first) / steps if steps else step_seconds,
        decode_step_seconds=step_seconds,
    )


def _decode_step(replica: Replica, running: float) -> Seconds:
    """One micro-batch for each stage keeps them all busy, but each reads the weights anew."""
    micro_batches = min(replica.pp, running) if engine(replica.job.engine).micro_batches else 1
    lap = replica.decode(running / micro_batches)
    wait = max(0.0, micro_batches * lap.stage_seconds - lap.seconds) if replica.pp > 1 else 0.0
    rates = replica.rates
    host = (rates.host_step_us + running * rates.host_sequence_us) * 1e-6
    overhead = lap.parts["overhead"] + beside_host(lap.seconds + wait, host)
    return lap.parts | {"pipeline_wait": wait, "overhead": overhead}


def _prefills(replica: Replica, running: float) -> tuple[Seconds, float]:
    """The time that all the batch's prompts take, and the time that one takes."""
    job = replica.job
    tokens = prefill_tokens(job, replica.pp, running)
    chunk = replica.prefill(tokens)
    chunks = running * job.input_tokens / tokens
    own_chunks = max(1.0, job.input_tokens / tokens)
    # Chunks follow each other at the pace of the slowest stage, but the first of each train must
    # cross all the stages while the decode steps behind it wait. On a server, prompts come at
    # random over the decode steps, and each step that meets one has a train.
    trains = 1.0
    if engine(job.engine).continuous:
        arrivals = chunks / own_chunks / job.output_tokens
        steps_met = -job.output_tokens * expm1(-arrivals)
        trains += replica.rates.scattered_share * max(0.0, steps_met - 1)
    filling = max(0.0, chunk.seconds - chunk.stage_seconds)
    total = chunks * chunk.stage_seconds + trains * filling

    busy = min(total, chunks * chunk.seconds / min(replica.pp, chunks))
    parts = {name: busy * chunk.parts[name] / chunk.seconds for name in _COMMUNICATION}
    parts["prefill"] = busy - sum(parts.values())
    parts["pipeline_wait"] = total - busy if replica.pp > 1 else 0.0
    return parts, own_chunks * chunk.stage_seconds + filling
