"""Which settings to try in a grid too large to race, and which of those then to race.

Samples are planned in batches that grow with their number, from a surrogate of bounded size. So the
cost of choosing one does not grow with the study.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from autotune.trials.outcome import Status
from autotune.tuning.problem import Run, Settings, settings_key
from autotune.tuning.racing.estimates import Floats
from autotune.tuning.racing.grid import Grid, is_numeric, ordered
from autotune.tuning.racing.race import SAMPLE, Race
from autotune.tuning.racing.surrogate import Kernel, Surrogate, fit_kernel

RANDOM_RUNS = 10
BATCH_GROWTH, REFIT_GROWTH = 1.05, 1.35  # of the samples, between two plans and two kernel fits
MOST_MODELLED, MOST_FITTED = 400, 150  # samples in the surrogate, and in the fit of its kernel
LEADERS, NEAR_CANDIDATES, RANDOM_CANDIDATES = 5, 400, 60
OPTIMISM, EXPECTED_QUANTILE = 2.0, 0.2
FEWEST_FINALISTS, MOST_FINALISTS = 3, 8  # in each group


class Explorer:
    """All that it keeps is a cache: its choices follow from the runs and the seed alone."""

    def __init__(self, race: Race, seed: int) -> None:
        self._race, self._seed = race, seed

    @cached_property
    def _searches(self) -> dict[str, "_Search"]:
        race, grid = self._race, self._race.entrants
        assert isinstance(grid, Grid)
        if race.by is None:
            return {"": _Search(grid, race.sign, self._seed)}
        return {
            str(value): _Search(grid.pinned(race.by, value), race.sign, self._seed)
            for value in grid.knobs[race.by]
        }

    def _samples(self, runs: Sequence[Run]) -> list[tuple["_Search", list[Run]]]:
        samples, group = [run for run in runs if run.purpose == SAMPLE], self._race.group
        if self._race.by is None:
            return [(self._searches[""], samples)]
        return [
            (search, [run for run in samples if group(run.settings) == name])
            for name, search in self._searches.items()
        ]

    def next_sample(self, runs: Sequence[Run]) -> Settings | None:
        """An allowed setting that has not been tried, from each group in turn, if there is one."""
        groups = sorted(self._samples(runs), key=lambda pair: len(pair[1]))
        return next(filter(None, (search.next_sample(own) for search, own in groups)), None)

    def finalists(self, runs: Sequence[Run]) -> list[Settings]:
        return [settings for search, own in self._samples(runs) for settings in search.best(own)]


class _Search:
    """Of one group. Inside it, a setting is the place of each knob's value among that knob's."""

    def __init__(self, grid: Grid, sign: int, seed: int) -> None:
        self._grid, self._sign, self._seed = grid, sign, seed
        self._values = {name: ordered(values) for name, values in grid.knobs.items()}
        self._places = {
            name: {_identity(value): place for place, value in enumerate(values)}
            for name, values in self._values.items()
        }
        self._sizes = np.array([len(values) for values in self._values.values()])
        self._numeric = np.array([is_numeric(values) for values in self._values.values()])
        self._features = list(self._feature_tables())
        self._plan: tuple[object, dict[str, Settings]] = (None, {})
        self._kernel: tuple[object, Kernel | None] = (None, None)
        self._best: tuple[object, list[Settings]] = (None, [])

    def _feature_tables(self) -> Iterator[tuple[int, Floats]]:
        """A number counts by its place, and also by its logarithm where that is another scale."""
        for knob, values in enumerate(self._values.values()):
            if not self._numeric[knob]:
                yield knob, np.arange(len(values), dtype=float)
                continue
            even = np.linspace(0, 1, len(values))
            yield knob, even
            if values[0] > 0 and values[-1] >= 8 * values[0]:
                logs = np.array([math.log(value) - math.log(values[0]) for value in values])
                if np.abs(logs / logs[-1] - even).max() > 0.2:
                    yield knob, logs / logs[-1]

    def next_sample(self, samples: Sequence[Run]) -> Settings | None:
        start, end = _batch(len(samples), BATCH_GROWTH)
        known = [run for run in samples[:start] if run.outcome]
        if self._plan[0] != (state := (start, len(known))):
            planned = self._planned(known, samples[:start], end - start)
            self._plan = (state, {settings_key(settings): settings for settings in planned})
        taken = {run.key for run in samples[start:]}
        return next((s for key, s in self._plan[1].items() if key not in taken), None)

    def _planned(self, known: Sequence[Run], tried: Sequence[Run], count: int) -> list[Settings]:
        rng, keys = random.Random(repr((self._seed, len(tried)))), {run.key for run in tried}
        chosen: list[Settings] = []
        if any(run.outcome and run.outcome.status is Status.OK for run in known):
            modelled, surrogate = self._surrogate(known)
            leaders = [modelled[n].settings for n in np.argsort(-surrogate.fitted)[:LEADERS]]
            seen = set(map(tuple, self._rows([run.settings for run in tried]).tolist()))
            rows = dict.fromkeys(map(tuple, self._candidates(leaders, rng).tolist()))
            new = [self._settings(row) for row in rows if row not in seen]
            if allowed := list(filter(self._grid.allows, new)):
                points = self._points(self._rows(allowed))
                chosen = [allowed[n] for n in surrogate.most_promising(points, count, OPTIMISM)]
        if len(chosen) < count:
            for settings in self._grid.shuffled(rng):
                if settings not in chosen and settings_key(settings) not in keys:
                    chosen.append(settings)
                if len(chosen) == count:
                    break
        return chosen

    def _candidates(self, leaders: Sequence[Settings], rng: random.Random) -> np.ndarray:
        """Random settings, leaders with a few knobs moved, and points in line with two.

        The last follow a valley that lies along no knob.
        """
        drawn = self._grid.shuffled(rng, 50 * RANDOM_CANDIDATES)
        others = list(itertools.islice(drawn, RANDOM_CANDIDATES))
        others += [self._toward(leaders[0], each) for each in others[: RANDOM_CANDIDATES // 3]]
        anywhere = self._rows([*leaders, *others])
        draw, sizes = np.random.default_rng(rng.getrandbits(32)), self._sizes
        shape = (NEAR_CANDIDATES, len(sizes))
        near = anywhere[draw.integers(len(leaders), size=(2, NEAR_CANDIDATES)).min(0)]
        reach = sizes ** draw.random((NEAR_CANDIDATES, 1))  # as many short moves as long ones
        moved = np.clip(near + np.rint(reach * draw.normal(0, 0.6, shape)), 0, sizes - 1)
        moved = np.where(self._numeric, moved, draw.integers(sizes, size=shape)).astype(int)
        moves = draw.random(shape) < draw.uniform(1, 3, (NEAR_CANDIDATES, 1)) / (sizes > 1).sum()
        first, second = anywhere[draw.integers(len(leaders), size=(2, NEAR_CANDIDATES // 4))]
        along = np.rint(first + (first - second) * draw.normal(0, 1.5, (len(first), 1)))
        along = np.where(self._numeric, np.clip(along, 0, sizes - 1), first).astype(int)
        return np.vstack([np.where(moves, moved, near), along, anywhere])

    def _toward(self, leader: Settings, settings: Settings) -> Settings:
        """The leader, but for knobs that a constraint ties, which no single move can change."""
        for name, value in leader.items():
            if self._grid.allows(nearer := settings | {name: value}):
                settings = nearer
        return settings

    def best(self, samples: Sequence[Run]) -> list[Settings]:
        """By the surrogate, and some by their own run: a lone peak looks like noise to it."""
        known = [run for run in samples if run.outcome]
        if self._best[0] != len(known):
            found: list[Run] = []
            if ran := {run.key for run in known if run.outcome and run.outcome.status is Status.OK}:
                modelled, surrogate = self._surrogate(known)
                predicted, measured = (
                    [modelled[n] for n in np.argsort(-scores) if modelled[n].key in ran]
                    for scores in (surrogate.fitted, self._scores(modelled))
                )
                count = min(max(len(known) // 10, FEWEST_FINALISTS), MOST_FINALISTS)
                found = [*measured[: count // 3], *predicted]
                found = list({run.key: run for run in found}.values())[:count]
            self._best = (len(known), [run.settings for run in found])
        return self._best[1]

    def _surrogate(self, known: Sequence[Run]) -> tuple[list[Run], Surrogate]:
        fitted = known[: _batch(len(known), REFIT_GROWTH)[0]] or known
        state, kernel = self._kernel
        if kernel is None or state != [run.number for run in fitted]:
            unordered = np.array([not self._numeric[knob] for knob, _ in self._features])
            kernel = fit_kernel(*self._table(self._thinned(fitted, MOST_FITTED)), unordered)
            self._kernel = ([run.number for run in fitted], kernel)
        modelled = self._thinned(known, MOST_MODELLED)
        return modelled, Surrogate(kernel, *self._table(modelled))

    def _thinned(self, runs: Sequence[Run], most: int) -> list[Run]:
        """The few best, and an even spread of all, since the best alone are the lucky ones."""
        if len(runs) <= most:
            return list(runs)
        best = np.argsort(-self._scores(runs))[:LEADERS]
        spread = np.linspace(0, len(runs) - 1, most - LEADERS).astype(int)
        return [runs[n] for n in np.union1d(best, spread)]

    def _table(self, runs: Sequence[Run]) -> tuple[Floats, Floats]:
        return self._points(self._rows([run.settings for run in runs])), self._scores(runs)

    def _scores(self, runs: Sequence[Run]) -> Floats:
        """Standardised, with the worse half drawn in: how bad a bad setting is matters little."""
        values = np.array([run.outcome and run.outcome.value for run in runs], dtype=float)
        ran = ~np.isnan(values)
        if not ran.any():
            return np.zeros(len(runs))
        own = values[ran]
        if own.min() > 0:
            own = self._sign * np.log(own)
        else:
            unit = min(max(float(np.quantile(np.abs(own), 0.5, method="lower")), 1e-150), 1e150)
            own = self._sign * np.clip(own, -1e100 * unit, 1e100 * unit) / unit
        own -= np.median(own)
        own /= own.max() or np.abs(own).max() or 1
        own = np.where(own < 0, -np.log1p(np.minimum(np.abs(own), 100)), own)
        scores = np.full(len(runs), min(own.min(), -1.0))  # a failure counts as the worst
        scores[ran] = own
        # Samples gather where scores are good, so an unknown setting is expected to be below most.
        return (scores - np.quantile(scores, EXPECTED_QUANTILE)) / (scores.std() or 1)

    def _rows(self, many: Sequence[Settings]) -> np.ndarray:
        return np.array(
            [[own[_identity(s[name])] for name, own in self._places.items()] for s in many]
        )

    def _settings(self, row: Sequence[int]) -> Settings:
        return {name: own[n] for (name, own), n in zip(self._values.items(), row, strict=True)}

    def _points(self, rows: np.ndarray) -> Floats:
        return np.column_stack([table[rows[:, knob]] for knob, table in self._features])


def _identity(value: object) -> tuple[bool, object]:
    """A resumed study may hold 1 for 1.0, but true is another value."""
    return isinstance(value, bool), value


def _batch(count: int, growth: float) -> tuple[int, int]:
    """The start and end of the batch that holds sample number `count`. The first is random."""
    start, end = 0, RANDOM_RUNS
    while end <= count:
        start, end = end, max(end + 1, int(end * growth))
    return start, end
