"""Replay published thread curves under an idle machine's noise, through `autotune.tune`.

Beside it runs hyperfine's method: ten consecutive runs of each setting, and the best mean wins.
The targets: within 5% of the best in 97% of seeds, in at most 5 runs a setting; four identical
settings all tied in 90% of seeds; and one that is 20% slower tied in at most 10%.

    python benchmarks/thread_replay.py [--seeds 100] [--noise 0.085] [--correlation 0.55]
"""

import argparse
import csv
import math
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import autotune

CURVES = Path(__file__).resolve().parents[2] / "shared/measured-runs/thread-curves.csv"


class NoisyCurve:
    """Each call's noise carries over from the call before, whatever its setting."""

    def __init__(self, curve, seed, options):
        self.curve, self.calls = curve, 0
        self._deviation, self._correlation = options.noise, options.correlation
        self._rng = random.Random(f"{seed} {list(curve.values())}")
        self._level = self._rng.gauss(0, self._deviation)

    def __call__(self, settings):
        self.calls += 1
        fresh = self._rng.gauss(0, self._deviation * math.sqrt(1 - self._correlation**2))
        self._level = self._correlation * self._level + fresh
        return self.curve[settings["threads"]] * math.exp(self._level)


def race(curve, seed, options):
    measure = NoisyCurve(curve, seed, options)
    with tempfile.TemporaryDirectory() as folder:
        space, storage = {"threads": list(curve)}, Path(folder, "replay.journal")
        config = autotune.tune(measure, space, direction="maximize", seed=seed, storage=storage)
    return config, measure.calls / len(curve)


def ten_in_a_row(curve, seed, options):
    measure = NoisyCurve(curve, seed, options)
    return max(curve, key=lambda threads: fmean(measure({"threads": threads}) for _ in range(10)))


def replay_curves(options):
    curves = defaultdict(dict)
    with options.curves.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            curves[row["curve"]][int(row["threads"])] = float(row["throughput"])
    print(f"{'curve':26}{'points':>7}{'within 5%':>11}{'runs a setting':>16}{'ten in a row':>14}")
    rows = []
    for name, curve in curves.items():
        if len(curve) < 10:
            continue
        enough, seeds = 0.95 * max(curve.values()), range(options.seeds)
        races = [race(curve, seed, options) for seed in seeds]
        rows.append(
            (
                fmean(curve[config["threads"]] >= enough for config, _ in races),
                fmean(runs for _, runs in races),
                fmean(curve[ten_in_a_row(curve, seed, options)] >= enough for seed in seeds),
            )
        )
        print("{:26}{:7}{:11.1%}{:16.2f}{:14.1%}".format(name, len(curve), *rows[-1]), flush=True)
    print("{:33}{:11.1%}{:16.2f}{:14.1%}".format("all", *map(fmean, zip(*rows, strict=True))))


def replay_ties(options):
    def tied(speeds):
        for seed in range(2 * options.seeds):
            config, _ = race(dict(enumerate(speeds, 1)), seed, options)
            yield {config["threads"], *(tie["threads"] for tie in config["evidence"]["ties"])}

    print(f"\nfour identical, all tied:  {fmean(len(t) == 4 for t in tied([100] * 4)):.1%}")
    print(f"one 20% slower, tied:      {fmean(4 in t for t in tied([100, 100, 100, 80])):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--curves", type=Path, default=CURVES)
    parser.add_argument(
        "--seeds", type=int, default=100, help="for a curve; ties get twice as many"
    )
    parser.add_argument("--noise", type=float, default=0.085)
    parser.add_argument("--correlation", type=float, default=0.55)
    arguments = parser.parse_args()
    replay_curves(arguments)
    replay_ties(arguments)
