"""The report on an inference search."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.reports import charts, shared_sections
from autotune.reports.figures import figure
from autotune.reports.sections import Cell, Section, Summary, Table
from autotune.serving.layout import describe, describe_with_batch
from autotune.tuning.studies import Record

Config = Mapping[str, Any]

_THROUGHPUT = "output_tokens_per_second"
_UNITS = {
    _THROUGHPUT: "output tokens/s",
    "ttft_ms": "ms to the first token",
    "tpot_ms": "ms a token",
    "peak_memory_gib": "GiB per GPU",
}


def summary(config: Config) -> Summary:
    figures = config["evidence"]["figures"]
    name = config["model"] or f"{config['layers']} layers x {config['hidden']}"
    return Summary(
        job=(
            f"{name} on {config['gpus']:,} x {config['gpu']}, {config['input_tokens']:,} tokens "
            f"in and {config['output_tokens']:,} out, {config['precision']}"
        ),
        answer=f"{config['engine']}: {describe_with_batch(config)}",
        figures=[(figure(figures[key]), unit) for key, unit in _UNITS.items() if figures.get(key)],
    )


def sections(record: Record, config: Config) -> list[Section]:
    evidence = config["evidence"]
    return [
        _splits(evidence["splits"], config),
        *_frontier(evidence["frontier"]),
        _breakdowns(config),
        *shared_sections.predicted_against_measured(record, describe_with_batch),
        *shared_sections.losers(evidence["alternatives"], _THROUGHPUT, describe_with_batch),
        shared_sections.trials(record, describe_with_batch),
    ]


def _splits(splits: Sequence[Config], winner: Config) -> Section:
    rows = []
    for entry in splits:
        settings = entry["settings"]
        style = "best" * all(settings[key] == winner[key] for key in ("tp", "pp"))
        cells = [Cell(figure(entry["figures"][key]), style) for key in _UNITS]
        if entry["status"] == "oom":
            cells[:-1] = [shared_sections.status_cell("oom"), Cell(""), Cell("")]
        counts = (Cell(f"{settings[key]:,}", style) for key in ("tp", "pp", "concurrency"))
        rows.append((*counts, *cells, entry["why"]))
    columns = ("tp", "pp", "in flight", *_UNITS.values(), "")
    table = Table(columns, rows, figures=range(len(columns) - 1))
    return Section(title="One replica, by split", basis="predicted", table=table)


def _frontier(frontier: Sequence[Config]) -> list[Section]:
    series: dict[str, list[charts.Point]] = {}
    for entry in frontier:
        settings, figures = entry["settings"], entry["figures"]
        label = f"{describe(settings)}, {settings['concurrency']:,} in flight"
        point = charts.Point(figures["tpot_ms"], figures[_THROUGHPUT], label)
        series.setdefault(describe(settings), []).append(point)
    chart = charts.curves(series, _UNITS["tpot_ms"], _UNITS[_THROUGHPUT])
    section = Section(
        title="Throughput against latency",
        basis="predicted",
        text=["At any concurrency, the layouts that no other beats on both."],
        charts=[chart.update_layout(showlegend=True)],
    )
    return [section] if frontier else []


def _breakdowns(config: Config) -> Section:
    evidence = config["evidence"]
    shown = [(f"best: {describe(config)}", evidence.get("predicted", evidence["figures"]))]
    shown += [
        (describe(e["settings"]), e["figures"]) for e in evidence["splits"] if e["status"] != "oom"
    ]
    return shared_sections.breakdowns(shown, "seconds a request")
