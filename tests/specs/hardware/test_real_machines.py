"""Desktops, shared GPUs, display cards and MIG instances, as a stand-in driver reports them."""

import json
import os

import pytest

import autotune
from tests.specs.hardware.fake_nvml import card, install_cards

RTX = "NVIDIA GeForce RTX 4090"
H100 = "NVIDIA H100 80GB HBM3"
JOB = {"model": "gpt2", "framework": "torch", "global_batch": 8}


def detected(cli):
    return json.loads(cli("hardware", "--json").stdout)["detected"]["gpus"]


@pytest.mark.parametrize(
    ("use", "idle", "planned_gib"),
    [
        ({"used_gib": 1.2}, True, 22.8),
        ({"used_gib": 6, "drawing": [7, 8], "computing": [8]}, True, 18),
        ({"used_gib": 0.5, "computing": [os.getpid()]}, True, 24),
        ({"used_gib": 0.5, "computing": [7]}, False, 24),
        ({"used_gib": 12}, False, 24),  # a job outside this container
    ],
)
def test_a_desktop_is_subtracted_and_a_job_is_waited_for(monkeypatch, cli, use, idle, planned_gib):
    install_cards(monkeypatch, card(RTX, 24, **use))

    assert detected(cli)[0]["idle"] is idle
    assert autotune.estimate(**JOB)["memory_limit_gib"] == planned_gib


@pytest.mark.parametrize("command", ["calibrate", "search --model gpt2 --trials 1"])
def test_nothing_is_measured_on_a_busy_gpu_and_the_override_is_named(monkeypatch, cli, command):
    install_cards(monkeypatch, card(H100, 80, used_gib=40, computing=[7]))

    result = cli(*command.split())

    assert result.exit_code == 2
    assert "AUTOTUNE_SHARE_GPUS=1" in result.stderr


def test_a_shared_gpu_is_planned_with_what_is_left(monkeypatch):
    install_cards(monkeypatch, card(H100, 80, used_gib=40, computing=[7]))
    monkeypatch.setenv("AUTOTUNE_SHARE_GPUS", "1")

    assert autotune.estimate(**JOB)["memory_limit_gib"] == 40
    assert autotune.estimate(**JOB, gpus=8)["memory_limit_gib"] == 80  # other machines


def test_a_study_resumes_though_the_desktop_now_holds_more(monkeypatch):
    for used_gib in (1.2, 1.5):
        install_cards(monkeypatch, card(RTX, 24, used_gib=used_gib))
        config = autotune.search(**JOB, study="desk")

    assert "hold 1.5 GiB" in " ".join(config["evidence"]["assumptions"])


def test_a_display_card_is_listed_but_not_planned_for(monkeypatch, cli):
    a100s = [card("NVIDIA A100-SXM4-80GB", 80) for _ in range(4)]
    install_cards(monkeypatch, *a100s[:3], card("NVIDIA DGX Display", 3.8), a100s[3])

    found = autotune.estimate(**JOB)

    assert (found["gpu"], found["gpus"]) == ("a100-80gb", 4)
    assert [gpu["index"] for gpu in detected(cli) if gpu["display"]] == [3]


@pytest.mark.parametrize(
    ("order", "visible"), [("FASTEST_FIRST", "0"), ("PCI_BUS_ID", "1"), ("PCI_BUS_ID", "0,1")]
)
def test_indices_count_a_display_card_where_cuda_does(monkeypatch, order, visible):
    install_cards(monkeypatch, card("NVIDIA T400 4GB", 4), card(RTX, 24))
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    found = autotune.estimate(**JOB)

    assert (found["gpu"], found["gpus"]) == ("rtx-4090", 1)


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize(
    ("name", "whole_gib", "gpu"), [(H100, 79.6, "h100-80gb"), ("NVIDIA H100", 95, "h100-96gb")]
)
def test_a_mig_instance_is_a_part_of_its_own_gpu(monkeypatch, name, whole_gib, gpu, readable):
    job = JOB | {"model": "llama-3-8b"}  # large enough that the GPU sets the pace
    whole = autotune.estimate(**job, gpu=gpu, gpus=1)
    instance = card(f"{name} MIG 3g.40gb", whole_gib / 2, slices=3)
    install_cards(monkeypatch, card(name, whole_gib if readable else None, instances=[instance]))

    found = autotune.estimate(**job)

    assert (found["gpu"], found["memory_limit_gib"]) == (gpu, whole_gib / 2)
    assert 1.7 < found["step_seconds"] / whole["step_seconds"] < 7 / 3


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        (H100, "h100-80gb"),
        (RTX, "rtx-4090"),
        ("NVIDIA GeForce RTX 4090 D", "rtx-4090"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb-pcie"),
        ("Tesla V100-DGXS-16GB", "v100-16gb"),
        ("Tesla T4", "t4-16gb"),
        ("AMD Instinct MI300X", "mi300x"),
    ],
)
def test_gpu_takes_the_drivers_names(name, gpu):
    assert autotune.estimate(**JOB, gpu=name, gpus=1)["gpu"] == gpu


def test_gpu_takes_the_name_of_a_mig_instance():
    assert autotune.estimate(**JOB, gpu=f"{H100} MIG 3g.40gb", gpus=1)["memory_limit_gib"] == 38


@pytest.mark.parametrize(
    "name", ["NVIDIA H800 PCIe", "NVIDIA H100 40GB", f"{RTX} Laptop GPU", "NVIDIA A100-PG509-200"]
)
def test_a_name_that_only_resembles_an_entry_is_refused(name):
    with pytest.raises(autotune.InvalidInput, match="Unknown gpu"):
        autotune.estimate(**JOB, gpu=name, gpus=1)
