"""Score llama.cpp's published runs by a fit that has not seen their source, beside two baselines.

The roofline reads each side's weights at its rated bandwidth. The shares baseline does the same at
one fitted share for the GPU and one for the RAM, with the same source left out. `--write` saves the
fit to all the runs as the shipped one.

    python benchmarks/local_serving.py [TABLE ...] [--write]

The runs were published by jeano76, GoodOlClint, msb-msb, Akciali (AlexsJones/llmfit), carteakey,
ai-maestro.online, ikawrakow, Xiongjie Dai, and llama.cpp's authors (discussion 4167, second-hand,
pull request 11397, and benches/). Most of the false OOMs are rows that lack the cache's type.
"""

import argparse
from pathlib import Path
from statistics import median, quantiles

import numpy as np
from scipy.optimize import least_squares
from shared_fit import SharedFit

import autotune.jobs.serving
from autotune.costs.profile import write_sections
from autotune.frameworks.llamacpp.placement import placement, shares_ram, total
from autotune.jobs.calibration.runs import estimate_all, read_runs
from autotune.jobs.calibration.serving import KIND

OWN_CONSTANTS = "gguf_"
OLD_TABLE = (
    "llama-cpp"  # of 2024, with everything on the GPUs. It counts less, and is scored apart.
)
SITES = {OLD_TABLE: "XiongjieDai"}


def site_of(table):
    """A source's name begins with its author or its host."""
    return SITES.get(table) or table.removeprefix("https://").split("/")[0]


def rated_seconds(run):
    """Returns the time to read a token's weights on a card, on an Apple GPU, and in RAM."""
    job, layout = run.case.subject
    place, chosen = placement(job, layout.sharding), job.shape.experts_per_token / job.shape.experts
    gpu, ram = (e.bytes + chosen * e.expert_bytes for e in map(total, (place.on_gpu, place.in_ram)))
    gpu /= job.cluster.gpu.memory_gb_per_second
    apple = shares_ram(job)
    return np.array([0 if apple else gpu, gpu if apple else 0, ram / job.ram_gb_per_second]) / 1e9


def fitted_shares(runs):
    seconds = np.array([rated_seconds(run) for run in runs])
    measured = np.array([run.measured[KIND.main] for run in runs])

    def errors(logs):
        return np.log(measured * (seconds @ np.exp(logs)))

    return np.exp(least_squares(errors, np.zeros(3), loss="soft_l1", f_scale=0.1).x)


def print_scores(runs, held, fitted):
    timed = [run for run in runs if KIND.main in run.measured]
    sites = {site_of(run.table): [] for run in timed}
    for run in timed:
        sites[site_of(run.table)].append(run)
    shares = {
        name: fitted_shares([r for r in timed if r not in own]) for name, own in sites.items()
    }
    predictors = {
        "held out": lambda run: held[run].values[KIND.main],
        "fitted": lambda run: fitted[run].values[KIND.main],
        "shares": lambda run: 1 / (rated_seconds(run) @ shares[site_of(run.table)]),
        "roofline": lambda run: 1 / rated_seconds(run).sum(),
    }

    def errors(rows, name):
        return [abs(predictors[name](run) / run.measured[KIND.main] - 1) for run in rows]

    def line(title, rows, summary):
        print(f"{title:28}{rows:6}" + "".join(f"{summary(name):10.1%}" for name in predictors))

    print(f"{'':28}{'rows':>6}" + "".join(f"{name:>10}" for name in predictors))
    apple = [run for run in timed if shares_ram(run.case.subject[0])]
    groups = {"Cards and CPUs": [r for r in timed if r not in apple], "Apple": apple, "All": timed}
    for title, rows in (sites | groups).items():
        line(title, len(rows), lambda name, rows=rows: median(errors(rows, name)))
    line("All, 90th percentile", len(timed), lambda n: quantiles(errors(timed, n), n=10)[-1])
    line("Over sources", len(sites), lambda n: median(median(errors(r, n)) for r in sites.values()))
    for quantity in ("prompt", "GPU memory"):
        rows = [run for run in runs if quantity in run.measured]
        error = median(abs(held[r].values[quantity] / r.measured[quantity] - 1) for r in rows)
        print(f"{quantity}, held out: {error:.1%} on {len(rows)} rows")
    inside = [held[r].range[0] <= r.measured[KIND.main] <= held[r].range[1] for r in timed]
    print(f"In range, held out: {sum(inside)} of {len(inside)}")
    for status, wrong in (("ok", False), ("oom", True)):
        fits = [held[run].memory_share <= 1 for run in runs if run.status == status]
        print(f"Of {len(fits)} {status} rows, {fits.count(wrong)} get the wrong verdict on memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    published = Path(__file__).resolve().parents[2] / "shared/measured-runs/recent"
    usual = [published / "local/llama-cpp-offload.csv", published / f"inference/{OLD_TABLE}.csv"]
    read = read_runs(arguments.tables or usual)
    runs = [run for run in read if run.case]
    fit = SharedFit(runs, {OLD_TABLE: 0.3}, {run.table: site_of(run.table) for run in runs})
    held = {r: e for own, each in fit.held_out(runs) for r, e in estimate_all(own, each).items()}
    constants, shipped = fit.constants(), KIND.constants.shipped
    print_scores([r for r in runs if r.table != OLD_TABLE], held, estimate_all(runs, constants))
    print(f"{len(read) - len(runs)} row(s) have no prediction")
    if arguments.write:
        own = {k: v for k, v in constants.values.items() if k.startswith(OWN_CONSTANTS)}
        priors = KIND.constants.priors
        moved = {k: v for k, v in (shipped.values | own).items() if v != priors[k].values}
        path = Path(autotune.jobs.serving.__file__).with_name("fitted.yaml")
        path.unlink()
        write_sections(path, {"serving": (moved, shipped.fitted_on | constants.fitted_on)})
