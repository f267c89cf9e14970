"""CPU time and peak memory of planning, as whole commands, beside the cost of starting at all.

    python benchmarks/planning.py [WORD]     # only the commands that contain WORD

Times are user plus system seconds, with bytecode cached. The commands take turns with the
baseline, so that a busy machine slows both alike.
"""

import os
import statistics
import subprocess
import sys
import tempfile

RUNS = 5
BASELINE = "python -c 'import optuna'"
# Each with its targets: times the baseline, and MB.
COMMANDS = {
    "--help": (1.2, None),
    "search --help": (1.2, None),
    "search --model gpt-4b --gpus 8 --trials 0": (3, 200),
    "search --model deepseek-v3 --gpus 2048 --gpu h100": (10, None),
    "search --model llama-3.1-405b --gpus 16384 --gpu h100": (30, None),
    "search --model llama-3.1-405b --gpus 16384 --gpu h100 --seq-len 131072": (30, None),
    "search --model qwen3-32b --gpu h100,h200,b200 --gpus 64,128,256 --global-batch 1024": (
        24,
        None,
    ),
}


def run(name, folder):
    """Returns its CPU seconds and its peak MB."""
    words = ["-c", "import optuna"] if name == BASELINE else ["-m", "autotune", *name.split()]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    process = subprocess.Popen(
        [sys.executable, *words], cwd=folder, env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * bytes_per_unit / 1e6


def main(word=""):
    targets = {BASELINE: (None, None)} | {k: v for k, v in COMMANDS.items() if word in k}
    with tempfile.TemporaryDirectory() as folder:
        rounds = [{name: run(name, folder) for name in targets} for _ in range(RUNS)]
    missed = False
    print(f"{'seconds':>8}{'times':>7}{'target':>8}{'MB':>6}{'target':>8}  median of {RUNS}")
    for name, (most_times, most_mb) in targets.items():
        seconds = statistics.median(each[name][0] for each in rounds)
        times = statistics.median(each[name][0] / each[BASELINE][0] for each in rounds)
        mb = statistics.median(each[name][1] for each in rounds)
        missed |= times > (most_times or times) or mb > (most_mb or mb)
        print(f"{seconds:8.2f}{times:7.1f}{most_times or '':>8}{mb:6.0f}{most_mb or '':>8}  {name}")
    sys.exit(missed)


if __name__ == "__main__":
    main(*sys.argv[1:])
