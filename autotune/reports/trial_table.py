"""A study's trials as a table, and as CSV that a spreadsheet opens safely."""

import csv
import io
import json
from typing import Any

from autotune.tuning.storage.studies import Record

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def trial_rows(record: Record) -> list[dict[str, Any]]:
    """The same columns in every row. A setting or figure never displaces one of ours."""
    rows = []
    for run in record.runs:
        outcome = run.outcome
        ours = {
            "trial": run.number,
            "basis": record.basis,
            "status": outcome.status.value if outcome else "running",
            "purpose": run.purpose,
            record.metric: outcome and outcome.value,
            "reason": outcome.reason if outcome else "",
        }
        figures = outcome.figures.items() if outcome else ()
        theirs = {k: v for k, v in figures if isinstance(v, int | float) and k not in ours}
        theirs = {
            f"{key}_setting" if key in ours else key: v for key, v in run.settings.items()
        } | {key: value for key, value in theirs.items() if key not in run.settings}
        rows.append(ours | theirs)
    columns = dict.fromkeys(column for row in rows for column in row)
    return [columns | row for row in rows]


def trials_csv(record: Record) -> str:
    rows = trial_rows(record)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, rows[0] if rows else ()))
    writer.writerows(map(_inert, row.values()) for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        value = json.dumps(value)
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return "'" + value
    return value
