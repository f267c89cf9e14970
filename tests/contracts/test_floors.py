"""The oldest torch and transformers that pyproject.toml allows, under Python 3.12.

That environment has no DeepSpeed and no bitsandbytes. It runs a part of the ordinary tests, one
for each call that later releases have changed.
"""

import re

import pytest

SAME_LOSSES = "test_layout_gives_the_losses_of_a_single_process"
NATIVE = f"tests/workloads/test_native_training.py::{SAME_LOSSES}"
TRANSFORMERS = f"tests/workloads/test_transformers_training.py::{SAME_LOSSES}"
ON_DEVICE = "tests/gpu/test_on_device.py"
TESTS = [
    f"{NATIVE}[gpt-dp=2]",
    f"{NATIVE}[llama-tp=2-pp=2-fused_loss=linear_cross_entropy-sequence_parallel=True]",
    f"{NATIVE}[gpt-pp=2-dp=2-zero=3-offload=full]",
    "tests/workloads/test_native_training.py::test_mixed_precision_follows_fp32_closely[experts]",
    f"{TRANSFORMERS}[llama-lora_rank=8-dp=2-recompute=full]",
    f"{TRANSFORMERS}[qwen2--dp=2-zero=3-offload=full-recompute=full]",
    f"{ON_DEVICE}::test_calibrate_measures_the_machine[cpu]",
    f"{ON_DEVICE}::test_serving_takes_about_the_predicted_time_and_memory[cpu]",
    "tests/jobs/training/tracing/test_traced_answers.py::"
    "test_traced_estimate_counts_the_states_and_is_still_a_prediction",
]
OWN_RUN = {"PYTEST_ADDOPTS": ""}  # or it would start workers of its own
WITHOUT_RECOMPUTE_LAYERS = """
import autotune
job = dict(model="stories260K", device="cpu", gpus=1, seq_len=16, global_batch=2, framework="torch")
layouts = [dict(recompute="full", recompute_layers=1), dict(recompute="full")]
config = autotune.search(**job, lora_rank=2, layouts=layouts, trials=1, steps=1, warmup=1)
print(config["recompute_layers"], dict(config["evidence"]))
"""


@pytest.fixture
def floors(tool):
    return tool("floors")


def test_environment_has_the_floors_of_pyproject(floors, repo):
    declared = re.findall(
        r'"(torch|transformers)>=([\d.]+)"', (repo / "pyproject.toml").read_text()
    )

    assert len(declared) == 2
    for name, floor in declared:
        code = f"from importlib.metadata import version; print(version('{name}'))"
        assert floors.run(floors.python, "-c", code).startswith(f"{floor}.")


def test_trials_and_traces_run(floors, repo):
    printed = floors.run(floors.python, "-m", "pytest", "-q", *TESTS, cwd=repo, env=OWN_RUN)

    assert "skipped" not in printed


def test_search_goes_on_without_a_feature_that_needs_a_later_release(floors):
    printed = floors.run(floors.python, "-c", WITHOUT_RECOMPUTE_LAYERS)

    assert printed.startswith("None ")
    assert "'basis': 'measured'" in printed
    assert "recompute_layers needs transformers 5.16 or later" in printed
