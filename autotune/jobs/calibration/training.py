"""Tables of training runs."""

from collections.abc import Mapping

from autotune.costs.fitting.predictor import Case
from autotune.jobs.calibration.kind import Kind
from autotune.jobs.training.job import JOB_KEYS, resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.jobs.training.learning import MEMORY_KINDS, PREDICTOR, case_of
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import choice, number
from autotune.specs.settings.training import Layout


def _case(row: Mapping[str, str]) -> Case:
    job = resolve_job(row, detect=False)
    return case_of(job, layout_from(row, job))


def _measured(row: Mapping[str, str]) -> dict[str, float]:
    measured = {}
    if "step_seconds" in row:
        measured["time"] = number("step_seconds", row["step_seconds"])
    if "peak_memory_gib" in row and "memory_kind" in row:
        kind = choice("memory_kind", row["memory_kind"], MEMORY_KINDS)
        measured[f"{kind} memory"] = number("peak_memory_gib", row["peak_memory_gib"])
    return measured


KIND = Kind(
    **vars(PREDICTOR),
    columns=(*JOB_KEYS, *declared(Layout), "step_seconds", "peak_memory_gib", "memory_kind"),
    higher_is_better=False,
    case=_case,
    measured=_measured,
)
