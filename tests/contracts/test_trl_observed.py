"""Unchanged Trainer and TRL jobs, through their own launchers, where autotune is not installed."""

import subprocess
from pathlib import Path

import pytest

import autotune
from tests.contracts.observed_jobs import (
    assert_same_training,
    observe,
    with_other_settings,
    write_model,
    write_samples,
)

TWO_RANKS = "python -m torch.distributed.run --nproc-per-node 2"
UNSCALED_LOSS = """
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

class Own(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss

data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 256, (200, 16))]
args = TrainingArguments("out", per_device_train_batch_size=4, use_cpu=True, ddp_backend="gloo")
Own(AutoModelForCausalLM.from_pretrained("model"), args, train_dataset=data).train()
"""
DPO = """
from datasets import load_dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

data = load_dataset("json", data_files="pairs.jsonl", split="train")
args = DPOConfig(
    "out", per_device_train_batch_size=4, save_steps=1, use_cpu=True, bf16=False, ddp_backend="gloo"
)
DPOTrainer("model", args=args, train_dataset=data, peft_config=LoraConfig(r=4)).train()
"""
GRPO = """
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

data = load_dataset("json", data_files="prompts.jsonl", split="train")
args = GRPOConfig(
    "out", per_device_train_batch_size=4, steps_per_generation=3, num_generations=4,
    max_completion_length=4, use_cpu=True, bf16=False,
)
GRPOTrainer("model", lambda completions, **_: [len(c) for c in completions], args, data).train()
"""


@pytest.fixture
def trl(tool):
    write_model("model")
    return tool("trl")


def test_trainer_on_two_ranks_whose_loss_ignores_accumulation_keeps_its_batch(trl, monkeypatch):
    Path("train.py").write_text(UNSCALED_LOSS)

    config, (_, after) = observe(
        trl, monkeypatch, f"{TWO_RANKS} train.py", micro_batch=1, recompute="none"
    )

    assert (config["gpus"], config["global_batch"], config["micro_batch"]) == (2, 8, 4)
    assert after.status == "rejected" and "its loss at step 1" in after.reason


def test_trls_own_command_trains_the_same_and_gets_its_flags_back(trl, monkeypatch):
    Path("data").mkdir()
    write_samples("data/train.jsonl", ["text"])
    job = "--model_name_or_path model --dataset_name data --output_dir out --use_cpu --bf16 false"

    config, (before, after) = observe(
        trl, monkeypatch, f"trl sft {job}", micro_batch=2, recompute="none"
    )

    assert_same_training(before, after)
    assert after.figures["padding_share"] < before.figures["padding_share"]
    line = autotune.export(with_other_settings(config), "baseline")["command.sh"]
    assert line.startswith("trl sft ") and "--per_device_train_batch_size 2" in line
    assert "--gradient_accumulation_steps 4" in line and "_checkpointing false" in line


def test_dpo_with_lora_on_two_ranks_trains_the_same(trl, monkeypatch):
    write_samples("pairs.jsonl", ["prompt", "chosen", "rejected"])
    Path("train.py").write_text(DPO)

    config, (before, after) = observe(
        trl, monkeypatch, f"{TWO_RANKS} train.py", micro_batch=2, recompute="none"
    )

    assert_same_training(before, after)
    assert (config["task"], config["lora_rank"], config["reference"]) == ("dpo", 4, "online")
    assert len(after.figures["peak_memory_gib_by_rank"]) == 2


def test_grpo_keeps_its_generation_batch_and_is_timed_over_whole_cycles(trl, monkeypatch):
    write_samples("prompts.jsonl", ["prompt"])
    Path("train.py").write_text(GRPO)

    config, (before, after) = observe(
        trl, monkeypatch, "python train.py", micro_batch=2, recompute="none"
    )

    assert (config["task"], config["generation_batch"], after.status) == ("grpo", 12, "ok")
    assert after.figures["training"]["checksums"] == before.figures["training"]["checksums"]
    assert len(before.samples) == len(after.samples) == 6
    changes = autotune.export(with_other_settings(config), "baseline")["changes.txt"]
    assert "steps_per_generation=6," in changes


def test_example_runs(repo, scripts_on_path):
    printed = subprocess.check_output(
        [repo / "examples/observe/tune.sh", "--trials", "1"], text=True
    )

    assert "Your Trainer job on 1" in printed and "Nothing changed" in printed
