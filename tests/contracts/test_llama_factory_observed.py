"""An unchanged LLaMA-Factory job, which starts torchrun and turns recomputation on by itself."""

import json
from pathlib import Path

import autotune
from tests.contracts.observed_jobs import (
    assert_same_training,
    observe,
    with_other_settings,
    write_model,
    write_samples,
)

JOB = """\
model_name_or_path: model
stage: sft
do_train: true
finetuning_type: lora
dataset: mine
dataset_dir: .
template: empty
output_dir: out
per_device_train_batch_size: 4
save_steps: 2
use_cpu: true
"""
COLUMNS = {"prompt": "prompt", "response": "completion", "query": None}


def test_job_trains_the_same_on_two_ranks_and_its_export_runs_on_one(tool, monkeypatch):
    write_model("model")
    write_samples("data.jsonl", ["prompt", "completion"])
    datasets = {"mine": {"file_name": "data.jsonl", "columns": COLUMNS}}
    Path("dataset_info.json").write_text(json.dumps(datasets))
    Path("sft.yaml").write_text(JOB + "ddp_backend: gloo\n")
    factory, command = tool("llama_factory"), "llamafactory-cli train sft.yaml"

    config, (before, after) = observe(
        factory,
        monkeypatch,
        f"FORCE_TORCHRUN=1 NPROC_PER_NODE=2 {command}",
        micro_batch=2,
        recompute="none",
    )

    assert_same_training(before, after)
    assert (config["gpus"], config["lora_rank"], config["recompute"]) == (2, 8, "full")

    changed = autotune.export(with_other_settings(config), "baseline")["sft.yaml"]
    Path("sft.yaml").write_text(changed.replace("ddp_backend: gloo\n", ""))
    again, _ = observe(factory, monkeypatch, command, trials=1)

    ran = [again[key] for key in ("gpus", "micro_batch", "accumulation", "recompute")]
    assert ran == [1, 2, 2, "none"]
