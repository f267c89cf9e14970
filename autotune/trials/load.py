"""The loads that a trial puts on a server: what to send, what came of it, and which rate is next.

The tuner writes a `LoadPlan`, `autotune.workloads.server_trial` carries it out, and each `Load`
comes back as an event.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, sqrt
from typing import Any, Protocol

PORT = "\N{SYMBOL FOR NULL}port"  # stands in a server's line for the port that it is given
KEY_VARIABLE = "OPENAI_API_KEY"

ROUNDS = 3  # of a steady load: measured requests for each place in flight, after one that warms up
_MOST_LOADS = 12
_RESOLUTION = 1.07  # the search ends once a rate that is held lies this near to one that is not
_LARGEST_JUMP = 8  # towards the predicted capacity


class Limits(Protocol):
    @property
    def max_ttft_ms(self) -> float | None: ...

    @property
    def max_tpot_ms(self) -> float | None: ...

    @property
    def percentile(self) -> int | None: ...


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    url: str | None = None  # of a running server, without /v1. Otherwise the trial starts its own.
    servers: int = 1  # started side by side, each on its own cores
    model: str | None = None
    vocab: int | None = None
    lengths: Sequence[Sequence[int]]  # the prompt and the answer of each request, in tokens
    prefix_hit_rate: float = 0.0
    distinct_prefixes: int = 1
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    percentile: int | None = None
    # A steady load for each. Without any, the trial finds the highest rate that keeps the limits.
    concurrencies: Sequence[int] = ()
    request_rate: float | None = None  # that a fleet of such servers shares evenly
    fleet_sizes: Sequence[int] = (1,)  # ascending. The smallest that holds the rate is sought.
    predicted_capacity: float | None = None  # of one member of that fleet, in requests a second


@dataclass(frozen=True, kw_only=True)
class Load:
    """The figures of one load, which is either `concurrency` in flight or a `request_rate`."""

    concurrency: int | None = None
    request_rate: float | None = None
    requests: int  # that were sent
    errors: int
    error: str = ""  # the first
    requests_per_second: float  # that were served
    output_tokens_per_second: float
    rounds: Sequence[float] = ()  # the same for each part of a steady load, which shows its noise
    # At the plan's percentile, or else the mean. They are None where no request ended well.
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    percentiles: dict[str, dict[str, float]] = field(default_factory=dict)  # of those two
    overloaded: bool = False  # requests came faster than they were served
    client_limited: bool = False  # the client lagged, so the server may be faster than it seems
    why: str = ""  # it was not held; empty if it was

    @property
    def rate(self) -> float:
        return self.request_rate or 0.0


def broken_limit(limits: Limits, figures: Mapping[str, Any]) -> str | None:
    """Returns the latency limit that predicted or measured figures break, if any."""
    for limit, key, what in (
        (limits.max_ttft_ms, "ttft_ms", "the first token"),
        (limits.max_tpot_ms, "tpot_ms", "each later token"),
    ):
        if limit is not None and figures.get(key, 0) > limit:
            at = f" at p{limits.percentile}" if limits.percentile else ""
            return f"{what} takes {figures[key]:,.1f} ms{at}, over the limit of {limit:,g} ms"
    return None


def held_loads(loads: Sequence[Load]) -> list[Load]:
    """Returns the loads whose rates were held, from the lowest up to the first that was not.

    A short load may pass a little above the capacity, before its queue has had time to grow. So
    once the server has been overloaded, no rate counts that is above all that it ever served.
    """
    saturated = any(load.overloaded for load in loads)
    most = 1.02 * max(load.requests_per_second for load in loads) if saturated else inf
    ascending = sorted(loads, key=lambda load: load.rate)
    missed = (index for index, load in enumerate(ascending) if load.why or load.rate > most)
    return ascending[: next(missed, None)]


def next_rate(loads: Sequence[Load], predicted: float | None) -> float | None:
    """Returns the rate that narrows the capacity down the most, or None once it is known."""
    held = held_loads(loads)
    low = held[-1].rate if held else 0.0
    high = min((load.rate for load in loads if load.rate > low), default=inf)
    if len(loads) >= _MOST_LOADS or high <= low * _RESOLUTION:
        return None
    if high == inf:
        if loads[-1].client_limited:
            return None
        return (
            min(predicted, _LARGEST_JUMP * low) if predicted and predicted > 1.2 * low else 2 * low
        )
    served = max((load.requests_per_second for load in loads if load.overloaded), default=0.0)
    if low * _RESOLUTION < 0.95 * served < high / _RESOLUTION:
        return 0.95 * served
    return sqrt(low * high) if low else high / 2
