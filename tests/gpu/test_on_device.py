"""Every check that needs CUDA: `pytest -m gpu`. docs/tested.md says which have run on a GPU."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import autotune
from autotune.specs.hardware.nvml import visible_devices

SIZES = {  # the larger has 170 million parameters, and trains in 8 GiB
    "cuda": {"layers": 8, "hidden": 1024, "heads": 16, "vocab": 32000},
    "cpu": {"layers": 2, "hidden": 64, "heads": 2, "vocab": 256},
}
TOKENS = {"cuda": 1024, "cpu": 32}
TIME_FACTOR, MEMORY_FACTOR = 3, 1.5  # wide: they catch a fault, and the printed figures say more
LAYOUTS = {
    "torch": {},
    "fp16": {"precision": "fp16"},
    "fsdp-offload": {"zero": 3, "offload": "full", "recompute": "full"},
    "deepspeed": {"framework": "deepspeed", "zero": 2},
    "lora": {"lora_rank": 8, "recompute": "full"},
    "qlora": {"lora_rank": 8, "weight_bits": 4},
    "two-ranks": {"gpus": 2, "pp": 2},
}
PACKAGES = {"deepspeed": ["deepspeed"], "qlora": ["bitsandbytes", "peft"], "lora": ["peft"]}
WHAT_TORCH_SEES = """
import json, os, torch
gpu = torch.cuda.get_device_properties(0)
seen = [torch.cuda.device_count(), str(gpu.uuid), gpu.total_memory / 2**30]
open("seen.json", "w").write(json.dumps(seen))
print("step took 1.0 s")
"""


def job(device):
    one_core = {"node_cores": 1} if device == "cpu" else {}
    return {"family": "llama", "gpus": 1, "device": device} | SIZES[device] | one_core


def train(device, **settings):
    layout = {"framework": "torch", "micro_batch": 2, "zero": 0, "recompute": "none"}
    run = {"seq_len": TOKENS[device], "global_batch": 8, "trials": 1, "steps": 3}
    values = job(device) | layout | run | settings
    listed = {key: values.pop(key) for key in {*layout, "offload", "pp"} & values.keys()}
    # As the baseline, it runs whatever is predicted for it.
    return autotune.search(**values, layouts=[listed], baseline=listed)["evidence"]


@pytest.mark.gpu
def test_a_trial_gets_the_gpu_that_nvml_describes(cuda_devices):
    assert len(visible_devices(with_display_cards=True)) == cuda_devices
    Path("look.py").write_text(WHAT_TORCH_SEES)

    train("cuda", command=[sys.executable, "look.py"], metric_regex=r"took (\S+) s")

    count, uuid, memory_gib = json.loads(Path("seen.json").read_text())
    first = next(device for device in visible_devices() if device.idle)
    assert count == 1
    assert uuid in first.uuid or first.uuid.startswith("MIG-")
    assert memory_gib == pytest.approx(first.memory_gib, rel=0.08)  # the driver keeps some


def test_calibrate_measures_the_machine(device, cli):
    result = cli("calibrate", "--device", device, "--gpus", 1, "--json")

    assert result.exit_code == 0, result.output
    answer = json.loads(result.stdout)
    assert {"matmul", "attention", "memory"} <= {each["probe"] for each in answer["readings"]}
    config = autotune.search(**job(device), seq_len=TOKENS[device], framework="torch")
    fitted = autotune.estimate(**config | {"profile": answer["profile"]})
    assert fitted["step_seconds"] != config["evidence"]["figures"]["step_seconds"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_training_takes_about_the_predicted_time_and_memory(device, name, compare, request):
    settings = LAYOUTS[name]
    for package in PACKAGES.get(name, ()):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    if device == "cpu" and name == "fp16":
        settings = {"precision": "bf16"}  # CPU ranks have no fp16
    if device == "cuda" and settings.get("gpus", 1) > request.getfixturevalue("cuda_devices"):
        pytest.skip("needs two GPUs")

    evidence = train(device, **settings)

    factors = {"step_seconds": TIME_FACTOR, "peak_memory_gib": MEMORY_FACTOR}
    factors |= {"tensor_memory_gib": MEMORY_FACTOR} if device == "cuda" else {}
    predicted, measured = evidence["predicted"], evidence["figures"]
    assert evidence["trials"] == {"ok": 1}
    assert not [k for k, f in factors.items() if not compare(k, predicted[k], measured[k], f)]


def test_a_scaled_step_agrees_with_whole_steps(device, compare):
    whole, scaled = (
        train(device, global_batch=64, timed_micro_batches=count)["figures"] for count in (32, 4)
    )

    assert (whole.get("timed_micro_batches"), scaled["timed_micro_batches"]) == (None, 4)
    assert compare("step_seconds", whole["step_seconds"], scaled["step_seconds"], 1.15, "whole")


def test_serving_takes_about_the_predicted_time_and_memory(device, compare):
    load = {"input_tokens": TOKENS[device] // 4, "output_tokens": 32, "concurrency": 8}

    evidence = autotune.inference(**job(device), **load, engine="builtin", trials=1)["evidence"]

    # A cuDNN plan for each token would show in tpot_ms.
    factors = {"ttft_ms": TIME_FACTOR, "tpot_ms": TIME_FACTOR, "peak_memory_gib": 2}
    predicted, measured = evidence["predicted"], evidence["figures"]
    assert evidence["trials"] == {"ok": 1}
    assert not [k for k, f in factors.items() if not compare(k, predicted[k], measured[k], f)]


def test_a_real_oom_is_recognised_and_the_next_trial_runs(device):
    # On a GPU the activations would take terabytes. CPU ranks need a limit to run into.
    batch = 8192
    limit = {"memory_limit": 0.1} if device == "cpu" else {}
    layouts = [{"micro_batch": size, "zero": 0, "recompute": "none"} for size in (batch, 2)]

    config = autotune.search(
        **job(device) | limit,
        seq_len=TOKENS[device],
        global_batch=batch,
        framework="torch",
        layouts=layouts,
        baseline=layouts[0],
        trials=2,
        steps=1,
        timed_micro_batches=4,
    )

    assert (config["micro_batch"], config["evidence"]["trials"]) == (2, {"oom": 1, "ok": 1})


def test_the_memory_limit_holds(device):
    limit_gib = {"cuda": 1.0, "cpu": 0.05}[device]

    with pytest.raises(autotune.NothingFits, match=r"\(oom\)"):
        train(device, **SIZES["cuda"], memory_limit=limit_gib)


def test_one_rank_of_an_8b_beside_the_formulas_and_torchtitan(device, compare):
    # torchtitan's Llama 3.1 8B on 8 H100s of 96 GB, in bf16 and without torch.compile. Source:
    # pytorch/torchtitan at b5bcd76c6, benchmarks/.
    published = {"step_seconds": 2.84, "peak_memory_gib": 82.4}
    layout = {"framework": "torch", "zero": 3, "recompute": "selective", "micro_batch": 2}
    run = {"model": "llama-3-8b", "seq_len": 8192, "global_batch": 16, "trace": False}
    if device == "cpu":
        run = job(device) | {"seq_len": TOKENS[device], "global_batch": 16}
    elif (gib := min(each.memory_gib for each in visible_devices())) < 39:
        pytest.skip("needs a GPU of 40 GB")
    elif gib < 90:  # the same batch, in less memory
        layout |= {"micro_batch": 1} | ({"recompute": "full"} if gib < 79 else {})
    run |= {"gpus": 8, "single_rank": True, "trials": 1, "steps": 3}

    evidence = autotune.search(**run, layouts=[layout], baseline=layout)["evidence"]

    assert (evidence["basis"], evidence["trials"]) == ("projected", {"ok": 1})
    for key, factor in {"step_seconds": TIME_FACTOR, "peak_memory_gib": MEMORY_FACTOR}.items():
        found = evidence["figures"][key]
        assert compare(key, evidence["predicted"][key], found, factor, basis="projected")
        if device == "cuda":  # only printed, as the GPU may be another
            compare(key, published[key], found, factor, "torchtitan on H100s", "projected")
