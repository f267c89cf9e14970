"""The figures of one training layout, from a row of a table or a config."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.inputs.files import AnyPath
from autotune.inputs.settings import declared, stated
from autotune.settings.training import Job, Layout
from autotune.training.answer import assumptions, layout_warnings
from autotune.training.constants import CONSTANTS
from autotune.training.job import JOB_KEYS, resolve_job
from autotune.training.layout import layout_from
from autotune.training.plan import Option
from autotune.training.predict import predict

KEYS = (*JOB_KEYS, *declared(Layout))


def estimate(
    values: Mapping[str, Any], profile: AnyPath | None = None, detect: bool = True
) -> dict[str, Any]:
    job = resolve_job(values, detect)
    return _estimate(job, layout_from(values, job), "framework" in values, profile)


def estimate_row(values: Mapping[str, Any], profile: AnyPath | None = None) -> dict[str, Any]:
    """A table may describe anyone's machines, and may hold layouts that cannot exist."""
    job, settings = resolve_job(values, detect=False), stated(Layout, values)
    try:
        layout = layout_from(settings, job)
    except InvalidInput as error:
        absent = dict.fromkeys(("step_seconds", "peak_memory_gib", "tensor_memory_gib"))
        return job.config | settings | absent | {"fits": False, "reason": str(error)}
    return _estimate(job, layout, "framework" in settings, profile)


def _estimate(job: Job, layout: Layout, named: bool, profile: AnyPath | None) -> dict[str, Any]:
    option = Option(job, layout, predict(job, layout, CONSTANTS.load(profile)), None, profile)
    return {
        **option.config(),
        "basis": "predicted",
        **option.figures(),
        "memory_limit_gib": job.cluster.gpu.memory_gib,
        "assumptions": assumptions(job) + [f"Framework {layout.framework}."] * (not named),
        "warnings": layout_warnings(job, layout),
    }
