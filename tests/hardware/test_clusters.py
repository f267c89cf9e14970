import csv
from pathlib import Path

import pytest

from autotune import InvalidInput
from autotune.hardware.catalogue import find_gpu
from autotune.hardware.nvml import visible_devices
from autotune.hardware.resolve import resolve_cluster
from tests.hardware import fake_nvml


def test_without_a_gpu_a100_nodes_of_eight_are_assumed_and_said():
    cluster = resolve_cluster({"gpus": 16}, detect=False)

    assert (cluster.gpu.name, cluster.gpus_per_node, cluster.nodes) == ("a100-80gb", 8, 2)
    assert "a100-80gb is assumed" in cluster.notes[0]
    assert "8 GPUs" in cluster.node_note


def test_catalogue_has_every_gpu_of_the_published_runs(shared):
    names = set()
    for table in shared.glob("measured-runs/*/*.csv"):
        with table.open() as file:
            names |= {row["gpu"] for row in csv.DictReader(file)}

    assert {find_gpu(name).gpu.name for name in names} == names != set()


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("H100", "h100-80gb"), ("NVIDIA A100-SXM4-40GB", "a100-40gb"), ("rtx 4090", "rtx-4090")],
)
def test_gpu_is_found_however_it_is_spelt(spelling, name):
    assert find_gpu(spelling).gpu.name == name


@pytest.mark.parametrize(
    ("reported", "memory_gib", "name"),
    [
        ("NVIDIA H100 80GB HBM3", 79.6, "h100-80gb"),
        ("NVIDIA H100 PCIe", 79.6, "h100-80gb-pcie"),
        ("NVIDIA A100-SXM4-40GB", 40, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 80, "a100-80gb-pcie"),
        ("Tesla V100-SXM2-32GB", 32, "v100-32gb"),
        ("NVIDIA L4", 22.5, "l4-24gb"),
    ],
)
def test_detected_gpu_is_matched_to_the_catalogue(monkeypatch, reported, memory_gib, name):
    fake_nvml.install(monkeypatch, reported, 4, memory_gib)

    cluster = resolve_cluster({})

    assert (cluster.gpu.name, cluster.gpus, cluster.detected) == (name, 4, True)
    assert cluster.gpu.memory_gib == memory_gib


@pytest.mark.parametrize(
    ("variable", "uuids"),
    [
        ("2,0", ["GPU-22aa", "GPU-00aa"]),
        ("GPU-33", ["GPU-33aa"]),
        ("1,-1,2", ["GPU-11aa"]),
        ("1,1", []),
        ("", []),
    ],
)
def test_cuda_visible_devices_is_honoured(monkeypatch, variable, uuids):
    fake_nvml.install(monkeypatch, "NVIDIA L4", 4, 22.5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)

    assert [device.uuid for device in visible_devices()] == uuids


def test_gpus_without_nvlink_are_priced_on_the_pcie_slot_that_they_have(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA A100-SXM4-80GB", 4, 80, nvlink=False, pcie=(3, 8))

    gpu = resolve_cluster({}).gpu

    assert gpu.link == "pcie"
    assert gpu.link_gb_per_second == pytest.approx(7.9, abs=0.1)


def test_named_gpu_wins_over_the_detected_one(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA L4", 1, 22.5)

    cluster = resolve_cluster({"gpu": "h100", "gpus": 8})

    assert (cluster.gpu.name, cluster.detected) == ("h100-80gb", False)


def test_unknown_detected_gpu_is_not_guessed_at_but_can_be_described(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA RTX A6000", 2, 48)
    with pytest.raises(InvalidInput, match="RTX A6000 is not in the catalogue"):
        resolve_cluster({})
    Path("a6000.yaml").write_text("like: rtx-3090\nmemory_gib: 48\ntflops: 155\nnode_cores: 32\n")

    cluster = resolve_cluster({"gpu": "a6000.yaml"})

    assert (cluster.gpu.tflops, cluster.gpu.link, cluster.detected) == (155, "pcie", True)
    assert resolve_cluster(cluster.config()).gpu == cluster.gpu


@pytest.mark.parametrize("limit", [0.5, "0.5", "512MiB", "512 mb", "0.5G"])
def test_memory_limit_takes_a_unit(limit):
    cluster = resolve_cluster({"device": "cpu", "gpus": 2, "memory_limit": limit})

    assert cluster.gpu.memory_gib == 0.5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gpus": 0}, "at least 1"),
        ({"gpus": 10**9}, "at most 131,072"),
        ({}, "how many GPUs"),
        ({"gpus": 8, "gpu": "a100-80"}, "Did you mean a100-80gb"),
        ({"gpus": 2, "gpu": "h100", "device": "cpu"}, "contradicts"),
        ({"gpus": 2, "gpu": "mine.yaml"}, r"unknown key 'tflop'\. Did you mean tflops"),
    ],
)
def test_bad_hardware_gets_the_nearest_valid_value(values, message):
    Path("mine.yaml").write_text("like: h100-80gb\ntflop: 500\n")

    with pytest.raises(InvalidInput, match=message):
        resolve_cluster(values, detect=False)
