"""Replay published sweeps: how often does a search of 3 trials end within 2% of the best?

A trial "measures" a layout by looking its row up, and each sweep is predicted with constants that
were fitted without its site. Beside `autotune.search` run Optuna's TPE, random search, and walking
down the predicted ranking without learning. `--wrong-links` repeats the replay with the links'
bandwidth stated wrongly, to show what learning from trials is worth.

    python benchmarks/search_replay.py [FOLDER or TABLE.csv ...] [--trials 3] [--wrong-links]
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

WITHIN = 1.02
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

    def succeeds(self, tried):
        best = min(map(self.seconds, range(len(self.rows))))
        return min(map(self.seconds, tried), default=float("inf")) <= WITHIN * best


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


def guided(sweep, job, trials, folder):
    keys = list(sweep.layouts[0])
    estimates = [autotune.estimate(**job, **layout) for layout in sweep.layouts]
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
    ranking = sorted(
        range(len(estimates)),
        key=lambda i: (not estimates[i]["fits"], estimates[i]["step_seconds"]),
    )
    gaps = [later - earlier for earlier, later in itertools.pairwise(calls)]
    return sweep.succeeds(answer), sweep.succeeds(ranking[:trials]), gaps


def tpe(sweep, trials, seed):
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
    return sweep.succeeds(tried)


def replay(sweep, profile, arguments, folder):
    trials, seeds = arguments.trials, arguments.seeds
    count = len(sweep.layouts)
    draws = (random.Random(seed).sample(range(count), trials) for seed in range(100 * seeds))
    scores = {
        "TPE": statistics.mean(tpe(sweep, trials, seed) for seed in range(seeds)),
        "random": statistics.mean(map(sweep.succeeds, draws)),
    }
    gaps = []
    for factor in (1, *LINK_ERRORS * arguments.wrong_links):
        job = with_links_times(sweep.job, factor, folder) | {"profile": profile}
        suffix = "" if factor == 1 else f" x{factor:g}"
        ours, ranking, own_gaps = guided(sweep, job, trials, folder)
        scores |= {"ranking" + suffix: ranking, "autotune" + suffix: ours}
        gaps += own_gaps
    return scores, gaps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--wrong-links", action="store_true")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3, help="for TPE; random gets 100 times more")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    by_table, gaps = defaultdict(list), []
    with tempfile.TemporaryDirectory() as folder:
        profiles = held_out_profiles(arguments.tables, Path(folder))
        for sweep in read_sweeps(table_paths(arguments.tables)):
            scores, own_gaps = replay(sweep, profiles[sweep.table], arguments, Path(folder))
            by_table[sweep.table].append(scores)
            gaps += own_gaps
    by_table["all"] = [scores for table in by_table.values() for scores in table]
    columns = list(by_table["all"][0])
    print(f"{'table':<16}{'sweeps':>7}" + "".join(f"{column:>15}" for column in columns))
    for table, sweeps in by_table.items():
        rates = (statistics.mean(scores[column] for scores in sweeps) for column in columns)
        print(f"{table:<16}{len(sweeps):>7}" + "".join(f"{rate:>15.0%}" for rate in rates))
    print(f"Own time a trial: median {statistics.median(gaps):.3f} s, most {max(gaps):.3f} s")


if __name__ == "__main__":
    main()
