"""Describe the results of `validate` and `calibrate`."""

from collections.abc import Mapping, Sequence
from math import log
from pathlib import PurePath
from typing import Any

from autotune.jobs.calibration.kernels_fit import describe_kernels
from autotune.reports.description import Description, Note, Paste, Row, Section, Table
from autotune.specs.inputs.shell import shell_line

Result = Mapping[str, Any]

_COUNTS = {
    "missed_oom": "missed\nOOM",
    "false_oom": "false\nOOM",
    "good_picks": "good\npicks",
    "in_range": "in\nrange",
}
_MOST_CHANGES = 12
_LEAST_CHANGE = 0.02
_MOST_UNPREDICTED = 3
_SHIPPED = "With the shipped constants, which were fitted to the published runs."


def describe_validation(result: Result) -> Description:
    sections = [
        Section(
            [_scores([table for table in result["tables"] if table["kind"] == kind])],
            f"{kind.capitalize()}: median errors, and counts of rows or sweeps",
        )
        for kind in dict.fromkeys(table["kind"] for table in result["tables"])
    ]
    sections.append(Section(_notes(result)))
    sections += describe_kernels(result["kernels"]) if "kernels" in result else []
    if rows := [_worst(row) for row in result["worst"]]:
        table = Table(["row", "run", "measured", "predicted", "error"], rows, left=(0, 1))
        sections.append(Section([table], "Worst rows"))
    if result["plot"]:
        sections.append(Section([Paste("Plot", [result["plot"]])]))
    constants = result["constants"]
    title = _SHIPPED if constants == "shipped" else f"With the profile {constants}."
    return Description(title, sections)


def _worst(row: Result) -> Row:
    figures = f"{row['measured']:.4g} {row['unit']}", f"{row['predicted']:.4g}"
    return Row([PurePath(row["where"]).name, row["label"], *figures, f"{row['error']:+.0%}"])


def _scores(tables: Sequence[Result]) -> Table:
    main = tables[0]["main"]
    others = list(dict.fromkeys(q for table in tables for q in table["errors"] if q != main))
    columns: dict[str, list[str]] = {}
    for name in others:  # each kind of memory reading is rare, so they share a column
        title = "memory" if name.endswith("memory") else name.replace(" ", "\n")
        columns.setdefault(title, []).append(name)
    rows = [
        [
            table["table"],
            str(table["rows"]),
            *(_errors(table, names) for names in ([main], *columns.values())),
            *(_count(key, table[key]["hits"], table[key]["of"]) for key in _COUNTS),
        ]
        for table in tables
    ]
    if len(tables) > 1:
        sums = {
            key: [sum(t[key][part] for t in tables) for part in ("hits", "of")] for key in _COUNTS
        }
        blanks = [""] * (1 + len(columns))
        counts = [_count(key, *both) for key, both in sums.items()]
        rows.append(["all", str(sum(table["rows"] for table in tables)), *blanks, *counts])
    titles = ["table", "rows", main.replace("throughput", "rate"), *columns, *_COUNTS.values()]
    return Table(titles, [Row(cells) for cells in rows])


def _errors(table: Result, quantities: Sequence[str]) -> str:
    errors = [table["errors"][name] for name in quantities if name in table["errors"]]
    return " ".join("none" if error is None else f"{error:.1%}" for error in errors) or "-"


def _count(key: str, hits: int, of: int) -> str:
    if not of:
        return "-"
    return f"{hits / of:.0%}" if key == "in_range" else f"{hits}/{of}"


def _notes(result: Result) -> list[Note]:
    tables = result["tables"]
    readings = [
        f"{t['table']}: {' and '.join(q.split()[0] for q in t['errors'] if q.endswith('memory'))}."
        for t in tables
        if any(quantity.endswith("memory") for quantity in t["errors"])
    ]
    failed = [
        f"{t['table']}: {t['failed_fit']['hits']} of {t['failed_fit']['of']}."
        for t in tables
        if t["failed_fit"]["of"]
    ]
    notes = [
        Note("Memory", readings),
        Note("Failed", failed and ["Failed runs that were not predicted OOM:", *failed]),
    ]
    if unpredicted := result["unpredicted"]:
        shown = unpredicted[:_MOST_UNPREDICTED]
        reasons = [f"{PurePath(row['where']).name}: {row['why']}" for row in shown]
        count = f"{len(unpredicted)} row(s) have no prediction, and count as wrong."
        notes.append(Note("Warning", [count, *reasons], "warning"))
    return notes


def describe_calibration(result: Result) -> Description:
    if "readings" in result:
        title = f"Measured on {result['ranks']} x {result['gpu']}."
        rows = [
            Row([r["probe"], r["size"], f"{r['rate']:,.3g}", r["unit"]]) for r in result["readings"]
        ]
        table = Table(["probe", "size", "rate", ""], rows, left=(0, 1, 3))
    else:
        title = "Median error on these same runs. `autotune validate` scores it on others."
        table = _before_and_after(
            result["errors"], {"table": "table", "quantity": "quantity"}, ".1%"
        )
    sections = [Section([table])]
    if inferred := result.get("inferred"):
        sections.append(Section(_inferred(inferred), "The software that these runs point to"))
    changes = sorted(result["changes"], key=lambda row: -abs(log(row["after"] / row["before"])))
    changes = [row for row in changes if abs(log(row["after"] / row["before"])) > _LEAST_CHANGE]
    if changes:
        titles = {"constant": "constant", "scope": "for"}
        table = _before_and_after(changes[:_MOST_CHANGES], titles, ".4g")
        sections.append(Section([table], "The constants that moved most"))
    flag = shell_line(["--profile", result["profile"]])
    saved = Paste("Saved", [f"{result['profile']}. Use it with {flag}"])
    return Description(title, [*sections, Section([saved])])


def _inferred(inferred: Sequence[Result]) -> list[Table | Note]:
    rows = [
        Row([e["software"], e["setting"], str(e["value"]).lower(), f"{min(e['chance'], 0.99):.0%}"])
        for e in inferred
    ]
    note = (
        "With this profile, predictions and exports use these settings unless you name others. "
        "If one is wrong, state it in a column of the runs and calibrate again."
    )
    return [
        Table(["framework", "setting", "value", "chance"], rows, left=(0, 1, 2)),
        Note("Note", [note]),
    ]


def _before_and_after(entries: Sequence[Result], titles: Mapping[str, str], spec: str) -> Table:
    rows = [
        Row(
            [
                *(each[key] for key in titles),
                format(each["before"], spec),
                format(each["after"], spec),
            ]
        )
        for each in entries
    ]
    return Table([*titles.values(), "before", "after"], rows, left=(0, 1))
