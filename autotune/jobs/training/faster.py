"""Find the changes of software that would make a job fit, or make it much faster."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.software import software_of
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.logged import UNEXPLAINED, with_unexplained
from autotune.jobs.training.option import Option, option_of, preference
from autotune.jobs.training.plan import Plan
from autotune.jobs.training.request import Request
from autotune.jobs.training.rules import refusal
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout

_WORTH_TELLING = 1.1
_FITTING_TRIED, _TOO_BIG_TRIED = 4, 12


@dataclass(frozen=True)
class Change:
    setting: str
    value: Any
    title: str
    changes_numerics: bool  # by more than the order in which sums are rounded

    @property
    def flag(self) -> str:
        return f"--{self.setting.replace('_', '-')} {str(self.value).lower()}"


CHANGES = (
    Change("fused_loss", "linear_cross_entropy", "a fused loss", False),
    Change("attention_kernel", "fa3", "FlashAttention 3", False),
    Change("attention_kernel", "fa4", "FlashAttention 4", False),
    Change("compile", True, "torch.compile", False),
    Change("grad_precision", "bf16", "16-bit gradients", True),
    Change("optimizer", "adamw-bf16-moments", "16-bit moments", True),
    Change("precision", "fp8", "fp8 matmuls", True),
)


def open_changes(request: Request) -> Iterator[tuple[Change, Job]]:
    """Yields those on which the user has not decided, each with the job as it would then be."""
    job = request.job
    for change in () if job.on_cpu or request.listed else CHANGES:
        if change.setting in {*request.pins, *request.values, *request.space}:
            continue
        if change.setting not in declared(Job):
            yield change, job
            continue
        values = {**request.values, "global_batch": job.global_batch, change.setting: change.value}
        try:
            yield change, resolve_job(values, job.cluster.detected)
        except InvalidInput:
            continue


def faster_software(plan: Plan, winner: Option) -> list[dict[str, Any]]:
    """Tries each change on the best layouts, and on the faster ones that it may make fit."""
    rivals = [o for o in plan.options if o.job is plan.job and not o.refusal]
    if winner.job is not plan.job:
        return []
    too_big = (o for o in rivals if not o.prediction.fits and o.value > winner.value)
    tried = [winner, *rivals[:_FITTING_TRIED], *islice(too_big, _TOO_BIG_TRIED)]
    unchanged, found = min(tried, key=preference), []  # trials may have chosen another winner
    outside = unchanged.prediction.time.get(UNEXPLAINED, 0.0) / plan.job.global_batch
    for change, job in open_changes(plan.request):
        layouts = filter(None, (_changed(option, change) for option in tried))
        options = [option_of(plan.request, job, e) for e in layouts if not refusal(job, e)]
        best = min((with_unexplained(o, outside) for o in options), key=preference, default=None)
        if not (best and best.prediction.fits):
            continue
        if min(best.merit / unchanged.merit, best.value / unchanged.value) >= _WORTH_TELLING:
            found.append(_entry(change, best.value / unchanged.value))
    return sorted(found, key=lambda entry: (entry["changes_numerics"], -entry["gain"]))


def _changed(option: Option, change: Change) -> Layout | None:
    if change.setting in declared(Job):
        return option.layout
    if getattr(software_of(option.job, option.layout), change.setting) == change.value:
        return None
    return replace(option.layout, **{change.setting: change.value})


def _entry(change: Change, gain: float) -> dict[str, Any]:
    settings: Mapping[str, Any] = {change.setting: change.value}
    return {"settings": settings, "gain": gain, "changes_numerics": change.changes_numerics}
