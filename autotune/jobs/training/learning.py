"""Learn from measured training runs: what they say of a site and of its software."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

from autotune.costs.constants import Constants
from autotune.costs.fitting.predictor import Case, Estimate, Measurement, Predictor, Quantity
from autotune.frameworks.profile import kernels_of
from autotune.frameworks.rules import software_refusal
from autotune.frameworks.software import software_of
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.predict import predict
from autotune.jobs.training.rules import refusal
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import reject_unknown
from autotune.specs.settings.training import Job, Layout, Software
from autotune.trials.outcome import Outcome, Status

if TYPE_CHECKING:
    from autotune.costs.fitting.site import Learned

Subject = tuple[Job, Layout]

MEMORY_KINDS = ("allocated", "reserved", "device")
# The settings that a few runs' memory reveals, with the chance that a site which does not name one
# has something other than our export's. These are estimates.
_CHANCE_OF_ANOTHER = {"fused_loss": 0.35, "grad_precision": 0.3}
_FIGURES = {
    "step_seconds": "time",
    "tensor_memory_gib": "allocated memory",
    "peak_memory_gib": "reserved memory",
}
_SHOWN = ("dp", "tp", "pp", "cp", "ep")


def alternatives(subject: Subject) -> dict[str, dict[Any, float]]:
    """Returns the other values that each unnamed setting may have, and their odds against ours."""
    job, layout = subject
    launched, found = software_of(job, layout), {}
    for key, chance in _CHANCE_OF_ANOTHER.items():
        values = declared(Software)[key].choices
        others = [
            value
            for value in values
            if value != getattr(launched, key) and _with(job, layout, key, value)
        ]
        if others:
            found[key] = dict.fromkeys(others, chance / (1 - chance) / len(others))
    return found


def assume(subject: Subject, settings: Mapping[str, Any]) -> Subject:
    """Fills in those of the settings that the layout leaves unnamed, and could have."""
    job, layout = subject
    reject_unknown(settings, declared(Software), "software setting of the profile,")
    for key, value in stated(Software, settings).items():
        layout = _with(job, layout, key, value) or layout
    return job, layout


def with_learned(job: Job, layout: Layout, constants: Constants) -> Layout:
    """Returns the layout with the software that a profile inferred for its framework."""
    inferred = constants.software.get(layout.framework)
    return assume((job, layout), inferred)[1] if inferred else layout


def case_of(job: Job, layout: Layout) -> Case:
    degrees = [f"{key}{getattr(layout, key)}" for key in _SHOWN if getattr(layout, key) > 1]
    size = f"{job.architecture.parameters / 1e9:.3g}B"
    return Case(
        subject=(job, layout),
        generation=job.cluster.gpu.generation,
        software=layout.framework,
        kernels=kernels_of(job, layout.framework, layout.implementation),
        label=" ".join([size, *degrees, f"mb{layout.micro_batch}"]),
    )


def measurement_of(case: Case, outcome: Outcome) -> Measurement:
    """Returns what a trial or a log tells, from its figures."""
    figures = outcome.figures
    found = {name: figures[key] for key, name in _FIGURES.items() if figures.get(key)}
    if figures.get("projected"):  # whose predicted parts would only confirm themselves
        found.pop("time", None)
        if "allocated memory" in found:
            found.pop("reserved memory", None)
        if seconds := figures.get("measured_seconds"):
            found["compute time"] = seconds
    if outcome.status is not Status.OOM:
        return Measurement(case=case, status="ok", measured=found)
    found.pop("time", None)
    if asked := sum(figures.get(key) or 0 for key in ("allocated_gib", "requested_gib")):
        found["allocated memory"] = asked
    return Measurement(case=case, status="oom", at_least=found)


def learn(runs: Iterable[tuple[Job, Layout, Outcome]], constants: Constants) -> "Learned":
    """Returns what these runs point to. They are of the job itself, so every OOM is believed."""
    from autotune.costs.fitting.site import learn_site  # SciPy, which a plain search need not load

    ended = [measurement_of(case_of(job, layout), outcome) for job, layout, outcome in runs]
    return learn_site(PREDICTOR, ended, constants, max_oom_miss=inf)


def _with(job: Job, layout: Layout, key: str, value: Any) -> Layout | None:
    """Returns None where the layout names the setting, has no use for it, or could not run so.

    A measured layout may break a rule of the search already, which is not held against the value.
    """
    if getattr(layout, key) is not None or getattr(software_of(job, layout), key) is None:
        return None
    changed = replace(layout, **{key: value})
    for rule in (software_refusal, refusal):
        if (reason := rule(job, changed)) and reason != rule(job, layout):
            return None
    return changed


def _estimate(subject: Subject, constants: Constants) -> Estimate:
    prediction = predict(*subject, constants)
    return Estimate(
        values={
            "time": prediction.step_seconds,
            "compute time": sum(s for part, s in prediction.time.items() if not _is_wait(part)),
            "allocated memory": prediction.tensor_memory_gib,
            "reserved memory": prediction.peak_memory_gib,
            "device memory": prediction.peak_memory_gib,
        },
        memory_share=prediction.memory_share,
        range=prediction.step_seconds_range,
        memory_range=prediction.peak_memory_gib_range,
    )


def _is_wait(part: str) -> bool:
    """Whether a rank spends this part of a step on other ranks, which a single rank does not."""
    return part.endswith("communication") or part in ("pipeline bubble", "uneven batches")


def _memory(noise: float) -> Quantity:
    return Quantity(unit="GiB", noise=noise, affects="memory", site_noise=noise)


PREDICTOR = Predictor(
    constants=CONSTANTS,
    quantities={
        "time": Quantity(unit="s", noise=0.06, site_noise=0.08),
        "compute time": Quantity(unit="s", noise=0.06, site_noise=0.08),
        "allocated memory": _memory(0.03),
        "reserved memory": _memory(0.05),
        "device memory": _memory(0.05),
    },
    estimate=_estimate,
    alternatives=alternatives,
    assume=assume,
)
