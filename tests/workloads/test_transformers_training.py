import json
from pathlib import Path

import pytest

from tests.workloads.comparing import assert_same_training, layout_id
from tests.workloads.shapes import GPT, LLAMA, cpu_config

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 128}
GROUPED = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2}
CONFIGS = {
    "llama": GROUPED,
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "gpt2": SIZES | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "deepseek_v3": GROUPED
    | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "moe_intermediate_size": 16, "n_group": 1}
    | {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    "t5": {"num_layers": 1, "d_model": 32, "num_heads": 4, "d_kv": 8, "d_ff": 64, "vocab_size": 128}
    | {"dropout_rate": 0.0},
    "bert": SIZES
    | {"intermediate_size": 64, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gemma3": {
        "text_config": GROUPED | {"head_dim": 16, "sliding_window": 4},
        "vision_config": SIZES | {"intermediate_size": 32, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
}
DEEPSPEED = {"framework": "deepspeed", "dp": 2}
LORA = {"lora_rank": 8}
QLORA = LORA | {"weight_bits": 4}


@pytest.fixture
def fine_tune(train):
    def run(model_type, extra=None, **settings):
        hf_config = CONFIGS[model_type] | {"model_type": model_type} | (extra or {})
        Path("config.json").write_text(json.dumps(hf_config))
        return train(cpu_config({"model": "config.json"}, **settings), hf_config=hf_config)

    return run


@pytest.mark.parametrize(
    ("model_type", "job", "layout"),
    [
        ("gpt2", {}, {"dp": 2, "recompute": "full"}),
        ("qwen2", {}, {"dp": 2, "zero": 3, "offload": "full", "recompute": "full"}),
        ("qwen2", {}, DEEPSPEED | {"zero": 3}),
        ("llama", {}, DEEPSPEED | {"zero": 1, "tp": 2}),
        ("llama", {}, DEEPSPEED | {"zero": 3, "dp": 1, "tp": 2}),
        ("llama", {}, DEEPSPEED | {"zero": 3, "dp": 1, "cp": 2}),
        ("llama", {}, DEEPSPEED | {"zero": 1, "cp": 2}),
        ("llama", {}, {"dp": 2, "zero": 3, "recompute": "full", "recompute_layers": 1}),
        ("llama", QLORA, {"dp": 2, "zero": 3, "offload": "full"}),
        ("llama", LORA, {"dp": 2, "recompute": "full"}),
        ("llama", LORA, DEEPSPEED | {"zero": 3, "recompute": "full"}),
        ("gpt2", LORA, DEEPSPEED | {"zero": 2}),
        ("mixtral", LORA, {"dp": 2, "zero": 3}),
        ("llama", QLORA, {"dp": 2, "zero": 3}),
        ("llama", QLORA, DEEPSPEED | {"zero": 3}),
        ("llama", {"optimizer": "adafactor"}, {"dp": 2}),
        ("llama", {"optimizer": "adafactor"}, DEEPSPEED),
        ("llama", {"optimizer": "adamw-8bit"}, {"dp": 2}),
    ],
    ids=layout_id,
)
def test_layout_gives_the_losses_of_a_single_process(fine_tune, model_type, job, layout):
    events = fine_tune(model_type, **job, **layout)

    norms = layout.get("zero") or "framework" not in layout
    assert_same_training(events, fine_tune(model_type, **job), tolerance=1e-5, norms=norms)


@pytest.mark.parametrize(
    ("job", "layout"),
    [
        (LORA, {"dp": 2, "zero": 3}),
        (QLORA, {"dp": 2, "zero": 2}),
        (LORA | {"weight_bits": 8}, {"dp": 2}),
        (LORA | {"weight_bits": 32}, {"dp": 2, "zero": 3}),
        (QLORA | {"optimizer": "adamw-8bit"}, DEEPSPEED | {"zero": 2}),
    ],
    ids=layout_id,
)
def test_adapters_on_a_bf16_or_quantised_base_follow_fp32(fine_tune, job, layout):
    events = fine_tune("llama", precision="bf16", **job, **layout)

    assert_same_training(events, fine_tune("llama", **LORA), tolerance=5e-3, norms=False)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deepseek_v3", {"dp": 2, "zero": 3}),
        ("deepseek_v3", LORA),
        ("t5", LORA),
        ("bert", {}),
        ("gemma3", {"dp": 2}),
        ("llama", DEEPSPEED | {"zero": 2, "optimizer": "muon"}),
        ("llama", DEEPSPEED | {"zero": 2, "optimizer": "adamw-bf16", "precision": "bf16"}),
        ("llama", DEEPSPEED | {"zero": 2, "grad_precision": "fp32", "precision": "bf16"}),
    ],
    ids=layout_id,
)
def test_other_kinds_of_model_and_optimizer_train(fine_tune, model_type, settings):
    first, _, third, _ = fine_tune(model_type, **settings)

    assert third["loss"] < first["loss"]


def test_lora_starts_from_the_base_model_and_trains_less_of_it(fine_tune):
    full, adapted = fine_tune("llama"), fine_tune("llama", **LORA)

    assert adapted[0]["grad_norm"] < full[0]["grad_norm"] / 2
    assert adapted[0]["loss"] == pytest.approx(full[0]["loss"], rel=1e-6)


@pytest.mark.parametrize("shape", [GPT, LLAMA], ids=["gpt", "llama"])
def test_lora_on_a_bare_shape_runs_the_nearest_transformers_model(train, shape):
    first, _, third, _ = train(cpu_config(shape, **LORA))

    assert third["loss"] < first["loss"]


def test_remote_code_named_in_a_config_is_not_run(fine_tune):
    Path("custom.py").write_text("open('ran', 'w').close()\nraise SystemExit('remote code ran')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}

    events = fine_tune("llama", {"auto_map": auto_map, "_name_or_path": str(Path.cwd())})

    assert_same_training(events, fine_tune("llama"))
