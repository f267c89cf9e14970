"""The serving model's accuracy and speed, each beside a baseline.

Accuracy is the median throughput error on each published table: held out as `validate --leave-out`
does, with the table wholly left out, and for a plain roofline. Speed is the wall time of the
TensorRT-LLM report's command (the target is under 2 s), beside that of importing Optuna.

    python benchmarks/inference.py [FOLDER]    # by default ../shared/measured-runs/inference
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autotune.calibration.fit import fit
from autotune.calibration.holdout import hold_out
from autotune.calibration.runs import grouped, read_runs
from autotune.calibration.scores import estimate_all, score
from autotune.calibration.serving import KIND
from autotune.costs.constants import unfitted
from autotune.costs.operations import PRECISION_BYTES

WEIGHTS = {"aiconfigurator": 5}  # as in the shipped fit
COMMAND = (
    "inference --model llama-2-7b --gpus 4 --gpu a100-40gb --input-tokens 26 --output-tokens 1000 "
    "--concurrency 16 --trials 0"
)


def roofline(job, layout):
    """Output tokens a second at the data sheet's rates, with free communication."""
    shape, gpu, batch = job.shape, job.cluster.gpu, layout.max_batch
    flops = 1e12 * (gpu.fp8_tflops if job.precision == "fp8" else gpu.tflops) * layout.gpus
    token_kv_bytes = 2 * shape.layers * shape.kv_width * PRECISION_BYTES[job.kv_precision]
    read = job.architecture.parameters * PRECISION_BYTES[job.precision]
    read += batch / layout.pp * (job.input_tokens + job.output_tokens / 2) * token_kv_bytes
    arithmetic = 2 * job.architecture.active_parameters * batch / flops
    step = max(read / (gpu.memory_gb_per_second * 1e9 * layout.tp), arithmetic)
    seconds = arithmetic * job.input_tokens + (job.output_tokens - 1) * step
    return batch * job.output_tokens / seconds


def accuracy(folder):
    runs = read_runs(sorted(folder.glob("*.csv")))
    held = hold_out(KIND, runs, WEIGHTS).estimates
    print(f"{'table':20}{'held out':>10}{'wholly out':>12}{'roofline':>10}")
    for name, rows in grouped(runs, "table").items():
        without = fit(KIND, runs, unfitted(KIND.constants.priors), WEIGHTS | {name: 0})
        errors = [score(rows, e).errors[KIND.main] for e in (held, estimate_all(rows, without))]
        plain = statistics.median(
            abs(roofline(*run.case.subject) / run.measured[KIND.main] - 1)
            for run in rows
            if run.measured
        )
        print(f"{name:20}{errors[0]:10.1%}{errors[1]:12.1%}{plain:10.1%}")


def speed():
    commands = {
        "autotune inference": [sys.executable, "-m", "autotune", *COMMAND.split()],
        "import optuna": [sys.executable, "-c", "import optuna"],
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, argv in commands.items():
            seconds = []
            for _ in range(5):
                started = time.perf_counter()
                subprocess.run(argv, cwd=folder, check=True, capture_output=True)
                seconds.append(time.perf_counter() - started)
            print(f"{name:20}{statistics.median(seconds):9.2f} s")


if __name__ == "__main__":
    speed()
    shared = Path(__file__).resolve().parents[2] / "shared/measured-runs/inference"
    accuracy(Path(sys.argv[1]) if sys.argv[1:] else shared)
