"""What `validate` and `calibrate` print."""

from collections.abc import Mapping, Sequence
from math import log
from pathlib import PurePath
from typing import Any

from rich.console import Console

from autotune.cli.terminal import heading, print_labelled, print_table, print_to_paste
from autotune.inputs.shell import shell_line

Result = Mapping[str, Any]

_COUNTS = {
    "missed_oom": "missed\nOOM",
    "false_oom": "false\nOOM",
    "good_picks": "good\npicks",
    "in_range": "in\nrange",
}
_MOST_CHANGES = 12
_MOST_UNPREDICTED = 3
_CONSTANTS = {
    "shipped": "With the shipped constants, which were fitted to the published runs.",
    "held out": "Each table is scored by constants that were fitted without it.",
}


def render_validation(result: Result, console: Console) -> None:
    console.print(_CONSTANTS.get(result["constants"], f"With the profile {result['constants']}."))
    for kind in dict.fromkeys(table["kind"] for table in result["tables"]):
        heading(console, f"{kind.capitalize()}: median errors, and counts of rows or sweeps")
        _print_scores(console, [table for table in result["tables"] if table["kind"] == kind])
    console.print()
    _print_notes(console, result)
    if result["worst"]:
        heading(console, "Worst rows")
        rows = [
            [
                PurePath(row["where"]).name,
                row["label"],
                f"{row['measured']:.4g} {row['unit']}",
                f"{row['predicted']:.4g}",
                f"{row['error']:+.0%}",
            ]
            for row in result["worst"]
        ]
        print_table(console, ["row", "run", "measured", "predicted", "error"], rows, left=(0, 1))
    if result["plot"]:
        console.print()
        print_to_paste(console, result["plot"], "Plot")


def _print_scores(console: Console, tables: Sequence[Result]) -> None:
    main = tables[0]["main"]
    others = list(dict.fromkeys(q for table in tables for q in table["errors"] if q != main))
    columns: dict[str, list[str]] = {}
    for name in others:  # each kind of memory reading is rare, so they share a column
        title = "memory" if name.endswith("memory") else name.replace(" ", "\n")
        columns.setdefault(title, []).append(name)
    rows = [
        [
            table["table"] + "*" * bool(table["halved_for"]),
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
    print_table(
        console,
        ["table", "rows", main.replace("throughput", "rate"), *columns, *_COUNTS.values()],
        rows,
    )


def _errors(table: Result, quantities: Sequence[str]) -> str:
    errors = [table["errors"][name] for name in quantities if name in table["errors"]]
    return " ".join("none" if error is None else f"{error:.1%}" for error in errors) or "-"


def _count(key: str, hits: int, of: int) -> str:
    if not of:
        return "-"
    return f"{hits / of:.0%}" if key == "in_range" else f"{hits}/{of}"


def _print_notes(console: Console, result: Result) -> None:
    tables = result["tables"]
    halved = [
        f"Only {t['table']} has {' and '.join(t['halved_for'])}." for t in tables if t["halved_for"]
    ]
    if halved:
        print_labelled(console, "*", ["Half the sweeps were left out at a time.", *halved])
    readings = [
        f"{t['table']}: {' and '.join(q.split()[0] for q in t['errors'] if q.endswith('memory'))}."
        for t in tables
        if any(quantity.endswith("memory") for quantity in t["errors"])
    ]
    print_labelled(console, "Memory", readings)
    failed = [
        f"{t['table']}: {t['failed_fit']['hits']} of {t['failed_fit']['of']}."
        for t in tables
        if t["failed_fit"]["of"]
    ]
    if failed:
        print_labelled(console, "Failed", ["Failed runs that were not predicted OOM:", *failed])
    if unpredicted := result["unpredicted"]:
        shown = unpredicted[:_MOST_UNPREDICTED]
        reasons = [f"{PurePath(row['where']).name}: {row['why']}" for row in shown]
        count = f"{len(unpredicted)} row(s) have no prediction, and count as wrong."
        print_labelled(console, "Warning", [count, *reasons], "yellow")


def render_calibration(result: Result, console: Console) -> None:
    if "readings" in result:
        console.print(f"Measured on {result['ranks']} x {result['gpu']}.")
        rows = [[r["probe"], r["size"], f"{r['rate']:,.3g}", r["unit"]] for r in result["readings"]]
        print_table(console, ["probe", "size", "rate", ""], rows, left=(0, 1, 3))
    else:
        console.print("Median error on these same runs. `autotune validate` scores it on others.")
        rows = [
            [row["table"], row["quantity"], f"{row['before']:.1%}", f"{row['after']:.1%}"]
            for row in result["errors"]
        ]
        print_table(console, ["table", "quantity", "before", "after"], rows, left=(0, 1))
    changes = sorted(result["changes"], key=lambda row: -abs(log(row["after"] / row["before"])))
    if changes:
        heading(console, "The constants that moved most")
        rows = [
            [row["constant"], row["scope"], f"{row['before']:.4g}", f"{row['after']:.4g}"]
            for row in changes[:_MOST_CHANGES]
        ]
        print_table(console, ["constant", "for", "before", "after"], rows, left=(0, 1))
    console.print()
    flag = shell_line(["--profile", result["profile"]])
    print_to_paste(console, f"{result['profile']}. Use it with {flag}", "Saved")
