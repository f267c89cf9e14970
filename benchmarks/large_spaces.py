"""`autotune.tune` beside Optuna's TPE, on made-up spaces of 100,000 settings or more under noise.

Both get the same number of runs. The figure is how much slower than the true best the answer is,
without noise, averaged over seeds. Each seed moves the optimum. TPE's answer is its best trial.
`tune` was developed on the first four objectives, and the others were written afterwards.

    python benchmarks/large_spaces.py [--runs 200] [--seeds 10] [--noise 0.05] [--only bowl ...]
"""

import argparse
import math
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import optuna

import autotune

# Each objective returns its knobs, and the seconds of every setting as an array with an axis for
# each knob. Infinity is a run that fails.


def axes(knobs):
    return np.meshgrid(*(np.arange(len(v)) for v in knobs.values()), indexing="ij", sparse=True)


def bowl(rng):
    knobs = {name: list(range(10)) for name in "abcde"}
    return knobs, 1 + sum(0.02 * (x - rng.integers(10)) ** 2 for x in axes(knobs))


def ridge(rng):
    """A narrow valley that follows no axis."""
    knobs = {name: list(range(47)) for name in "xyz"}
    x, y, z = ((axis - rng.integers(8, 39)) / 46 for axis in axes(knobs))
    return knobs, 1 + 4 * abs(x - y) + 6 * (y + z) ** 2 + 0.8 * abs(x + y - z)


def choices(rng):
    """Unordered values, with effects of their own and in pairs."""
    knobs = {name: list("ABCDEFGHIJ") for name in "abcde"}
    grid = axes(knobs)
    alone = sum(rng.normal(0, rng.uniform(0.03, 0.2), 10)[x] for x in grid)
    return knobs, np.exp(alone + rng.normal(0, 0.05, (10, 10))[grid[0], grid[1]])


def cliff(rng):
    """Threads and a batch, which is best just before it runs out of memory."""
    knobs = {"threads": list(range(1, 65)), "batch": list(range(1, 129)), "block": list(range(13))}
    threads, batch, block = axes(knobs)
    seconds = (1 / (threads + 1) + (threads + 1) / rng.uniform(6, 40) ** 2) * (1 + 30 / (batch + 1))
    seconds = seconds * (1 + 0.03 * (block - rng.integers(13)) ** 2)
    return knobs, np.where(batch + 2 * block > rng.integers(60, 120), np.inf, seconds)


def basins(rng):
    """Six separate dips, of different depths and widths."""
    knobs = {name: list(range(18)) for name in "abcd"}
    dips = (
        depth * np.exp(-sum((x - rng.uniform(1, 16)) ** 2 for x in axes(knobs)) / width**2)
        for depth, width in zip(np.linspace(0.3, 0.8, 6), rng.uniform(4, 8, 6), strict=True)
    )
    return knobs, np.exp(-sum(dips))


def flags(rng):
    """Seventeen switches, whose effects each depend on two others."""
    knobs = {f"f{n}": ["off", "on"] for n in range(17)}
    grid = axes(knobs)
    triples = ((n, *rng.choice(17, 2, replace=False)) for n in range(17))
    effects = (rng.normal(0, 0.04, (2, 2, 2))[grid[a], grid[b], grid[c]] for a, b, c in triples)
    return knobs, np.exp(sum(effects))


def tiles(rng):
    """A smooth trend, with a reward for multiples of 4 and 8 that no smooth model expects."""
    knobs = {"m": list(range(1, 129)), "n": list(range(1, 129)), "stages": list(range(1, 8))}
    m, n, stages = (axis + 1 for axis in axes(knobs))
    seconds = 1 + 0.02 * (stages - rng.integers(1, 8)) ** 2
    for side in (m, n):
        trend = 1 + 0.15 * np.log(side / rng.uniform(12, 100)) ** 2
        seconds = seconds * trend * (1 + 0.06 * (side % 4 > 0) + 0.04 * (side % 8 > 0))
    return knobs, seconds


def bottleneck(rng):
    """The slowest of three stages that share some CPUs, beside two knobs that do nothing."""
    knobs = {name: list(range(1, 17)) for name in "abc"} | {k: list("VWXYZ") for k in "de"}
    a, b, c, d, e = (axis + 1 for axis in axes(knobs))
    work = rng.uniform(1, 4, 3)
    slowest = np.maximum(np.maximum(work[0] / a, work[1] / b), work[2] / c)
    return knobs, slowest * np.maximum((a + b + c) / 20, 1) ** 1.5 + 0 * (d + e)


OBJECTIVES = {
    each.__name__: each for each in (bowl, ridge, choices, cliff, basins, flags, tiles, bottleneck)
}


class Noisy:
    def __init__(self, objective, seed, noise):
        self.knobs, self._seconds = objective(np.random.default_rng(seed))
        self._rng, self._noise = random.Random(seed), noise

    def __call__(self, settings):
        if math.isinf(seconds := self.true(settings)):
            raise MemoryError
        return seconds * math.exp(self._rng.gauss(0, self._noise))

    def true(self, settings):
        return float(self._seconds[tuple(v.index(settings[k]) for k, v in self.knobs.items())])

    def loss(self, settings):
        return self.true(settings) / self._seconds.min() - 1


def ours(measure, runs, seed):
    with tempfile.TemporaryDirectory() as folder:
        storage = Path(folder, "study.journal")
        return autotune.tune(measure, measure.knobs, trials=runs, seed=seed, storage=storage)


def tpe(measure, runs, seed):
    """In memory, with its defaults. It is told of a failure as an infinite time."""

    def objective(trial):
        settings = {
            name: trial.suggest_categorical(name, values)
            if isinstance(values[0], str)
            else trial.suggest_int(name, values[0], values[-1])
            for name, values in measure.knobs.items()
        }
        try:
            return measure(settings)
        except MemoryError:
            return math.inf

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=runs)
    return study.best_params


def score(method, objective, options):
    losses, started = [], time.process_time()
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        measure = Noisy(objective, seed, options.noise)
        losses.append(measure.loss(method(measure, options.runs, seed)))
    error = stdev(losses) / math.sqrt(len(losses)) if len(losses) > 1 else math.nan
    return fmean(losses), error, (time.process_time() - started) / options.seeds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100, help="0 to 9 served development")
    parser.add_argument("--noise", type=float, default=0.05)
    parser.add_argument("--only", nargs="+", choices=OBJECTIVES, default=list(OBJECTIVES))
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    ours(Noisy(bowl, 0, 0), 20, 0)  # so that imports are not timed
    print(f"{'':12}{'tune':>7}{'+-':>6}{'CPU s':>7}{'TPE':>10}{'+-':>6}{'CPU s':>7}")
    for name in arguments.only:
        mine, theirs = (score(method, OBJECTIVES[name], arguments) for method in (ours, tpe))
        row = "{:12}{:7.1%}{:6.1%}{:7.1f}{:10.1%}{:6.1%}{:7.1f}".format(name, *mine, *theirs)
        print(row, flush=True)
