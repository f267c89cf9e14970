"""Predict every layout of a request, and put them in the order in which we would choose them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from autotune.errors import InvalidInput
from autotune.jobs.planning.plan import BasePlan
from autotune.jobs.training.layout import needs_more_memory
from autotune.jobs.training.option import Option as Option
from autotune.jobs.training.option import in_order_of_choice, not_recommended, option_of, preference
from autotune.jobs.training.pruning import Pruner
from autotune.jobs.training.refining import with_balanced_stages, with_fewer_recomputed
from autotune.jobs.training.request import Request, baseline_layout
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.space import FEWEST, branches, layouts, nearest_refusal
from autotune.specs.settings.training import Job, Layout
from autotune.trials.outcome import Status

Plan = BasePlan[Job, Layout, Option]

# Of a space with more layouts than these, those that cannot win are passed over. Trials and traces
# may show that they can after all, so these get more.
MOST_PREDICTED_WHOLE, MOST_TO_CHOOSE_FROM = 2_000, 30_000


def make_plan(
    request: Request, *, most_whole: int = MOST_PREDICTED_WHOLE, best_only: bool = False
) -> Plan:
    """With `best_only`, nothing is predicted that could not become the winner."""
    invalid, unpredicted = Counter[str](), Counter[str]()
    if request.listed:
        options = [option_of(request, *pair) for pair in request.listed]
    else:
        options, unpredicted = _searched(request, invalid, most_whole, best_only)
    layout = baseline_layout(request)
    baseline = None if layout is None else option_of(request, request.job, layout)
    if baseline and request.logged and request.logged.status is Status.OOM:
        options = [_without_logged_oom(option, baseline) for option in options]
        baseline = _without_logged_oom(baseline, baseline)
    plan = plan_of(request, options, baseline)
    # A layout that no framework runs is compared, but it cannot be the answer.
    is_valid = not (layout and refusal(request.job, layout)) or request.logged is not None
    return replace(plan, invalid=invalid, unpredicted=unpredicted, baseline_is_valid=is_valid)


def plan_of(request: Request, options: Iterable[Option], baseline: Option | None = None) -> Plan:
    """Ranks the options. The baseline stands in place of the one that has its layout."""
    if baseline:
        own = baseline.job, baseline.layout
        options = [baseline if (o.job, o.layout) == own else o for o in options]
    ranked = in_order_of_choice(options)
    configs = [job.config for job in dict.fromkeys(option.job for option in ranked)]
    varied = tuple(key for key in configs[0] if any(c[key] != configs[0][key] for c in configs))
    return BasePlan(request=request, options=ranked, varied_job_keys=varied, baseline=baseline)


def _without_logged_oom(option: Option, failed: Option) -> Option:
    """Whatever is predicted, a layout that needs at least the memory of a logged OOM cannot fit."""
    same = (
        option.can_win and option.job is failed.job and option.layout.split == failed.layout.split
    )
    if not (same and needs_more_memory(option.layout.settings(), failed.layout.settings())):
        return option
    reason = "needs at least the memory of the run that your log shows running out of it"
    prediction = replace(option.prediction, fits=False, reason=reason)
    return Option(option.job, option.layout, prediction, option.refusal, option.profile)


def _searched(
    request: Request, invalid: Counter[str], most_whole: int, best_only: bool
) -> tuple[list[Option], Counter[str]]:
    space, found = request.space | request.held, []
    for job in request.jobs:
        own, reasons = branches(job, space, request.pins)
        invalid.update(reasons)
        found += [(job, b, not_recommended(request, job, Layout(**b.grid))) for b in own]
    if not found:
        raise InvalidInput(_no_valid_layout(request))
    if all(objection for *_, objection in found):  # nothing else is left, so these were asked for
        found = [(job, branch, None) for job, branch, _ in found]
    if best_only:
        found = [each for each in found if not each[-1]]
    large = sum(len(branch) for _, branch, _ in found) > most_whole
    pruner = Pruner(request, bounded=large or best_only, best_only=best_only)
    options = [option for each in found for option in pruner.options(*each)]
    space |= request.pins
    if "stage_layers" not in space and not request.held:
        options += with_balanced_stages(request, options)
    if FEWEST in space["recompute_layers"]:
        options += with_fewer_recomputed(request, sorted(options, key=preference))
    return options, pruner.unpredicted


def _no_valid_layout(request: Request) -> str:
    pins = " and ".join(
        f"{key} {' or '.join(map(str, values))}" for key, values in request.pins.items()
    )
    reason = nearest_refusal(request.job, request.space | request.held, request.pins)
    return (
        f"No layout is valid on {request.job.cluster.gpus} GPUs{f' with {pins}' if pins else ''}: "
        f"{reason}.{_nearest_valid_pin(request)}"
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
