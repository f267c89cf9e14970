"""Fit the cost model's constants to timed kernels, and score it on them."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from math import exp, isclose
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.costs import profile as profiles
from autotune.costs.constants import DEFAULT, Constants, Prior, Values
from autotune.costs.families import ENGINES, family_of, nearest_value, network_scopes, scopes_of
from autotune.costs.fitting.solver import Array, solve
from autotune.costs.profile import KERNELS
from autotune.errors import InvalidInput
from autotune.jobs.calibration.kernels import Collective, Timing, predictions, read_timings
from autotune.reports.description import Note, Row, Section, Table
from autotune.specs.hardware.catalogue import catalogue
from autotune.specs.hardware.cluster import Gpu
from autotune.specs.inputs.files import AnyPath

# Later tables build on the constants of earlier ones.
TABLES = (
    "elementwise",
    "transfers",
    "matmul",
    "experts",
    "attention",
    "decode",
    "latent",
    "collectives",
    "dispatch",
)
_NOISE = 0.08  # the error of a row beyond which the fit heeds it less and less
_ROWS_PER_READING = 4  # neighbouring shapes err alike, so that this many count as one
_DOUBT = 0.3  # how far all of a doubted source's rows may be off together
_DOUBTED_WEIGHT = 0.3
_SITE_SPREAD = 0.5
_LEAST_SPREAD = 1e-4
_STEP = 1e-3
_LIMIT_WEIGHT = 1e4
_ESTIMATED = {"cpu", "unthrottled"}  # scopes that no table informs

Result = dict[str, Any]

_TITLES = {
    "elementwise": "element-wise",
    "transfers": "host transfers",
    "decode": "decode attention",
    "latent": "latent decode",
}
_LARGE_MESSAGE_BYTES = 2**20


def fit_kernels(
    timings: Sequence[Timing],
    start: Constants,
    *,
    one_site: bool,
    doubted: Collection[str] = (),
    tables: Sequence[str] = TABLES,
) -> Constants:
    """Returns the constants that best explain the timings, without straying far from `start`.

    For `one_site`, only the values of the GPUs measured move. Otherwise each constant moves for all
    GPUs together, and for each family and engine against the rest. `doubted` sources inform how
    time varies with the shape, but hardly its level.
    """
    for table in tables:
        if own := [each for each in timings if each.table == table and each.fitted]:
            start = _Fit(table, own, start, one_site, doubted).solve()
    seen = {f"{each.gpu.name}/{each.table}" for each in timings} if one_site else set()
    return start.updated({}, frozenset(seen))


class _Fit:
    """The unknowns that one table of timings informs, and how each timing follows them."""

    def __init__(
        self,
        table: str,
        timings: Sequence[Timing],
        start: Constants,
        one_site: bool,
        doubted: Collection[str],
    ) -> None:
        self.timings, self.start, self.one_site = timings, start, one_site
        self.measured = np.log([each.seconds for each in timings])
        self.spreads: dict[Hashable, float] = {}  # of each unknown
        self.rows: dict[str, dict[str, list[int]]] = {}  # that each constant's scopes inform
        self.origins: dict[tuple[str, str], float] = {}  # the values to fit, by name and scope
        here = self._logs(start)
        for name, prior in KERNELS.priors.items():
            if prior.table == table:
                self._enlist(name, prior, self._slope(name, start, here) != 0)
        self.sources: dict[Hashable, list[int]] = defaultdict(list)
        self.weights = np.full(len(timings), 1.0 if one_site else 1 / _ROWS_PER_READING)
        for index, each in enumerate(timings):
            if each.source in doubted:
                self.sources[None, each.source, each.gpu.name].append(index)
                self.weights[index] *= _DOUBTED_WEIGHT
        self.spreads |= dict.fromkeys(self.sources, _DOUBT)
        self.columns = {key: column for column, key in enumerate(self.spreads)}
        # The log of each value moves by a sum of unknowns, and may not pass its limit.
        self.sums = np.zeros((len(self.origins), len(self.columns)))
        for line, key in zip(self.sums, self.origins, strict=True):
            line[[self.columns[u] for u in self._unknowns(*key) if u in self.columns]] = 1
        limits = [KERNELS.priors[name].most_for(scope) for name, scope in self.origins]
        self.room = np.log(np.divide(limits, list(self.origins.values())))

    def solve(self) -> Constants:
        spreads = np.maximum(list(self.spreads.values()), _LEAST_SPREAD)
        limited = np.isfinite(self.room)
        sums, room = self.sums[limited], self.room[limited]

        # Passing a limit counts as one more error, of a very great weight.
        def errors(moves: Array) -> Array:
            return np.concatenate([self._errors(moves), np.maximum(sums @ moves - room, 0)])

        def slopes(moves: Array) -> Array:
            return np.vstack([self._slopes(moves), sums * (sums @ moves > room)[:, None]])

        moves = np.zeros(len(spreads))
        # The loss starts wide, so that a machine far from the start is not taken for outliers.
        widest = max(_NOISE, float(np.median(abs(self._errors(moves)))))
        for noise in dict.fromkeys((widest, _NOISE)):
            weights = self.weights * ((noise / _NOISE) ** 2 if self.one_site else 1)
            moves, _ = solve(
                errors,
                spreads,
                noise=np.concatenate([np.full(len(weights), noise), np.ones(len(room))]),
                weights=np.concatenate([weights, np.full(len(room), _LIMIT_WEIGHT)]),
                slopes=slopes,
                start=moves,
            )
        return self._constants(np.minimum(self.sums @ moves, self.room))

    def _enlist(self, name: str, prior: Prior, depends: NDArray[np.bool_]) -> None:
        """Finds the scopes in which the timings depend on this constant."""
        rows: dict[str, list[int]] = defaultdict(list)
        chains: dict[Hashable, list[str]] = {}
        for index in map(int, np.flatnonzero(depends)):
            each = self.timings[index]
            network = each.work.cluster.network if isinstance(each.work, Collective) else None
            key = id(each.gpu), each.engine, network
            if key not in chains:
                chains[key] = self._scopes(prior, *key[1:], each.gpu)
            rows[chains[key][0]].append(index)
        if not self.one_site:
            for scope in [each for each in prior.values if each not in _ESTIMATED]:
                self.origins[name, scope] = self.start.values[name][scope]
        for own, *scopes in chains.values():
            self.spreads |= self._unknowns(name, own)
            if self.one_site or prior.scope_spread:
                plain = [scope for scope in scopes if "/" not in scope]
                self.origins[name, own.partition("/")[0]] = nearest_value(self.start, name, plain)
                self.origins[name, own] = nearest_value(self.start, name, scopes)
            if self.one_site and prior.by == "engine":  # the engines' kernels move with the rest
                for engine in ENGINES:
                    theirs = [each for scope in plain for each in (f"{scope}/{engine}", scope)]
                    scope = f"{own.partition('/')[0]}/{engine}"
                    self.origins[name, scope] = nearest_value(self.start, name, theirs)
        self.rows[name] = rows

    def _scopes(self, prior: Prior, engine: str, network: str | None, gpu: Gpu) -> list[str]:
        """Returns the scope that the fit writes, and then those that the model reads."""
        if prior.by == "network":
            scopes = network_scopes(gpu, network)
            own = scopes[1]
        else:
            scopes = scopes_of(gpu, engine if prior.by == "engine" else "")
            own = next(scope for scope in scopes if scope.partition("/")[0] == family_of(gpu))
        if self.one_site and (gpu.name in catalogue() or gpu.generation == "cpu"):
            own = scopes[0]
        elif self.one_site and prior.by != "network":  # a GPU from a file has no scope of its own
            own = next(scope for scope in scopes if not scope.startswith(gpu.name))
        return [own, *scopes]

    def _unknowns(self, name: str, scope: str) -> dict[Hashable, float]:
        """Returns those whose sum is the log of the constant's move in this scope."""
        prior, (place, _, engine) = KERNELS.priors[name], scope.partition("/")
        spread = prior.scope_spread
        if self.one_site:
            spread = prior.site_spread or _SITE_SPREAD
            return {(name, place): spread} | ({(name, scope): spread / 3} if engine else {})
        found: dict[Hashable, float] = {(name, None): prior.spread}
        if spread and place != DEFAULT:
            found[name, place] = spread
        return found | ({(name, f"/{engine}"): spread, (name, scope): spread} if engine else {})

    def _constants(self, moved: Array) -> Constants:
        values: Values = defaultdict(dict)
        for ((name, scope), origin), move in zip(self.origins.items(), moved, strict=True):
            values[name][scope] = origin * exp(move)
        return self.start.updated(values)

    def _logs(self, constants: Constants) -> Array:
        return np.log(predictions(self.timings, constants))

    def _errors(self, moves: Array) -> Array:
        errors = self._logs(self._constants(self.sums @ moves)) - self.measured
        for key, rows in self.sources.items():
            errors[rows] += moves[self.columns[key]]
        return errors

    def _slopes(self, moves: Array) -> Array:
        constants = self._constants(self.sums @ moves)
        here = self._logs(constants)
        slopes = np.zeros((len(here), len(moves)))
        for name, scopes in self.rows.items():
            informed = [row for rows in scopes.values() for row in rows]
            slope = np.zeros(len(here))
            slope[informed] = self._slope(name, constants, here[informed], informed)
            for scope, rows in scopes.items():
                for key in self._unknowns(name, scope):
                    slopes[rows, self.columns[key]] = slope[rows]
        for key, rows in self.sources.items():
            slopes[rows, self.columns[key]] = 1
        return slopes

    def _slope(
        self, name: str, constants: Constants, here: Array, rows: list[int] | None = None
    ) -> Array:
        """A row takes each constant from one scope, so that one nudge gives every scope's slope."""
        nudged = {scope: value * exp(_STEP) for scope, value in constants.values[name].items()}
        timings = self.timings if rows is None else [self.timings[row] for row in rows]
        return (np.log(predictions(timings, constants.updated({name: nudged}))) - here) / _STEP


def validate_kernels(
    paths: Sequence[AnyPath],
    *,
    profile: AnyPath | None = None,
    worst: int = 5,
) -> Result:
    timings, unpriced = _read(paths)
    predicted = predictions(timings, KERNELS.load(profile))
    errors = predicted / [each.seconds for each in timings] - 1
    return {
        "scores": [
            {"operation": operation, "gpu": gpu, "rows": len(rows)}
            | {"error": float(np.median(abs(errors[rows]))), "bias": float(np.median(errors[rows]))}
            for (operation, gpu), rows in _grouped(timings).items()
        ],
        "worst": [
            {
                "where": timings[row].where,
                "gpu": timings[row].gpu.name,
                "measured_microseconds": timings[row].seconds * 1e6,
                "predicted_microseconds": float(predicted[row]) * 1e6,
                "error": float(errors[row]),
            }
            for row in np.argsort(-abs(np.log1p(errors)))[:worst]
        ],
        "unpredicted": unpriced,
    }


def calibrate_kernels(
    paths: Sequence[AnyPath], *, profile: AnyPath | None = None
) -> tuple[profiles.Section, list[Result], list[Result]]:
    """Returns the profile's section, the errors before and after, and the constants that moved."""
    timings = _read(paths)[0]
    start = KERNELS.load(profile)
    fitted = fit_kernels(timings, start, one_site=True)
    measured = [each.seconds for each in timings]
    before, after = (abs(predictions(timings, each) / measured - 1) for each in (start, fitted))
    errors = [
        {"table": gpu, "quantity": operation}
        | {"before": float(np.median(before[rows])), "after": float(np.median(after[rows]))}
        for (operation, gpu), rows in _grouped(timings).items()
    ]
    return section_of(fitted, KERNELS.shipped), errors, changes_of(timings, start, fitted)


def section_of(fitted: Constants, base: Constants) -> tuple[Values, frozenset[str]]:
    values = {
        name: changed
        for name, scopes in fitted.values.items()
        if (changed := {s: v for s, v in scopes.items() if v != base.values[name].get(s)})
    }
    return values, fitted.fitted_on - base.fitted_on


def changes_of(timings: Sequence[Timing], before: Constants, after: Constants) -> list[Result]:
    """Lists the values that changed for the GPUs measured."""
    changes = []
    networks = {
        each.gpu.name: each.work.cluster.network
        for each in timings
        if isinstance(each.work, Collective) and each.work.cluster.nodes > 1
    }
    for name, gpu in {each.gpu.name: each.gpu for each in timings}.items():
        for constant, prior in KERNELS.priors.items():
            on_network = prior.by == "network"
            scopes = network_scopes(gpu, networks.get(name)) if on_network else scopes_of(gpu)
            old, new = (nearest_value(each, constant, scopes) for each in (before, after))
            if not isclose(old, new, rel_tol=0.005):
                changes.append({"constant": constant, "scope": name, "before": old, "after": new})
    return changes


def describe_kernels(result: Mapping[str, Any]) -> list[Section]:
    rows = [
        Row([e["operation"], e["gpu"], str(e["rows"]), f"{e['error']:.1%}", f"{e['bias']:+.1%}"])
        for e in result["scores"]
    ]
    legend = "A positive bias means that the predictions are too slow."
    table = Table(["operation", "GPU", "rows", "error", "bias"], rows, left=(0, 1), legend=legend)
    sections = [Section([table], "Kernels: median errors")]
    if unpriced := result["unpredicted"]:
        first = f"{PurePath(unpriced[0]['where']).name}: {unpriced[0]['why']}."
        lines = [f"{len(unpriced)} row(s) have no prediction, and are not scored.", first]
        sections.append(Section([Note("Warning", lines, "warning")]))
    if worst := [_worst(each) for each in result["worst"]]:
        table = Table(["row", "GPU", "measured us", "predicted", "error"], worst, left=(0, 1))
        sections.append(Section([table], "Worst kernels"))
    return sections


def _worst(row: Result) -> Row:
    times = (f"{row[f'{which}_microseconds']:,.1f}" for which in ("measured", "predicted"))
    return Row([PurePath(row["where"]).name, row["gpu"], *times, f"{row['error']:+.0%}"])


def _read(paths: Sequence[AnyPath]) -> tuple[list[Timing], list[dict[str, str]]]:
    timings, unpriced = read_timings(paths)
    if not timings:
        raise InvalidInput(f"{unpriced[0]['where']}: {unpriced[0]['why']}.")
    return timings, unpriced


def _grouped(timings: Sequence[Timing]) -> dict[tuple[str, str], list[int]]:
    """Returns the rows of each operation and GPU."""
    groups = defaultdict(list)
    for row, each in enumerate(timings):
        title = _TITLES.get(each.table, each.table)
        if isinstance(each.work, Collective) and each.table == "collectives":
            title += " from 1 MiB" if each.work.bytes >= _LARGE_MESSAGE_BYTES else " under 1 MiB"
        groups[TABLES.index(each.table), title, each.gpu.name].append(row)
    return {key[1:]: groups[key] for key in sorted(groups)}
