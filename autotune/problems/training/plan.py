"""Predict every layout of a request, and put them in the order in which we would choose them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.hardware.profile import profile_config
from autotune.inputs.files import AnyPath
from autotune.problems.training.request import Request
from autotune.training.frameworks import frameworks, unmaintained
from autotune.training.job import Job, job_config
from autotune.training.layout import Layout
from autotune.training.predict import TIGHT_SHARE, Prediction, figures, predict
from autotune.training.space import layouts

# How much faster than a safe layout a tight one must be: where tight begins, and at the limit.
_TIGHT_MUST_GAIN = (0.05, 0.25)
_OFFLOAD_MUST_GAIN = 0.1  # its speed depends on the host, and few measured runs check it
_REASONS_TOLD = 3


@dataclass(frozen=True, slots=True, eq=False)
class Option:
    job: Job
    layout: Layout
    prediction: Prediction
    objection: str | None  # why it is shown but not recommended
    profile: AnyPath | None = None  # that it was predicted with

    @property
    def samples_per_second(self) -> float:
        return self.job.global_batch / self.prediction.step_seconds

    @property
    def can_win(self) -> bool:
        return self.prediction.fits and not self.objection

    def config(self) -> dict[str, Any]:
        return job_config(self.job) | self.layout.settings() | profile_config(self.profile)

    def figures(self) -> dict[str, Any]:
        return figures(self.job, self.layout, self.prediction)


@dataclass(frozen=True, kw_only=True)
class Plan:
    request: Request
    options: Sequence[Option]  # those that fit, best first, and then the rest, smallest first
    invalid: Counter[str]  # how often each reason ruled a layout out
    varied_job_keys: tuple[str, ...]  # the job's keys in which options differ
    baseline: Option | None

    def winner(self) -> Option | None:
        return next((option for option in self.options if option.can_win), None)

    def settings(self, option: Option) -> dict[str, Any]:
        """What tells this option from the others."""
        job = job_config(option.job) if self.varied_job_keys else {}
        return option.layout.settings() | {key: job[key] for key in self.varied_job_keys}


def make_plan(request: Request) -> Plan:
    invalid: Counter[str] = Counter()
    pairs = list(request.listed or _valid_layouts(request, invalid))
    if not pairs:
        raise InvalidInput(_no_valid_layout(request, invalid))
    objections = [None if request.listed else objection(request, *pair) for pair in pairs]
    if all(objections):  # the pins or the space leave nothing else, so these were asked for
        objections = [None] * len(pairs)

    def option(job: Job, layout: Layout, objected: str | None = None) -> Option:
        prediction = predict(job, layout, request.constants)
        return Option(job, layout, prediction, objected, request.profile)

    options = [option(*pair, objected) for pair, objected in zip(pairs, objections, strict=True)]
    configs = [job_config(job) for job in {job for job, _ in pairs}]
    baseline = request.baseline_layout()
    return Plan(
        request=request,
        options=sorted(options, key=_preference),
        invalid=invalid,
        varied_job_keys=tuple(k for k in configs[0] if any(c[k] != configs[0][k] for c in configs)),
        baseline=None if baseline is None else option(request.job, baseline),
    )


def objection(request: Request, job: Job, layout: Layout) -> str | None:
    """Why a layout is not what we would recommend, unless the user asked for its kind."""
    framework_asked = layout.framework in request.pins.get("framework", ())
    asked = framework_asked if layout.tp_mode == "1d" else "tp_mode" in request.pins
    if not asked and (reason := unmaintained(layout)):
        return reason
    profile = frameworks()[layout.framework]
    if job.runs_transformers and not (profile.runs_unported or framework_asked):
        return f"the model would have to be ported to {profile.title}"
    return None


def best_of_each(options: Iterable[Option], kind: Callable[[Option], Hashable]) -> list[Option]:
    """The first option of each kind, in their order."""
    firsts: dict[Hashable, Option] = {}
    for option in options:
        firsts.setdefault(kind(option), option)
    return list(firsts.values())


def _valid_layouts(request: Request, invalid: Counter[str]) -> Iterator[tuple[Job, Layout]]:
    for job in request.jobs:
        found, reasons = layouts(job, request.space, request.pins)
        invalid.update(reasons)
        yield from ((job, layout) for layout in found)


def _preference(option: Option) -> tuple[float, float]:
    prediction = option.prediction
    speed = option.samples_per_second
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
    reasons = "; ".join(reason for reason, _ in invalid.most_common(_REASONS_TOLD))
    return (
        f"No layout is valid on {request.job.cluster.gpus} GPUs{f' with {pins}' if pins else ''}: "
        f"{reasons}.{_nearest_valid_pin(request)}"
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
