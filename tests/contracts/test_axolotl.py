"""Axolotl accepts our rewrites of its examples, and trains from them as we planned."""

import pytest

from tests.contracts import training

LORA, FULL = "llama-3/lora-1b.yml", "llama-3/fft-8b.yaml"
# The example, and the settings that the search is to arrive at.
TRAINED = {
    "lora": (LORA, {"micro_batch": 4, "zero": 0, "recompute": "none"}),
    "full": (FULL, {"micro_batch": 2, "zero": 0, "recompute": "full"}),
    "full-fsdp": (FULL, {"micro_batch": 4, "zero": 3, "recompute": "full"}),
    "lora-fsdp": (LORA, {"micro_batch": 1, "zero": 2, "recompute": "none"}),
}
VALIDATED = [
    *("llama-3/lora-8b.yml", "llama-3/qlora.yml", "llama-3/instruct-dpo-lora-8b.yml"),
    *("llama-3/qlora-fsdp-70b.yaml", "llama-3/3b-fp8-fsdp2.yaml", "qwen3/qlora-fsdp.yaml"),
]


@pytest.fixture(scope="module")
def trained(tool, tiny_model, tmp_path_factory):
    root, axolotl, cases = tmp_path_factory.mktemp("axolotl"), tool("axolotl"), {}
    tokens = [5 + index % 20 for index in range(training.SEQ_LEN)]
    columns = {"input_ids": tokens, "labels": tokens, "attention_mask": [1] * len(tokens)}
    samples = training.write_samples(root / "own.jsonl", **columns)
    own = {"base_model": tiny_model, "sequence_len": training.SEQ_LEN, "max_steps": 2}
    # Preparing the data would start processes that each import Axolotl again.
    own |= {"datasets": [{"path": samples, "ds_type": "json"}], "skip_prepare_dataset": True}
    own |= dict.fromkeys(("special_tokens", "val_set_size", "evals_per_epoch", "saves_per_epoch"))
    # FlashAttention, which packing needs, its LoRA kernels and 8-bit Adam run on GPUs only.
    own |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")}
    own |= {"attn_implementation": "sdpa", "optimizer": "adamw_torch_fused"}
    own |= dict.fromkeys(("sample_packing", "eval_sample_packing", "dataset_prepared_path"))
    for name, (example, pins) in TRAINED.items():
        folder = root / name
        config, text = training.rewritten(
            folder, axolotl.examples / example, own, offload="none", **pins
        )
        assert pins.items() <= config.items()
        training.write_case(folder, ["-m", "axolotl.cli.train", "new.yaml"], {"new.yaml": text})
        cases[name] = folder, config
    training.train_all(axolotl, [folder for folder, _ in cases.values()])
    return cases


@pytest.mark.parametrize("name", TRAINED)
def test_trainer_holds_what_was_planned(trained, name):
    training.assert_holds_the_plan(*trained[name])


@pytest.mark.xfail(strict=True, reason="without FlashAttention it keeps tables and norms in fp32")
def test_full_tuning_holds_every_weight_in_bf16_as_planned(trained):
    assert training.held_in(trained["full"][0])["all_weights"] == ["bfloat16"]


def test_rewritten_examples_pass_its_validation_with_the_planned_batch(tool, tmp_path):
    axolotl = tool("axolotl")
    job = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 8, "global_batch": 128}
    rewrites = [
        training.rewritten(tmp_path / name, axolotl.examples / name, {}, **job)
        for name in VALIDATED
    ]

    results = axolotl.answer("check_axolotl.py", [text for _, text in rewrites])

    for name, (config, _), result in zip(VALIDATED, rewrites, results, strict=True):
        planned = {key: config[key] for key in ("micro_batch", "accumulation", "recompute")}
        assert result == planned | {"shards": config["zero"] > 0}, name
