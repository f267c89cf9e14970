"""What the observer costs, and how near to the best of a job six trials get.

    python benchmarks/observing.py [overhead] [trl] [lora] [deepspeed] [cnn]

Each job of observed_job.py is first run in every setting that the search could choose. Our search
and Optuna's TPE then get those recorded trials in place of new ones, so both face the same figures.
The trl job needs `.ci/contracts --install trl`.
"""

import os
import pickle
import re
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import optuna

import autotune
from autotune.jobs.training.observation import Orders
from autotune.jobs.training.observed.trials import ObservedCommand
from autotune.trials.command import Command
from autotune.trials.context import TrialContext
from autotune.trials.process import run_command
from autotune.tuning.problem import settings_key

REPO = Path(__file__).resolve().parent.parent
SCRIPT = str(REPO / "benchmarks" / "observed_job.py")
ENVS = Path(os.environ.get("AUTOTUNE_TEST_ENVS") or REPO / ".venv" / "contracts")
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
# Each job's command, and the settings that are held to keep its sweep short.
JOBS = {
    "trl": ([str(ENVS / "trl" / "bin" / "python")], {"threads": 2, "dataloader_workers": 0}),
    "lora": ([sys.executable], {"threads": 2, "dataloader_workers": 0}),
    "deepspeed": (TWO_RANKS, {"dataloader_workers": 0}),
    "cnn": ([sys.executable], {}),
}
TRIALS, SEEDS = 6, range(10)


def overhead():
    """Steps that do nearly nothing show its cost, which noise would hide in real ones."""
    seconds = {False: [], True: []}
    for is_observed in [False, True] * 3:
        command, context = Command([sys.executable, SCRIPT, "idle"]), TrialContext(folder=Path("t"))
        if is_observed:
            command = Orders(warmup=2, steps=10**6).given_to(command, context.folder)
        output = run_command(command, context).output
        seconds[is_observed].append(float(re.search(r"step (\S+)", output)[1]))
    plain, observed = (1000 * statistics.median(seconds[each]) for each in (False, True))
    print(f"A step of 4 x 4 x 512 tokens: {plain:.2f} ms alone, and {observed:.2f} ms observed.")
    print(f"That is under 1% of any step of over {100 * (observed - plain):.0f} ms.")


def compare(name):
    launcher, held = JOBS[name]
    # With AUTOTUNE_SWEEPS, a folder, the sweep is kept for another comparison.
    kept = Path(os.environ.get("AUTOTUNE_SWEEPS", "."), f"{name}.pickle")
    recorded = pickle.loads(kept.read_bytes()) if kept.exists() else {}
    measure = ObservedCommand._measure

    def once(self, settings, *where):
        if (key := settings_key(settings)) not in recorded:
            recorded[key] = outcome = measure(self, settings, *where)
            recorded.setdefault(settings_key(outcome.settings or settings), outcome)
            kept.write_bytes(pickle.dumps(recorded))
        return recorded[key]

    def speed(**how):
        config = autotune.search(command=[*launcher, SCRIPT, name], **held, **how)
        return config["evidence"]["figures"]["samples_per_second"]

    with mock.patch.object(ObservedCommand, "_measure", once):
        best = speed(sampler=optuna.samplers.RandomSampler(0), trials=1000)
        ours = [speed(trials=TRIALS, seed=seed) for seed in SEEDS]
        samplers = (optuna.samplers.TPESampler(n_startup_trials=2, seed=seed) for seed in SEEDS)
        tpe = [speed(trials=TRIALS, sampler=sampler) for sampler in samplers]

    baseline = recorded["{}"]
    shares = (f"{statistics.mean(s) / best:.0%} ({min(s) / best:.0%})" for s in (ours, tpe))
    figures = [len(recorded) - 1, f"{1000 * baseline.figures['step_seconds']:.0f}"]
    print("|", " | ".join(map(str, [name, *figures, f"{baseline.value / best:.0%}", *shares])), "|")


if __name__ == "__main__":
    asked = sys.argv[1:] or ["overhead", *JOBS]
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if "overhead" in asked:
            overhead()
        print("Speeds are shares of the sweep's best: the mean of the seeds, and then the worst.")
        print("| job | settings | ms a step | baseline | autotune | TPE |")
        for job in (each for each in asked if each in JOBS):
            compare(job)
