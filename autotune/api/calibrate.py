"""Fit the constants and save a profile. Private: `autotune calibrate` is the interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from math import isclose, isfinite
from typing import Any

from autotune.calibration.fit import fit
from autotune.calibration.kernels import is_kernel_table
from autotune.calibration.kernels_scores import calibrate_kernels
from autotune.calibration.runs import by_kind, grouped, read_runs, table_sites, table_weights
from autotune.calibration.scores import estimate_all, score
from autotune.calibration.studies import is_study, read_study_runs
from autotune.costs.constants import DEFAULT, Constants, Values, unfitted
from autotune.costs.profile import KERNELS, Section, check_writable, write_sections
from autotune.errors import InvalidInput
from autotune.fitting.site import Learned, learn_site
from autotune.inputs.files import AnyPath, check_output


def calibrate_to_runs(
    paths: Sequence[AnyPath],
    out: AnyPath,
    warn: Callable[[str], None],
    *,
    profile: AnyPath | None = None,
    from_priors: bool = False,
    weights: Sequence[str] = (),
    sites: Sequence[str] = (),
    storage: AnyPath | None = None,
) -> dict[str, Any]:
    if from_priors and profile:
        raise InvalidInput("--from-priors and --profile each name a starting point. Give one.")
    if sites and not from_priors:
        raise InvalidInput("--site is for --from-priors. Without it, all the runs are one site's.")
    studies = [path for path in dict.fromkeys(paths) if is_study(path)]
    timed = [path for path in paths if path not in studies and is_kernel_table(path)]
    runs = read_runs([path for path in paths if path not in (*studies, *timed)], warn)
    runs += [run for study in studies for run in read_study_runs(study, storage, warn)]
    weight_of, site_of = table_weights(weights, runs), table_sites(sites, runs)
    if unpredicted := next((run for run in runs if run.refusal and run.status == "ok"), None):
        raise InvalidInput(f"{unpredicted.where}: {unpredicted.refusal}")
    check_output(out, paths)
    check_writable(out)
    sections: dict[str, Section] = {}
    tables: list[dict[str, Any]] = []
    changes: list[dict[str, Any]] = []
    inferred: list[dict[str, Any]] = []
    kernels = KERNELS.load(profile)
    if timed:
        section, tables, changes = calibrate_kernels(
            timed, profile=profile, from_priors=from_priors
        )
        sections[KERNELS.section] = section
        kernels = (unfitted(KERNELS.priors) if from_priors else kernels).updated(*section)
    elif kernels.values != KERNELS.shipped.values:  # the runs are fitted on top of these
        sections[KERNELS.section] = (_differing(kernels, KERNELS.shipped), kernels.fitted_on)
    for kind, own in by_kind(runs):
        base = unfitted(kind.constants.priors) if from_priors else kind.constants.shipped
        start = kind.constants.load(profile) if profile else base
        start = replace(start, kernels=kernels) if timed else start
        if from_priors:
            learned = Learned(fit(kind, own, start, weight_of, site_of))
        else:
            learned = learn_site(
                kind, [r for r in own if weight_of.get(r.table) != 0], start, weight_of
            )
        fitted = learned.constants
        inferred += map(asdict, learned.inferred)
        sections[kind.constants.section] = (
            _differing(fitted, base),
            fitted.fitted_on - base.fitted_on,
            fitted.software,
        )
        cases = [run.case for run in own if run.case]
        scopes = {s for case in cases for s in (case.generation, case.software, case.kernels)}
        changes += _changes(start, fitted, scopes)
        for name, rows in grouped(own, "table").items():
            before, after = (score(rows, estimate_all(rows, c)).errors for c in (start, fitted))
            tables += [
                {"table": name, "quantity": q, "before": before[q], "after": after[q]}
                for q in before
                if isfinite(before[q])
            ]
    return {
        "profile": str(write_sections(out, sections)),
        "errors": tables,
        "inferred": inferred,
        "changes": changes,
    }


def calibrate_to_machine(
    out: AnyPath, hardware: Mapping[str, Any], *, profile: AnyPath | None = None
) -> dict[str, Any]:
    from autotune.calibration import machine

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


def _differing(constants: Constants, base: Constants) -> Values:
    return {
        name: changed
        for name, scopes in constants.values.items()
        if (changed := {s: v for s, v in scopes.items() if v != base.values[name].get(s)})
    }


def _changes(before: Constants, after: Constants, scopes: set[str]) -> list[dict[str, Any]]:
    """Of the values that these generations and frameworks use."""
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
