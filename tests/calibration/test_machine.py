import json
import sys

import pytest

from autotune.calibration import machine
from autotune.hardware.resolve import resolve_cluster
from autotune.training.constants import CONSTANTS


@pytest.mark.skipif(sys.platform != "linux", reason="several ranks need Linux")
def test_calibrate_without_a_file_measures_cpu_ranks(cli, monkeypatch):
    monkeypatch.setitem(machine.SECONDS_PER_READING, "cpu", 0.001)

    result = json.loads(cli("calibrate", "--device", "cpu", "--json").stdout)

    probes = {"matmul", "attention", "memory", "all-reduce", "host transfer", "CPU Adam"}
    assert {reading["probe"] for reading in result["readings"]} == probes
    measured, shipped = CONSTANTS.load(result["profile"]), CONSTANTS.shipped
    assert measured.get("matmul_efficiency", "cpu") != shipped.get("matmul_efficiency", "cpu")
    assert measured.get("matmul_efficiency", "ampere") == shipped.get("matmul_efficiency", "ampere")


def test_readings_of_a_gpu_node_become_its_generations_constants():
    cluster = resolve_cluster({"gpu": "a100-80gb", "gpus": 8}, detect=False)
    # Made up, from round shares of the data sheet.
    readings = [
        {"probe": "matmul", "shape": [16384] * 3, "seconds": 2 * 16384**3 / (0.5 * 312e12)},
        {"probe": "attention", "shape": [32, 4096, 128], "seconds": 0.003},
        {"probe": "memory", "bytes": 1e9, "seconds": 1e9 / (0.7 * 2039e9)},
        {"probe": "all-reduce", "bytes": 512, "seconds": 28e-6},
        {"probe": "all-reduce", "bytes": 1e12, "seconds": 1.75e12 / (0.6 * 300e9)},
        {"probe": "host transfer", "bytes": 1e9, "seconds": 1e9 / (0.4 * 31e9)},
        {"probe": "CPU Adam", "parameters": 1e8, "threads": 1, "seconds": 0.5},
        {"probe": "CPU Adam", "parameters": 1e8, "threads": 16, "seconds": 0.5 / 16 + 0.2},
    ]

    values = machine.constants_from(readings, cluster, CONSTANTS.shipped)

    expected = {
        "matmul_efficiency": 0.5,
        "memory_efficiency": 0.7,
        "link_efficiency": 0.6,
        "link_hop_us": 2,
        "pcie_efficiency": 0.4,
        "host_adam_thread_rate": 0.2,
    }
    assert {name: values[name]["ampere"] for name in expected} == pytest.approx(expected, rel=0.03)
    assert values["host_adam_node_rate"]["default"] == pytest.approx(4)


def test_gpus_that_are_not_here_cannot_be_measured(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    result = cli("calibrate", "--gpu", "h100")

    assert result.exit_code == 2
    assert "does not have 1 x h100-80gb" in result.stderr
