"""What `validate` and `calibrate` do with tables of timed kernels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import isclose
from pathlib import PurePath
from typing import Any

import numpy as np

from autotune.costs import profile as profiles
from autotune.costs.constants import Constants
from autotune.costs.families import nearest_value, network_scopes, scopes_of
from autotune.costs.profile import KERNELS
from autotune.errors import InvalidInput
from autotune.jobs.calibration.kernels import Collective, Timing, read_timings
from autotune.jobs.calibration.kernels_bursts import predictions
from autotune.jobs.calibration.kernels_fit import TABLES, fit_kernels
from autotune.reports.description import Note, Row, Section, Table
from autotune.specs.inputs.files import AnyPath

Result = dict[str, Any]

_TITLES = {
    "elementwise": "element-wise",
    "transfers": "host transfers",
    "decode": "decode attention",
    "latent": "latent decode",
}
_LARGE_MESSAGE_BYTES = 2**20


def validate_kernels(
    paths: Sequence[AnyPath],
    *,
    profile: AnyPath | None = None,
    worst: int = 5,
) -> Result:
    timings, unpriced = _read(paths)
    predicted = predictions(timings, KERNELS.load(profile))
    errors = predicted / [each.seconds for each in timings] - 1
    return {
        "scores": [
            {"operation": operation, "gpu": gpu, "rows": len(rows)}
            | {"error": float(np.median(abs(errors[rows]))), "bias": float(np.median(errors[rows]))}
            for (operation, gpu), rows in _grouped(timings).items()
        ],
        "worst": [
            {
                "where": timings[row].where,
                "gpu": timings[row].gpu.name,
                "measured_microseconds": timings[row].seconds * 1e6,
                "predicted_microseconds": float(predicted[row]) * 1e6,
                "error": float(errors[row]),
            }
            for row in np.argsort(-abs(np.log1p(errors)))[:worst]
        ],
        "unpredicted": unpriced,
    }


def calibrate_kernels(
    paths: Sequence[AnyPath], *, profile: AnyPath | None = None
) -> tuple[profiles.Section, list[Result], list[Result]]:
    """Returns the profile's section, the errors before and after, and the constants that moved."""
    timings = _read(paths)[0]
    start = KERNELS.load(profile)
    fitted = fit_kernels(timings, start, one_site=True)
    measured = [each.seconds for each in timings]
    before, after = (abs(predictions(timings, each) / measured - 1) for each in (start, fitted))
    errors = [
        {"table": gpu, "quantity": operation}
        | {"before": float(np.median(before[rows])), "after": float(np.median(after[rows]))}
        for (operation, gpu), rows in _grouped(timings).items()
    ]
    return section_of(fitted, KERNELS.shipped), errors, changes_of(timings, start, fitted)


def section_of(fitted: Constants, base: Constants) -> profiles.Section:
    values = {
        name: changed
        for name, scopes in fitted.values.items()
        if (changed := {s: v for s, v in scopes.items() if v != base.values[name].get(s)})
    }
    return values, fitted.fitted_on - base.fitted_on


def changes_of(timings: Sequence[Timing], before: Constants, after: Constants) -> list[Result]:
    """Lists the values that changed for the GPUs measured."""
    changes = []
    networks = {
        each.gpu.name: each.work.cluster.network
        for each in timings
        if isinstance(each.work, Collective) and each.work.cluster.nodes > 1
    }
    for name, gpu in {each.gpu.name: each.gpu for each in timings}.items():
        for constant, prior in KERNELS.priors.items():
            on_network = prior.by == "network"
            scopes = network_scopes(gpu, networks.get(name)) if on_network else scopes_of(gpu)
            old, new = (nearest_value(each, constant, scopes) for each in (before, after))
            if not isclose(old, new, rel_tol=0.005):
                changes.append({"constant": constant, "scope": name, "before": old, "after": new})
    return changes


def describe_kernels(result: Mapping[str, Any]) -> list[Section]:
    rows = [
        Row([e["operation"], e["gpu"], str(e["rows"]), f"{e['error']:.1%}", f"{e['bias']:+.1%}"])
        for e in result["scores"]
    ]
    legend = "A positive bias means that the predictions are too slow."
    table = Table(["operation", "GPU", "rows", "error", "bias"], rows, left=(0, 1), legend=legend)
    sections = [Section([table], "Kernels: median errors")]
    if unpriced := result["unpredicted"]:
        first = f"{PurePath(unpriced[0]['where']).name}: {unpriced[0]['why']}."
        lines = [f"{len(unpriced)} row(s) have no prediction, and are not scored.", first]
        sections.append(Section([Note("Warning", lines, "warning")]))
    if worst := [_worst(each) for each in result["worst"]]:
        table = Table(["row", "GPU", "measured us", "predicted", "error"], worst, left=(0, 1))
        sections.append(Section([table], "Worst kernels"))
    return sections


def _worst(row: Result) -> Row:
    times = (f"{row[f'{which}_microseconds']:,.1f}" for which in ("measured", "predicted"))
    return Row([PurePath(row["where"]).name, row["gpu"], *times, f"{row['error']:+.0%}"])


def _read(paths: Sequence[AnyPath]) -> tuple[list[Timing], list[dict[str, str]]]:
    timings, unpriced = read_timings(paths)
    if not timings:
        raise InvalidInput(f"{unpriced[0]['where']}: {unpriced[0]['why']}.")
    return timings, unpriced


def _grouped(timings: Sequence[Timing]) -> dict[tuple[str, str], list[int]]:
    """Returns the rows of each operation and GPU."""
    groups = defaultdict(list)
    for row, each in enumerate(timings):
        title = _TITLES.get(each.table, each.table)
        if isinstance(each.work, Collective) and each.table == "collectives":
            title += " from 1 MiB" if each.work.bytes >= _LARGE_MESSAGE_BYTES else " under 1 MiB"
        groups[TABLES.index(each.table), title, each.gpu.name].append(row)
    return {key[1:]: groups[key] for key in sorted(groups)}
