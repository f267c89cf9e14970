"""Requests that arrive at random at one replica, under continuous batching and chunked prefill.

Each step of the engine decodes a token for every running sequence, and prefills waiting prompts in
their order of arrival, up to a limit. That makes two queues. Prompts wait for the steps ahead of
them, as in an M/G/1 queue. Running sequences share the time that prompts leave, so their number
is a birth-death chain, in which requests also wait once the batch is full.

tests/jobs/serving/test_queueing.py holds these formulas to an event simulation.
"""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from math import exp, expm1, gamma, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.frameworks.engines.memory import step_tokens
from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.passes import Replica
from autotune.jobs.serving.timing import Timing, lone_prefill, request_seconds, steady
from autotune.specs.settings.serving import Job
from autotune.trials.load import broken_limit

Array = NDArray[np.float64]

SAMPLES = 1024  # the requests that stand for the traffic, and whose percentiles are taken

_BATCHES = (1, 4, 16, 48, 128, 384, 1024, 3072)  # those between them are interpolated
_PROMPT_LENGTHS = 5  # likewise
_HALVINGS = 11
_IDLE = 1e-4  # of the rate that saturates it


@dataclass(frozen=True, kw_only=True, eq=False)
class Service:
    """What a replica does for its requests. Those by request have `SAMPLES` entries."""

    step_seconds: Array  # of a decode step with 1, 2, ... sequences, up to a full batch
    prefill_seconds: Array  # by request: what its prompt adds to the steps that carry it
    steps: Array  # by request: its decode steps
    chunk_seconds: float  # the most that prompts add to one step
    # By request: more time to its first token, which holds up no other request.
    delay_seconds: Array | float = 0.0

    @cached_property
    def mean_steps(self) -> float:
        return max(1e-6, float(self.steps.mean()))

    @cached_property
    def prefill_moments(self) -> tuple[float, float, float]:
        first, square = self.prefill_seconds, self.prefill_seconds**2
        return float(first.mean()), float(square.mean()), float(square @ first) / len(first)


class Latencies(NamedTuple):
    first_token_seconds: float
    token_seconds: float


class Outcome(NamedTuple):
    mean: Latencies
    at_percentile: Latencies  # the mean again, where no percentile was asked for
    running: float  # sequences, on average
    queue_seconds: float  # the mean wait for a place in the batch


class _Batch(NamedTuple):
    running: float
    full: float  # the chance that an arrival finds no place
    wait_seconds: float  # the mean wait of one that finds none


class _Wait(NamedTuple):
    seconds: float  # of a prompt for other work, on average
    ahead_seconds: float  # the part of it in which later prompts pile up behind this one
    variation: float  # the deviation over the mean, among the prompts that do wait


def serve(service: Service, rate: float, percentile: float | None = None) -> Outcome | None:
    """Returns None where the requests come faster than the replica finishes them."""
    prefilling = rate * service.prefill_moments[0]  # the share of all time
    if prefilling >= 1 or not (batch := _batch(service, rate, prefilling)):
        return None
    pace = batch.running / (rate * service.mean_steps)  # the mean step, with its prompts
    step = pace * (1 - prefilling)
    if not (wait := _prompt_wait(service, rate, step)):
        return None
    own = service.prefill_seconds + step * np.ceil(service.prefill_seconds / service.chunk_seconds)
    # A request begins to decode with the prompts that came during its own prefill still to run.
    backlog = prefilling * (own + wait.ahead_seconds - pace) / (1 - prefilling)
    slowest = max(pace * 1.001, step + service.chunk_seconds)
    room = (slowest - pace) * np.maximum(1.0, service.steps)
    paces = pace - (slowest - pace) * np.expm1(-np.maximum(0.0, backlog) / room)
    own += service.delay_seconds
    queue_seconds = batch.full * batch.wait_seconds
    mean = Latencies(queue_seconds + wait.seconds + float(own.mean()), float(paces.mean()))
    if percentile is None:
        return Outcome(mean, mean, batch.running, queue_seconds)

    # An arrival meets either a step that only decodes, or prompts and the wait behind them.
    busy = min(0.9999, prefilling - (1 - prefilling) * expm1(-rate * pace))
    first_draw, second_draw, _ = _draws()
    shape = wait.variation**-1.086  # of the Weibull distribution that varies as much
    scale = (wait.seconds - step / 2) / busy / gamma(1 + 1 / shape)
    behind_prompts = step / 2 + scale * _tail(first_draw, busy) ** (1 / shape)
    waits = np.where(first_draw < busy, behind_prompts, step * (first_draw - busy) / (1 - busy))
    first = own + waits + batch.wait_seconds * _tail(second_draw, batch.full)
    later = _token_seconds(service, rate, batch.running, paces)
    later = np.minimum(later, service.step_seconds[-1] + service.chunk_seconds)
    rank = int(SAMPLES * percentile / 100)
    quantiles = (float(np.partition(each, rank)[rank]) for each in (first, later))
    return Outcome(mean, Latencies(*quantiles), batch.running, queue_seconds)


def _batch(service: Service, rate: float, prefilling: float) -> _Batch | None:
    counts = np.arange(1, len(service.step_seconds) + 1)
    # With k sequences running, requests arrive this many times as fast as they finish.
    growth = rate * service.mean_steps / (1 - prefilling) * service.step_seconds / counts
    # A request also holds its place while its own prompt runs, when it decodes nothing.
    starting = (prefilling + rate * float(service.step_seconds[-1]) / 2) * (1 - 1 / len(counts))
    held = 1 + starting / (float(growth[-1]) * len(counts))
    growth *= held
    if (load := float(growth[-1])) >= 1:
        return None
    logs = np.cumsum(np.log(growth))
    largest = max(0.0, float(logs.max()))
    weights = np.exp(logs - largest)
    weights[-1] /= 1 - load  # a full batch, with any number waiting
    weights /= weights.sum() + exp(-largest)
    # Answers of one length leave more evenly than the chain's, which shortens the wait.
    evenness = float(service.steps @ service.steps) / SAMPLES / service.mean_steps**2 / 2
    wait_seconds = max(0.65, evenness) * load / (rate * (1 - load))
    return _Batch(float(weights @ counts) / held, float(weights[-1]), wait_seconds)


def _prompt_wait(service: Service, rate: float, step: float) -> _Wait | None:
    mean, square, cube = service.prefill_moments
    load = rate * mean
    # A step that takes every waiting prompt is as long as what arrived during the one before it.
    # A prompt waits out half of the step that it meets, and then for the others in its own.
    met = step / (1 - load) + rate * square / (1 - load**2)
    unlimited = met * (0.5 + load)
    # When steps are full, prompts go one after another, with a decode step for each chunk.
    stretch = 1 + step / service.chunk_seconds
    if load * stretch >= 1:
        return None
    limited = rate * square * stretch**2 / (2 * (1 - load * stretch)) + step / 2
    binding = -expm1(-(((mean + load * met) / service.chunk_seconds) ** 2))
    wait = unlimited + binding * (limited - unlimited)
    # Takacs's second moment of the M/G/1 wait, given that there is one.
    plain = rate * square / (2 * (1 - load))
    spread = load * (2 + rate * cube / (3 * (1 - load) * plain**2)) - 1
    ahead = load * met + binding * (limited - load * met)
    return _Wait(wait, ahead, sqrt(max(0.1, spread)))


def _token_seconds(service: Service, rate: float, running: float, mean: Array) -> Array:
    """Returns each request's time for a token, which varies with the arrivals in its life."""
    steps, (prefill, square, _) = service.step_seconds, service.prefill_moments
    low, high = (min(len(steps) - 1, int(n)) for n in (0.7 * running, 1.3 * running + 2))
    slope = max(0.0, steps[high] - steps[low]) / max(1, high - low)
    decoding = slope * service.mean_steps  # what one more request adds to the others' steps
    lives = np.maximum(1.0, service.steps)
    # A request meets the prompts that arrive in its life, and some of each one's decode steps.
    shared = np.minimum(1.0, lives / service.mean_steps)
    each = square + prefill * decoding * shared + decoding**2 * (shared - shared**2 / 3)
    # A longer life meets more arrivals, which lengthen it again.
    feedback = 1 - min(0.95, rate * (prefill + 0.5 * decoding))
    deviation = np.sqrt(rate * each / (lives * mean)) / feedback
    # What lies above the step of a lone sequence is taken to be gamma-distributed.
    above = np.maximum(mean - steps[0], 1e-9 * mean)
    ninth = np.minimum(0.2, (deviation * mean / above) ** 2 / 9)
    cubed = np.maximum(0.0, 1 - ninth + _draws()[2] * np.sqrt(ninth)) ** 3  # Wilson and Hilferty
    return steps[0] + above * cubed


def _tail(draws: Array, chance: float) -> Array:
    """Returns a standard exponential value for that share of the draws, and 0 for the rest."""
    return np.log(np.maximum(1.0, chance / draws))


@cache
def _draws() -> tuple[Array, Array, Array]:
    """Returns two uniform values and a normal one for each request, evenly spread and unrelated."""
    index = np.arange(SAMPLES)
    first, second, third = (
        (index * stride % SAMPLES + 0.5) / SAMPLES for stride in (633, 425, 275)
    )
    return first, second, np.array([NormalDist().inv_cdf(each) for each in third])


class Stream:
    """One replica with `slots` places in its batch."""

    def __init__(self, replica: Replica, slots: int) -> None:
        self.replica, self.job = replica, replica.job
        batches = [*(count for count in _BATCHES if count < slots), slots]
        lives = [steady(replica, count, False) for count in batches]
        # The rate at which each of those batches finishes requests, and what one prompt adds.
        rates = [n / sum(life.parts.values()) for n, life in zip(batches, lives, strict=True)]
        self.saturation = rates[-1]
        self._rates = np.maximum.accumulate(rates)
        self._prefills = [life.prefill_seconds / n for n, life in zip(batches, lives, strict=True)]
        steps = [life.step_seconds for life in lives]
        self._step_seconds = np.interp(np.arange(1, slots + 1), batches, steps)

        prompts, self._steps = _sample(self.job)
        lengths = sorted(set(map(round, np.geomspace(prompts[0], prompts[-1], _PROMPT_LENGTHS))))
        self._lone = np.interp(prompts, lengths, [lone_prefill(replica, n) for n in lengths])
        self._relative = self._lone / self._lone.mean()

    def at(self, rate: float) -> Outcome | None:
        """Returns None where the replica cannot keep up with so many requests a second."""
        replica, job = self.replica, self.job
        mean = float(np.interp(rate, self._rates, self._prefills))
        prefill, step = mean * self._relative, self._step_seconds[0]
        # Its own prompt may take longer than it holds up the others: in a pipeline, or on one copy.
        delay = request_seconds(replica) + np.maximum(-step, self._lone - prefill - step)
        if not engine(job.engine).continuous:  # it first waits for the batch under way to end
            life = step * job.output_tokens
            delay += life / 2 * min(1.0, rate * life)
        limit = step_tokens(job, replica.sharding) * replica.sharding.attention_dp * replica.pp
        service = Service(
            step_seconds=self._step_seconds,
            prefill_seconds=prefill,
            steps=self._steps,
            chunk_seconds=mean * limit / replica.traffic.prefilled,
            delay_seconds=delay,
        )
        return serve(service, rate, job.percentile)

    @cached_property
    def capacity(self) -> float:
        """The most requests a second that keep the job's limits, or 0 where none does."""
        low, high = _IDLE * self.saturation, self.saturation
        if not self._keeps_limits(low):
            return 0.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (middle, high) if self._keeps_limits(middle) else (low, middle)
        return low

    def nearest(self, rate: float) -> tuple[float, Outcome]:
        """Returns that rate, or the capacity where it cannot be served at all, with its outcome."""
        for each in (rate, self.capacity, _IDLE * self.saturation):
            if each and (outcome := self.at(each)):
                return each, outcome
        raise AssertionError("an idle replica keeps up")

    def timing(self, outcome: Outcome) -> Timing:
        """Returns the mean request's life, shared out by cause as in a batch of the mean size."""
        mean, queue = outcome.mean, outcome.queue_seconds
        life = mean.first_token_seconds + (self.job.output_tokens - 1) * mean.token_seconds
        parts = steady(self.replica, max(1, round(outcome.running)), False).parts
        scale = (life - queue) / sum(parts.values())
        return Timing(
            parts={name: scale * seconds for name, seconds in parts.items()} | {"queue": queue},
            first_token_seconds=outcome.at_percentile.first_token_seconds,
            token_seconds=outcome.at_percentile.token_seconds,
        )

    def _keeps_limits(self, rate: float) -> bool:
        outcome = self.at(rate)
        return bool(outcome and not broken_limit(self.job, _in_ms(outcome.at_percentile)))


@lru_cache(maxsize=512)
def stream_of(replica: Replica, slots: int) -> Stream:
    return Stream(replica, slots)


def _in_ms(latencies: Latencies) -> dict[str, float]:
    return {"ttft_ms": 1e3 * latencies[0], "tpot_ms": 1e3 * latencies[1]}


@lru_cache(maxsize=16)
def _sample(job: Job) -> tuple[Array, Array]:
    """Returns the prompts and decode steps of requests spread evenly over the job's, in order."""
    lengths = np.array(sorted(job.lengths), dtype=float)
    prompts, outputs = lengths[(np.arange(SAMPLES) * 2 + 1) * len(lengths) // (2 * SAMPLES)].T
    steps = outputs - 1
    return prompts, steps * (job.output_tokens - 1) / (steps.mean() or 1.0)
