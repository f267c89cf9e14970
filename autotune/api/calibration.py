"""Score the predictions against measured runs, or fit them: `autotune validate` and `calibrate`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, count
from math import isclose, isfinite, log
from typing import Any

from autotune.costs.constants import DEFAULT, Constants
from autotune.costs.fitting.site import learn_site
from autotune.costs.profile import KERNELS, Section, check_writable, write_sections
from autotune.errors import InvalidInput
from autotune.jobs.calibration.kernels import is_kernel_table
from autotune.jobs.calibration.kernels_fit import calibrate_kernels, section_of, validate_kernels
from autotune.jobs.calibration.runs import (
    Estimates,
    Run,
    by_kind,
    error,
    estimate_all,
    grouped,
    read_runs,
    score,
    table_weights,
)
from autotune.jobs.calibration.studies import is_study, read_study_runs
from autotune.specs.inputs.files import AnyPath, allow_update, check_output, is_same_file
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


def profile_to_write(out: str | None, profile: str | None) -> str:
    """Returns `out`, or else a name that no file has, since configs name a profile by its path."""
    if out is None:
        if is_same_file(profile, "profile.yaml"):
            raise InvalidInput("Give --out: profile.yaml to update it in place, or another name.")
        names = chain(["profile.yaml"], (f"profile-{number}.yaml" for number in count(2)))
        return next(name for name in names if not os.path.lexists(name))
    if is_same_file(profile, out):
        allow_update(out)
    return out


def calibrate_to_runs(
    paths: Sequence[AnyPath],
    out: AnyPath,
    warn: Callable[[str], None],
    *,
    profile: AnyPath | None = None,
    weights: Sequence[str] = (),
    storage: AnyPath | None = None,
) -> dict[str, Any]:
    runs, timed = _read(paths, storage, warn)
    weight_of = table_weights(weights, runs)
    if unpredicted := next((run for run in runs if run.refusal and run.status == "ok"), None):
        raise InvalidInput(f"{unpredicted.where}: {unpredicted.refusal}")
    check_output(out, [*paths, storage])
    check_writable(out)
    sections: dict[str, Section] = {}
    tables: list[dict[str, Any]] = []
    changes: list[dict[str, Any]] = []
    inferred: list[dict[str, Any]] = []
    kernels = KERNELS.load(profile)
    if timed:
        section, tables, changes = calibrate_kernels(timed, profile=profile)
        sections[KERNELS.section] = section
        kernels = kernels.updated(*section)
    elif kernels.values != KERNELS.shipped.values:  # the runs are fitted on top of these
        sections[KERNELS.section] = section_of(kernels, KERNELS.shipped)
    for kind, own in by_kind(runs):
        start = kind.constants.load(profile)
        start = replace(start, kernels=kernels) if timed else start
        learned = learn_site(kind, own, start, weight_of)
        fitted = learned.constants
        inferred += map(asdict, learned.inferred)
        sections[kind.constants.section] = (
            *section_of(fitted, kind.constants.shipped),
            fitted.software,
        )
        _warn_of_unexplained(own, fitted, warn)
        changes += _changes(start, fitted, own)
        tables += _errors(start, fitted, own)
    return {
        "profile": str(write_sections(out, sections)),
        "errors": tables,
        "inferred": inferred,
        "changes": changes,
    }


def calibrate_to_machine(
    out: AnyPath, hardware: Mapping[str, Any], *, profile: AnyPath | None = None
) -> dict[str, Any]:
    from autotune.jobs.calibration import machine

    cluster = machine.this_cluster(hardware)
    KERNELS.load(profile)  # a bad profile is refused before the machine is measured
    check_writable(out)
    readings = machine.measure(cluster)
    sections, changes = machine.calibrated(readings, cluster, profile)
    return {
        "profile": str(write_sections(out, sections)),
        "gpu": cluster.gpu.name,
        "ranks": cluster.gpus,
        "readings": readings,
        "changes": changes,
    }


def _read(
    paths: Sequence[AnyPath], storage: AnyPath | None, warn: Callable[[str], None]
) -> tuple[list[Run], list[AnyPath]]:
    """Returns the runs of the tables and the studies, and the tables that hold kernels."""
    studies = [path for path in dict.fromkeys(paths) if is_study(path)]
    timed = [path for path in paths if path not in studies and is_kernel_table(path)]
    runs = read_runs([path for path in paths if path not in (*studies, *timed)], warn)
    return runs + [run for each in studies for run in read_study_runs(each, storage, warn)], timed


def _warn_of_unexplained(
    runs: Sequence[Run], fitted: Constants, warn: Callable[[str], None]
) -> None:
    lost = estimate_all([run for run in runs if run.status == "oom"], fitted)
    if where := [run.where for run, estimate in lost.items() if estimate.memory_share <= 1]:
        warn(
            f"{len(where)} run(s) that ran out of memory are still predicted to fit, such as "
            f"{where[0]}. Their cause is not in the formulas, and raising all memory that far "
            "would rule out layouts that run. Give such a row its peak_memory_gib and its software."
        )


def _errors(before: Constants, after: Constants, runs: Sequence[Run]) -> Iterator[dict[str, Any]]:
    for name, rows in grouped(runs, "table").items():
        old, new = (score(rows, estimate_all(rows, each)).errors for each in (before, after))
        for quantity in filter(lambda each: isfinite(old[each]), old):
            yield {
                "table": name,
                "quantity": quantity,
                "before": old[quantity],
                "after": new[quantity],
            }


def _changes(before: Constants, after: Constants, runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Of the values that these runs' generations and frameworks use."""
    cases = [run.case for run in runs if run.case]
    scopes = {scope for case in cases for scope in (case.generation, case.software, case.kernels)}
    return [
        {
            "constant": name,
            "scope": scope,
            "before": before.get(name, scope),
            "after": values[scope],
        }
        for name, values in after.values.items()
        for scope in sorted(scopes & values.keys()) or [DEFAULT]
        if not isclose(values[scope], before.get(name, scope), rel_tol=0.005)
    ]
