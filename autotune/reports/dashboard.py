"""Show stored studies to Optuna's dashboard, so that it agrees with our answer and our report."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any

from optuna.distributions import IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from autotune.reports.words import figure
from autotune.tuning.problem import settings_key
from autotune.tuning.racing.race import WARM_UP
from autotune.tuning.storage.studies import run_from

_WORDS = ("status", "reason", "basis", "purpose", "log")
_FIGURES = ("peak_memory_gib", "step_seconds", "ttft_ms", "tpot_ms", "train_days", "cost")
_LONGEST_REASON = 200
# For each kind of study, the settings that move with others and cannot be changed alone.
_DERIVED = {"search": ("dp", "accumulation"), "inference": ("replicas", "concurrency")}
_NO_STORED_REASON = "it is tight, misses a limit, or is unmaintained or needs porting"


def as_shown(storage: BaseStorage) -> BaseStorage:
    """Returns a view of the storage, whose trials are adapted as they are read."""
    view = copy.copy(storage)
    view.__dict__.update(storage.__dict__)  # a storage's own way of copying reconnects it

    def get_all_trials(study_id: int, deepcopy: bool = True, states: Any = None) -> Any:
        trials = storage.get_all_trials(study_id, deepcopy=False)
        if _is_ours(study := storage.get_study_user_attrs(study_id)):
            trials = _adapted(_with_answer(trials, study)[0])
        return [trial for trial in trials if states is None or trial.state in states]

    def get_best_trial(study_id: int) -> FrozenTrial:
        trials = storage.get_all_trials(study_id, deepcopy=False)
        answer = _with_answer(trials, storage.get_study_user_attrs(study_id))[1]
        best = answer or storage.get_best_trial(study_id)  # of a study that has no answer yet
        shown: FrozenTrial = get_all_trials(study_id)[best.number]
        return shown

    view.get_all_trials = get_all_trials  # type: ignore[method-assign]
    view.get_best_trial = get_best_trial  # type: ignore[method-assign]
    return view


def importances(storage: BaseStorage, study_id: int) -> dict[str, float] | None:
    """Returns the largest change that each setting made alone, as a share of the whole range.

    Optuna's own estimate needs trials that were drawn independently, and ours crowd near the best.
    It is left to a study that is not ours, which gets None.
    """
    if not _is_ours(study := storage.get_study_user_attrs(study_id)):
        return None
    shown = map(_with_reported_value, storage.get_all_trials(study_id, deepcopy=False))
    trials = _scored(shown, ("ok", "slow"))
    derived = set(_DERIVED.get(study["kind"], ()))
    if study["kind"] == "search" and len({trial.params.get("offload") for trial in trials}) > 1:
        derived.add("threads")
    changes = {
        name: _largest_change(trials, name, derived)
        for name in {name for trial in trials for name in trial.params} - derived
    }
    ranked = sorted(filter(changes.get, changes), key=lambda name: -changes[name])
    values = [trial.values[0] for trial in trials]
    return {name: changes[name] / (max(values) - min(values)) for name in ranked}


def _largest_change(trials: Sequence[FrozenTrial], name: str, derived: set[str]) -> float:
    """Compares the medians of trials that differ in nothing else."""
    groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        settings = trial.user_attrs["settings"]
        others = {key: v for key, v in settings.items() if key != name and key not in derived}
        groups[settings_key(others)][repr(settings.get(name))].append(trial.values[0])
    medians = ([median(values) for values in group.values()] for group in groups.values())
    return max(max(each) - min(each) for each in medians)


def _is_ours(study: Mapping[str, Any]) -> bool:
    return "format_version" in study


def _scored(trials: Iterable[FrozenTrial], ends: Sequence[str] = ("ok",)) -> list[FrozenTrial]:
    ran = (trial for trial in trials if trial.values and trial.user_attrs.get("status") in ends)
    return [trial for trial in ran if trial.user_attrs.get("purpose") != WARM_UP]


def _with_reported_value(stored: FrozenTrial) -> FrozenTrial:
    """Optuna gives a pruned trial its last reading, and our report the speed that it reached."""
    trial = copy.copy(stored)
    if (run := run_from(stored)) and run.outcome and run.outcome.value is not None:
        trial.values = [run.outcome.value]
    return trial


def _with_answer(
    trials: Sequence[FrozenTrial], study: Mapping[str, Any]
) -> tuple[Sequence[FrozenTrial], FrozenTrial | None]:
    """Also returns the answer's trial: of its runs, the nearest to the figure that it reports.

    An answer that has no trial, such as a baseline known from its log, is shown as one more.
    """
    if not (_is_ours(study) and "config" in study and (scored := _scored(trials))):
        return trials, None
    evidence = study["config"]["evidence"]
    winner = study["config"] | evidence.get("winner", {})
    if study["kind"] == "inference":  # a trial names a flag of `set` with its dashes
        winner |= {f"--{name}": each for name, each in (winner.get("set") or {}).items()}
    value = evidence["figures"][study["metric"]]

    def ran_the_winner(trial: FrozenTrial) -> bool:
        return all(winner.get(key) == each for key, each in trial.user_attrs["settings"].items())

    if own := list(filter(ran_the_winner, scored)):
        # A trial leaves out some settings that are unset, so the one that names most is meant.
        return trials, min(
            own, key=lambda each: (-len(each.user_attrs["settings"]), abs(each.values[0] - value))
        )
    added = copy.copy(scored[0])
    added.number, added.values, added.intermediate_values = len(trials), [value], {}
    added.params = {name: winner[name] for name in added.params if name in winner}
    reason = "It is the answer, and no trial of this study ran it."
    added.user_attrs = {"status": "ok", "reason": reason, "figures": evidence["figures"]}
    added.system_attrs = {}
    return [*trials, added], added


def _adapted(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """A setting that no two trials differ in explains nothing, and is hidden."""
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
    trial, attributes = _with_reported_value(stored), stored.user_attrs
    trial.params = {name: value for name, value in stored.params.items() if name in varied}
    trial.distributions = {n: ranges.get(n, stored.distributions[n]) for n in trial.params}
    figures = attributes.get("figures", {})
    words = {key: attributes[key] for key in _WORDS if key in attributes}
    # The dashboard knows only the older form of a constraint, which older studies lack.
    if constraints := list(stored.constraints.values()):
        trial.system_attrs = {"constraints": constraints}
        if max(constraints) > 0:
            words |= {"status": "not recommended", "reason": words.get("reason", _NO_STORED_REASON)}
    trial.user_attrs = {
        key: text.partition("\n")[0][:_LONGEST_REASON] for key, text in words.items()
    }
    trial.user_attrs |= {key: figure(figures[key]) for key in _FIGURES if figures.get(key)}
    return trial
