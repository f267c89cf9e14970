import csv

import pytest

import autotune

QWEN = {"model": "qwen2.5-72b", "gpu": "h100", "gpus": 2, "tp": 2, "pp": 1}
SMALL = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1}


def test_the_weights_and_the_pool_are_those_that_vllm_logs(shared):
    with (shared / "measured-runs/recent/serving-memory/vllm.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    # Before 0.17, the sampler's warm-up took 3.4 GiB more.
    rows = [
        r for r in rows if r["engine_version"] >= "0.17" and (r["layers"] or "oss" in r["name"])
    ]

    assert len(rows) > 40
    for row in rows:
        job = {k: v for k, v in row.items() if k != "kv_tokens" and not k.endswith("_gib")}
        job["model"] = None if row["layers"] else "gpt-oss-20b"
        found = autotune.estimate(**job, input_tokens=500, output_tokens=100, max_batch=64)
        assert found["memory"]["weights"] == pytest.approx(float(row["weights_gib"]), rel=0.02)
        assert found["kv_pool_gib"] == pytest.approx(float(row["kv_pool_gib"]), abs=1)


def test_each_engine_reads_its_memory_flag_in_its_own_way():
    def gained(engine):
        low, high = (
            autotune.estimate(**SMALL, engine=engine, max_batch=8, gpu_memory_utilization=share)
            for share in (0.5, 0.6)
        )
        return high["kv_pool_gib"] - low["kv_pool_gib"], low

    (vllm, _), (sglang, _), (trtllm, low) = map(gained, ("vllm", "sglang", "trtllm"))

    assert vllm == pytest.approx(7.919, abs=0.01)
    assert sglang == pytest.approx(7.868, abs=0.01)
    assert trtllm == pytest.approx(low["kv_pool_gib"] / 5)


@pytest.mark.parametrize(
    ("engine", "key"),
    [("vllm", "max-model-len"), ("sglang", "context-length"), ("trtllm", "max_seq_len")],
)
def test_the_line_keeps_the_models_own_length_or_takes_the_users(engine, key):
    own = autotune.inference(**SMALL, engine=engine, concurrency=16)
    asked = autotune.inference(**SMALL, engine=engine, concurrency=16, max_model_len=8192)

    assert (autotune.export(own)[key], autotune.export(asked)[key]) == (131_072, 8192)
    assert own["max_batch"] >= 32
    for config in (own, asked):
        assert "cut" not in " ".join(config["evidence"]["launch_notes"])


@pytest.mark.parametrize("share", [None, 0.95])
def test_a_length_that_the_pool_cannot_hold_is_cut_and_the_answer_says_so(share):
    config = autotune.inference(**QWEN, gpu_memory_utilization=share)

    length, evidence = autotune.export(config)["max-model-len"], config["evidence"]
    assert 1280 <= length <= 19_920  # what vLLM logged at 0.95
    assert f"to {length:,}, which the KV cache holds" in " ".join(evidence["launch_notes"])
    assert not share or evidence["figures"]["kv_tokens"] == pytest.approx(19_920, rel=0.1)


def test_the_users_length_rules_out_the_layouts_that_cannot_start_with_it():
    with pytest.raises(autotune.NothingFits, match="one sequence of 32,768 tokens"):
        autotune.inference(**QWEN, max_model_len=32_768, gpu_memory_utilization=0.95)
