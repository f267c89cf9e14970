import csv
import shutil
from pathlib import Path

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


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "llamacpp"])
def test_a_folder_gets_one_line_in_the_answer_and_the_export(shared, cli, engine):
    Path("model").mkdir()
    shutil.copyfile(shared / "hf-configs/llama-3.1-8b.json", "model/config.json")

    config = autotune.inference(
        "model", gpu="rtx-4090", gpus=2, pp=1, tp=1, engine=engine, study="s"
    )

    assert config["evidence"]["launch"][0] in cli("export", "s", "--output", ".").stdout
    assert engine == "llamacpp" or str(config["evidence"]["cut_length"]) in cli("show", "s").stdout


def test_a_baseline_whose_pool_lacks_the_models_length_does_not_run_and_gets_the_cut():
    line = "vllm serve llama-3.1-8b"

    config, fitted = (
        autotune.inference(baseline=each, gpu="l4-24gb", gpus=1)
        for each in (line, f"{line} --max-model-len -1")
    )

    evidence = config["evidence"]
    assert (evidence["baseline"]["status"], evidence["baseline"]["kept"]) == ("oom", False)
    (text,) = autotune.export(config, "baseline").values()
    assert f"--max-model-len {evidence['cut_length']}" in text
    assert fitted["evidence"]["baseline"]["kept"]


@pytest.mark.parametrize(
    ("line", "precision"),
    [
        ("vllm serve gpt-oss-120b --dtype bfloat16", "mxfp4"),
        ("sglang serve --model-path llama-3.1-70b-fp8 --dtype half", "fp8"),
        ("vllm serve qwen3-32b --dtype half", "fp16"),
        ("vllm serve qwen3-32b --dtype half --quantization bitsandbytes", "int4"),
        ("vllm serve qwen3-32b --quantization int8_per_channel_weight_only", "bf16"),
    ],
)
def test_a_baselines_weights_are_as_wide_as_the_engine_keeps_them(line, precision):
    assert autotune.inference(baseline=line, gpu="h200", concurrency=4)["precision"] == precision


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve qwen3-8b --no-async-scheduling --max-num-batched-tokens 3000",
        "sglang serve --model-path qwen3-8b --disable-overlap-schedule --chunked-prefill-size 3000",
    ],
)
def test_a_baselines_scheduler_is_read_and_exported(line):
    config = autotune.inference(baseline=line, gpu="h100", concurrency=4)

    assert config["evidence"]["baseline"]["settings"]["max_batched_tokens"] == 3000
    assert not config["async_scheduling"] and line.split()[-3] in config["evidence"]["launch"][0]
    overlapped = autotune.estimate(**config | {"async_scheduling": True})
    assert overlapped["tpot_ms"] < 0.9 * config["evidence"]["figures"]["tpot_ms"]


def test_a_line_without_a_batch_runs_vllms_own():
    job = {"baseline": "vllm serve qwen3-0.6b", "gpu": "a100-80gb", "input_tokens": 32}

    for load in ({}, {"concurrency": 600}):
        baseline = autotune.inference(**job, **load)["evidence"]["baseline"]
        assert baseline["settings"]["max_batch"] == 256


def test_a_smaller_pass_is_chosen_only_where_its_memory_pays():
    job = {"model": "qwen3-32b", "precision": "int4", "gpus": 1, "engine": "trtllm"}

    tight, roomy = (autotune.inference(**job, gpu=g, concurrency=9) for g in ("rtx-4090", "h100"))

    assert (tight["max_batched_tokens"], roomy["max_batched_tokens"]) == (2048, 8192)
    assert autotune.export(tight)["max_num_tokens"] == 2048


def test_an_fp8_cache_is_set_only_for_a_checkpoint_that_has_its_scales():
    job = {"gpu": "h200", "max_batch": 8}

    plain = autotune.estimate(**job, model="llama-3.3-70b", precision="fp8")
    scaled = autotune.estimate(**job, model="llama-3.1-70b-fp8")

    assert (plain["kv_precision"], scaled["kv_precision"]) == ("bf16", "fp8")
    assert "kv-cache-dtype" not in autotune.export(plain)


def test_vllm_does_not_start_with_fewer_mamba_blocks_than_sequences():
    job = {"model": "nemotron-3-nano", "gpu": "h100", "gpu_memory_utilization": 0.85}

    few, many = (autotune.estimate(**job, max_batch=batch) for batch in (64, 1024))

    assert few["fits"] and not many["fits"] and "Mamba" in many["reason"]


def test_cards_without_peer_access_pay_nothing_for_their_peers():
    def runtime(gpu, tp):
        return autotune.estimate(model="qwen3-8b", gpu=gpu, tp=tp, max_batch=8)["memory"]["runtime"]

    assert runtime("rtx-4090", 2) == runtime("rtx-4090", 1)
    assert runtime("h100", 2) > runtime("h100", 1) + 3
