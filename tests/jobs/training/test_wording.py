"""What people type, and what they are told."""

import json
import sys

import pytest

import autotune

JOB = {"model": "llama-3-8b", "gpus": 8, "gpu": "h100", "global_batch": 16, "cp": 1}


def test_other_programs_names_are_understood():
    config = autotune.search(**JOB, framework="FSDP", attention="sdpa", pp=1, tp=1)

    assert (config["framework"], config["zero"]) == ("torch", 3)
    assert (config["attention"], config["attention_kernel"]) == ("flash", "sdpa")
    with pytest.raises(autotune.InvalidInput, match="give its YAML as --baseline"):
        autotune.search(**JOB, framework="axolotl")


def test_a_refusal_gives_the_one_rule_that_stopped_the_nearest_layout():
    with pytest.raises(autotune.InvalidInput) as refused:
        autotune.search(**JOB | {"model": "gpt2"}, tp=8, tp_mode="1d")

    assert ": 12 heads do not split across 8 tensor ranks. The nearest" in str(refused.value)


def test_of_two_level_frameworks_the_simpler_is_recommended():
    config = autotune.search(**JOB | {"gpus": 1}, lora_rank=16, weight_bits=4)

    assert config["framework"] == "torch"


def test_a_change_of_software_that_would_gain_is_named_and_does_gain():
    job = JOB | {"pp": 1, "tp": 1}
    evidence = autotune.search(**job)["evidence"]

    fp8 = next(e for e in evidence["faster_software"] if e["settings"] == {"precision": "fp8"})
    changed = autotune.search(**job, precision="fp8")["evidence"]["figures"]["samples_per_second"]
    assert fp8["changes_numerics"]
    assert changed / evidence["figures"]["samples_per_second"] >= 0.98 * fp8["gain"] > 1.05


def test_a_change_of_software_that_would_fit_is_named():
    job = {"model": "qwen3-0.6b", "gpus": 1, "gpu": "rtx-4090", "seq_len": "32k", "lora_rank": 8}

    with pytest.raises(autotune.NothingFits, match="a fused loss: --fused-loss linear_cross"):
        autotune.search(**job, global_batch=1)

    assert autotune.search(**job, global_batch=1, fused_loss="linear_cross_entropy")


def test_lists_of_software_and_of_optimizers_are_searched():
    job = JOB | {"framework": "torch", "pp": 1, "tp": 1}

    config = autotune.search(**job, compile=[False, True], optimizer="adamw,adamw-bf16")

    assert config["compile"] is True
    assert config["optimizer"] in ("adamw", "adamw-bf16")


def test_a_command_is_tuned_without_a_file(cli):
    program = [sys.executable, "-S", "-c", "{workers}"]

    result = cli("tune", "--set", "workers=0,2-3", "--trials", 6, "--json", "--", *program)

    curve = json.loads(result.stdout)["evidence"]["curve"]
    assert [point["settings"]["workers"] for point in curve] == [0, 2, 3]


def test_the_plain_answer_fits_one_screen(cli):
    printed = cli("search", "--model", "gpt-4b", "--gpus", 8, "--gpu", "a100-80gb").stdout

    assert len(printed.splitlines()) <= 40


def test_the_help_names_every_flag_and_describes_the_rare_ones_on_request(cli):
    short, whole = (cli("search", flag).stdout for flag in ("--help", "--help-all"))

    assert "--tp-depth" in short
    assert "Depth of a 2.5d grid" in whole
    assert len(short.splitlines()) < 0.65 * len(whole.splitlines())


def test_qlora_leaves_the_experts_of_a_transformers_model_in_16_bits():
    row = {"model": "mixtral-8x7b", "gpu": "h100", "gpus": 1, "lora_rank": 16, "weight_bits": 4}

    found = autotune.estimate(**row, framework="torch", recompute="full")

    assert found["memory"]["weights"] > 2 * 45e9 / 2**30
    assert not found["fits"]


def test_a_length_that_a_fused_loss_would_fit_says_so():
    job = {"model": "qwen3-0.6b", "gpus": 1, "gpu": "rtx-4090", "lora_rank": 8, "global_batch": 1}

    cells = autotune.search(**job, seq_len="2k,32k")["evidence"]["by_cluster"]

    assert "--fused-loss linear_cross_entropy would fit" in [*cells.values()][1]["evidence"]["why"]


def test_replicas_are_spread_evenly_and_a_part_filled_node_is_named():
    job = {"model": "llama-3-8b", "gpu": "h100", "gpus": 10, "tp": 2, "pp": 1, "concurrency": 40}

    evidence = autotune.inference(**job)["evidence"]

    assert "--data-parallel-size 3" in evidence["launch"][0]
    assert "The last needs only 2 of its 3." in " ".join(evidence["launch_notes"])
