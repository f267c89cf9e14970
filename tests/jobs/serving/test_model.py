import json
import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import autotune

GIB = 2**30
REPORT = {"model": "llama-2-7b", "gpu": "a100-40gb", "input_tokens": 26, "output_tokens": 1000}
EIGHT_B = {"model": "llama-3-8b", "gpu": "h100", "input_tokens": 1000, "output_tokens": 200}


def rate(job, **layout):
    return autotune.estimate(**job | layout)["output_tokens_per_second"]


@pytest.mark.parametrize("engine", ["vllm", "trtllm", "sglang"])
def test_tensor_parallelism_pays_at_16_in_flight_and_a_pipeline_only_with_more(engine):
    job = REPORT | {"engine": engine}
    one = rate(job, max_batch=16)

    assert rate(job, tp=4, max_batch=16) > rate(job, tp=2, max_batch=16) > 1.3 * one
    for pp in (2, 4):
        assert one / 1.3 < rate(job, pp=pp, max_batch=16) < 1.3 * one
        assert 0.85 * pp < rate(job, pp=pp, max_batch=16 * pp) / one < 1.05 * pp


def test_a_pipeline_does_nothing_for_one_sequence():
    assert rate(REPORT, pp=4, max_batch=1) / rate(REPORT, max_batch=1) == pytest.approx(1, abs=0.04)


def test_replicas_multiply_the_throughput_and_follow_from_the_gpus():
    four = autotune.estimate(**REPORT, gpus=4, max_batch=16)

    assert (four["replicas"], four["concurrency"]) == (4, 64)
    assert four["output_tokens_per_second"] == pytest.approx(4 * rate(REPORT, max_batch=16))


@settings(max_examples=60)
@given(
    model=st.sampled_from(["gpt2", "mistral-7b", "mixtral-8x7b", "llama-3-70b"]),
    gpu=st.sampled_from(["l4", "a100-40gb", "h200", "b200", "mi300x"]),
    engine=st.sampled_from(["vllm", "trtllm", "sglang", "llamacpp", "fastertransformer"]),
    precision=st.sampled_from(["bf16", "fp8", "int4"]),
    tp=st.sampled_from([1, 2, 4]),
    pp=st.integers(1, 5),
    max_batch=st.integers(1, 600),
    concurrency=st.integers(1, 600),
    input_tokens=st.integers(1, 30_000),
    output_tokens=st.integers(1, 3000),
)
def test_the_parts_add_up_and_obey_littles_law_and_the_data_sheet(**row):
    assume(
        (row["engine"], row["gpu"]) not in {("trtllm", "mi300x"), ("fastertransformer", "mi300x")}
    )
    found = autotune.estimate(**row)

    json.dumps(found, allow_nan=False)
    assert min(*found["time"].values(), *found["memory"].values()) > -1e-9
    assert sum(found["memory"].values()) == pytest.approx(found["peak_memory_gib"])
    life_ms = found["ttft_ms"] + (row["output_tokens"] - 1) * found["tpot_ms"]
    assert life_ms == pytest.approx(1e3 * sum(found["time"].values()))
    tokens = row["concurrency"] * row["output_tokens"]
    assert found["output_tokens_per_second"] == pytest.approx(1e3 * tokens / life_ms)
    if found["fits"]:
        assert found["peak_memory_gib"] <= found["memory_limit_gib"]
    if row["model"] == "llama-3-70b":  # two operations a weight, against a B200's fp8 peak
        all_tokens = row["input_tokens"] + row["output_tokens"] - 1
        flops = 2 * 68e9 * all_tokens * found["requests_per_second"]
        assert flops < 4.5e15 * row["tp"] * row["pp"]


def test_the_kv_cache_counts_kv_heads_and_repeats_them_past_their_number():
    def cache_bytes(**layout):
        return autotune.estimate(**EIGHT_B | layout, max_batch=10)["memory"]["kv_cache"] * GIB

    whole = 10 * 1200 * 32 * 2 * 8 * 128 * 2
    assert cache_bytes() == whole
    assert cache_bytes(kv_heads=32) == 4 * whole
    assert cache_bytes(tp=8) == cache_bytes(tp=16) == whole / 8
    assert cache_bytes(pp=4) == whole / 4
    assert cache_bytes(kv_precision="fp8") == whole / 2
    assert cache_bytes(sliding_window=300) == whole / 4


def test_a_short_kv_cache_means_queueing_and_not_oom():
    job = REPORT | {"input_tokens": 1024, "output_tokens": 1024}
    full, over = (autotune.estimate(**job, max_batch=batch) for batch in (32, 64))

    assert over["fits"]
    assert over["running_batch"] == over["kv_capacity"] < 32
    assert over["output_tokens_per_second"] == pytest.approx(
        full["output_tokens_per_second"], rel=0.01
    )
    assert over["ttft_ms"] > 2 * full["ttft_ms"]
    assert "wait" in over["warnings"][0]


def test_an_engine_that_does_not_page_its_cache_runs_out_of_memory_instead():
    job = REPORT | {"input_tokens": 1024, "output_tokens": 1024, "engine": "fastertransformer"}

    assert autotune.estimate(**job, max_batch=8)["fits"]
    assert "KV cache of 64 sequences" in autotune.estimate(**job, max_batch=64)["reason"]


def test_weights_that_do_not_fit_are_oom_and_still_get_figures():
    found = autotune.estimate(**REPORT | {"model": "llama-2-70b"}, max_batch=1)

    assert not found["fits"]
    assert "weights alone take 128 GiB" in found["reason"]
    assert math.isfinite(found["output_tokens_per_second"])


def test_quantised_weights_are_smaller_and_decode_faster_but_only_fp8_prefills_faster():
    by = {
        p: autotune.estimate(**EIGHT_B, precision=p, max_batch=1) for p in ("bf16", "fp8", "int4")
    }

    assert by["bf16"]["memory"]["weights"] * GIB == pytest.approx(2 * 8.03e9, rel=0.001)
    assert by["fp8"]["memory"]["weights"] * GIB == pytest.approx(6.98e9 + 2 * 1.05e9, rel=0.001)
    assert by["int4"]["tpot_ms"] < by["fp8"]["tpot_ms"] < by["bf16"]["tpot_ms"]
    long = EIGHT_B | {"input_tokens": 8000, "max_batch": 1}
    first = {p: autotune.estimate(**long, precision=p)["ttft_ms"] for p in by}
    assert first["fp8"] < first["bf16"] < first["int4"]
    assert rate(EIGHT_B, weight_bits=4, max_batch=1) == by["int4"]["output_tokens_per_second"]


def test_a_quantization_config_sets_the_precision(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 1000}
    config = {"model_type": "llama", "num_hidden_layers": 4, "num_attention_heads": 8, **sizes}
    config["quantization_config"] = {"quant_method": "awq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))

    found = autotune.estimate(**EIGHT_B | {"model": tmp_path}, max_batch=1)

    assert (found["precision"], found["kv_precision"]) == ("int4", "bf16")
    assert "quantization_config" in " ".join(found["assumptions"])


def test_experts_are_read_only_when_a_token_visits_them():
    def weight_seconds(batch):
        job = EIGHT_B | {"model": "mixtral-8x7b", "tp": 2, "max_batch": batch}
        return autotune.estimate(**job)["time"]["weights"]

    # One token reads 12.75 of the 46.6 billion weights, and a router's favourites spare a few.
    assert 1.3 < weight_seconds(4) / weight_seconds(1) < weight_seconds(32) / weight_seconds(1)
    assert 0.9 < weight_seconds(32) / weight_seconds(1) / (46.6 / 12.75) < 1.1


def test_unchecked_hardware_is_named_and_widens_the_range():
    known, new = (autotune.estimate(**EIGHT_B | {"gpu": g}, max_batch=8) for g in ("h100", "v100"))

    assert known["unvalidated"] == []
    assert "Volta" in new["unvalidated"][0]
    spans = [
        high / low for low, high in (e["output_tokens_per_second_range"] for e in (known, new))
    ]
    assert spans[1] > spans[0]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"tp": 3}, "32 heads do not split across 3"),
        ({"pp": 33}, "32 layers do not fill 33"),
        ({"tp": 4, "gpus": 2}, "needs 4 GPUs, but there are 2"),
        ({"engine": "vlm"}, "Did you mean vllm"),
        ({"output_tokens": 0}, "at least 1"),
        ({"max_batch": None}, "max_batch or concurrency"),
        ({"precision": "fp8", "weight_bits": 4}, "contradicts"),
        ({"gpu": "v100", "precision": "bf16"}, "Use fp16"),
    ],
)
def test_an_impossible_row_is_refused_with_its_cause(wrong, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.estimate(**REPORT | {"max_batch": 1} | wrong)
