"""How well a step that is scaled from a few micro-batches agrees with whole steps, on CPU ranks.

    python benchmarks/scaled_steps.py [REPEATS]

Each repeat times the same layout in four ways, in turn. The errors are of medians, against whole
steps. "again" is whole steps once more, and shows the noise. "in proportion" multiplies all of a
short step, and so counts the optimizer, the reduction and a pipeline's bubble many times.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import autotune
from autotune.jobs.training.config import read_config
from autotune.jobs.training.method import read_method
from autotune.jobs.training.option import Option
from autotune.trials.context import TrialContext
from autotune.trials.launcher import launcher_for

SHAPE = {"family": "llama", "layers": 4, "hidden": 64, "heads": 2, "vocab": 256}
JOB = SHAPE | {"gpus": 2, "device": "cpu", "seq_len": 32}
WHOLE = 32
LAYOUTS = {
    "torch DDP": {"framework": "torch", "dp": 2, "zero": 0},
    "torch FSDP2": {"framework": "torch", "dp": 2, "zero": 3},
    "torch tp 2": {"framework": "torch", "tp": 2},
    "torch pp 2": {"framework": "torch", "pp": 2, "virtual_stages": 1},
    "torch pp 2, interleaved": {"framework": "torch", "pp": 2, "virtual_stages": 2},
    "DeepSpeed ZeRO-1": {"framework": "deepspeed", "dp": 2, "zero": 1},
    "DeepSpeed pp 2": {"framework": "deepspeed", "pp": 2},
}


def main(repeats, folder):
    launcher = launcher_for()

    def seconds(pins, accumulation, timed):
        batch = {"micro_batch": 1, "global_batch": accumulation * pins.get("dp", 1)}
        config = autotune.search(**JOB, **pins, **batch, storage=folder / "studies.journal")
        options = {"steps": WHOLE // timed, "warmup": 1, "timed_micro_batches": timed}
        method, option = read_method(options, None, None), Option(*read_config(config), None)
        outcome = method.time_step(option, launcher, TrialContext(folder=folder))
        assert outcome.value, outcome.reason
        return outcome.value

    print(f"{'':24}{'whole':>8}{'again':>8}{'scaled':>8}{'in proportion':>15}")
    for name, pins in LAYOUTS.items():
        few = 4 * pins.get("pp", 1)
        ways = [(WHOLE, WHOLE), (WHOLE, few), (WHOLE, WHOLE), (few, few)]
        rows = [[seconds(pins, *way) for way in ways] for _ in range(repeats)]
        whole, scaled, again, short = map(median, zip(*rows, strict=True))
        errors = [each / whole - 1 for each in (again, scaled, short * WHOLE / few)]
        print(f"{name:24}{whole:6.2f} s" + "{:+8.1%}{:+8.1%}{:+15.1%}".format(*errors), flush=True)
    launcher.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 5, Path(scratch))
