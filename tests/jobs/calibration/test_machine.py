import json
import sys

import pytest

from autotune.costs.profile import KERNELS, write_sections
from autotune.jobs.calibration import machine
from autotune.jobs.calibration.kernels import predictions
from autotune.jobs.training.constants import CONSTANTS
from autotune.specs.hardware.resolve import resolve_cluster


@pytest.mark.skipif(sys.platform != "linux", reason="several ranks need Linux")
def test_calibrate_without_a_file_measures_cpu_ranks(cli, monkeypatch):
    monkeypatch.setitem(machine.SECONDS_PER_READING, "cpu", 0.001)

    result = json.loads(cli("calibrate", "--device", "cpu", "--json").stdout)

    probes = {"matmul", "attention", "attention backward", "decode attention", "memory"}
    probes |= {"experts", "all-reduce", "all-gather", "all-to-all", "host transfer", "CPU Adam"}
    assert {reading["probe"] for reading in result["readings"]} == probes
    measured, shipped = KERNELS.load(result["profile"]), KERNELS.shipped
    assert measured.get("matmul_efficiency", "cpu") != shipped.get("matmul_efficiency", "cpu")
    assert measured.get("matmul_efficiency", "ampere") == shipped.get("matmul_efficiency", "ampere")


def test_a_profile_from_a_gpu_nodes_readings_predicts_them():
    cluster = resolve_cluster({"gpu": "a100-80gb", "gpus": 8}, detect=False)
    # Made up, from round shares of the data sheet.
    readings = [
        {"probe": "matmul", "shape": [16384] * 3, "seconds": 2 * 16384**3 / (0.5 * 312e12)},
        {"probe": "attention", "shape": [32, 4096, 128], "kernel": "sdpa", "seconds": 0.0012},
        {"probe": "memory", "bytes": 1e9, "seconds": 1e9 / (0.7 * 2039e9)},
        {"probe": "all-reduce", "bytes": 512, "seconds": 28e-6},
        {"probe": "all-reduce", "bytes": 1e9, "seconds": 1.75e9 / (0.2 * 300e9)},
        {"probe": "host transfer", "bytes": 1e9, "seconds": 1e9 / (0.4 * 31e9)},
        {"probe": "CPU Adam", "parameters": 1e8, "threads": 1, "seconds": 0.5},
        {"probe": "CPU Adam", "parameters": 1e8, "threads": 16, "seconds": 0.5 / 16 + 0.2},
    ]

    path = write_sections("profile.yaml", machine.calibrated(readings, cluster)[0])

    timings, constants = machine.timings_from(readings, cluster), CONSTANTS.load(path)
    measured = [each.seconds for each in timings]
    assert list(predictions(timings, constants.kernels)) == pytest.approx(measured, rel=0.04)
    assert constants.get("host_adam_thread_rate", "ampere") == pytest.approx(0.2)
    assert constants.get("host_adam_node_rate") == pytest.approx(4)


def test_gpus_that_are_not_here_cannot_be_measured(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    result = cli("calibrate", "--gpu", "h100")

    assert result.exit_code == 2
    assert "does not have 1 x h100-80gb" in result.stderr
