"""LLaMA-Factory trains from our rewrites of its examples, and its Trainer from our export."""

import json

import pytest

import autotune
from tests.contracts import training
from tests.frameworks.configs import config_of

LORA, FULL = "train_lora/qwen3_lora_sft.yaml", "train_full/qwen3_full_sft.yaml"
FSDP2 = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}}
NO_DEEPSPEED = {"deepspeed": None}
# The example, the user's own edits to it, and the settings that the search is to arrive at.
REWRITES = {
    "lora": (LORA, {}, {"micro_batch": 4, "zero": 0, "recompute": "none"}),
    "lora-fsdp": (LORA, FSDP2, {"micro_batch": 2, "zero": 2, "recompute": "full"}),
    "full-fsdp": (FULL, NO_DEEPSPEED, {"micro_batch": 1, "zero": 2, "recompute": "none"}),
    "pure-bf16": (
        FULL,
        NO_DEEPSPEED | {"pure_bf16": True, "bf16": None},
        {"micro_batch": 2, "zero": 0, "recompute": "full"},
    ),
}
EXPORTED = "export-to-transformers-5.6"


@pytest.fixture(scope="module")
def trained(tool, tiny_model, tmp_path_factory):
    root, factory, cases = tmp_path_factory.mktemp("llama_factory"), tool("llama_factory"), {}
    training.write_samples(root / "own.jsonl", instruction="say", input="", output=training.TEXT)
    (root / "dataset_info.json").write_text(json.dumps({"own": {"file_name": "own.jsonl"}}))
    own = {"model_name_or_path": tiny_model, "cutoff_len": training.SEQ_LEN, "template": "empty"}
    own |= {"dataset": "own", "dataset_dir": str(root), "preprocessing_num_workers": None}
    own |= {"plot_loss": None}
    for name, (example, edits, pins) in REWRITES.items():
        folder = root / name
        config, text = training.rewritten(
            folder, factory.examples / example, own | edits, offload="none", **pins
        )
        assert pins.items() <= config.items()
        training.write_case(folder, ["-m", "llamafactory.launcher", "new.yaml"], {"new.yaml": text})
        cases[name] = folder, config
    layout = {"framework": "torch", "zero": 3, "recompute": "full"}
    config = config_of(**training.JOB, model=tiny_model, **layout)
    cases[EXPORTED] = training.write_export(root / EXPORTED, config, "transformers"), config
    training.train_all(factory, [folder for folder, _ in cases.values()])
    return cases


@pytest.mark.parametrize("name", [*REWRITES, EXPORTED])
def test_trainer_holds_what_was_planned(trained, name):
    training.assert_holds_the_plan(*trained[name])


def test_lora_is_not_moved_to_fsdp_where_its_frozen_weights_would_double(tool, tmp_path):
    example, model = tool("llama_factory").examples / LORA, {"model": "llama-3.1-70b"}

    with pytest.raises(autotune.NothingFits):
        training.rewritten(tmp_path / "lora", example, {}, **model, gpus=8)
