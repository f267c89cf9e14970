"""A trace's peak against that of the same layout, trained for real with real weights."""

import sys
from pathlib import Path

import pytest

import autotune
from autotune.jobs.training.config import read_config
from autotune.jobs.training.traced import spec_for
from autotune.specs.inputs.builder import resolve_builder
from autotune.specs.inputs.files import read_json
from autotune.trials.command import Resources, Workload
from autotune.trials.context import TrialContext
from autotune.trials.launcher import launcher_for

JOB = {"device": "cpu", "gpus": 2, "global_batch": 8, "micro_batch": 2}
TORCH, DEEPSPEED = {"framework": "torch"}, {"framework": "deepspeed"}
STRATEGIES = {
    "DDP": TORCH,
    "DDP, recomputed": TORCH | {"recompute": "full"},
    "FSDP2": TORCH | {"zero": 3},
    "FSDP2 without resharding": TORCH | {"zero": 2},
    "FSDP2, offloaded and recomputed": TORCH | {"zero": 3, "offload": "full", "recompute": "full"},
    "ZeRO-0": DEEPSPEED,
    "ZeRO-1": DEEPSPEED | {"zero": 1},
    "ZeRO-2": DEEPSPEED | {"zero": 2},
    "ZeRO-3": DEEPSPEED | {"zero": 3},
    "ZeRO-2, offloaded": DEEPSPEED | {"zero": 2, "offload": "optimizer"},
    "ZeRO-3, offloaded and recomputed": DEEPSPEED
    | {"zero": 3, "offload": "full", "recompute": "full"},
    "LoRA under DDP": TORCH | {"lora_rank": 8},
    "LoRA under FSDP2": TORCH | {"lora_rank": 8, "zero": 3},
}
SHAPE = {"family": "llama", "layers": 3, "hidden": 128, "heads": 4, "vocab": 2048}


@pytest.fixture(scope="module")
def real_peak_gib(tmp_path_factory, repo):
    if sys.platform != "linux":
        pytest.skip("multi-rank trials need Linux")
    launcher = launcher_for()

    def run(spec):
        events, config = [], spec["config"]
        is_ddp = (config["framework"], config["zero"]) == ("torch", 0)
        finished = launcher.run_workload(
            Workload(
                module="tests.jobs.training.tracing.real_run",
                spec=spec,
                env={"PYTHONPATH": str(repo)},
            ),
            TrialContext(folder=tmp_path_factory.mktemp("trial"), timeout_seconds=240),
            Resources(ranks=2 if is_ddp else 1),
            events.append,
        )
        assert finished.ok, finished.output
        return events[0]["peak_gib"]

    yield run
    launcher.close()


def check(estimate, real_gib):
    assert estimate["traced"], estimate["warnings"]
    assert estimate["tensor_memory_gib"] == pytest.approx(real_gib, rel=0.01)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_traced_peak_of_a_transformers_model_is_the_real_one(strategy, llama, real_peak_gib):
    estimate = autotune.estimate(llama(), seq_len=128, trace=True, **JOB, **STRATEGIES[strategy])
    hf_config = read_json(llama())

    spec = spec_for(*read_config(estimate | {"evidence": {"hf_config": hf_config}}))

    check(estimate, real_peak_gib(spec))


@pytest.mark.parametrize(
    "layout",
    [TORCH, TORCH | {"tp": 2, "zero": 3}, TORCH | {"cp": 2, "zero": 3}, DEEPSPEED | {"zero": 2}],
)
def test_traced_peak_of_the_built_in_model_is_the_real_one(layout, real_peak_gib):
    job = JOB | {"global_batch": 8 // layout.get("tp", 1) // layout.get("cp", 1)}
    estimate = autotune.estimate(seq_len=128, trace=True, **SHAPE, **job, **layout)

    check(estimate, real_peak_gib(spec_for(*read_config(estimate))))


@pytest.mark.parametrize("strategy", ["DDP", "FSDP2, offloaded and recomputed", "ZeRO-3"])
def test_traced_peak_of_a_users_module_is_the_real_one(strategy, real_peak_gib):
    model = f"{Path(__file__).with_name('user_models.py')}:mlp"
    job = JOB | {"global_batch": 1024, "micro_batch": 256}
    estimate = autotune.estimate(model, **job, **STRATEGIES[strategy])

    check(estimate, real_peak_gib({"config": estimate, "builder": resolve_builder(model).spec()}))
