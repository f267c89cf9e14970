"""Show stored studies to Optuna's dashboard in the form that it draws well."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from autotune.reports.words import figure

_WORDS = ("status", "reason", "basis", "purpose", "log")
_FIGURES = ("peak_memory_gib", "step_seconds", "ttft_ms", "tpot_ms", "train_days", "cost")
_LONGEST_REASON = 200


def as_shown(storage: BaseStorage) -> BaseStorage:
    """Returns a view of the storage, whose trials are adapted as they are read."""
    view = copy.copy(storage)
    view.__dict__.update(storage.__dict__)  # a storage's own way of copying reconnects it

    def get_all_trials(study_id: int, deepcopy: bool = True, states: Any = None) -> Any:
        trials = storage.get_all_trials(study_id, deepcopy=False)
        if "format_version" in storage.get_study_user_attrs(study_id):  # it is one of ours
            trials = _adapted(trials)
        return [trial for trial in trials if states is None or trial.state in states]

    view.get_all_trials = get_all_trials  # type: ignore[method-assign]
    return view


def _adapted(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """A setting that no two trials differ in explains nothing, but would be given an importance."""
    scored = [trial for trial in trials if trial.values] or trials
    names = {name for trial in scored for name in trial.params}
    varied = {n for n in names if len({repr(t.params.get(n)) for t in scored}) > 1} or names
    # Its plots take only the parameters that have one distribution in all trials.
    ranges = {}
    for name in varied:
        own = [trial.distributions[name] for trial in trials if name in trial.distributions]
        if whole := [each for each in own if isinstance(each, IntDistribution)]:
            low, high = min(e.low for e in whole), max(e.high for e in whole)
            ranges[name] = IntDistribution(low, high, log=all(each.log for each in whole))
    return [_adapt(trial, varied, ranges) for trial in trials]


def _adapt(stored: FrozenTrial, varied: set[str], ranges: Mapping[str, Any]) -> FrozenTrial:
    trial, attributes = copy.copy(stored), stored.user_attrs
    trial.params = {name: value for name, value in stored.params.items() if name in varied}
    trial.distributions = {n: ranges.get(n, stored.distributions[n]) for n in trial.params}
    figures = attributes.get("figures", {})
    words = {key: attributes[key] for key in _WORDS if key in attributes}
    trial.user_attrs = {
        key: text.partition("\n")[0][:_LONGEST_REASON] for key, text in words.items()
    }
    trial.user_attrs |= {key: figure(figures[key]) for key in _FIGURES if figures.get(key)}
    # The dashboard knows only the older form of a constraint, which older studies lack.
    if constraints := list(stored.constraints.values()):
        trial.system_attrs = {"constraints": constraints}
        if max(constraints) > 0:
            trial.user_attrs["status"] = "not recommended"
    return trial
