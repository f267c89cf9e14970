"""Replay published sweeps: how often does the recommended layout run within 10% of the best?

A trial "measures" a layout by looking its row up, and each sweep is predicted with constants that
were fitted without its site. A recommendation that did not run is a miss, and so is none at all.
Each baseline puts the layouts in an order. It recommends the fastest of those that its trials
reach, or with no trial the first:

- ranking: our own prediction, with no learning from trials.
- rule: the least model parallelism, recomputation and sharding, and then the largest micro-batch.
  It is told which layouts really ran, so it never picks an OOM.
- TPE and random: Optuna's default sampler, and blind draws.

`--wrong-links` adds replays with the links' bandwidth misstated, to show what learning is worth.

    python benchmarks/search_replay.py [FOLDER or TABLE.csv ...] [--trials 0 3 6] [--wrong-links]
"""

import argparse
import csv
import itertools
import random
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import optuna
import yaml
from sites import published_runs, table_paths
from training_accuracy import held_out_constants

import autotune
from autotune.costs.profile import write_sections
from autotune.jobs.training.job import JOB_KEYS
from autotune.specs.hardware.catalogue import find_gpu
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Layout

MARGINS = (0.10, 0.02)
LINK_ERRORS = (4, 0.25)


@dataclass
class Sweep:
    table: str
    job: dict
    layouts: list[dict]
    rows: list[dict]  # one for each layout: the fastest, where a layout repeats

    def seconds(self, index):
        row = self.rows[index]
        return float(row["step_seconds"]) if row["status"] == "ok" else float("inf")

    def loss(self, tried):
        """Returns the share by which the fastest of those layouts is slower than the best."""
        best = min(map(self.seconds, range(len(self.rows))))
        return min(map(self.seconds, tried), default=float("inf")) / best - 1


def read_sweeps(paths):
    grouped = defaultdict(list)
    for path in paths:
        with path.open() as file:
            for row in csv.DictReader(file):
                grouped[path.stem, row["sweep"]].append(row)
    for (table, _), rows in grouped.items():
        same = [key for key in JOB_KEYS if len({row.get(key) for row in rows}) == 1]
        own = [key for key in rows[0] if key in (*JOB_KEYS, *declared(Layout)) and key not in same]
        slowest_first = sorted(rows, key=lambda row: -float(row["step_seconds"] or "inf"))
        fastest = {tuple(row[key] for key in own): row for row in slowest_first}
        kept = [row for row in rows if fastest[tuple(row[key] for key in own)] is row]
        if len(kept) >= 20 and sum(row["status"] == "ok" for row in kept) >= 5:
            job = {key: rows[0][key] for key in same if rows[0].get(key)}
            yield Sweep(table, job, [{key: row[key] for key in own} for row in kept], kept)


def held_out_profiles(paths, folder):
    """Returns, for each table, a profile of the constants that were fitted without its site."""
    profiles = {}
    for index, (rows, constants) in enumerate(held_out_constants(published_runs(paths))[1]):
        section = constants.values, constants.fitted_on
        path = write_sections(folder / f"{index}.yaml", {"training": section})
        profiles |= {run.table: path for run in rows}
    return profiles


def with_links_times(job, factor, folder):
    """The job, on a GPU whose links are said to be `factor` times as fast as they are."""
    if factor == 1:
        return job
    entry = find_gpu(job["gpu"])
    path = folder / f"{job['gpu']}-{factor}.yaml"
    link = entry.gpu.link_gb_per_second * factor
    path.write_text(yaml.safe_dump({"like": job["gpu"], "link_gb_per_second": link}))
    network = float(job.get("inter_node_gbps", entry.node["inter_node_gbps"]))
    return job | {"gpu": str(path), "inter_node_gbps": network * factor}


def recommended(sweep, job, estimates, trials, folder):
    """Returns the index of the answer of `autotune.search` in a list, and its time a trial."""
    keys = list(sweep.layouts[0])
    index_of = {tuple(estimate[key] for key in keys): i for i, estimate in enumerate(estimates)}
    calls = []

    def measure(config):
        calls.append(time.perf_counter())
        index = index_of[tuple(config[key] for key in keys)]
        if sweep.rows[index]["status"] != "ok":
            raise MemoryError if sweep.rows[index]["status"] == "oom" else RuntimeError("crashed")
        return sweep.seconds(index)

    try:
        config = autotune.search(
            **job, layouts=sweep.layouts, measure=measure, trials=trials, storage=folder / "journal"
        )
        answer = [index_of[tuple(config[key] for key in keys)]]
    except autotune.NothingFits:
        answer = []
    (folder / "journal").unlink(missing_ok=True)
    return answer, [later - earlier for earlier, later in itertools.pairwise(calls)]


def by_prediction(estimates):
    return sorted(
        range(len(estimates)),
        key=lambda i: (not estimates[i]["fits"], estimates[i]["step_seconds"]),
    )


def by_rule(sweep, estimates):
    def preference(index):
        layout = estimates[index]
        return (
            layout["tp"] * layout["pp"] * layout["cp"],
            ("none", "selective", "full").index(layout["recompute"]),
            layout["zero"],
            -layout["micro_batch"],
        )

    ran = [index for index, row in enumerate(sweep.rows) if row["status"] == "ok"]
    return sorted(ran, key=preference)


def by_tpe(sweep, trials, seed):
    """Over the real dimensions. A combination that the sweep lacks costs no trial."""
    choices = {key: sorted({each[key] for each in sweep.layouts}) for key in sweep.layouts[0]}
    # The rest follow from these.
    free = [key for key in choices if len(choices[key]) > 1 and key not in ("dp", "accumulation")]
    index_of = {tuple(each[key] for key in free): i for i, each in enumerate(sweep.layouts)}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    tried = []
    while len(tried) < trials and len(study.trials) < 40 * trials:
        trial = study.ask()
        index = index_of.get(tuple(trial.suggest_categorical(key, choices[key]) for key in free))
        if index is not None:
            tried.append(index)
        if index is not None and sweep.rows[index]["status"] == "ok":
            study.tell(trial, sweep.seconds(index))
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return tried


def replay(sweep, profile, arguments, folder):
    """Returns the losses by number of trials and method, one for each seed, and our own times."""
    most, seeds = max(1, *arguments.trials), arguments.seeds
    losses, gaps, orders = {}, [], {}
    for factor in (1, *(LINK_ERRORS if arguments.wrong_links else ())):
        job = with_links_times(sweep.job, factor, folder) | {"profile": profile}
        suffix = "" if factor == 1 else f" x{factor:g}"
        estimates = [autotune.estimate(**job, **layout) for layout in sweep.layouts]
        orders["ranking" + suffix] = [by_prediction(estimates)]
        for trials in arguments.trials:
            answer, own_gaps = recommended(sweep, job, estimates, trials, folder)
            losses[trials, "autotune" + suffix] = [sweep.loss(answer)]
            gaps += own_gaps
    indices = range(len(sweep.layouts))
    orders["rule"] = [by_rule(sweep, estimates)]
    orders["TPE"] = [by_tpe(sweep, most, seed) for seed in range(seeds)]
    orders["random"] = [random.Random(seed).sample(indices, most) for seed in range(100 * seeds)]
    for trials, (method, own) in itertools.product(arguments.trials, orders.items()):
        losses[trials, method] = [sweep.loss(order[: max(1, trials)]) for order in own]
    return losses, gaps


def print_shares(by_table, budgets, margin):
    methods = list(dict.fromkeys(method for _, method in by_table["all"][0]))
    print(f"Sweeps whose recommended layout ran within {margin:.0%} of the best")
    print(f"{'table':<16}{'sweeps':>7}{'trials':>7}" + "".join(f"{each:>15}" for each in methods))
    for (table, sweeps), trials in itertools.product(by_table.items(), budgets):
        shares = (
            statistics.mean(loss <= margin for losses in sweeps for loss in losses[trials, method])
            for method in methods
        )
        print(f"{table:<16}{len(sweeps):>7}{trials:>7}" + "".join(f"{x:>15.0%}" for x in shares))
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--wrong-links", action="store_true")
    parser.add_argument("--trials", type=int, nargs="+", default=[0, 3, 6])
    parser.add_argument("--seeds", type=int, default=3, help="for TPE; random gets 100 times more")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    by_table, gaps = defaultdict(list), []
    with tempfile.TemporaryDirectory() as folder:
        profiles = held_out_profiles(arguments.tables, Path(folder))
        for sweep in read_sweeps(table_paths(arguments.tables)):
            losses, own_gaps = replay(sweep, profiles[sweep.table], arguments, Path(folder))
            by_table[sweep.table].append(losses)
            gaps += own_gaps
    by_table["all"] = [losses for table in by_table.values() for losses in table]
    for margin in MARGINS:
        print_shares(by_table, arguments.trials, margin)
    if gaps:
        print(f"Own time a trial: median {statistics.median(gaps):.3f} s, most {max(gaps):.3f} s")


if __name__ == "__main__":
    main()
