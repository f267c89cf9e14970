import json
from pathlib import Path

import pytest

import autotune

BIG = {"model": "llama-3.3-70b", "precision": "fp8", "gpu": "h100", "gpus": 16}
BIG |= {"input_tokens": 2000, "output_tokens": 300, "request_rate": 20}
SMALL = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1}
STREAM = SMALL | {"input_tokens": 2000, "output_tokens": 200, "request_rate": 6, "max_batch": 256}
ROWS = [(200, 50)] * 8 + [(1000, 400), (17_400, 1200)]


def csv_of(rows, header="input_tokens,output_tokens", separator=","):
    return "\n".join([header, *(separator.join(map(str, row)) for row in rows)])


def workload(text, name="requests.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def test_a_limit_on_the_first_token_costs_a_stream_few_more_gpus():
    free, limited, strict = (
        autotune.inference(**BIG, **limits)["evidence"]["load"]["fewest_gpus"]
        for limits in ({}, {"max_ttft_ms": 500}, {"max_ttft_ms": 500, "percentile": 99})
    )

    assert free <= limited <= 1.4 * free
    assert limited < strict


def test_latency_rises_with_the_rate_and_with_the_percentile():
    def latencies(**more):
        found = autotune.estimate(**STREAM | more)
        return found["ttft_ms"], found["tpot_ms"]

    for series in (
        [latencies(request_rate=rate) for rate in (0.1, 4, 8)],
        [latencies(percentile=each) for each in (50, "p90", "P99")],
        [latencies(percentile=each, request_rate=None)[:1] for each in (50, 90, 99)],
    ):
        for values in zip(*series, strict=True):
            assert values[0] < values[1] < values[2]


def test_a_thin_stream_sees_the_latencies_of_a_lone_request():
    thin = autotune.estimate(**STREAM | {"request_rate": 0.01})
    lone = autotune.estimate(**STREAM | {"request_rate": None, "max_batch": 1})

    assert thin["tpot_ms"] == pytest.approx(lone["tpot_ms"], rel=0.02)
    assert thin["ttft_ms"] == pytest.approx(lone["ttft_ms"], rel=0.1)
    assert thin["served_output_tokens_per_second"] == pytest.approx(0.01 * 200)


def test_the_capacity_is_the_rate_at_which_a_limit_is_just_kept():
    job = STREAM | {"max_ttft_ms": 300, "percentile": 90}
    capacity = autotune.estimate(**job)["requests_per_second"]

    there = autotune.estimate(**job | {"request_rate": capacity, "max_ttft_ms": None})

    assert there["ttft_ms"] == pytest.approx(300, rel=0.02)
    assert capacity < there["requests_per_second"]


def test_a_stream_is_launched_with_room_far_above_its_mean_load():
    config = autotune.inference(**STREAM | {"max_batch": None}, max_ttft_ms=300)

    in_flight = config["evidence"]["load"]["at_this_rate"]["settings"]["concurrency"]
    assert autotune.export(config)["max-num-seqs"] == config["max_batch"] > 4 * in_flight


def test_a_stream_is_measured_at_its_capacity_and_judged_by_that():
    seen = []

    def measure(config):
        seen.append(config["concurrency"])
        return 1000.0

    job = STREAM | {"max_tpot_ms": 15}
    load = autotune.inference(**job, measure=measure, trials=1)["evidence"]["load"]

    assert 6 < seen[0] < 100
    assert (load["held"], load["capacity_requests_per_second"]) == (False, 5)
    assert load["fewest_gpus"] == 2


def test_the_prefix_cache_shortens_the_prefill():
    cold, warm, whole = (autotune.estimate(**STREAM, prefix_hit_rate=hit) for hit in (0, 0.75, 1))

    assert whole["ttft_ms"] < warm["ttft_ms"] < 0.6 * cold["ttft_ms"]
    assert warm["requests_per_second"] > 1.3 * cold["requests_per_second"]


def test_a_shared_prefix_is_cached_once_for_each_distinct_one():
    job = {"model": "llama-3.1-8b", "gpu": "l40s", "max_batch": 64}
    job |= {"input_tokens": 30_000, "output_tokens": 500}
    cold = autotune.estimate(**job)

    def capacity(**more):
        return autotune.estimate(**job, prefix_hit_rate=0.95, **more)["kv_capacity"]

    assert capacity() == (cold["kv_tokens"] - 28_500) // 2000
    assert capacity(distinct_prefixes=3) == (cold["kv_tokens"] - 3 * 28_500) // 2000
    assert capacity(distinct_prefixes=1000) == cold["kv_capacity"]


@pytest.mark.parametrize("last", ["Total,25500,1590", ",25500,1590", "Average,8500,530"])
def test_a_spreadsheets_last_row_of_totals_is_no_request(last):
    rows = ["day,input_tokens,output_tokens", "1,1200,250", "2,23500,1300", "3,800,40", last]

    found = autotune.estimate(**SMALL | {"max_batch": 8}, workload=workload("\n".join(rows)))

    assert (found["input_tokens"], found["longest_request"]) == (8500, 24_800)


def test_a_workload_gives_the_means_and_a_longer_tail_than_they_have():
    job = SMALL | {"request_rate": 3, "percentile": 99, "max_batch": 64}

    mixed = autotune.estimate(**job, workload=workload(csv_of(ROWS)))
    even = autotune.estimate(**job, input_tokens=2000, output_tokens=200)

    assert (mixed["input_tokens"], mixed["output_tokens"]) == (2000, 200)
    assert mixed["ttft_ms"] > 3 * even["ttft_ms"]
    assert mixed["kv_capacity"] < even["kv_capacity"]  # the long ones stay longest


def test_a_study_with_a_workload_outlives_the_file_and_refuses_another():
    config = autotune.inference(**SMALL, workload=workload(csv_of(ROWS)), study="s")
    assert autotune.estimate(**config)["ttft_ms"] == config["evidence"]["figures"]["ttft_ms"]

    workload(csv_of([(100, 50), (300, 50), *ROWS[2:]]))
    with pytest.raises(autotune.InvalidInput, match="workload"):
        autotune.inference(**SMALL, workload="requests.csv", study="s")
    Path("requests.csv").unlink()
    assert autotune.export(config)["max-model-len"] >= 18_600


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + csv_of(ROWS, "Input Tokens;Output Tokens", ";").replace("\n", "\r\n\r\n"),
        "Tuesday's log\n"
        + csv_of([(7, *row) for row in ROWS], "time,ContextTokens,GeneratedTokens"),
        "\n".join(json.dumps({"input_tokens": i, "output_tokens": o, "id": "a"}) for i, o in ROWS),
        "\n\n".join(json.dumps({"prompt_tokens": i, "completion_tokens": o}) for i, o in ROWS),
    ],
    ids=["spreadsheet", "title and other names", "JSON Lines", "usage records"],
)
def test_a_workload_reads_the_same_however_it_was_saved(text):
    found = autotune.estimate(**SMALL, max_batch=4, workload=workload(text))

    assert [found[k] for k in ("input_tokens", "output_tokens", "longest_request")] == [
        2000,
        200,
        18_600,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (csv_of([(5, 5), (5, "many")]), "line 3: output_tokens"),
        (csv_of([(5, 5), (5, 5), (-1, 5)]), "line 4: input_tokens"),
        (csv_of([(5, 5), (5,)]), "line 3 has no output_tokens"),
        (csv_of([]), "no rows"),
        ("a,b\n1,2", "no header line"),
        (
            '{"input_tokens": 5, "output_tokens": 5}\n{"input_tokens": 5,',
            "line 2 is not valid JSON",
        ),
        ('{"input_tokens": 5, "output_tokens": 5}\n\n[5, 5]', "line 3 must be an object"),
        ('{"input_tokens": true, "output_tokens": 5}', "line 1: input_tokens"),
    ],
)
def test_a_broken_workload_is_refused_by_its_row(text, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.inference(**SMALL, workload=workload(text))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"percentile": 0.99}, "p99"),
        ({"prefix_hit_rate": 60}, "a share"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"gpu_memory_utilization": 0.9, "engine": "llamacpp"}, "Use --memory-limit"),
        ({"max_model_len": 2048}, "would reject a request of 2,200"),
        ({"workload": "requests.csv", "input_tokens": 9}, "Leave input_tokens out"),
    ],
)
def test_wrong_traffic_is_refused_with_a_remedy(wrong, message):
    workload(csv_of(ROWS))
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.inference(**STREAM | wrong)


def test_the_report_shows_the_answer_about_the_rate_and_how_to_launch_the_frontier(cli):
    config = autotune.inference(**BIG, max_ttft_ms=500, study="s")

    assert cli("report", "s", "--output", "page.html").exit_code == 0

    page, evidence = Path("page.html").read_text(encoding="utf-8"), config["evidence"]
    assert "20.0 requests/s are held" in page
    assert "runner-up: " in page
    assert all(f"Point {number}<" in page for number in range(1, 9))
    for point in (row["settings"] for row in evidence["frontier"]):  # a burst cannot slow it down
        assert point["max_batch"] * point["replicas"] == point["concurrency"]
    assert "Tensor parallelism splits each layer" in page


def test_the_answer_for_a_rate_is_the_smallest_fleet_with_its_own_latencies_and_line():
    job = {"model": "llama-3.1-8b", "gpu": "h100", "request_rate": 50, "max_tpot_ms": 30}

    config = autotune.inference(**job, gpus=16)

    evidence, own = config["evidence"], autotune.estimate(**config)
    assert config["gpus"] == config["replicas"] == evidence["load"]["fewest_gpus"] == 3
    assert evidence["figures"]["tpot_ms"] == own["tpot_ms"]
    assert "--data-parallel-size 3 " in evidence["launch"][0]
    assert not autotune.inference(**job, gpus=2)["evidence"]["load"]["held"]


def test_a_baseline_that_holds_the_rate_on_as_few_gpus_is_kept():
    job = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 8, "request_rate": 5}

    lean, large = (autotune.inference(**job, baseline={"replicas": n}) for n in (1, 4))

    assert lean["evidence"]["baseline"]["kept"] and lean["replicas"] == 1
    assert (large["replicas"], large["evidence"]["baseline"]["gain"]) == (1, 4)
