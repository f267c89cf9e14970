"""Describe a comparison of clusters, and the days and cost of an answer."""

from collections.abc import Callable, Mapping
from math import ceil, floor, log10
from typing import Any

from autotune.reports.answer import Namer, status_cell
from autotune.reports.description import (
    Caption,
    Item,
    Note,
    Point,
    Row,
    Section,
    Table,
    Tradeoff,
)
from autotune.reports.words import count, figure

Config = Mapping[str, Any]

_COST_OF_A_MILLION = ("cost_per_million_tokens", " a million tokens")


def cost_in_words(budget: Config | None, figures: Config) -> list[str]:
    if not budget or not (budget["price"] or budget["train_tokens"]):
        return []
    if not budget["train_tokens"]:
        hour, million = (figure(figures[k]) for k in ("cost_per_hour", "cost_per_million_tokens"))
        return [f"{hour} an hour, or {million} a million tokens."]
    priced = f", and cost {_likely(figures, 'cost')}" if budget["price"] else ""
    deadline = f" The deadline is {budget['deadline']:g} days." if budget["deadline"] else ""
    return [
        f"{budget['train_tokens']:,} tokens take {_likely(figures, 'train_days', ' days')} and "
        f"{count(figures['gpu_hours'])} GPU-hours{priced}.{deadline}",
        "That leaves out restarts, checkpoints and evaluation.",
    ]


def _likely(figures: Config, key: str, unit: str = "") -> str:
    ends = " to ".join(map(count, figures.get(f"{key}_range", ())))
    return count(figures[key]) + unit + (f" (likely {ends})" if ends else "")


def cluster_sections(config: Config, name: Namer) -> list[Section]:
    """Returns the table of clusters with the choice among them, and its chart, or nothing."""
    evidence = config["evidence"]
    if not (cells := evidence.get("by_cluster")):
        return []
    budget = evidence["budget"]
    scales = len({cell["gpus"] for cell in cells.values()}) > 1 and any(
        cell["evidence"]["figures"].get("scaling_efficiency", 1) != 1 for cell in cells.values()
    )
    columns = _columns(budget, "engine" in config, scales)
    rows = [_row(label, cell, columns, name) for label, cell in cells.items()]
    statuses = {cell["evidence"]["status"] for cell in cells.values()}
    legend = [
        "Likely ranges are in brackets",
        scales and "scaling is the speed of a GPU, against that in the smallest cluster",
        any(c["evidence"]["level"] for c in cells.values()) and "~ level with the choice",
        "late" in statuses and "! misses the deadline",
    ]
    table = Table(
        ["predicted", *columns, ""],
        rows,
        legend="; ".join(each for each in legend if each),
        left=(0,),
    )
    choice = Note("Choice", evidence["why_this_cluster"])
    clusters = {(cell["gpu"], cell["gpus"]) for cell in cells.values()}
    charts = _chart(cells, budget) if len(clusters) > 1 else []
    return [Section([table]), Section([choice]), _prices(cells, budget), *charts]


def _prices(cells: Config, budget: Config) -> Section:
    """Says what a GPU-hour was taken to cost, and names the cheapest cluster that will do."""
    prices, costs = {}, {}
    key, unit = ("cost", "") if budget["train_tokens"] else _COST_OF_A_MILLION
    longest = max(c.get("seq_len", 0) for c in cells.values() if c["evidence"]["status"] == "ok")
    for label, cell in cells.items():
        if hourly := (figures := cell["evidence"]["figures"]).get("cost_per_hour"):
            prices[cell.get("instance") or cell["gpu"]] = hourly / (cell["gpus"] or 1)
        if cell["evidence"]["status"] == "ok" and cell.get("seq_len", 0) == longest:
            costs[label] = figures[key]
    cheapest = min(costs, key=costs.__getitem__)
    listed = ", ".join(f"{price:g} on {name}" for name, price in prices.items())
    in_time = " that meets the deadline" if budget["deadline"] else ""
    unit = unit if budget["price"] else f" GPU-hours{unit}"
    sentences = [
        f"A GPU-hour costs {listed}." if budget["price"] else "None was given with --price.",
        f"The cheapest{in_time} is {cheapest}, at {count(costs[cheapest])}{unit}.",
    ]
    return Section([Note("Prices", sentences)], detail=True)


def _columns(budget: Config, serves: bool, scales: bool) -> dict[str, str]:
    columns = {"tokens/s": "output_tokens_per_second" if serves else "tokens_per_second"}
    columns |= {"scaling": "scaling_efficiency"} if scales else {}
    if not budget["train_tokens"]:
        if budget["price"]:
            return columns | {"cost/h": "cost_per_hour", "cost/M tokens": "cost_per_million_tokens"}
        return columns | {"GiB": "peak_memory_gib", "GPU-h/M tokens": "cost_per_million_tokens"}
    columns |= {"days": "train_days", "GPU-h": "gpu_hours"}
    return columns | ({"cost": "cost"} if budget["price"] else {})


def _row(label: str, cell: Config, columns: Mapping[str, str], name: Namer) -> Row:
    evidence, figures = cell["evidence"], cell["evidence"]["figures"]
    if evidence["status"] not in ("ok", "late"):
        marked = status_cell(evidence["status"], evidence["why"])
        return Row([label, marked, *[""] * len(columns)], below=evidence["why"])
    values = []
    for key in columns.values():
        value = f"{figures[key]:.0%}" if key == "scaling_efficiency" else count(figures[key])
        ends = "-".join(map(_rough, figures.get(f"{key}_range", ()), (floor, ceil)))
        values.append(
            f"{value} ({ends})" if ends and (key != "gpu_hours" or "cost" not in columns) else value
        )
    mark = "!" if evidence["status"] == "late" else "~" if evidence["level"] else ""
    return Row([label, *values, mark], evidence["chosen"], below=name(cell))


def _rough(value: float, outward: Callable[[float], int]) -> str:
    """Two significant digits, which is all that the end of a range has."""
    unit = 10.0 ** (floor(log10(value)) - 1) if value else 1
    text = count(outward(round(value / unit, 6)) * unit)
    digits = text.rstrip("kMBT")
    return (digits.rstrip("0").rstrip(".") if "." in digits else digits) + text[len(digits) :]


def _chart(cells: Config, budget: Config) -> list[Section]:
    """Plots cost against time: that of the whole run, or else that of a million tokens."""
    points, whole = [], bool(budget["train_tokens"])
    for label, cell in cells.items():
        if cell["evidence"]["status"] in ("ok", "late"):
            figures = cell["evidence"]["figures"]
            speed = figures.get("tokens_per_second") or figures["output_tokens_per_second"]
            cost = "cost" if whole else "cost_per_million_tokens"
            low, high = figures.get(f"{cost}_range", (None, None))
            time, chosen = (
                figures["train_days"] if whole else 1e6 / speed,
                cell["evidence"]["chosen"],
            )
            points.append(Point(time, figures[cost], label, low, high, "best" if chosen else ""))
    unit = "cost" if budget["price"] else "GPU-hours"
    titles = ("days", unit) if whole else ("seconds a million tokens", f"{unit} a million tokens")
    caption = "The line joins the frontier: the clusters that no other beats in both time and cost."
    items: list[Item] = [Caption(caption), Tradeoff(points, *titles, budget["deadline"])]
    return [Section(items, "Cost against time", "predicted", detail=True)]
