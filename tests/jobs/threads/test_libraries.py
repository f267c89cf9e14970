"""Whether a count takes effect, on the real ONNX Runtime, NumPy and joblib. No test needs speed."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import autotune
from autotune.specs.hardware.topology import detect

ONNX_SCRIPT = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[1])
session = onnxruntime.InferenceSession("model.onnx", options)
for _ in range(60):
    session.run(None, {"x": numpy.ones((1024, 512), "float32")})
"""
JOBLIB_SCRIPT = """
import os
from joblib import Parallel, delayed
with Parallel({n_jobs}) as parallel:
    limits = parallel(delayed(os.getenv)("OPENBLAS_NUM_THREADS") for _ in range(2))
print(parallel.n_jobs, limits[0], file=open("seen", "a"))
print("speed", 10 * parallel.n_jobs if limits[0] == "1" else 5)
"""
SPEED = {"metric": r"speed (\S+)", "direction": "maximize"}


@pytest.fixture(autouse=True)
def two_cpus(monkeypatch):
    if sys.platform != "linux" or len(detect().cores) < 2 or detect().usable < 2:
        pytest.skip("busy threads are counted on Linux, and need two cores")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for name in ("OMP", "MKL", "OPENBLAS"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, detect().cpus[:2])
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture
def onnx_model(require):
    require(find_spec("onnx") and find_spec("onnxruntime"), "needs onnx and onnxruntime")
    import onnx

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "net (float[batch, 512] x) => (float[batch, 512] y) { y = MatMul(x, w) }"
    )
    weights = onnx.numpy_helper.from_array(np.ones((512, 512), "float32"), "w")
    model.graph.initializer.append(weights)
    onnx.save(model, "model.onnx")


def python(code, *arguments):
    Path("script.py").write_text(code)
    return [sys.executable, "script.py", *arguments]


def test_onnx_runtime_is_seen_to_ignore_the_variables(onnx_model, cli):
    config = autotune.threads(command=python(ONNX_SCRIPT, "2"), trials=4, study="s")

    printed = " ".join(cli("show", "s").stdout.split())
    assert config["evidence"]["took_effect"] is False
    assert not config["evidence"]["no_difference"] and "no difference" not in printed
    assert "kept 2 threads busy at every count" in printed
    assert "put {threads} in the command" in printed


def test_a_count_that_is_passed_in_takes_effect(onnx_model):
    config = autotune.threads(command=python(ONNX_SCRIPT, "{threads}"), trials=3)

    assert config["evidence"]["took_effect"] is True


def test_blas_follows_the_variables():
    code = "import numpy\nx = numpy.ones((1200, 1200))\nfor _ in range(5): x @ x"

    assert autotune.threads(command=python(code), trials=4)["evidence"]["took_effect"] is True


def test_nothing_is_said_of_a_program_that_only_waits():
    assert autotune.threads(command=["sleep", "0.2"], trials=3)["evidence"]["took_effect"] is None


def test_an_onnx_file_is_timed_by_threads_and_instances(onnx_model):
    config = autotune.threads("model.onnx", threads=[1, 2], instances=[1, 2], batch=8, trials=5)

    evidence = config["evidence"]
    tried = {(p["settings"]["instances"], p["settings"]["threads"]) for p in evidence["curve"]}
    assert (config["engine"], evidence["took_effect"]) == ("onnxruntime", True)
    assert tried == {(1, 1), (1, 2), (2, 1), (2, 2), (1, None)}
    assert evidence["trials"] == {"ok": 5} and evidence["figures"]["samples_per_second"] > 0
    assert evidence["python"] == f"session_options.intra_op_num_threads = {config['threads']}"


def test_a_file_that_is_no_onnx_model_is_refused():
    Path("model.onnx").write_text("version https://git-lfs.github.com/spec/v1")

    with pytest.raises(autotune.InvalidInput, match="not an ONNX model"):
        autotune.threads("model.onnx")


@pytest.mark.parametrize("n_jobs", ["", "n_jobs=3"])
def test_joblib_workers_are_searched_with_blas_threads_within_the_cores(n_jobs):
    command = python(JOBLIB_SCRIPT.format(n_jobs=n_jobs))

    config = autotune.threads(command=command, trials=4, **SPEED)

    default = "3 1" if n_jobs else "1 None"
    assert set(Path("seen").read_text().splitlines()) == {"1 1", "1 2", "2 1", default}
    if not n_jobs:
        assert (config["workers"], config["threads"]) == (2, 1)
        assert config["evidence"]["python"] == (
            'with joblib.parallel_config(backend="loky", n_jobs=2, inner_max_num_threads=1):'
        )


def test_joblib_behind_a_wrapper_is_noticed():
    Path("run.sh").write_text(" ".join(python(JOBLIB_SCRIPT.format(n_jobs=2))))

    config = autotune.threads(command=["sh", "run.sh"], threads=1, trials=2)

    assert "Add --workers 1-2" in " ".join(config["evidence"]["warnings"])


def test_workers_can_be_passed_in_and_checked_again(cli):
    command = ["sh", "-c", "echo speed $(( {workers} * 3 + ${OMP_NUM_THREADS:-0} ))"]

    config = autotune.threads(command=command, study="s", **SPEED)

    assert (config["workers"], config["threads"], config["evidence"]["python"]) == (2, 1, None)
    assert cli("check", "s").exit_code == 0


def test_scikit_learn_example_runs(repo, require, scripts_on_path):
    require(find_spec("sklearn"), "needs scikit-learn")
    script = repo / "examples/scikit_learn/tune.sh"

    printed = subprocess.check_output([script, "--threads", "1", "--trials", "2", "--json"])

    curve = json.loads(printed)["evidence"]["curve"]
    assert all("workers" in point["settings"] and point["verdict"] != "failed" for point in curve)
