import pytest

import autotune

QWEN = {"model": "qwen3-235b-a22b", "precision": "fp8", "gpu": "h100"}
DEEPSEEK = {"model": "deepseek-v3", "gpu": "h200", "input_tokens": 1000, "output_tokens": 1000}
WIDE = DEEPSEEK | {"tp": 8, "ep": 8, "attention_dp": 8, "max_batch": 256}


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_no_searched_layout_cuts_through_a_block_of_fp8_experts(engine):
    evidence = autotune.inference(**QWEN, gpus=8, engine=engine, concurrency=8)["evidence"]

    splits = [row["settings"] for row in evidence["splits"]]
    assert all(1536 * each["ep"] // each["tp"] % 128 == 0 for each in splits)
    assert any(each["tp"] == 8 for each in splits)
    assert any("blocks of 128" in reason for reason in evidence["invalid"])


def test_attention_dp_stops_the_gpus_from_repeating_a_latent_cache():
    def found(**layout):
        return autotune.estimate(**WIDE | layout)

    def token_gib(each):
        return each["kv_pool_gib"] / each["kv_tokens"]

    repeated, shared = found(attention_dp=1), found()

    assert token_gib(repeated) == pytest.approx(61 * 576 * 2 / 2**30, rel=0.001)
    assert token_gib(shared) == pytest.approx(token_gib(repeated) / 8, rel=0.001)
    assert shared["memory"]["weights"] > repeated["memory"]["weights"] + 10


def test_the_search_takes_attention_dp_for_a_large_load_and_not_for_one_request():
    alone, loaded = (autotune.inference(**DEEPSEEK, gpus=8, pp=1, concurrency=n) for n in (1, 1024))

    assert (alone["attention_dp"], loaded["attention_dp"], loaded["ep"]) == (1, 8, 8)


def test_each_engine_gets_its_own_flags_for_experts_and_copies_of_attention():
    config = autotune.estimate(**WIDE)
    expected = {
        "vllm": {"tensor-parallel-size": 1, "data-parallel-size": 8, "max-num-seqs": 32},
        "sglang": {"tp-size": 8, "ep-size": 8, "attn-dp-size": 8, "max-running-requests": 256},
        "trtllm": {"tensor_parallel_size": 8, "moe_expert_parallel_size": 8, "max_batch_size": 32},
    }
    expected["vllm"]["enable-expert-parallel"] = expected["trtllm"]["enable_attention_dp"] = True

    for engine, flags in expected.items():
        assert flags.items() <= autotune.export(config, engine).items()


@pytest.mark.parametrize(
    ("layout", "engine", "message"),
    [
        ({"ep": 4}, "vllm", "ep is either 1 or all of tp"),
        ({"attention_dp": 2}, "trtllm", "attention_dp is either 1 or all of tp"),
        ({}, "llamacpp", "has no ep"),
    ],
)
def test_an_engine_refuses_a_sharing_that_it_lacks(layout, engine, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.export(autotune.estimate(**WIDE | layout, engine="sglang"), engine)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"ep": 3}, "does not divide tp 8"), ({"model": "llama-3-8b"}, "has no experts")],
)
def test_an_impossible_sharing_is_refused(wrong, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.estimate(**WIDE | wrong)


def test_nvfp4_multiplies_faster_only_where_the_gpu_has_the_units():
    def prefill_ms(gpu, precision):
        job = {"model": "llama-3.3-70b", "tp": 2, "input_tokens": 8000, "output_tokens": 1}
        return autotune.estimate(**job, gpu=gpu, precision=precision, max_batch=1)["ttft_ms"]

    assert prefill_ms("b200", "nvfp4") < 0.85 * prefill_ms("b200", "fp8")
    assert prefill_ms("h200", "nvfp4") > prefill_ms("h200", "fp8")


def test_the_built_in_decoder_says_that_it_cannot_stand_in_for_latent_attention():
    with pytest.raises(autotune.InvalidInput, match="only plain layers"):
        autotune.inference(model="deepseek-v3", device="cpu", gpus=2, trials=1)
