"""`autotune.estimate`, and the same for every row of a table."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from autotune.errors import InvalidInput
from autotune.hardware.constants import Constants
from autotune.hardware.profile import profile_config
from autotune.inputs.columns import IGNORED_KEYS, LABELS, check_columns
from autotune.inputs.files import AnyPath
from autotune.inputs.tables import read_table
from autotune.inputs.values import given, reject_unknown
from autotune.serving import estimate as serving
from autotune.training.constants import load_constants
from autotune.training.frameworks import unmaintained
from autotune.training.job import JOB_KEYS, Job, job_config, resolve_job
from autotune.training.layout import LAYOUT_KEYS, layout_from, setting
from autotune.training.predict import figures, predict
from autotune.training.rules import violation

Estimate = dict[str, Any]

_TRAINING_KEYS = (*JOB_KEYS, *LAYOUT_KEYS)
_SERVING_ONLY_KEYS = ("input_tokens", "output_tokens", "engine")


def estimate(model: Any = None, *, profile: AnyPath | None = None, **row: Any) -> Estimate:
    """Predict the memory and speed of one layout, with a breakdown of each.

    A layout that is too big still gets its figures, with `fits` false. `dp` and `accumulation`
    are derived when they are left out.

    Args:
        model: A preset, a Hub name, or a config.json or its folder. Shape keys may stand in.
        profile: A file of constants from `autotune calibrate`.
        **row: The job and its layout: a config, or a row of a table of measured runs. One with
            `input_tokens` is a serving layout, and any other a training one.

    Raises:
        InvalidInput: A value is wrong, or the layout's arithmetic is impossible.
    """
    values = given({"model": model, **row})
    if _is_serving(values):
        reject_unknown(values, (*serving.ROW_KEYS, *IGNORED_KEYS))
        return serving.estimate_row(values, profile, detect=True) | profile_config(profile)
    reject_unknown(values, (*_TRAINING_KEYS, *IGNORED_KEYS))
    return _training(resolve_job(values), values, load_constants(profile)) | profile_config(profile)


def estimate_table(
    path: AnyPath, defaults: Mapping[str, Any], warn: Callable[[str], None]
) -> list[Estimate]:
    """One estimate a row, in order. `defaults` fill the cells that a row leaves empty.

    A training layout that cannot exist has no figures, only `fits` false and the `reason`.
    """
    defaults = given(defaults)
    constants = cache(load_constants)
    rows = read_table(path, dict.fromkeys((*_TRAINING_KEYS, *serving.ROW_KEYS, *IGNORED_KEYS)))
    kinds = {_is_serving(defaults | row) for row in rows}
    read = [key for kind in sorted(kinds) for key in (serving.ROW_KEYS if kind else _TRAINING_KEYS)]
    check_columns(path, rows, (*read, *_SERVING_ONLY_KEYS, "profile"), warn, IGNORED_KEYS)
    estimates = []
    for row in rows:
        values = defaults | row
        profile = values.pop("profile", None)
        with row.blamed():
            if _is_serving(values):
                found = serving.estimate_row(values, profile)
            else:
                found = _training_row(values, constants(profile))
        labels = {label: row[label] for label in LABELS if label in row}
        estimates.append(labels | found | profile_config(profile))
    return estimates


def _is_serving(values: Mapping[str, Any]) -> bool:
    return any(key in values for key in _SERVING_ONLY_KEYS)


def _training_row(values: Mapping[str, Any], constants: Constants) -> Estimate:
    job = resolve_job(values, detect=False)  # a table may describe anyone's machines
    settings = {key: setting(key, values[key]) for key in LAYOUT_KEYS if key in values}
    try:
        return _training(job, settings, constants)
    except InvalidInput as error:
        absent = dict.fromkeys(("step_seconds", "peak_memory_gib", "tensor_memory_gib"))
        return job_config(job) | settings | absent | {"fits": False, "reason": str(error)}


def _training(job: Job, values: Mapping[str, Any], constants: Constants) -> Estimate:
    layout = layout_from(values, job)
    refused, dormant = violation(job, layout), unmaintained(layout)
    warnings = [
        refused and f"A search would not propose it: {refused}.",
        dormant and f"It is unmaintained: {dormant.rstrip('.')}.",
    ]
    chosen_for_user = [] if "framework" in values else [f"Framework {layout.framework}."]
    return {
        **job_config(job),
        **layout.settings(),
        "basis": "predicted",
        **figures(job, layout, predict(job, layout, constants)),
        "memory_limit_gib": job.cluster.gpu.memory_gib,
        "assumptions": [*job.model.notes, *job.cluster.assumptions, *job.notes, *chosen_for_user],
        "warnings": [warning for warning in warnings if warning],
    }
