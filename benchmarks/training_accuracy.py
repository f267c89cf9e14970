"""Score each table of training runs by a fit that has seen no run of its site.

Beside it stand the unfitted priors and a plain rule, 40% MFU. `--write` saves the fit to all the
sites as the shipped one. Errors are medians within a table and then over tables, and the other
scores pool all rows. A row with no prediction counts as wrong, and a good pick needs a sweep of 5
rows or more. `reserved` readings leave out the CUDA context, which shows on small runs.

    python benchmarks/training_accuracy.py [FOLDER or TABLE.csv ...] [--write] [--rows FILE.csv]
"""

import argparse
import csv
import time
from math import inf, log
from pathlib import Path
from statistics import median, quantiles

from shared_fit import SharedFit
from sites import HIGH_TRUST, SITES, WEIGHTS, is_fitted, published_runs

import autotune.jobs.training
from autotune.costs.constants import unfitted
from autotune.costs.profile import write_sections
from autotune.jobs.calibration.kernels_fit import section_of
from autotune.jobs.calibration.runs import error, estimate_all, grouped, score
from autotune.jobs.training.predict import throughput

PLAIN_MFU = 0.4
COUNTS = {"missed_oom": "10%", "false_oom": "3%", "good_picks": "75%", "in_range": "80-90%"}
MEMORY = {"allocated memory": "5%", "reserved memory": "8%", "device memory": "8%"}


def held_out_constants(runs):
    """Returns the shared fit, and for each site its runs and the constants fitted without it."""
    fit = SharedFit(list(filter(is_fitted, runs)), WEIGHTS, SITES)
    return fit, fit.held_out(runs)


def plain_error(rows):
    return median(
        abs(throughput(run.case.subject[0], run.measured["time"])["mfu"] / PLAIN_MFU - 1)
        if run.case
        else inf
        for run in rows
        if "time" in run.measured
    )


def bias(rows, estimates, quantity):
    return median(error(run, estimates, quantity) for run in rows if quantity in run.measured)


def print_tables(tables, held, others):
    titles = ["time", "bias", *others, "40% MFU", "missed", "false", "picks", "in range"]
    print(f"{'':22}" + "".join(f"{title:>9}" for title in titles) + "  memory (bias)")
    for name, rows in tables.items():
        scores = score(rows, held)
        times = [score(rows, each).errors["time"] for each in others.values()]
        cells = [f"{scores.errors['time']:.1%}", f"{bias(rows, held, 'time'):+.0%}"]
        cells += [f"{each:.1%}" for each in (*times, plain_error(rows))]
        cells += [f"{c.hits}/{c.of}" if (c := getattr(scores, key)).of else "-" for key in COUNTS]
        memory = [
            f"{quantity.split()[0]} {size:.1%} ({bias(rows, held, quantity):+.0%})"
            for quantity, size in scores.errors.items()
            if quantity in MEMORY
        ]
        memory += [f"{scores.unpredicted} unpredicted"] * bool(scores.unpredicted)
        print(f"{name:22}" + "".join(f"{cell:>9}" for cell in cells) + "  " + ", ".join(memory))


def print_totals(tables, methods):
    scores = [
        {name: score(rows, each) for name, rows in tables.items()} for each in methods.values()
    ]

    def line(title, target, of_method):
        print(f"{title:34}{target:>9}" + "".join(f"{of_method(each):>10.1%}" for each in scores))

    def errors(own, quantity, names=tables):
        return [s.errors[quantity] for n, s in own.items() if n in names and quantity in s.errors]

    def share(own, key):
        counts = [getattr(each, key) for each in own.values()]
        return sum(c.hits for c in counts) / max(1, sum(c.of for c in counts))

    print(f"\n{'':34}{'target':>9}" + "".join(f"{title:>10}" for title in methods))
    line("time, median over tables", "10%", lambda own: median(errors(own, "time")))
    line(
        "  worst of high trust", "20%", lambda own: max(errors(own, "time", HIGH_TRUST), default=0)
    )
    for quantity, target in MEMORY.items():
        if errors(scores[0], quantity):
            line(f"{quantity}, median", target, lambda own, q=quantity: median(errors(own, q)))
    for key, target in COUNTS.items():
        line(key.replace("_", " "), target, lambda own, key=key: share(own, key))
    print(f"Time by {PLAIN_MFU:.0%} MFU: {median(map(plain_error, tables.values())):.1%}.")


def print_range(held):
    """By how much the stated range would have to be stretched."""
    stretches = []
    for run, estimate in held.items():
        if seconds := run.measured.get("time"):
            predicted = estimate.values["time"]
            end = estimate.range[seconds > predicted]
            stretches.append(log(seconds / predicted) / log(end / predicted))
    print(f"A range {quantiles(stretches, n=20)[16]:.2f} times as wide would hold 85% of the rows.")


def write_rows(held, path):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["where", "run", "status", "share", "quantity", "measured", "predicted"])
        for run, estimate in held.items():
            about = [Path(run.where).name, run.case.label, run.status, estimate.memory_share]
            pairs = [[q, value, estimate.values[q]] for q, value in run.measured.items()]
            writer.writerows([*about, *pair] for pair in pairs or [[]])


def write_shipped(kind, constants):
    section = section_of(constants, unfitted(kind.constants.priors))
    path = Path(autotune.jobs.training.__file__).with_name("fitted.yaml")
    print("Wrote", write_sections(path, {"training": section}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--write", action="store_true", help="save training/fitted.yaml")
    parser.add_argument("--rows", metavar="FILE.csv", help="save every held-out prediction")
    arguments = parser.parse_args()
    runs = published_runs(arguments.tables)
    kind, tables = runs[0].kind, grouped(runs, "table")
    fit, sites = held_out_constants(runs)
    held = {run: e for rows, each in sites for run, e in estimate_all(rows, each).items()}
    others = {
        "shipped": estimate_all(runs, kind.constants.shipped),
        "priors": estimate_all(runs, unfitted(kind.constants.priors)),
    }
    print_tables(tables, held, others)
    print_totals(tables, {"held out": held, **others})
    print_range(held)
    if arguments.rows:
        write_rows(held, arguments.rows)
    if arguments.write:
        write_shipped(kind, fit.constants())
    print(f"{time.process_time():.0f} s of CPU.")


if __name__ == "__main__":
    main()
