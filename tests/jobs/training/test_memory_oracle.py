"""The memory formulas against the bytes that real models hold."""

import json

import pytest
import torch

import autotune
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.predict import predict
from tests.jobs.training.oracle import LiveBytes, peak_gib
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


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_lora_on_stacked_experts_is_within_5_percent_of_peft(recompute, tmp_path):
    pytest.importorskip("peft")
    config = GATED | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2}
    config |= {"moe_intermediate_size": 256, "vocab_size": 500}
    (tmp_path / "config.json").write_text(json.dumps(config))
    batch = {"gpus": 1, "zero": 0, "seq_len": 128, "micro_batch": 2, "global_batch": 2}
    tuning = {"lora_rank": 8, "recompute": recompute, "precision": "fp32"}
    job, layout = plan(model=str(tmp_path), **RANKS | batch | tuning)

    real = peak_gib(job, layout, fake_tensors=False, hf_config=config)

    assert predict(job, layout, CONSTANTS.shipped).tensor_memory_gib == pytest.approx(
        real, rel=0.05
    )


@pytest.mark.parametrize("parts", ["tower,projector,language", "projector"])
def test_a_vision_language_model_is_within_5_percent_of_transformers(parts, tmp_path):
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "default", "mrope_section": [8, 4, 4], "rope_theta": 1e4}
    tower = {"depth": 4, "hidden_size": 128, "num_heads": 4, "intermediate_size": 512}
    tower |= {"out_hidden_size": 256, "patch_size": 4, "num_position_embeddings": 64}
    config = transformers.Qwen3VLConfig(
        text_config=GATED | {"rope_parameters": rope, "use_cache": False},
        vision_config=tower | {"deepstack_visual_indexes": [1]},
        image_token_id=5,
    )
    config.save_pretrained(tmp_path)
    tokens = torch.tensor([[1] + [5] * 144 + [1] * 47] * 2)
    images = {"pixel_values": torch.rand(2 * 576, 96), "mm_token_type_ids": (tokens == 5).int()}
    images["image_grid_thw"] = torch.tensor([[1, 24, 24]] * 2)

    with LiveBytes() as live:
        model = transformers.Qwen3VLForConditionalGeneration(config)
        for name, weight in model.named_parameters():
            part = "projector" if "merger" in name else "tower" if "visual" in name else "language"
            weight.requires_grad_(part in parts)
        optimizer = torch.optim.AdamW(
            filter(lambda w: w.requires_grad, model.parameters()), fused=True
        )
        for _ in range(2):
            model(input_ids=tokens, labels=tokens, **images).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    batch = {"gpus": 1, "seq_len": 192, "micro_batch": 2, "global_batch": 2, "precision": "fp32"}
    estimate = autotune.estimate(tmp_path, image_tokens=144, trained_parts=parts, **RANKS | batch)
    assert estimate["tensor_memory_gib"] == pytest.approx(live.peak / 2**30, rel=0.05)
