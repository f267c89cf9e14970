"""Wall time and peak memory of planning, as whole commands, beside the cost of starting at all.

python benchmarks/planning.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

RUNS = 5
AUTOTUNE = [sys.executable, "-m", "autotune"]
# Each with its targets: seconds and MB.
COMMANDS = {
    "baseline: python -c 'import optuna'": ([sys.executable, "-c", "import optuna"], None, None),
    "baseline: python -c 'import torch'": ([sys.executable, "-c", "import torch"], None, None),
    "--help": (AUTOTUNE, 0.4, None),
    "search --help": (AUTOTUNE, 0.4, None),
    "search --model gpt-4b --gpus 8 --trials 0": (AUTOTUNE, 2, 200),
    "search --model llama-3.1-405b --gpus 16384 --gpu h100": (AUTOTUNE, 10, None),
    "search --model llama-3.1-405b --gpus 16384 --gpu h100 --seq-len 131072": (AUTOTUNE, 10, None),
    "search --model deepseek-v3 --gpus 2048 --gpu h100": (AUTOTUNE, 5, None),
    "search --model qwen3-32b --gpu h100,h200,b200 --gpus 64,128,256 --global-batch 1024": (
        AUTOTUNE,
        8,
        None,
    ),
}


def run(argv, folder):
    start = time.perf_counter()
    process = subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{argv} failed")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * bytes_per_unit / 1e6


def main():
    missed = False
    print(f"{'seconds':>8}{'target':>8}{'MB':>6}{'target':>8}  median of {RUNS}")
    with tempfile.TemporaryDirectory() as folder:
        for name, (start, most_seconds, most_mb) in COMMANDS.items():
            argv = start + name.split() if start is AUTOTUNE else start
            readings = [run(argv, folder) for _ in range(RUNS)]
            seconds, mb = map(statistics.median, zip(*readings, strict=True))
            missed |= seconds > (most_seconds or seconds) or mb > (most_mb or mb)
            print(f"{seconds:8.2f}{most_seconds or '':>8}{mb:6.0f}{most_mb or '':>8}  {name}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
