"""TRL's script and the plain Trainer train from our launch lines, on two ranks."""

import pytest

from tests.contracts import training
from tests.frameworks.configs import config_of

FSDP = {"zero": 3, "recompute": "full"}
EXPORTS = {
    "trl-ddp": ("trl", {"micro_batch": 2}),
    "trl-fp32": ("trl", {"precision": "fp32", "attention": "eager", "recompute": "full"}),
    "trl-lora": ("trl", {"lora_rank": 4, "lora_targets": "q,up", "micro_batch": 4}),
    "trl-fsdp": ("trl", FSDP),
    "trl-fsdp-lora": ("trl", {"zero": 2, "lora_rank": 4}),
    "trl-pure-bf16": ("trl", FSDP | {"optimizer": "adamw-bf16"}),
    "trainer-some-layers": ("transformers", FSDP | {"recompute_layers": 2}),
    "trainer-fsdp": ("transformers", {"zero": 2, "micro_batch": 2}),
    "trainer-lora": ("transformers", {"lora_rank": 4, "recompute": "full"}),
}


@pytest.fixture(scope="module")
def trained(tool, tiny_model, tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("trl"), {}
    training.write_samples(root / "data" / "train.jsonl", text=training.TEXT)
    for name, (target, settings) in EXPORTS.items():
        config = config_of(**training.JOB, model=tiny_model, framework="torch", **settings)
        folder = training.write_export(root / name, config, target, DATASET=str(root / "data"))
        cases[name] = folder, config
    training.train_all(tool("trl"), [folder for folder, _ in cases.values()])
    return cases


@pytest.mark.parametrize("name", EXPORTS)
def test_trainer_holds_what_the_export_planned(trained, name):
    training.assert_holds_the_plan(*trained[name])
