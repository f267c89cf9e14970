"""Score the models against measured runs. Private: `autotune validate` is the interface."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from math import isfinite, log
from typing import Any

from autotune.jobs.calibration.kernels import is_kernel_table
from autotune.jobs.calibration.kernels_fit import validate_kernels
from autotune.jobs.calibration.runs import (
    Run,
    by_kind,
    grouped,
    read_runs,
)
from autotune.jobs.calibration.scores import Estimates, error, estimate_all, score
from autotune.specs.inputs.files import AnyPath, check_output
from autotune.specs.inputs.values import integer


def validate(
    paths: Sequence[AnyPath],
    warn: Callable[[str], None],
    *,
    profile: AnyPath | None = None,
    worst: Any = 5,
    plot: AnyPath | None = None,
) -> dict[str, Any]:
    worst = integer("worst", worst, low=0)
    if plot:
        check_output(plot, [*paths, profile])
    timed = [path for path in paths if is_kernel_table(path)]
    runs = read_runs([path for path in paths if path not in timed], warn)
    kernels = timed and validate_kernels(timed, profile=profile, worst=worst)
    plot = plot if runs else None  # it shows whole runs
    estimates: dict[Run, Any] = {}
    tables = []
    for kind, own in by_kind(runs):
        estimates |= estimate_all(own, kind.constants.load(profile))
        for name, rows in grouped(own, "table").items():
            scores = asdict(score(rows, estimates))
            scores["errors"] = {q: e if isfinite(e) else None for q, e in scores["errors"].items()}
            about = {"table": name, "kind": kind.constants.section, "main": kind.main}
            tables.append(about | scores)
    points = _points(runs, estimates)
    if plot:
        from autotune.reports.accuracy import write_plot

        plot = str(write_plot(points, plot))
    main = [point for point in points if point["main"]]
    main.sort(key=lambda point: -abs(log(point["predicted"] / point["measured"])))
    return {
        "constants": str(profile or "shipped"),
        "tables": tables,
        "worst": main[:worst],
        "unpredicted": [{"where": run.where, "why": run.refusal} for run in runs if run.refusal],
        "plot": plot,
    } | ({"kernels": kernels} if kernels else {})


def _points(runs: Sequence[Run], estimates: Estimates) -> list[dict[str, Any]]:
    return [
        {
            "table": run.table,
            "where": run.where,
            "label": run.case.label,
            "quantity": quantity,
            "unit": run.kind.quantities[quantity].unit,
            "main": quantity == run.kind.main,
            "measured": measured,
            "predicted": estimates[run].values[quantity],
            "error": error(run, estimates, quantity),
        }
        for run in runs
        if run.case
        for quantity, measured in run.measured.items()
        if 0 < estimates[run].values.get(quantity, 0) < float("inf")
    ]
