"""The figures of one training layout, from a row of a table or a config."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.training.answer import assumptions, layout_warnings
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.job import JOB_KEYS, resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.jobs.training.learning import with_learned
from autotune.jobs.training.plan import Option
from autotune.jobs.training.predict import predict
from autotune.jobs.training.rules import refusal
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.settings.training import Job, Layout, Tracing

KEYS = (*JOB_KEYS, *declared(Layout, Tracing))
_TRACEABLE = ("torch", "deepspeed")


def estimate(
    values: Mapping[str, Any], profile: AnyPath | None = None, detect: bool = True
) -> dict[str, Any]:
    job = resolve_job(values, detect)
    return _estimate(job, _layout(values, job), "framework" in values, profile, _traces(values))


def estimate_row(values: Mapping[str, Any], profile: AnyPath | None = None) -> dict[str, Any]:
    """A table may describe anyone's machines, and may hold layouts that cannot exist."""
    job, settings = resolve_job(values, detect=False), stated(Layout, values)
    try:
        layout = _layout(values, job)
    except InvalidInput as error:
        absent = dict.fromkeys(("step_seconds", "peak_memory_gib", "tensor_memory_gib"))
        return job.config | settings | absent | {"fits": False, "reason": str(error)}
    return _estimate(job, layout, "framework" in settings, profile, _traces(values))


def _layout(values: Mapping[str, Any], job: Job) -> Layout:
    """A trace that names no framework gets one whose code can be traced, if any runs the layout."""
    if _traces(values) and "framework" not in values:
        choices = (layout_from({**values, "framework": name}, job) for name in _TRACEABLE)
        if layout := next((each for each in choices if not refusal(job, each)), None):
            return layout
    return layout_from(values, job)


def _traces(values: Mapping[str, Any]) -> bool:
    return stated(Tracing, values).get("trace", False)


def _estimate(
    job: Job, layout: Layout, named: bool, profile: AnyPath | None, trace: bool
) -> dict[str, Any]:
    constants, warnings = CONSTANTS.load(profile), layout_warnings(job, layout)
    layout = with_learned(job, layout, constants)
    option = Option(job, layout, predict(job, layout, constants), None, profile)
    if trace:
        from autotune.jobs.training.traced import traced_option

        option, untraced = traced_option(option, constants)
        if untraced:
            warnings.append(f"Not traced, so these are the formulas' figures: {untraced}.")
    return {
        **option.config(),
        "basis": "predicted",
        "traced": False,
        **option.figures(),
        "memory_limit_gib": job.cluster.gpu.memory_gib,
        "assumptions": assumptions(job) + ([] if named else [f"Framework {layout.framework}."]),
        "warnings": warnings,
    }
