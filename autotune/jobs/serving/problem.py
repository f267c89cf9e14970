"""Serving as a problem for the search loop: its candidates, and its metric of tokens a second."""

from collections.abc import Callable
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning.request import digest, job_identity
from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.plan import METRIC, Option, Plan
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.serving import Layout
from autotune.tuning.problem import Candidate, Problem

_MOST_MEASURABLE = 1000
_NEAR_MISSES = 6
_NEARLY_FITS = 1.3


def problem_for(plan: Plan) -> Problem:
    options = [*plan.options, *filter(None, [plan.baseline])]
    request, stored = plan.request, [plan.trial_settings(option) for option in options]
    listed = stored[: len(plan.options)]
    whole = [plan.settings(option) for option in options]
    asked: dict[str, Any] = {
        "space": request.pins,
        "layouts": sorted(list(each.values()) for each in listed) if request.listed else None,
    }
    # These enter a study only where they are in use, so that older studies still resume.
    if request.baseline is not None:
        asked["baseline"] = dict(request.baseline)
    if request.knobs:
        asked["set"] = {name: list(values) for name, values in request.knobs.items()}
    if plan.job.workload:
        asked["workload_digest"] = digest(plan.job.lengths)
    return Problem(
        kind="inference",
        name=plan.job.model.short_name,
        job=job_identity(request, CONSTANTS.section) | asked,
        metric=METRIC,
        direction="maximize",
        dimensions={
            key: sorted({each[key] for each in whole} - {None})
            for key in declared(Layout)
            if any(key in each for each in stored)
        }
        | {f"--{name}": values for name, values in request.knobs.items()},
    )


def candidate(plan: Plan, option: Option, *, eligible: bool = True) -> Candidate:
    figures = option.figures()
    return Candidate(
        settings=plan.trial_settings(option),
        value=option.value,
        memory_share=option.prediction.memory_share,
        time_shares={name: s / figures["request_seconds"] for name, s in figures["time"].items()},
        figures=figures,
        reason=option.refusal or "",
        eligible=eligible,
    )


def worth_measuring(plan: Plan, can_run: Callable[[Option], bool]) -> list[Option]:
    """A near miss of memory or of a limit gets its chance too."""
    able = [option for option in plan.options if can_run(option)]
    if not able:
        raise InvalidInput(
            "No layout can be measured in this way. A command needs {tp} and {pp}, or those "
            "pinned, and a server needs a replica that fits in one node."
        )
    if plan.request.listed and min(o.prediction.memory_share for o in able) < _NEARLY_FITS:
        return able
    within = [option for option in able if option.can_win or option.overloaded][:_MOST_MEASURABLE]
    too_slow = [option for option in able if option.refusal and option.prediction.fits]
    too_big = [o for o in able if 1 < o.prediction.memory_share < _NEARLY_FITS]
    return (within or too_slow[:_NEAR_MISSES]) + too_big[:_NEAR_MISSES]
