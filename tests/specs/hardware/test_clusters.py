import csv
import re
from pathlib import Path

import pytest

from autotune import InvalidInput
from autotune.specs.hardware.catalogue import find_gpu
from autotune.specs.hardware.cluster import instances
from autotune.specs.hardware.nvml import visible_devices
from autotune.specs.hardware.resolve import resolve_cluster
from tests.specs.hardware import fake_nvml


def test_without_a_gpu_a100_nodes_of_eight_are_assumed_and_said():
    cluster = resolve_cluster({"gpus": 16}, detect=False)

    assert (cluster.gpu.name, cluster.gpus_per_node, cluster.nodes) == ("a100-80gb", 8, 2)
    assert "a100-80gb is assumed" in cluster.notes[0]
    assert "8 GPUs" in cluster.node_note


def test_catalogue_has_every_gpu_of_the_published_runs(shared):
    names = set()
    for table in shared.glob("measured-runs/**/*.csv"):
        if table.parent.name == "local":  # these name GPUs as their owners do
            continue
        with table.open() as file:
            names |= {row["gpu"] for row in csv.DictReader(file) if row.get("gpu")}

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
    fake_nvml.install(monkeypatch, "Quadro RTX 8000", 2, 48)
    with pytest.raises(InvalidInput, match="RTX 8000 is not in the catalogue"):
        resolve_cluster({})
    Path("8000.yaml").write_text("like: t4\nmemory_gib: 48\ntflops: 130\nnode_cores: 32\n")

    cluster = resolve_cluster({"gpu": "8000.yaml"})

    assert (cluster.gpu.tflops, cluster.gpu.link, cluster.detected) == (130, "pcie", True)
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


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GH200 480GB", "gh200-96gb"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H800", "h800-80gb"),
        ("NVIDIA H20", "h20-96gb"),
        ("NVIDIA A800-SXM4-80GB", "a800-80gb"),
        ("NVIDIA A10", "a10-24gb"),
        ("NVIDIA L40", "l40-48gb"),
        ("NVIDIA RTX A6000", "a6000-48gb"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-max-q"),
        ("NVIDIA GeForce RTX 5090", "rtx-5090"),
        ("NVIDIA GeForce RTX 5060 Ti", "rtx-5060-ti-16gb"),
        ("AMD Instinct MI250X/MI250", "mi250x"),
        ("AMD Instinct MI355 OAM", "mi355x"),
    ],
)
def test_the_name_that_a_driver_reports_finds_its_gpu(reported, name):
    assert find_gpu(reported).gpu.name == name


@pytest.mark.parametrize(
    ("unknown", "near"),
    [
        ("NVIDIA H800 PCIe", "h100-80gb-pcie"),
        ("NVIDIA A800 80GB PCIe", "a100-80gb-pcie"),
        ("NVIDIA H20-3e", "h20-96gb"),
        ("NVIDIA GeForce RTX 5090 D", "rtx-5090"),
        ("rtx4090d", "rtx-4090"),
        ("b100", "b200"),
        ("p100", None),
        ("h900", None),
        ("NVIDIA RTX A5000 Laptop GPU", None),
    ],
)
def test_a_suggestion_is_near_in_hardware_or_is_not_made(unknown, near):
    with pytest.raises(InvalidInput) as refusal:
        find_gpu(unknown)

    suggested = re.search(r"(?:Did you mean|in hardware is) ([\w-]+)", str(refusal.value))
    assert (suggested and suggested[1]) == near


def test_an_instance_sets_the_node_and_a_flag_wins_over_it():
    cluster = resolve_cluster({"instance": "P5.48xlarge", "node_cores": 64}, detect=False)

    assert cluster.config() == {
        "gpu": "h100-80gb",
        "gpus": 8,
        "gpus_per_node": 8,
        "inter_node_gbps": 3200,
        "node_memory_gib": 2048,
        "node_cores": 64,
        "instance": "p5.48xlarge",
        "network": "efa",
        "device": "cuda",
        "memory_limit": None,
    }
    assert cluster.assumptions == ()


@pytest.mark.parametrize("name", instances())
def test_every_instance_survives_its_config(name):
    cluster = resolve_cluster({"instance": f"Standard_{name}", "gpus": 16}, detect=False)

    assert cluster.gpu.name == instances()[name]["gpu"]
    assert resolve_cluster(cluster.config(), detect=False) == cluster


def test_settings_that_are_left_out_stay_out_of_a_config():
    config = resolve_cluster({"gpu": "gb200", "gpus": 144}, detect=False).config()

    assert not config.keys() & {"instance", "network", "nvlink_domain"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"instance": "p5.48xlarg"}, "Did you mean p5.48xlarge"),
        ({"instance": "p5.48xlarge", "device": "cpu"}, "contradicts"),
        ({"gpu": "gb200", "gpus": 72, "nvlink_domain": 35}, "The nearest is 36"),
        ({"gpu": "l4", "gpus": 16, "nvlink_domain": 16}, "no NVLink"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(values, message):
    with pytest.raises(InvalidInput, match=message):
        resolve_cluster(values, detect=False)


def test_a_study_holds_a_later_figure_only_where_the_file_states_it():
    Path("plain.yaml").write_text("like: b200\nmemory_gib: 100\n")
    Path("later.yaml").write_text("like: b200\nmemory_gib: 100\nfp4_tflops: 5000\n")

    plain, later = (
        resolve_cluster({"gpu": name, "gpus": 1}, detect=False).gpu_figures
        for name in ("plain.yaml", "later.yaml")
    )

    assert len(plain) == 11
    assert later.keys() - plain.keys() == {"fp4_tflops"}


def test_a_file_for_a_gpu_that_has_since_been_listed_still_runs_trials(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA RTX A6000", 2, 48)
    figures = "memory_gib: 48\ntflops: 155\nmemory_gb_per_second: 768\n"
    Path("a6000.yaml").write_text("like: rtx-3090\n" + figures)

    assert resolve_cluster({"gpu": "a6000.yaml"}).detected


def test_a_detected_bridge_is_priced(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA RTX A6000", 2, 48, nvlink=True)

    assert resolve_cluster({}).gpu.bridged
