"""`autotune.suggest`."""

import copy
from typing import TYPE_CHECKING, Any, Unpack, cast

from autotune.api.best import printable
from autotune.api.signatures import SearchConfig, SuggestSettings
from autotune.errors import InvalidInput, NothingFits
from autotune.specs.inputs.values import given, python_values, reject_unknown

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

_FOLLOW_FROM_OTHERS = ("dp", "accumulation")
_COULD_WIN = 1.25  # times the best predicted step: twice the error on a site that is not known
_MOST_JOBS_KEPT = 8
_planned: dict[str, Any] = {}  # a study asks about the same job in every trial


def suggest(trial: "BaseTrial", model: Any = None, **job: Unpack[SuggestSettings]) -> SearchConfig:
    """Suggests a training layout that is predicted to fit and could win, in a study of your own.

    All are for one framework, that of the best layout, unless `framework` or `layouts` names more.
    The trial's parameters are the layout's own settings, such as `tp` and `micro_batch`, and your
    study's sampler chooses them. Nothing is launched or stored.

    Args:
        trial: The one that Optuna gave to your objective.
        model: As for `search`.
        **job: The job, and settings to pin or narrow, as for `search`.

    Returns:
        A config, with the layout's predicted figures in its `evidence`.
    """
    from optuna.trial import BaseTrial

    from autotune.jobs.planning.ranking import Entry
    from autotune.tuning.samplers.suggesting import suggest_among

    if not isinstance(trial, BaseTrial):
        raise InvalidInput(f"trial must be one of Optuna's, not {trial!r:.60}.")
    values = given(python_values({"model": model, **job}))
    if (key := repr(sorted(values.items()))) not in _planned:
        if len(_planned) >= _MOST_JOBS_KEPT:
            _planned.clear()
        _planned[key] = _plan(values)
    options, candidates, dimensions = _planned[key]
    option = options[suggest_among(trial, candidates, dimensions)]
    config = Entry(option).brief()
    config["evidence"] |= option.job.model.evidence()
    return cast(SearchConfig, printable(copy.deepcopy(config)))


def _plan(values: dict[str, Any]) -> tuple[Any, ...]:
    from autotune.jobs.planning.plan import best_of_each
    from autotune.jobs.training.advice import nothing_fits
    from autotune.jobs.training.plan import MOST_TO_CHOOSE_FROM, make_plan
    from autotune.jobs.training.request import PLAN_KEYS, in_our_words, read_request
    from autotune.specs.inputs.columns import IGNORED_KEYS
    from autotune.tuning.samplers.suggesting import dimensions_of

    reject_unknown(values, (*PLAN_KEYS, *IGNORED_KEYS))
    plan = make_plan(read_request(in_our_words(values)), most_whole=MOST_TO_CHOOSE_FROM)
    options = [option for option in plan.options if option.can_win]
    options = [option for option in options if not option.prediction.tight] or options
    if not options:
        raise NothingFits(nothing_fits(plan))
    if not plan.request.listed:
        if "framework" not in plan.request.pins:  # one `train()` runs one framework
            options = [o for o in options if o.layout.framework == options[0].layout.framework]
        best = {o.job: o.value for o in best_of_each(options, lambda option: option.job)}
        options = [option for option in options if option.value * _COULD_WIN >= best[option.job]]
    candidates = [
        {key: v for key, v in plan.settings(option).items() if key not in _FOLLOW_FROM_OTHERS}
        for option in options
    ]
    return options, candidates, dimensions_of(candidates)
