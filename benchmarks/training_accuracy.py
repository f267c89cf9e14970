"""Score each table of training runs by a fit that has seen no run of its site.

Beside it stand the unfitted priors and a plain rule, 40% MFU. A fit takes half a minute a site.

    python benchmarks/training_accuracy.py ../shared/measured-runs/training/*.csv
"""

import sys
from statistics import median

from autotune.calibration.fit import fit
from autotune.calibration.runs import Run, grouped, read_runs
from autotune.calibration.scores import estimate_all, score
from autotune.costs.constants import unfitted
from autotune.inputs.files import package_data
from autotune.training.predict import throughput

# Those of the shipped fit.
WEIGHTS = {
    "nanotron": 0.25,
    "colossalai-gemini": 0.25,
    "bigscience-v100": 0.5,
    "colossalai-issue-124": 0,
}
PLAIN_MFU = 0.4
COUNTS = ("missed_oom", "false_oom", "failed_fit", "good_picks", "in_range")


def site_of(table: str) -> str:
    return table.partition("-")[0]


def plain_error(rows: list[Run]) -> float:
    return median(
        abs(throughput(run.case.subject[0], run.measured["time"])["mfu"] / PLAIN_MFU - 1)
        for run in rows
        if run.case and "time" in run.measured
    )


def main(paths: list[str]) -> None:
    # torchtitan's published runs are older than its chunked loss.
    package_data("frameworks", "model_code.yaml")["torchtitan"]["loss_chunks"] = 1
    runs = read_runs(paths)
    kind, tables = runs[0].kind, grouped(runs, "table")
    priors = unfitted(kind.constants.priors)
    for site in dict.fromkeys(map(site_of, tables)):
        fitted = fit(kind, [run for run in runs if site_of(run.table) != site], priors, WEIGHTS)
        for name, rows in tables.items():
            if site_of(name) == site:
                held, bare = (score(rows, estimate_all(rows, each)) for each in (fitted, priors))
                shares = {key: getattr(held, key) for key in COUNTS}
                parts = [
                    *(f"{quantity} {error:.1%}" for quantity, error in held.errors.items()),
                    *(f"{key} {s.hits}/{s.of}" for key, s in shares.items() if s.of),
                    f"time by the priors {bare.errors['time']:.1%}",
                    f"by {PLAIN_MFU:.0%} MFU {plain_error(rows):.1%}",
                ]
                print(f"{name}: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
