"""Tables of training runs."""

from collections.abc import Mapping

from autotune.calibration.kind import Case, Estimate, Kind, Quantity
from autotune.costs.constants import Constants
from autotune.frameworks.profile import kernels_of
from autotune.inputs.settings import declared
from autotune.inputs.values import choice, number
from autotune.settings.training import Job, Layout
from autotune.training.constants import CONSTANTS
from autotune.training.job import JOB_KEYS, resolve_job
from autotune.training.layout import layout_from
from autotune.training.predict import predict

MEMORY_KINDS = ("allocated", "reserved", "device")
_SHOWN = ("dp", "tp", "pp", "cp", "ep")


def _case(row: Mapping[str, str]) -> Case:
    job = resolve_job(row, detect=False)
    layout = layout_from(row, job)
    marks = {job.cluster.gpu.name}
    if "memory_kind" in row:
        marks.add(f"{row['memory_kind'].lower()} memory")
    return Case(
        subject=(job, layout),
        generation=job.cluster.gpu.generation,
        software=layout.framework,
        kernels=kernels_of(job, layout.framework),
        label=_label(job, layout),
        marks=frozenset(marks),
    )


def _label(job: Job, layout: Layout) -> str:
    degrees = [f"{key}{getattr(layout, key)}" for key in _SHOWN if getattr(layout, key) > 1]
    return " ".join(
        [f"{job.architecture.parameters / 1e9:.3g}B", *degrees, f"mb{layout.micro_batch}"]
    )


def _measured(row: Mapping[str, str]) -> dict[str, float]:
    measured = {}
    if "step_seconds" in row:
        measured["time"] = number("step_seconds", row["step_seconds"])
    if "peak_memory_gib" in row and "memory_kind" in row:
        kind = choice("memory_kind", row["memory_kind"], MEMORY_KINDS)
        measured[f"{kind} memory"] = number("peak_memory_gib", row["peak_memory_gib"])
    return measured


def _estimate(subject: tuple[Job, Layout], constants: Constants) -> Estimate:
    prediction = predict(*subject, constants)
    return Estimate(
        values={
            "time": prediction.step_seconds,
            "allocated memory": prediction.tensor_memory_gib,
            "reserved memory": prediction.peak_memory_gib,
            "device memory": prediction.peak_memory_gib,
        },
        memory_share=prediction.memory_share,
        range=prediction.step_seconds_range,
    )


KIND = Kind(
    constants=CONSTANTS,
    columns=(*JOB_KEYS, *declared(Layout), "step_seconds", "peak_memory_gib", "memory_kind"),
    quantities={
        "time": Quantity(unit="s", noise=0.05, site_noise=0.03),
        **{f"{k} memory": Quantity(unit="GiB", noise=0.05, affects="memory") for k in MEMORY_KINDS},
    },
    higher_is_better=False,
    case=_case,
    measured=_measured,
    estimate=_estimate,
)
