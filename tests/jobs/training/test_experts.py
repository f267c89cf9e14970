"""The software of a mixture of experts. benchmarks/expert_recipes.py has all NVIDIA's recipes."""

import pytest

import autotune

JOB = {"model": "qwen3-30b-a3b", "gpu": "h100", "gpus": 16, "global_batch": 1024, "seq_len": 4096}
# Source: NVIDIA-NeMo/Megatron-Bridge, docs/performance-summary.md.
NVIDIA = {"framework": "megatron", "pp": 2, "virtual_stages": 12, "ep": 8, "zero": 1}
NVIDIA |= {"dispatcher": "deepep", "ep_overlap": True}
NARROW = {"tp": 1, "cp": 1, "micro_batch": [1, 2]}


def test_the_default_search_finds_nvidias_split_and_is_no_slower():
    config = autotune.search(**JOB, **NARROW)

    assert (config["framework"], config["pp"], config["ep"]) == ("megatron", 2, 8)
    theirs = autotune.estimate(**JOB, **NVIDIA)["step_seconds"]
    assert config["evidence"]["figures"]["step_seconds"] <= theirs
    assert "--overlap-moe-expert-parallel-comm" in autotune.export(config)
    assert any("DeepEP" in warning for warning in config["evidence"]["warnings"])


@pytest.mark.parametrize("pin", [{"dispatcher": "alltoall"}, {"cuda_graphs": "none"}])
def test_pinned_software_stays(pin):
    config = autotune.search(**JOB, **NARROW, **pin, framework="megatron", pp=2, ep=8)

    assert config.items() >= pin.items()


def test_zero_3_on_transformers_4_is_many_times_slower_and_both_releases_are_named():
    run = JOB | {"global_batch": 16, "framework": "deepspeed", "zero": 3, "recompute": "full"}
    new, old = (
        autotune.estimate(**run, implementation="transformers", transformers_release=release)
        for release in (5, 4)
    )

    assert old["step_seconds"] > 5 * new["step_seconds"]
    for each in (new, old):
        assert any("transformers 5" in w and "expert parallelism" in w for w in each["warnings"])
