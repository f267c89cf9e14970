"""Which settings to try in a grid too large to race, and which of those then to race.

Samples are planned in batches that grow with their number, from a Gaussian process of bounded size.
So the cost of choosing one does not grow with the study.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize

from autotune.trials.outcome import Status
from autotune.tuning.problem import Run, Settings, settings_key
from autotune.tuning.racing.race import SAMPLE, Grid, Race, is_numeric, ordered
from autotune.tuning.racing.standings import Floats

# Normal priors on logarithms, as a mean and a deviation. Features span 0 to 1, and scores have a
# variance of 1.
_LENGTH_PRIOR = (-0.7, 0.8)
_VARIANCE_PRIORS = ((-0.5, 1.5), (0.0, 1.0), (-3.0, 1.0))  # alone, together, noise
_FIT_STEPS = 15
RANDOM_RUNS = 10
BATCH_GROWTH, REFIT_GROWTH = 1.05, 1.35  # of the samples, between two plans and two kernel fits
MOST_MODELLED, MOST_FITTED = 400, 150  # samples in the surrogate, and in the fit of its kernel
LEADERS, NEAR_CANDIDATES, RANDOM_CANDIDATES = 5, 400, 60
OPTIMISM, EXPECTED_QUANTILE = 2.0, 0.2
FEWEST_FINALISTS, MOST_FINALISTS = 3, 8  # in each group


@dataclass(frozen=True)
class Kernel:
    """The sum of two parts, each built from one Matern 3/2 factor for each feature.

    Their mean is what each knob does alone, and lets one run teach something about every knob.
    Their product is what knobs do together. The principal axes of the best points are features too,
    so that the search can follow a valley that lies along no knob.
    """

    axes: Floats  # a column for each feature, which gives it from a point's coordinates
    unordered: NDArray[np.bool_]  # features whose values are only the same or different
    lengths: Floats
    alone: float
    together: float
    noise: float

    def __call__(self, left: Floats, right: Floats) -> Floats:
        left, right = left @ self.axes, right @ self.axes
        total, product = np.zeros((len(left), len(right))), np.ones((len(left), len(right)))
        for feature, length in enumerate(self.lengths):
            # A knob has few distinct values, so each pair of them is computed once.
            values, which = np.unique(left[:, feature], return_inverse=True)
            far = _distances(values, right[:, feature], self.unordered[feature]) / length
            factor = ((1 + far) * np.exp(-far))[which]
            total += factor
            product *= factor
        return self.alone / len(self.lengths) * total + self.together * product


def _distances(left: Floats, right: Floats, unordered: bool) -> Floats:
    gaps = np.abs(left[:, None] - right)
    return np.sqrt(3) * (np.minimum(gaps, 1) if unordered else gaps)


def fit_kernel(points: Floats, scores: Floats, unordered: NDArray[np.bool_]) -> Kernel:
    """The most probable length of each feature, and variance of each part."""
    axes = np.eye(len(unordered))
    if (~unordered).sum() > 1:
        top = points[np.argsort(-scores)[: max(len(scores) // 4, 4)]][:, ~unordered]
        principal = np.linalg.svd(top - top.mean(0))[2].T
        axes = np.hstack([axes, axes[:, ~unordered] @ principal])
        points, unordered = points @ axes, np.append(unordered, [False] * len(principal))
    count = len(unordered)
    distances = np.array([_distances(x, x, u) for x, u in zip(points.T, unordered, strict=True)])
    means, deviations = np.array([_LENGTH_PRIOR] * count + list(_VARIANCE_PRIORS)).T
    identity = np.eye(len(scores))

    def loss(logs: Floats) -> tuple[float, Floats]:
        # Rasmussen and Williams, Gaussian Processes for Machine Learning, equations 5.8 and 5.9.
        far = distances / np.exp(logs[:count, None, None])
        alone, together, noise = np.exp(logs[count:])
        decay = np.exp(-far)
        factors = (1 + far) * decay
        parts = (alone * factors.mean(0), together * factors.prod(0), noise * identity)
        root = cho_factor(sum(parts), lower=True, check_finite=False)
        inverse = cho_solve(root, identity, check_finite=False)
        weights = inverse @ scores
        pull = (inverse - np.outer(weights, weights)) / 2
        by_length = far * far * (alone / count * decay + parts[1] / (1 + far))
        slopes = [*np.tensordot(by_length, pull, 2), *(np.vdot(part, pull) for part in parts)]
        prior = (logs - means) / deviations
        value = (scores @ weights + prior @ prior) / 2 + np.log(np.diag(root[0])).sum()
        return value, np.array(slopes) + prior / deviations

    bounds = [(-4.0, 4.0)] * count + [(-8.0, 5.0)] * 3
    options = {"maxiter": _FIT_STEPS, "ftol": 1e-3}
    best = np.exp(minimize(loss, means, jac=True, bounds=bounds, options=options).x)
    return Kernel(axes, unordered, best[:count], *best[count:])


class GaussianProcess:
    def __init__(self, kernel: Kernel, points: Floats, scores: Floats) -> None:
        self._kernel, self._points = kernel, points
        covariance = kernel(points, points)
        self._root = np.linalg.cholesky(covariance + kernel.noise * np.eye(len(points)))
        self._weights = cho_solve((self._root, True), scores, check_finite=False)
        self.fitted: Floats = covariance @ self._weights  # the scores, with the noise taken out

    def most_promising(self, candidates: Floats, count: int, optimism: float) -> list[int]:
        """Those with the highest score at `optimism` standard deviations above the prediction.

        Each choice counts as a run, and so makes its neighbours less uncertain for the next.
        """
        kernel = self._kernel
        cross = kernel(self._points, candidates)
        means = self._weights @ cross
        known = solve_triangular(self._root, cross, lower=True, check_finite=False)
        variances = kernel.alone + kernel.together - np.square(known).sum(0)
        chosen: list[int] = []
        for _ in range(min(count, len(candidates))):
            if chosen:
                last = chosen[-1]
                row = kernel(candidates[[last]], candidates)[0] - known[:, last] @ known
                row /= np.sqrt(max(variances[last], 0) + kernel.noise)
                known, variances = np.vstack([known, row]), variances - row**2
                means[last] = -np.inf
            chosen.append(int(np.argmax(means + optimism * np.sqrt(np.maximum(variances, 0)))))
        return chosen


class Explorer:
    """All that it keeps is a cache: its choices follow from the runs and the seed alone."""

    def __init__(self, race: Race, seed: int) -> None:
        self._race, self._seed = race, seed

    @cached_property
    def _searches(self) -> dict[str, "_GroupSearch"]:
        race, grid = self._race, self._race.entrants
        assert isinstance(grid, Grid)
        if race.by is None:
            return {"": _GroupSearch(grid, race.sign, self._seed)}
        return {
            str(value): _GroupSearch(grid.pinned(race.by, value), race.sign, self._seed)
            for value in grid.knobs[race.by]
        }

    def _samples(self, runs: Sequence[Run]) -> list[tuple["_GroupSearch", list[Run]]]:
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


class _GroupSearch:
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

    def _surrogate(self, known: Sequence[Run]) -> tuple[list[Run], GaussianProcess]:
        fitted = known[: _batch(len(known), REFIT_GROWTH)[0]] or known
        state, kernel = self._kernel
        if kernel is None or state != [run.number for run in fitted]:
            unordered = np.array([not self._numeric[knob] for knob, _ in self._features])
            kernel = fit_kernel(*self._table(self._thinned(fitted, MOST_FITTED)), unordered)
            self._kernel = ([run.number for run in fitted], kernel)
        modelled = self._thinned(known, MOST_MODELLED)
        return modelled, GaussianProcess(kernel, *self._table(modelled))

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
