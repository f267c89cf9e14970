"""Let any Optuna sampler choose among settings of which most combinations are not valid."""

import copy
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import BaseTrial, TrialState

from autotune.trials.outcome import Status
from autotune.tuning.parameters import Distributions, parameters
from autotune.tuning.problem import Direction, Proposal, Run, Settings, Stop, settings_key
from autotune.tuning.sampler import Sampler, left_to_try

_RAN = (Status.OK, Status.SLOW)
_MOST_REFUSED = 200  # suggestions in a row that may not run, before the sampler is given up on


def dimensions_of(candidates: Sequence[Settings]) -> Distributions:
    """Returns one fixed distribution for each setting that differs, as most samplers need."""
    found: Distributions = {}
    for key in dict.fromkeys(key for each in candidates for key in each):
        values: list[Any] = [each.get(key) for each in candidates]
        if any(isinstance(value, list) for value in values) or len(set(values)) == 1:
            continue
        if all(type(value) is int for value in values):
            found[key] = IntDistribution(min(values), max(values), log=min(values) > 0)
        else:
            found[key] = CategoricalDistribution(sorted(set(values), key=repr))
    return found


def suggest_among(trial: BaseTrial, candidates: Sequence[Settings], known: Distributions) -> int:
    """Returns the place of the candidate that the trial's sampler chooses, setting by setting.

    A value that no remaining candidate has is moved to the nearest that one has. It is moved before
    the trial records it, so the trial's parameters are those of the candidate. What a grid leaves
    out is chosen last, as the first remaining candidate has it.
    """
    left = list(range(len(candidates)))
    pending = dict.fromkeys(known, True)  # whether the sampler may have a value for it
    while pending:
        key = next(iter(pending))
        asks = pending.pop(key)
        allowed = list(dict.fromkeys(candidates[index].get(key) for index in left))
        try:
            value = _suggest_one_of(trial, key, known[key], allowed, asks=asks)
        except _NotInGrid:
            pending[key] = False
            continue
        if value not in allowed:  # it was enqueued, or suggested before
            raise optuna.TrialPruned(f"No layout that fits has {key} {value} beside the others.")
        left = [index for index in left if candidates[index].get(key) == value]
    return left[0]


class _NotInGrid(Exception):
    """The study's GridSampler has no values for a setting."""


def _suggest_one_of(
    trial: BaseTrial,
    key: str,
    distribution: BaseDistribution,
    allowed: Sequence[Any],
    *,
    asks: bool = True,
) -> Any:
    """Unless it `asks` the sampler, it takes the first value that is allowed."""
    if not isinstance(trial, optuna.Trial):  # a finished or a fixed trial has its values already
        return _suggest(trial, key, distribution)

    def nearest(value: Any) -> Any:
        if value in allowed:
            return value
        if isinstance(distribution, IntDistribution):
            return min(allowed, key=lambda each: abs(math.log1p(each) - math.log1p(value)))
        return random.Random(f"{key} {trial.number}").choice(allowed)

    if key in trial.relative_params:
        trial.relative_params[key] = nearest(trial.relative_params[key])
    study = trial.study
    trial.study = copy.copy(study)  # other threads go on using the study's own sampler
    trial.study.sampler = _Moving(study, nearest) if asks else _Fixed(allowed[0])
    try:
        return _suggest(trial, key, distribution)
    finally:
        trial.study = study


def _suggest(trial: BaseTrial, key: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(key, distribution.choices)
    assert isinstance(distribution, IntDistribution)
    return trial.suggest_int(key, distribution.low, distribution.high, log=distribution.log)


class _Moving(optuna.samplers.RandomSampler):
    """Passes each value of a study's sampler through a function."""

    def __init__(self, study: optuna.Study, move: Callable[[Any], Any]) -> None:
        self._study, self._move = study, move

    def sample_independent(self, study: Any, trial: Any, *parameter: Any) -> Any:
        sampler = self._study.sampler
        try:
            value = sampler.sample_independent(self._study, trial, *parameter)
        except ValueError:
            if isinstance(sampler, optuna.samplers.GridSampler):
                raise _NotInGrid from None
            raise
        return self._move(value)


class _Fixed(optuna.samplers.RandomSampler):
    def __init__(self, value: Any) -> None:
        self._value = value

    def sample_independent(self, *parameter: Any) -> Any:
        return self._value


class Asker:
    """Asks the user's sampler, through a study in memory that is told of every run.

    The stored study cannot serve, since it also holds warm-ups and repeats.
    """

    def __init__(self, sampler: BaseSampler, direction: Direction) -> None:
        self._study = optuna.create_study(sampler=sampler, direction=direction)
        # Grid and brute-force samplers call this, which Optuna allows only inside `optimize`.
        self._study.stop = lambda: setattr(self, "_exhausted", True)  # type: ignore[method-assign]
        self._exhausted = False
        self._asked: dict[str, optuna.Trial] = {}
        self._told: dict[str, float | None] = {}

    def ask(
        self,
        runs: Sequence[Run],
        known: Distributions,
        suggest: Callable[[optuna.Trial], Settings],
        allows: Callable[[Settings], bool] = lambda settings: True,
    ) -> Settings | None:
        """Returns allowed settings that no run has, or None once the sampler finds no more."""
        for run in runs:
            if run.outcome and run.key not in self._told:
                self._learn(run, known)
        started = {run.key for run in runs}
        for _ in range(_MOST_REFUSED):
            if self._exhausted:
                break
            trial = self._study.ask()
            key = settings_key(settings := suggest(trial))
            if key not in started and allows(settings):
                self._asked[key] = trial
                return settings
            self._tell(trial, self._told.get(key))
        return None

    def _learn(self, run: Run, known: Distributions) -> None:
        assert run.outcome
        value = self._told[run.key] = run.outcome.value if run.outcome.status in _RAN else None
        if trial := self._asked.pop(run.key, None):
            self._tell(trial, value)
        elif value is not None:  # it ran before a resumption, or under another tuner
            params = parameters(run.settings, known)
            shapes = {name: known[name] for name in params}
            self._study.add_trial(
                optuna.create_trial(params=params, distributions=shapes, value=value)
            )

    def _tell(self, trial: optuna.Trial, value: float | None) -> None:
        self._study.tell(trial, value, TrialState.PRUNED if value is None else None)


def sample_knobs(
    knobs: Mapping[str, Sequence[Any]],
) -> tuple[Distributions, Callable[[Any], Settings]]:
    """Returns the dimensions of a grid, and the way to suggest one setting of it."""
    plain = {k: v for k, v in knobs.items() if len(v) > 1}
    known: Distributions = {
        key: IntDistribution(min(values), max(values), log=_is_geometric(values))
        if all(type(value) is int and 0 <= value < 2**53 for value in values)
        else CategoricalDistribution(values)
        for key, values in plain.items()
    }

    def value_of(trial: optuna.Trial, key: str) -> Any:
        try:
            return _suggest_one_of(trial, key, known[key], knobs[key])
        except _NotInGrid:
            return _suggest_one_of(trial, key, known[key], knobs[key], asks=False)

    def suggest(trial: optuna.Trial) -> Settings:
        return {key: value_of(trial, key) if key in known else knobs[key][0] for key in knobs}

    return known, suggest


def _is_geometric(values: Sequence[int]) -> bool:
    return min(values) > 0 and sorted(values)[len(values) // 2] <= max(values) / 3


class ForeignSampler(Sampler):
    """Has the user's sampler choose among candidates. None runs twice, or where it must OOM."""

    def __init__(
        self,
        sampler: BaseSampler,
        candidates: Sequence[Settings],
        baseline: Settings | None,
        needs_more_memory: Callable[[Settings, Settings], bool],
    ) -> None:
        self._asker, self._known = Asker(sampler, "maximize"), dimensions_of(candidates)
        self._candidates, self._baseline = candidates, baseline
        self._needs_more_memory = needs_more_memory

    def propose(self, runs: Sequence[Run], runs_left: int | None) -> Proposal | Stop:
        started = {run.key for run in runs}
        if self._baseline and settings_key(self._baseline) not in started:
            return Proposal(settings=self._baseline, purpose="baseline")
        left = left_to_try(self._candidates, runs, self._needs_more_memory)
        chosen = left and self._asker.ask(
            runs, self._known, lambda trial: left[suggest_among(trial, left, self._known)]
        )
        return Proposal(settings=chosen) if chosen else Stop("the sampler has nothing left to try")
