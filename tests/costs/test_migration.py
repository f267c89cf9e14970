"""A profile of format 1 keeps its effect, though the constants that it names have changed."""

from pathlib import Path

import pytest
import yaml

import autotune
from autotune.costs.constants import Rates
from autotune.costs.migration import released
from autotune.costs.model import KernelCosts, total
from autotune.costs.profile import write_sections
from autotune.jobs.serving.constants import CONSTANTS as SERVING
from autotune.jobs.training.constants import CONSTANTS as TRAINING
from autotune.specs.hardware.catalogue import find_gpu
from autotune.specs.inputs.files import allow_update
from autotune.specs.operations import Matmul

STORED = Path(__file__).parents[1] / "compatibility" / "format-1" / "profile.yaml"
SETS = {"training": TRAINING, "serving": SERVING}
JOB = {"model": "llama-2-7b", "gpu": "a100", "gpus": 16, "tp": 2, "zero": 1, "micro_batch": 1}
JOB |= {"seq_len": 4096, "global_batch": 16, "framework": "megatron"}
SERVED = {"model": "llama-2-7b", "gpu": "h100", "input_tokens": 2000, "output_tokens": 50}
SERVED |= {"max_batch": 16, "engine": "vllm"}


def profile(tmp_path, section, **ratios):
    """As that release wrote one: each value is a multiple of the one that it shipped."""
    priors = released(section).priors
    constants = {
        name: {scope: value * ratio for scope, value in priors[name].values.items()}
        for name, ratio in ratios.items()
    }
    path = tmp_path / "old.yaml"
    path.write_text(yaml.safe_dump({"format": 1, section: {"constants": constants}}))
    return path


def matmul_seconds(constant_set, path, gpu):
    gpu, constants = find_gpu(gpu).gpu, constant_set.load(path)
    values = constant_set.values(constants, generation=gpu.generation, software="other")
    return total(KernelCosts(gpu, constants, Rates(values)), Matmul(*[16384] * 3, "bf16"))


def test_the_stored_profile_held_the_shipped_values_and_still_changes_nothing():
    assert TRAINING.load(STORED).values == TRAINING.shipped.values


@pytest.mark.parametrize("section", SETS)
def test_matmuls_that_were_a_fifth_slower_still_are(tmp_path, section):
    path = profile(tmp_path, section, matmul_efficiency=1 / 1.2)

    slow, usual = (matmul_seconds(SETS[section], each, "b200") for each in (path, None))

    assert slow / usual == pytest.approx(1.2, rel=0.01)


def test_a_value_for_one_generation_leaves_the_others_and_serving_alone(tmp_path):
    path = tmp_path / "old.yaml"
    path.write_text("format: 1\ntraining: {constants: {matmul_efficiency: {hopper: 0.3337}}}")

    def slowdown(constant_set, gpu):
        return matmul_seconds(constant_set, path, gpu) / matmul_seconds(constant_set, None, gpu)

    assert slowdown(TRAINING, "h200") == pytest.approx(2, rel=0.01)
    assert slowdown(TRAINING, "a100") == slowdown(SERVING, "h200") == 1


@pytest.mark.parametrize("section", SETS)
def test_every_constant_of_that_release_moves_its_successor(tmp_path, section):
    (_, names, adding), constant_set = released(section), SETS[section]

    loaded = constant_set.load(profile(tmp_path, section, **dict.fromkeys(names, 0.5)))

    assert len(set(names.values())) == len(names)
    for old, new in names.items():
        ratio = loaded.get(new) / constant_set.shipped.get(new)
        assert 0.49 < ratio < 1 if old in adding else ratio == pytest.approx(0.5), old


def test_time_that_a_profile_added_to_each_step_is_still_added(tmp_path):
    path = tmp_path / "old.yaml"  # that release shipped 14.52 ms
    path.write_text("format: 1\ntraining: {constants: {step_overhead_ms: {megatron: 514.52}}}")

    slow, usual = (autotune.estimate(**JOB, profile=each)["step_seconds"] for each in (path, None))

    assert slow - usual == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(
    "name",
    [
        "matmul_efficiency",
        "matmul_kernel_factor",
        "attention_efficiency",
        "attention_kernel_factor",
        "memory_efficiency",
        "link_efficiency",
        "network_efficiency",
    ],
)
def test_a_halved_rate_slows_a_training_step(tmp_path, name):
    path = profile(tmp_path, "training", **{name: 0.5})

    slow, usual = (autotune.estimate(**JOB, profile=each)["step_seconds"] for each in (path, None))

    assert 1.01 * usual < slow < 2 * usual


@pytest.mark.parametrize("name", ["matmul_factor", "memory_efficiency", "kv_efficiency"])
def test_a_halved_rate_slows_serving(tmp_path, name):
    path = profile(tmp_path, "serving", **{name: 0.5})

    slow, usual = (
        autotune.estimate(**SERVED, profile=each)["output_tokens_per_second"]
        for each in (path, None)
    )

    assert usual / 2 < slow < usual / 1.05


def test_a_section_that_is_kept_in_a_rewritten_profile_keeps_its_effect(tmp_path):
    path = profile(tmp_path, "serving", kernel_us=2, step_us=3)
    before = SERVING.load(path).values
    allow_update(path)

    write_sections(path, {"training": ({"launch_us": {"default": 100}}, frozenset())})

    assert SERVING.load(path).values == before != SERVING.shipped.values
    assert TRAINING.load(path).get("launch_us") == 100
