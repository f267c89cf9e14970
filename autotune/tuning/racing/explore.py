"""The next setting to try in a grid too large to race, by Optuna's tree-structured estimator."""

import random
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.tuning.problem import Run, Settings, settings_key
from autotune.tuning.racing.grid import Grid
from autotune.tuning.racing.race import WARM_UP, Race

RANDOM_RUNS = 12
SUGGESTIONS = 8  # asked for before giving up on one that is allowed and new


def explore(race: Race, grid: Grid, runs: Sequence[Run], rng: random.Random) -> Settings | None:
    """An allowed setting that has not been tried. None when there is no more."""
    counted = [run for run in runs if run.purpose != WARM_UP]
    if race.by is not None:  # each group is searched in its turn
        value = grid.knobs[race.by][len(counted) % len(grid.knobs[race.by])]
        grid = Grid({**grid.knobs, race.by: [value]}, grid.allows)
        counted = [run for run in counted if run.settings[race.by] == value]
    tried = {settings_key(run.settings) for run in counted}

    def is_new(settings: Settings) -> bool:
        return settings_key(settings) not in tried

    if len(counted) >= RANDOM_RUNS:
        advisor = _Advisor(race, grid, counted, rng.getrandbits(32))
        for _ in range(SUGGESTIONS):
            settings = advisor.suggest()
            if is_new(settings) and grid.allows(settings):
                return settings
        # The estimator has settled: look one step from the best settings so far.
        for settings in advisor.neighbours(rng):
            if is_new(settings) and grid.allows(settings):
                return settings
    return next(filter(is_new, grid.shuffled(rng)), None)


class _Advisor:
    """A study in memory, built anew from the runs, so that a suggestion follows from them alone.

    Its parameters are places in each knob's values, which keeps numbers in order and on the grid.
    """

    def __init__(self, race: Race, grid: Grid, runs: Sequence[Run], seed: int) -> None:
        self.values = {name: _ordered(values) for name, values in grid.knobs.items()}
        self.distributions = {name: _distribution(values) for name, values in self.values.items()}
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        scored = [
            (self._places(run.settings), run.outcome.value)
            for run in runs
            if run.outcome and all(run.settings[name] in self.values[name] for name in self.values)
        ]
        self.ranked = sorted(
            ((p, -float("inf") if value is None else race.sign * value) for p, value in scored),
            key=lambda pair: -pair[1],
        )
        self.study.add_trials(
            optuna.trial.create_trial(params=places, distributions=self.distributions, value=score)
            for places, score in self.ranked
        )

    def _places(self, settings: Settings) -> dict[str, int]:
        return {name: values.index(settings[name]) for name, values in self.values.items()}

    def _settings(self, places: dict[str, int]) -> Settings:
        return {name: values[places[name]] for name, values in self.values.items()}

    def suggest(self) -> Settings:
        return self._settings(self.study.ask(self.distributions).params)

    def neighbours(self, rng: random.Random) -> list[Settings]:
        found: list[Settings] = []
        for places, _ in self.ranked[:3]:
            steps = [
                places | {name: (places[name] + step) % len(values)}
                for name, values in self.values.items()
                for step in (-1, 1)
            ]
            found += map(self._settings, rng.sample(steps, len(steps)))
        return found


def _is_numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _ordered(values: Sequence[Any]) -> list[Any]:
    return sorted(values) if _is_numeric(values) else list(values)


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    if _is_numeric(values):
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))
