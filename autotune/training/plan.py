"""Predict every layout of a request, and put them in the order in which we would choose them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.profile import framework, unmaintained
from autotune.planning.plan import BaseOption, BasePlan, commonest
from autotune.settings.training import Job, Layout
from autotune.training.predict import TIGHT_SHARE, Prediction, figures, predict
from autotune.training.request import Request, baseline_layout
from autotune.training.space import layouts

# How much faster than a safe layout a tight one must be: where tight begins, and at the limit.
_TIGHT_MUST_GAIN = (0.05, 0.25)
_OFFLOAD_MUST_GAIN = 0.1  # its speed depends on the host, and few measured runs check it


class Option(BaseOption[Job, Layout, Prediction]):
    __slots__ = ()

    @property
    def value(self) -> float:
        """Samples a second."""
        return self.job.global_batch / self.prediction.step_seconds

    def figures(self) -> dict[str, Any]:
        return figures(self.job, self.layout, self.prediction)


Plan = BasePlan[Job, Layout, Option]


def make_plan(request: Request) -> Plan:
    invalid: Counter[str] = Counter()
    pairs = list(request.listed or _valid_layouts(request, invalid))
    if not pairs:
        raise InvalidInput(_no_valid_layout(request, invalid))
    refusals = [None if request.listed else not_recommended(request, *pair) for pair in pairs]
    if all(refusals):  # the pins or the space leave nothing else, so these were asked for
        refusals = [None] * len(pairs)

    def option(job: Job, layout: Layout, refusal: str | None = None) -> Option:
        prediction = predict(job, layout, request.constants)
        return Option(job, layout, prediction, refusal, request.profile)

    options = [option(*pair, refusal) for pair, refusal in zip(pairs, refusals, strict=True)]
    configs = [job.config for job in {job for job, _ in pairs}]
    baseline = baseline_layout(request)
    return BasePlan(
        request=request,
        options=sorted(options, key=_preference),
        invalid=invalid,
        varied_job_keys=tuple(k for k in configs[0] if any(c[k] != configs[0][k] for c in configs)),
        baseline=None if baseline is None else option(request.job, baseline),
    )


def not_recommended(request: Request, job: Job, layout: Layout) -> str | None:
    """Why a layout is not what we would recommend, unless the user asked for its kind."""
    framework_asked = layout.framework in request.pins.get("framework", ())
    asked = framework_asked if layout.tp_mode == "1d" else "tp_mode" in request.pins
    if not asked and (reason := unmaintained(layout)):
        return reason
    profile = framework(layout.framework)
    if job.runs_transformers and not (profile.runs_unported or framework_asked):
        return f"the model would have to be ported to {profile.title}"
    return None


def _valid_layouts(request: Request, invalid: Counter[str]) -> Iterator[tuple[Job, Layout]]:
    for job in request.jobs:
        found, reasons = layouts(job, request.space, request.pins)
        invalid.update(reasons)
        yield from ((job, layout) for layout in found)


def _preference(option: Option) -> tuple[float, float]:
    prediction = option.prediction
    speed = option.value
    if prediction.tight:
        least, most = _TIGHT_MUST_GAIN
        closeness = (prediction.memory_share - TIGHT_SHARE) / (1 - TIGHT_SHARE)
        speed /= 1 + least + (most - least) * closeness**2
    if option.layout.offload != "none":
        speed /= 1 + _OFFLOAD_MUST_GAIN
    return (-speed if prediction.fits else 0, prediction.memory_share)


def _no_valid_layout(request: Request, invalid: Counter[str]) -> str:
    pins = " and ".join(
        f"{key} {' or '.join(map(str, values))}" for key, values in request.pins.items()
    )
    return (
        f"No layout is valid on {request.job.cluster.gpus} GPUs{f' with {pins}' if pins else ''}: "
        f"{commonest(invalid)}.{_nearest_valid_pin(request)}"
    )


def _nearest_valid_pin(request: Request) -> str:
    """Frees one pin at a time, the last-named first, and names the closest value that then runs."""
    for key in sorted(request.pins, key=lambda key: key in ("framework", "tp_mode")):
        others = {name: values for name, values in request.pins.items() if name != key}
        found, _ = layouts(request.job, request.space, others)
        valid = list(dict.fromkeys(getattr(layout, key) for layout in found))
        wanted = request.pins[key][0]
        if valid and type(wanted) is int:
            return f" The nearest valid {key} is {min(valid, key=lambda v: abs(v - wanted))}."
        if valid:
            return f" It works with {key} {str(valid[0]).lower()}."
    return ""
