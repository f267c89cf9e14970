"""Print the answer of an inference search, or the estimate of one serving layout."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from autotune.cli.terminal import (
    heading,
    print_labelled,
    print_table,
    print_to_paste,
    study_command,
)
from autotune.reports.figures import count, figure
from autotune.serving.engines import find_engine
from autotune.serving.explain import CAUSES
from autotune.serving.layout import describe, describe_with_batch

Config = Mapping[str, Any]

_THROUGHPUT = "output_tokens_per_second"
_FRONTIER_ROWS = 6
_BAR_WIDTH = 16
_STATUS_WORDS = {"oom": "OOM", "slow": "too slow", "rejected": "over limit"}


def render(config: Config, console: Console) -> None:
    evidence = config["evidence"]
    figures = evidence["figures"]
    console.print(Text(job_line(config, figures["parameters"]), style="bold"))
    print_labelled(console, "Assumed", evidence["assumptions"])
    console.print()
    print_labelled(console, "Best", [describe_with_batch(config)], "green")
    print_labelled(console, "", [_speed(figures, evidence.get("measured_with"))])
    print_labelled(console, "Ties", _ties(evidence["ties"]))
    if "load" in evidence:
        print_labelled(console, "Load", _load(evidence["load"], evidence["basis"]))
    if "by_batch" in evidence:
        heading(console, "The best for each concurrency")
        bests = evidence["by_batch"].values()
        _print_layouts(console, [{"settings": best, **best["evidence"]} for best in bests])
    if evidence["basis"] == "measured":
        heading(console, "Measured")
        winner = {"settings": config, "figures": figures}
        _print_layouts(console, [winner, *evidence["alternatives"]], bold_row=0)
    heading(console, "One replica, by split (predicted)")
    _print_splits(console, evidence["splits"], config)
    console.print()
    for index, sentence in enumerate(evidence["why"]):
        print_labelled(console, "" if index else "Why", [sentence])
    if evidence["frontier"]:
        heading(console, "Throughput against latency, at any concurrency (predicted)")
        _print_frontier(console, evidence["frontier"])
    console.print()
    print_labelled(console, "Warning", evidence["warnings"], "yellow")
    _print_launch(evidence, console)


def _print_launch(evidence: Config, console: Console) -> None:
    lines, notes = evidence["launch"], evidence["launch_notes"]
    if not lines:
        print_labelled(console, "Launch", notes)
        return
    print_to_paste(console, lines[0], "Launch")
    others = f"Start {len(lines) - 1} more like it, each on the next GPUs and port."
    print_labelled(console, "", [others, *notes] if len(lines) > 1 else notes)
    print_to_paste(console, study_command("export", evidence), "Next")


def render_estimate(result: Config, console: Console) -> None:
    console.print(Text(job_line(result, result["parameters"]), style="bold"))
    print_labelled(console, "Assumed", result["assumptions"])
    console.print()
    print_labelled(console, "Layout", [describe_with_batch(result)])
    if result["fits"]:
        print_labelled(console, "", [_speed(result, None)])
    else:
        print_labelled(console, "OOM", [f"It does not fit: {result['reason']}."], "red")
    heading(console, f"A request takes {figure(result['request_seconds'])} s")
    _print_parts(console, {CAUSES[name]: s for name, s in result["time"].items()}, "s")
    peak, limit = (figure(result[key]) for key in ("peak_memory_gib", "memory_limit_gib"))
    heading(console, f"The fullest GPU holds {peak} of {limit} GiB")
    names = {"kv_cache": f"KV cache (room for {result['kv_capacity']:,} sequences)"}
    _print_parts(console, {names.get(k, k): gib for k, gib in result["memory"].items()}, "GiB")
    if warnings := [*result["warnings"], *result["unvalidated"]]:
        console.print()
        print_labelled(console, "Warning", warnings, "yellow")


def job_line(config: Config, parameters: int) -> str:
    name = config["model"] or f"{config['layers']} layers x {config['hidden']}"
    ranks = "CPU ranks" if config["device"] == "cpu" else f"x {config['gpu']}"
    return (
        f"{name} ({count(parameters)}) on {config['gpus']:,} {ranks}, "
        f"{config['input_tokens']:,} in, {config['output_tokens']:,} out, "
        f"{config['precision']}, {find_engine(config['engine']).title}"
    )


def _speed(figures: Config, measured_with: str | None) -> str:
    text = f"{figure(figures[_THROUGHPUT])} output tokens/s"
    if measured_with:
        times = f" {figures['runs']} times" if figures["runs"] > 1 else ""
        text += f", measured{times} with {measured_with}"
    else:
        low, high = map(figure, figures[f"{_THROUGHPUT}_range"])
        text += f" (likely {low} to {high}), predicted and not measured"
    return ". ".join(filter(None, [text, _latencies(figures).capitalize()])) + "."


def _latencies(figures: Config) -> str:
    words = {"ttft_ms": "first token after {} ms", "tpot_ms": "then one every {} ms"}
    return ", ".join(text.format(figure(figures[k])) for k, text in words.items() if k in figures)


def _ties(ties: Sequence[Config]) -> list[str]:
    more = f"; and {len(ties) - 2} more" if len(ties) > 2 else ""
    return ["; ".join(map(describe_with_batch, ties[:2])) + more] if ties else []


def _load(load: Config, basis: str) -> list[str]:
    rate, capacity = (figure(load[k]) for k in ("request_rate", "capacity_requests_per_second"))
    verdict = "are held" if load["held"] else "are NOT held"
    sentences = [f"{rate} requests/s {verdict}: the {basis} capacity is {capacity}."]
    if point := load["at_this_rate"]:
        sentences.append(
            f"About {point['settings']['concurrency']:,} would be in flight: "
            f"{_latencies(point['figures'])}."
        )
    if load["near_capacity"]:
        sentences.append("That is so near the capacity that bursts will queue.")
    if fewest := load["fewest_gpus_layout"]:
        sentences.append(
            f"The fewest GPUs predicted to hold it are {load['fewest_gpus']:,}: "
            f"{describe(fewest['settings'])}, good for "
            f"{figure(fewest['figures']['requests_per_second'])} requests/s."
        )
    else:
        sentences.append("No number of these GPUs holds it with the settings that are pinned.")
    return sentences


def _cells(entry: Config) -> list[str]:
    """Throughput and the two latencies, as far as they are known."""
    figures, status = entry["figures"], entry.get("status", "ok")
    if status == "oom" or _THROUGHPUT not in figures:
        return [_STATUS_WORDS.get(status) or status, "", ""]
    return [figure(figures[k]) if k in figures else "" for k in (_THROUGHPUT, "ttft_ms", "tpot_ms")]


def _remark(entry: Config) -> str:
    status = entry.get("status", "ok")
    return _STATUS_WORDS[status] if status in ("slow", "rejected") else ""


def _print_layouts(
    console: Console, entries: Sequence[Config], bold_row: int | None = None
) -> None:
    rows = [
        [describe(e["settings"]), f"{e['settings']['concurrency']:,}", *_cells(e), _remark(e)]
        for e in entries
    ]
    columns = ("layout", "in flight", "tokens/s", "TTFT ms", "TPOT ms", "")
    print_table(console, columns, rows, left=(0, 5), bold_row=bold_row)


def _print_splits(console: Console, splits: Sequence[Config], winner: Config) -> None:
    fitting = [entry for entry in splits if entry["status"] != "oom"]
    # A ratio says something only between splits that have as many sequences in flight.
    alike = len({entry["settings"]["concurrency"] for entry in fitting}) == 1
    rows: list[list[str]] = []
    bold_row = None
    for entry in fitting:
        settings, figures = entry["settings"], entry["figures"]
        if (settings["tp"], settings["pp"]) == (winner["tp"], winner["pp"]):
            bold_row = len(rows)
        throughput, *latencies = _cells(entry)
        gain = f"{figures[_THROUGHPUT] / fitting[0]['figures'][_THROUGHPUT]:.2f}x"
        waiting = settings["concurrency"] - figures["running_batch"]
        rows.append(
            [
                *(f"{settings[key]:,}" for key in ("tp", "pp", "concurrency")),
                throughput,
                gain if alike else figure(figures[f"{_THROUGHPUT}_per_gpu"]),
                *latencies,
                figure(figures["peak_memory_gib"]),
                _remark(entry) or (f"{waiting:,} wait" if waiting > 0 else ""),
            ]
        )
    compared = "gain" if alike else "per GPU"
    columns = ("tp", "pp", "in flight", "tokens/s", compared, "TTFT ms", "TPOT ms", "GiB", "")
    if rows:
        print_table(console, columns, rows, left=(8,), bold_row=bold_row)
    too_big = [describe(entry["settings"]) for entry in splits if entry["status"] == "oom"]
    print_labelled(console, "OOM", [", ".join(too_big)] if too_big else [])


def _print_frontier(console: Console, frontier: Sequence[Config]) -> None:
    last = len(frontier) - 1
    picks = sorted({round(last * n / (_FRONTIER_ROWS - 1)) for n in range(_FRONTIER_ROWS)})
    most = frontier[-1]["figures"][_THROUGHPUT]
    rows = [
        [
            describe(entry["settings"]),
            f"{entry['settings']['concurrency']:,}",
            *reversed(_cells(entry)),
            _remark(entry) or _bar(entry["figures"][_THROUGHPUT] / most),
        ]
        for entry in (frontier[index] for index in picks)
    ]
    columns = ("layout", "in flight", "TPOT ms", "TTFT ms", "tokens/s", "")
    print_table(console, columns, rows, left=(0, 5))


def _print_parts(console: Console, parts: Mapping[str, float], unit: str) -> None:
    total = sum(parts.values())
    rows = [
        [name, figure(amount), f"{amount / total:.0%}", _bar(amount / total)]
        for name, amount in sorted(parts.items(), key=lambda part: -part[1])
        if amount > 0
    ]
    print_table(console, ("", unit, "share", ""), rows, left=(0, 3))


def _bar(share: float) -> str:
    return "#" * round(share * _BAR_WIDTH)
