"""How well one rank with stubbed collectives stands in for real CPU ranks.

    python benchmarks/single_rank.py [--verdicts]

Compute time is the CPU time of a rank's main thread, on both sides. That leaves out gloo's threads
and the waits for other ranks or for a core. On an idle machine it is a single rank's wall time.
The time is of the slowest rank, and the memory of the fullest. `--verdicts` also runs every layout
both ways under two memory limits, which lie among the layouts' needs.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles

import autotune
from autotune.jobs.training.config import read_config
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.method import BuiltIn
from autotune.jobs.training.option import Option
from autotune.jobs.training.predict import predict
from autotune.specs.settings.training import Trials
from autotune.trials.context import TrialContext
from autotune.trials.launcher import launcher_for

SHAPE = {"family": "llama", "layers": 4, "hidden": 384, "heads": 6, "vocab": 4096}
JOB = SHAPE | {"gpus": 2, "device": "cpu", "seq_len": 128, "global_batch": 4, "threads": 1}
USUAL = {"framework": "torch", "micro_batch": 1, "recompute": "none", "zero": 0}
LAYOUTS = {
    "DDP": {},
    "DDP, recomputing": {"recompute": "full", "micro_batch": 2},
    "FSDP2": {"zero": 3},
    "FSDP2 of 4": {"zero": 3, "gpus": 4},
    "tp 2": {"tp": 2, "micro_batch": 2},
    "cp 2": {"cp": 2, "micro_batch": 2},
    "pp 2": {"pp": 2},
    "ZeRO-2": {"framework": "deepspeed", "zero": 2},
    "ZeRO-3": {"framework": "deepspeed", "zero": 3},
    "ZeRO-2, offload": {"framework": "deepspeed", "zero": 2, "offload": "optimizer"},
}


def preload(spec):
    from autotune.workloads import train

    train.preload(spec)


def run(spec, emit):
    """The built-in workload, whose steps' seconds are those of the busiest main thread."""
    import torch

    from autotune.workloads import train

    timed_step = train._timed_step

    def step(trainer, grid):
        start = time.thread_time()
        event = timed_step(trainer, grid)
        busy = torch.tensor(time.thread_time() - start)
        torch.distributed.all_reduce(busy, torch.distributed.ReduceOp.MAX)
        return event | {"seconds": busy.item()}

    train._timed_step = step
    train.run(spec, emit)


class CpuTimed(BuiltIn):
    def workload(self, job, layout, context):
        here = Path(__file__).resolve()
        env = {"PYTHONPATH": f"{here.parent}:{here.parents[1]}"}
        return replace(super().workload(job, layout, context), module=here.stem, env=env)


def both_ways(pins, launcher, folder, steps):
    """Returns the outcomes of real ranks and of a single one, and the formulas' prediction."""
    job, layout = read_config(autotune.estimate(**JOB | USUAL | pins))
    option = Option(job, layout, predict(job, layout, CONSTANTS.load(None)))
    asked = {"steps": steps, "warmup": min(steps, 3)}
    methods = (CpuTimed(Trials(**asked, single_rank=single), {}) for single in (False, True))
    context = TrialContext(folder=folder, timeout_seconds=600)
    return *(method.time_step(option, launcher, context) for method in methods), option.prediction


def main(launcher, folder):
    print("layout             real s  one rank  formulas  real MiB  one rank  formulas")
    errors, peaks = [], []
    for name, pins in LAYOUTS.items():
        real, single, formulas = both_ways(pins, launcher, folder, steps=4)
        waits = ("communication", "bubble")
        computing = sum(s for part, s in formulas.time.items() if not part.endswith(waits))
        peaks.append(peak := real.figures["peak_memory_gib"])
        times = [s / real.value - 1 for s in (single.figures["measured_seconds"], computing)]
        sizes = [
            g / peak - 1 for g in (single.figures["peak_memory_gib"], formulas.peak_memory_gib)
        ]
        errors.append([*times, *sizes])
        row = "{:16}{:9.3f}{:+10.1%}{:+10.1%}{:10.0f}{:+10.1%}{:+10.1%}"
        print(row.format(name, real.value, *times, peak * 1024, *sizes), flush=True)
    for name, summary in (("median", median), ("worst", max)):
        sizes = (summary(map(abs, column)) for column in zip(*errors, strict=True))
        print("{:25}{:10.1%}{:10.1%}{:20.1%}{:10.1%}".format(name, *sizes))
    for limit in quantiles(peaks, n=3) if "--verdicts" in sys.argv else ():
        print(f"\nUnder {limit * 1024:.0f} MiB    real  one rank  formulas")
        for name, pins in LAYOUTS.items():
            real, single, formulas = both_ways(pins | {"memory_limit": limit}, launcher, folder, 1)
            ends = real.status.value, single.status.value, "ok" if formulas.fits else "oom"
            print("{:16}{:>5}{:>10}{:>10}".format(name, *ends), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        local = launcher_for()
        main(local, Path(scratch))
        local.close()
