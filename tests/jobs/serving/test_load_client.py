"""The load client, against a stand-in server whose delays are known."""

import asyncio
import time
from collections import Counter

import pytest

from autotune.trials.load import Load, LoadPlan, held_loads, next_rate
from autotune.workloads import load_client


@pytest.fixture(autouse=True)
def short_loads(monkeypatch):
    monkeypatch.setattr(load_client, "_SHORTEST_SECONDS", 0.3)
    monkeypatch.setattr(load_client, "_STALL_SECONDS", 1.0)


def measured(url, kind, amount, beside=None, **plan):
    async def load():
        client = load_client.Client(LoadPlan(**{"lengths": [(20, 6)]} | plan), [url])
        try:
            await client.warm_up(5)
            task = beside and asyncio.create_task(beside())
            found = await getattr(client, kind)(amount)
            assert not task or task.cancel()
            return found
        finally:
            await client.close()

    return asyncio.run(load())


def test_known_delays_are_measured_within_five_percent(serve):
    url = serve("--ttft-ms", 800, "--tpot-ms", 80)

    load = measured(url, "steady", 4)

    assert load.percentiles["ttft_ms"]["p50"] == pytest.approx(800, rel=0.05)
    assert load.percentiles["tpot_ms"]["p50"] == pytest.approx(80, rel=0.05)
    assert load.output_tokens_per_second == pytest.approx(4 * 6 / 1.2, rel=0.05)
    assert (load.errors, load.why) == (0, "")


def test_a_queue_counts_in_the_first_token_and_not_in_the_throughput(serve):
    url = serve("--max-num-seqs", 2, "--ttft-ms", 250, "--tpot-ms", 50)

    load = measured(url, "steady", 6)

    assert load.requests_per_second == pytest.approx(2 / 0.5, rel=0.05)
    assert load.ttft_ms == pytest.approx(2 * 500 + 250, rel=0.05)


def test_a_slow_server_does_not_lower_the_offered_rate(serve, logged):
    url = serve("--max-num-seqs", 6, "--ttft-ms", 120, "--tpot-ms", 30)  # 22 requests a second

    load = measured(url, "at_rate", 60)

    times = [each["at"] for each in logged("prompt")[2:]]
    assert len(times) / (times[-1] - times[0]) == pytest.approx(60, rel=0.1)
    assert load.overloaded and load.errors == 0
    assert load.requests_per_second == pytest.approx(22, rel=0.15)


def test_prompts_have_the_workloads_lengths_and_share_only_their_prefixes(serve, logged):
    lengths = [(40, 2), (40, 3), (80, 4)]

    measured(serve(), "steady", 8, lengths=lengths, prefix_hit_rate=0.5, distinct_prefixes=3)

    sent = logged("prompt")[5:]  # after the warm-up
    counts = Counter((len(each["prompt"]), each["max_tokens"]) for each in sent)
    assert sorted(counts) == lengths and max(counts.values()) < 0.45 * len(sent)
    assert len({tuple(each["prompt"][:20]) for each in sent}) == 3
    starts = {tuple(each["prompt"][len(each["prompt"]) // 2 :][:8]) for each in sent}
    assert len(starts) == len(sent)


@pytest.mark.parametrize("kind", ["steady", "at_rate"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("stream", "the cache is full"),
        ("drop", "the connection failed"),
        ("short", "stopped after 3 of 6 tokens"),
        ("busy", "HTTP 429"),
        ("redirect", "HTTP 307"),
    ],
)
def test_each_kind_of_failure_is_an_error_and_ends_the_load(serve, logged, kind, fault, cause):
    load = measured(serve("--fault", fault), kind, 4 if kind == "steady" else 50)

    assert load.errors and cause in load.error and cause in load.why
    assert len(logged("prompt")) < 30
    assert {each["path"] for each in logged("prompt")} == {"/v1/completions"}


def test_a_stalled_stream_is_an_error_and_not_waited_for(serve):
    load = measured(serve("--fault", "stall"), "steady", 3)

    assert load.errors == 3 and "sent nothing" in load.error


def test_a_client_that_lags_says_so(serve):
    async def hog():
        while True:
            time.sleep(0.05)
            await asyncio.sleep(0)

    assert measured(serve(), "steady", 2, beside=hog).client_limited


@pytest.mark.parametrize("first", [0.5, 9, 10.5, 40])
@pytest.mark.parametrize("limited_at", [6, 99], ids=["by latency", "by throughput"])
def test_the_search_ends_just_below_the_capacity(first, limited_at):
    def load(rate):
        overloaded = rate > 11  # a short load passes a little above the true 10
        return Load(
            request_rate=rate,
            requests=50,
            errors=0,
            requests_per_second=min(rate, 10),
            output_tokens_per_second=0,
            overloaded=overloaded,
            why="missed" if overloaded or rate > limited_at else "",
        )

    loads = [load(first)]
    while rate := next_rate(loads, None):
        loads.append(load(rate))

    assert 0.93 <= held_loads(loads)[-1].rate / min(10, limited_at) <= 1.02
