"""A replica under a stream of requests: its latencies at a rate, and the most that it holds."""

from functools import cached_property, lru_cache

import numpy as np

from autotune.frameworks.engines.memory import step_tokens
from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.passes import Replica
from autotune.jobs.serving.queueing import SAMPLES, Array, Latencies, Outcome, Service, serve
from autotune.jobs.serving.timing import Timing, lone_prefill, request_seconds, steady
from autotune.specs.settings.serving import Job
from autotune.trials.load import broken_limit

_BATCHES = (1, 4, 16, 48, 128, 384, 1024, 3072)  # those between them are interpolated
_PROMPT_LENGTHS = 5  # likewise
_HALVINGS = 11
_IDLE = 1e-4  # of the rate that saturates it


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
