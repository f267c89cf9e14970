"""Read tables of measured runs, of any kind, and score predictions against them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from pathlib import Path
from statistics import median
from unicodedata import normalize

from autotune.costs.constants import Constants
from autotune.costs.fitting.predictor import Estimate, Measurement, grouped_by
from autotune.errors import InvalidInput
from autotune.jobs.calibration import serving, training
from autotune.jobs.calibration.kind import Kind
from autotune.jobs.serving.local.job import FULL_CONTEXT
from autotune.specs.inputs.columns import IGNORED_KEYS, LABELS, check_columns
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.tables import Row, read_table
from autotune.specs.inputs.values import choice, number

STATUSES = ("ok", "oom", "failed", "suspect", FULL_CONTEXT)
_OWN_COLUMNS = ("source", "sweep", "status")
_MEMORY_COLUMNS = ("peak_memory_gib", "memory_kind")
_SERVING_COLUMNS = (
    "input_tokens",
    "gguf_type",
    "gpu_layers",
)  # a table without any holds training runs

LEAST_SWEEP_ROWS = 5
LEAST_SWEEP_SUCCESSES = 2
GOOD_PICK_MARGIN = 0.05


@dataclass(frozen=True, kw_only=True, eq=False)
class Run(Measurement):
    kind: Kind
    sweep: str | None  # rows of one sweep ran the same job, and compete
    where: str  # the file and line
    refusal: str | None  # why there is no case to predict


def read_runs(paths: Sequence[AnyPath], warn: Callable[[str], None] = lambda _: None) -> list[Run]:
    columns = {*_OWN_COLUMNS, *LABELS, *serving.KIND.columns, *training.KIND.columns}
    runs = []
    spellings: dict[str, str] = {}
    for path in dict.fromkeys(paths):
        rows = read_table(path, columns)
        for row in rows:  # labels that differ only as typed are one label
            for key in row.keys() & {"source", "sweep"}:
                row[key] = spellings.setdefault(normalize("NFKC", row[key]).casefold(), row[key])
        serves = any(column in row for row in rows for column in _SERVING_COLUMNS)
        kind = serving.KIND if serves else training.KIND
        check_columns(path, rows, (*_OWN_COLUMNS, *kind.columns, _SERVING_COLUMNS[0]), warn, LABELS)
        if unknown := sum("peak_memory_gib" in row and "memory_kind" not in row for row in rows):
            warn(
                f"The peak_memory_gib of {unknown} row(s) of {path} is not used. Give it a "
                "memory_kind: allocated, reserved or device."
            )
        table = [_run(kind, row, Path(path).stem) for row in rows]
        if suspect := sum(run.status == "suspect" for run in table):
            warn(f"{suspect} row(s) of {path} are marked as suspect, and are left out.")
        if not any(run.case for run in table):
            raise InvalidInput(f"{table[0].where}: {table[0].refusal}")
        runs += [run for run in table if run.status != "suspect"]
    if not runs and paths:
        raise InvalidInput("Every row is marked as suspect, so there is nothing to score.")
    return runs


def grouped(runs: Sequence[Run], key: str) -> dict[str, list[Run]]:
    """By `table` or `sweep`, in order of appearance."""
    groups = grouped_by(runs, attrgetter(key))
    return {name: own for name, own in groups.items() if name is not None}


def by_kind(runs: Sequence[Run]) -> list[tuple[Kind, list[Run]]]:
    kinds = {run.kind.constants.section: run.kind for run in runs}
    return [(kind, [run for run in runs if run.kind is kind]) for kind in kinds.values()]


def table_weights(texts: Sequence[str], runs: Sequence[Run]) -> dict[str, float]:
    """From texts such as "nanotron=0.25"."""
    weights = {}
    for text in texts:
        name, equals, weight = text.rpartition("=")
        if not equals:
            raise InvalidInput(f"A weight is a table's name and a number, as in {text}=0.5.")
        table = choice("table", name, list(grouped(runs, "table")))
        weights[table] = number("weight", weight, low=0, high=100)
    return weights


def _asked_for(kind: Kind, row: Row) -> dict[str, float]:
    """Returns the memory that a run needed at the least. Its cell may just say "OOM"."""
    try:
        return kind.measured({key: row[key] for key in _MEMORY_COLUMNS if key in row})
    except InvalidInput:
        return {}


def _run(kind: Kind, row: Row, file_name: str) -> Run:
    with row.blamed():
        status = choice("status", row.get("status", "ok"), STATUSES)
        status = "ok" if status == FULL_CONTEXT else status
        measured = kind.measured(row) if status == "ok" else {}
        if status == "ok" and not measured:
            raise InvalidInput(
                "this run has no measurement, such as step_seconds or output_tokens_per_second. "
                "Give one, or set its status to oom or failed."
            )
    case, refusal = None, None
    try:
        case = kind.case({key: value for key, value in row.items() if key not in LABELS})
    except InvalidInput as error:
        refusal = str(error)
    return Run(
        kind=kind,
        table=row.get("source", file_name),
        sweep=row.get("sweep"),
        where=row.where,
        status=status,
        measured=measured,
        at_least=_asked_for(kind, row) if status == "oom" else {},
        repeats=frozenset(
            item for item in row.items() if item[0] not in IGNORED_KEYS or item[0] == "status"
        ),
        case=case,
        refusal=refusal,
    )


Estimates = Mapping[Run, Estimate]


@dataclass(frozen=True)
class Count:
    hits: int
    of: int


@dataclass(frozen=True, kw_only=True)
class Scores:
    rows: int
    unpredicted: int
    errors: dict[str, float]  # median of |predicted / measured - 1|, by quantity
    missed_oom: Count  # `oom` rows predicted to fit
    false_oom: Count  # `ok` rows predicted not to
    failed_fit: Count  # `failed` rows predicted to fit; some sources hide their OOMs among these
    good_picks: Count
    in_range: Count


def estimate_all(runs: Sequence[Run], constants: Constants) -> dict[Run, Estimate]:
    return {run: run.kind.estimate_case(run.case, constants) for run in runs if run.case}


def error(run: Run, estimates: Estimates, quantity: str) -> float:
    """Signed: above 0 where the prediction is too high."""
    predicted = estimates[run].values.get(quantity, inf) if run in estimates else inf
    return predicted / run.measured[quantity] - 1


def score(runs: Sequence[Run], estimates: Estimates) -> Scores:
    """Of runs of one kind."""
    kind = runs[0].kind
    errors = {
        quantity: median(sizes)
        for quantity in kind.quantities
        if (sizes := [abs(error(r, estimates, quantity)) for r in runs if quantity in r.measured])
    }

    def wrong_verdicts(status: str) -> Count:
        rows = [run for run in runs if run.status == status]
        wrong = [r not in estimates or _fits(r, estimates) != (status == "ok") for r in rows]
        return _count(wrong)

    sweeps = [sweep for sweep in grouped(runs, "sweep").values() if _is_contest(sweep)]
    return Scores(
        rows=len(runs),
        unpredicted=sum(run not in estimates for run in runs),
        errors=errors,
        missed_oom=wrong_verdicts("oom"),
        false_oom=wrong_verdicts("ok"),
        failed_fit=wrong_verdicts("failed"),
        good_picks=_count([_picks_well(sweep, estimates) for sweep in sweeps]),
        in_range=_count([_in_range(run, estimates) for run in runs if kind.main in run.measured]),
    )


def _count(outcomes: Sequence[bool]) -> Count:
    return Count(sum(outcomes), len(outcomes))


def _fits(run: Run, estimates: Estimates) -> bool:
    return run in estimates and estimates[run].memory_share <= 1


def _in_range(run: Run, estimates: Estimates) -> bool:
    bounds = estimates[run].range if run in estimates else None
    return bounds is not None and bounds[0] <= run.measured[run.kind.main] <= bounds[1]


def _is_contest(sweep: Sequence[Run]) -> bool:
    successes = sum(run.kind.main in run.measured for run in sweep)
    decided = successes + sum(run.status == "oom" for run in sweep)
    return decided >= LEAST_SWEEP_ROWS and successes >= LEAST_SWEEP_SUCCESSES


def _picks_well(sweep: Sequence[Run], estimates: Estimates) -> bool:
    main, power = sweep[0].kind.main, -1 if sweep[0].kind.higher_is_better else 1
    costs = {run: run.measured[main] ** power for run in sweep if main in run.measured}
    offered = [run for run in sweep if run.status != "failed" and _fits(run, estimates)]
    if not offered:
        return False
    pick = min(offered, key=lambda run: estimates[run].values[main] ** power)
    return costs.get(pick, inf) <= min(costs.values()) * (1 + GOOD_PICK_MARGIN)
