"""What each framework really keeps and refuses, as its source has it."""

import pytest

import autotune

LLAMA = {"model": "llama-3-8b", "gpu": "h100-80gb", "gpus": 8, "seq_len": 8192, "micro_batch": 1}
LOGITS_GIB = 8192 * 128256 / 2**30


@pytest.mark.parametrize(("loss", "logit_bytes"), [(None, 4), ("none", 6)])
def test_megatrons_fused_loss_drops_the_fp32_copy_of_the_logits(loss, logit_bytes):
    found = autotune.estimate(**LLAMA, framework="megatron", zero=1, fused_loss=loss)

    assert found["memory"]["logits"] == pytest.approx(logit_bytes * LOGITS_GIB)


def test_torchtitan_never_holds_its_logits_whole():
    job = LLAMA | {"micro_batch": 16, "framework": "torch", "zero": 3, "recompute": "full"}

    chunked, whole = autotune.estimate(**job), autotune.estimate(**job, fused_loss="none")

    assert whole["memory"]["logits"] == pytest.approx(16 * 12 * LOGITS_GIB)
    assert chunked["memory"]["logits"] <= 12 * LOGITS_GIB / 8  # one chunk of 1,024 tokens


def test_gemini_keeps_separate_gradients_only_when_it_accumulates():
    job = {"model": "llama-2-70b", "gpu": "h100-80gb", "gpus": 16, "framework": "colossalai"}
    job |= {"zero": 3, "micro_batch": 1, "recompute": "full"}

    once, twice = (autotune.estimate(**job, global_batch=batch) for batch in (16, 32))

    assert once["memory"]["gradients"] == 0
    assert twice["memory"]["gradients"] == pytest.approx(8.03, abs=0.01)


def test_megatron_takes_more_tensor_ranks_than_kv_heads():
    job = {"model": "qwen3-30b-a3b", "gpu": "h100-80gb", "gpus": 16, "tp": 8}

    assert autotune.search(**job, framework="megatron")["tp"] == 8
    with pytest.raises(autotune.InvalidInput, match="4 KV heads do not split"):
        autotune.search(**job, framework="torch")


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"framework": "megatron-deepspeed", "model": "mixtral-8x7b"}, "experts do not start"),
        ({"framework": "megatron-deepspeed", "precision": "fp32"}, "needs 16 bits"),
        ({"framework": "colossalai", "precision": "fp32", "zero": 1}, "16 bits only"),
        ({"framework": "torch", "attention_kernel": "fa3", "gpu": "a100-80gb"}, "needs Hopper"),
        ({"framework": "deepspeed", "optimizer": "adamw-bf16-moments"}, "has no adamw-bf16-mom"),
        ({"framework": "megatron", "compile": True}, "takes compile false"),
    ],
)
def test_a_search_refuses_what_would_not_start(job, reason):
    with pytest.raises(autotune.InvalidInput, match=reason):
        autotune.search(**{"model": "gpt2", "gpu": "h100-80gb", "gpus": 8} | job)


def test_megatron_deepspeed_is_called_unmaintained():
    found = autotune.estimate(**LLAMA, framework="megatron-deepspeed", zero=1)

    assert "deepspeed.compression" in " ".join(found["warnings"])


def test_tensorrt_llm_is_refused_on_amd_gpus():
    with pytest.raises(autotune.InvalidInput, match="NVIDIA GPUs only"):
        autotune.inference("llama-3-8b", gpu="mi300x", gpus=1, engine="trtllm")
