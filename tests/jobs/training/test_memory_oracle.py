"""The memory formulas against the bytes that real models hold."""

import json

import pytest

from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.predict import predict
from tests.jobs.training.oracle import peak_gib
from tests.jobs.training.plans import plan

RANKS = {"device": "cpu", "framework": "torch", "precision": "bf16", "memory_limit": 1000}
WIDE = {"layers": 3, "hidden": 2048, "heads": 16, "vocab": 32000, "seq_len": 2048}
FAMILIES = {
    "gpt": WIDE | {"family": "gpt"},
    "llama": WIDE
    | {"family": "llama", "kv_heads": 4, "ffn_hidden": 5632, "tied_embeddings": False},
}
# With a small vocabulary the peak moves from the loss into the backward pass, and with few tokens
# to its very end.
LAYOUTS = {
    "zero3": {"zero": 3},
    "zero3 peaking in the layers": {"zero": 3, "vocab": 1000},
    "zero3 recomputed": {"zero": 3, "vocab": 1000, "recompute": "full"},
    "zero3 of few tokens": {"zero": 3, "micro_batch": 1, "global_batch": 8, "seq_len": 128},
    "tp4": {"zero": 0, "tp": 4, "global_batch": 8},
    "tp2 zero3 selective": {
        "zero": 3,
        "tp": 2,
        "global_batch": 8,
        "sequence_parallel": True,
        "recompute": "selective",
    },
    "zero2 eager fp32": {"zero": 2, "attention": "eager", "precision": "fp32"},
}

SMALL = {"num_hidden_layers": 3, "hidden_size": 256, "num_attention_heads": 8, "vocab_size": 2000}
GATED = SMALL | {"intermediate_size": 704, "num_key_value_heads": 2, "head_dim": 32}
ARCHITECTURES = {
    "llama": GATED | {"tie_word_embeddings": False},
    "qwen3": GATED | {"tie_word_embeddings": True},
    "gpt2": {"n_layer": 3, "n_embd": 256, "n_head": 8, "n_positions": 256, "vocab_size": 2000},
}
TUNINGS = {
    "full": {},
    "full of few tokens": {"seq_len": 16, "micro_batch": 1, "global_batch": 1},
    "full under FSDP": {"zero": 3, "gpus": 4, "global_batch": 32},
    "LoRA": {"lora_rank": 16},
    "LoRA on q and v, eager": {"lora_rank": 16, "lora_targets": "q,v", "attention": "eager"},
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", LAYOUTS)
def test_tensor_memory_is_within_3_percent_of_a_torch_model_under_fake_tensors(family, name):
    batch = {"gpus": 4, "micro_batch": 4, "global_batch": 16}
    job, layout = plan(**RANKS | FAMILIES[family] | batch | LAYOUTS[name])

    real = peak_gib(job, layout, fake_tensors=True)

    assert predict(job, layout, CONSTANTS.shipped).tensor_memory_gib == pytest.approx(
        real, rel=0.03
    )


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize("name", TUNINGS)
def test_tensor_memory_is_within_5_percent_of_transformers_and_peft(model_type, name, tmp_path):
    pytest.importorskip("peft")
    config = {"model_type": model_type, "bos_token_id": 0, "eos_token_id": 0}
    config |= ARCHITECTURES[model_type]
    (tmp_path / "config.json").write_text(json.dumps(config))
    batch = {"gpus": 1, "zero": 0, "seq_len": 256, "micro_batch": 4, "global_batch": 4}
    job, layout = plan(model=str(tmp_path), **RANKS | batch | TUNINGS[name])

    real = peak_gib(job, layout, fake_tensors=False, hf_config=config)

    assert predict(job, layout, CONSTANTS.shipped).tensor_memory_gib == pytest.approx(
        real, rel=0.05
    )
