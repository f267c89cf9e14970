"""Fit the constants and save a profile. Private: `autotune calibrate` is the interface."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, count
from math import isclose, isfinite
from typing import Any

from autotune.costs.constants import DEFAULT, Constants
from autotune.costs.fitting.site import learn_site
from autotune.costs.profile import KERNELS, Section, check_writable, write_sections
from autotune.errors import InvalidInput
from autotune.jobs.calibration.kernels import is_kernel_table
from autotune.jobs.calibration.kernels_fit import calibrate_kernels, section_of
from autotune.jobs.calibration.runs import (
    Run,
    by_kind,
    grouped,
    read_runs,
    table_weights,
)
from autotune.jobs.calibration.scores import estimate_all, score
from autotune.jobs.calibration.studies import is_study, read_study_runs
from autotune.specs.inputs.files import AnyPath, allow_update, check_output, is_same_file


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
