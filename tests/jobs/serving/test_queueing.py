"""The formulas for a stream of requests, against a plain event simulation of the engine's loop."""

from functools import cache

import numpy as np
import pytest

import autotune
from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.estimate import read_row
from autotune.jobs.serving.passes import Replica
from autotune.jobs.serving.queueing import SAMPLES, Service, serve
from autotune.jobs.serving.timing import request_seconds
from tests.jobs.serving.simulation import simulate

# A decode step's seconds and those for each sequence, a prompt's, decode steps, a chunk's, slots.
ENGINES = {
    "long prompts": (0.012, 1e-4, 0.1, 60, 0.4, 256),
    "short prompts": (0.006, 5e-5, 0.01, 60, 0.16, 256),
    "prompts of several chunks": (0.02, 3e-4, 0.6, 200, 0.4, 64),
    "a batch that fills": (0.015, 2e-4, 0.03, 100, 0.3, 16),
}
MISSED = [("prompts of several chunks", 99), ("a batch that fills", 90)]


def statistic(values, percentile):
    return np.mean(values) if percentile is None else np.percentile(values, percentile)


@cache
def both(name, load, mixed):
    least, each, prompt, steps, chunk, slots = ENGINES[name]
    spread = np.random.default_rng(1).lognormal(-0.32, 0.8, (2, SAMPLES)) ** mixed
    prompts, lives = np.sort(prompt * spread[0]), np.ceil(steps * spread[1])
    step_seconds = least + each * np.arange(1, slots + 1)
    rate = load / (prompts.mean() + lives.mean() * step_seconds[-1] / slots)
    requests = list(zip(prompts.tolist(), lives.astype(int).tolist(), strict=True))
    simulated = simulate(
        rate,
        lambda rng: rng.choice(requests),
        lambda running, prefilled: least + each * max(1, running) + prefilled,
        slots,
        chunk,
        requests=8000,
    )
    service = Service(
        step_seconds=step_seconds, prefill_seconds=prompts, steps=lives, chunk_seconds=chunk
    )
    return service, rate, simulated


@pytest.mark.parametrize("mixed", [False, True], ids=["one length", "mixed lengths"])
@pytest.mark.parametrize("load", [0.35, 0.75])
@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize(
    ("percentile", "tolerance"), [(None, 0.2), (50, 0.2), (90, 0.25), (99, 0.25)]
)
def test_the_mean_and_the_percentiles_follow_the_simulation(
    request, name, load, mixed, percentile, tolerance
):
    if mixed and load == 0.75 and (name, percentile) in MISSED:
        request.applymarker(
            pytest.mark.xfail(strict=True, reason="the tail is 25% to 30% too long")
        )
    service, rate, simulated = both(name, load, mixed)

    predicted = serve(service, rate, percentile).at_percentile

    expected = [statistic(values, percentile) for values in simulated]
    assert list(predicted) == pytest.approx(expected, rel=tolerance)


def test_a_rate_above_the_capacity_has_no_steady_state():
    service, rate, _ = both("a batch that fills", 0.75, False)

    assert serve(service, rate / 0.75 * 0.97)
    assert serve(service, rate / 0.75 * 1.01) is None


@pytest.mark.parametrize("rate", [1.0, 3.0])
def test_an_estimate_follows_a_simulation_that_prices_every_step(rate):
    row = {"model": "llama-3.3-70b", "precision": "fp8", "gpu": "h100", "tp": 2, "max_batch": 128}
    row |= {"input_tokens": 2000, "output_tokens": 100, "request_rate": rate}
    job, layout = read_row(row)
    replica = Replica(job, layout.sharding, CONSTANTS.shipped)

    @cache
    def step_seconds(running, prefilled):
        decode = replica.decode(max(1, running))
        if not prefilled:
            return decode.seconds
        return replica.prefill(prefilled, prefilled, running).seconds + decode.own_seconds

    firsts, laters = simulate(rate, lambda rng: (2000, 99), step_seconds, 128, 8192, requests=2500)

    for percentile in (None, 90):
        found = autotune.estimate(**row, percentile=percentile)
        first = statistic(firsts, percentile) + request_seconds(replica)
        assert found["ttft_ms"] == pytest.approx(1e3 * first, rel=0.15)
        assert found["tpot_ms"] == pytest.approx(1e3 * statistic(laters, percentile), rel=0.15)
