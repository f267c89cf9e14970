"""What a trial costs beyond its own work.

First, 2-rank CPU trials of stories260K, forked from the warm parent (the target is under 3 s after
the first) and, as the baseline, each from a cold start. Then the process runner on a program that
does nothing, beside `subprocess.run`, and on one that prints a gigabyte.

    python benchmarks/trial_overhead.py
"""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import autotune
from autotune.jobs.training.config import read_config
from autotune.jobs.training.method import read_method
from autotune.jobs.training.option import Option
from autotune.trials.command import Command
from autotune.trials.context import TrialContext
from autotune.trials.launcher import launcher_for
from autotune.trials.outcome import Status
from autotune.trials.process import run_command

JOB = {"model": "stories260K", "gpus": 2, "device": "cpu", "global_batch": 8, "seq_len": 64}
LAYOUTS = {
    "torch DDP": {"framework": "torch", "dp": 2, "zero": 0},
    "torch FSDP2": {"framework": "torch", "dp": 2, "zero": 3},
    "torch tp 2": {"framework": "torch", "tp": 2},
    "torch pp 2": {"framework": "torch", "pp": 2},
    "DeepSpeed ZeRO-1": {"framework": "deepspeed", "dp": 2, "zero": 1},
    "DeepSpeed ZeRO-3": {"framework": "deepspeed", "dp": 2, "zero": 3},
}
CONTEXT = TrialContext(folder=Path("trial"))


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def training_trials():
    method, launcher = read_method({}, None, None), launcher_for()

    def trial(config):
        outcome = method.time_step(Option(*read_config(config), None), launcher, CONTEXT)
        assert outcome.status is Status.OK, outcome.reason

    print(f"{'2 ranks, 8 steps':20}{'cold':>8}{'warm':>8}")
    for name, pins in LAYOUTS.items():
        config = autotune.search(**JOB, **pins)
        cold, warm = (timed(lambda config=config: trial(config)) for _ in range(2))
        launcher.close()
        print(f"{name:20}{cold:6.1f} s{warm:6.1f} s")


def commands():
    def median_ms(seconds):
        return f"{1000 * statistics.median(seconds() for _ in range(200)):.1f} ms"

    def nothing():
        return run_command(Command(["true"]), CONTEXT)

    print(
        "\n`true`, by subprocess.run:", median_ms(lambda: timed(lambda: subprocess.run(["true"])))
    )
    print("`true`, as the runner times it:", median_ms(lambda: nothing().wall_seconds))
    print("`true`, with the log and the clean-up:", median_ms(lambda: timed(nothing)))
    gigabyte = Command(["head", "-c", "1000000000", "/dev/zero"])
    seconds = timed(lambda: run_command(gigabyte, CONTEXT, print, only=["tokens/s"]))
    print(f"a gigabyte of output, searched for a metric: {seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        training_trials()
        commands()
