"""Read tables of measured runs, of any kind."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from autotune.calibration import serving, training
from autotune.calibration.kind import Case, Kind
from autotune.errors import InvalidInput
from autotune.inputs.columns import LABELS, check_columns
from autotune.inputs.files import AnyPath
from autotune.inputs.tables import Row, read_table
from autotune.inputs.values import choice, number

STATUSES = ("ok", "oom", "failed")
_OWN_COLUMNS = ("source", "sweep", "status")
_SERVING_COLUMN = "input_tokens"  # a table without it holds training runs


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    kind: Kind
    table: str
    sweep: str | None  # rows of one sweep ran the same job, and compete
    where: str  # the file and line
    status: str
    measured: dict[str, float]  # by quantity
    case: Case | None
    refusal: str | None  # why there is no case to predict


def read_runs(paths: Iterable[AnyPath], warn: Callable[[str], None] = lambda _: None) -> list[Run]:
    columns = {*_OWN_COLUMNS, *LABELS, *serving.KIND.columns, *training.KIND.columns}
    runs = []
    spellings: dict[str, str] = {}
    for path in dict.fromkeys(paths):
        rows = read_table(path, columns)
        for row in rows:  # labels that differ only as typed are one label
            for key in row.keys() & {"source", "sweep"}:
                row[key] = spellings.setdefault(normalize("NFKC", row[key]).casefold(), row[key])
        kind = serving.KIND if any(_SERVING_COLUMN in row for row in rows) else training.KIND
        check_columns(path, rows, (*_OWN_COLUMNS, *kind.columns, _SERVING_COLUMN), warn, LABELS)
        table = [_run(kind, row, Path(path).stem) for row in rows]
        if not any(run.case for run in table):
            raise InvalidInput(f"{table[0].where}: {table[0].refusal}")
        runs += table
    return runs


def grouped(runs: Sequence[Run], key: str) -> dict[str, list[Run]]:
    """By `table` or `sweep`, in order of appearance."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if (name := getattr(run, key)) is not None:
            groups.setdefault(name, []).append(run)
    return groups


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


def _run(kind: Kind, row: Row, file_name: str) -> Run:
    with row.blamed():
        status = choice("status", row.get("status", "ok"), STATUSES)
        measured = kind.measured(row) if status == "ok" else {}
        if status == "ok" and not measured:
            raise InvalidInput(
                "this run has no measurement, such as step_seconds or output_tokens_per_second. "
                "Give one, or set its status to oom or failed."
            )
    case, refusal = None, None
    try:
        case = kind.case(
            {key: value for key, value in row.items() if key not in (*LABELS, "status")}
        )
    except InvalidInput as error:
        refusal = str(error)
    return Run(
        kind=kind,
        table=row.get("source", file_name),
        sweep=row.get("sweep"),
        where=row.where,
        status=status,
        measured=measured,
        case=case,
        refusal=refusal,
    )
