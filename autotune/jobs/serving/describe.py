"""Describe the answer of an inference search, or the estimate of one serving layout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving import words
from autotune.jobs.serving.explain import CAUSES
from autotune.jobs.serving.export import launch_of
from autotune.reports.clusters import cluster_sections, cost_in_words
from autotune.reports.description import (
    Bar,
    Caption,
    Cell,
    Curves,
    Description,
    Headline,
    Item,
    Note,
    Paste,
    Point,
    Row,
    Section,
    Table,
)
from autotune.reports.figures import figure
from autotune.reports.sections import breakdowns, status_cell, study_command, study_sections
from autotune.reports.words import model_and_hardware
from autotune.tuning.storage.studies import Record

Config = Mapping[str, Any]

_THROUGHPUT = "output_tokens_per_second"
_UNITS = {
    _THROUGHPUT: "output tokens/s",
    "ttft_ms": "ms to the first token",
    "tpot_ms": "ms a token",
    "peak_memory_gib": "GiB per GPU",
}
_RIVALS_PRINTED = 4
_RIVALS_CHARTED = 6
_REMARKS = {"slow": "too slow", "rejected": "over limit"}


def name_settings(settings: Config) -> str:
    return words.describe_with_batch(settings)


def describe(config: Config, record: Record | None = None) -> Description:
    """The terminal gets the answer and its nearest rivals. The report gets the rest too."""
    evidence = config["evidence"]
    figures, basis = evidence["figures"], evidence["basis"]
    speed = _speed(config, figures, evidence.get("measured_with"))
    answer: list[Item] = [
        Headline(name_settings(config), speed, basis, _tiles(config)),
        Note("Load", _load(config) if "load" in evidence else []),
        Note("Baseline", _baseline(evidence)),
        Note("Cost", cost_in_words(evidence.get("budget"), figures)),
        Note("Ties", _ties(evidence["ties"]) if basis == "measured" else []),
    ]
    clusters = cluster_sections(config, name_settings)
    read = Note("Read", evidence.get("baseline_files", {}).get("read", ()))
    opening = Section([read, Note("Assumed", evidence["assumptions"])])
    sections = [opening, *clusters, Section(answer)]
    if "by_batch" in evidence:
        bests = [{"settings": best, **best["evidence"]} for best in evidence["by_batch"].values()]
        sections.append(Section([_layouts(config, bests)], "The best for each concurrency"))
    teaches = evidence.get("compares_pp", False)
    if evidence["alternatives"]:
        replaced = basis != "measured" and bool(teaches or clusters or "by_batch" in evidence)
        sections.append(Section([_rivals(config)], "The best layouts", basis, detail=replaced))
    splits = _splits(evidence["splits"], config)
    lesson = [] if teaches else [Caption(each) for each in evidence.get("lesson", ())]
    first, rest = evidence["why"][:2], evidence["why"][2:]
    sections += [
        Section([*splits, *lesson], "One replica, by split", "predicted", detail=not teaches),
        Section(
            [
                Note("Why", first),
                *(Note("", [sentence]) for sentence in rest),
                Note("Warning", evidence["warnings"], "warning"),
                *_launch(evidence),
            ]
        ),
        *(_frontier(config) if evidence["frontier"] and record else []),
        _breakdowns(config),
        *study_sections(record, evidence, name_settings),
    ]
    return Description(_job_in_words(config), sections)


def describe_estimate(estimate: Config) -> Description:
    if estimate["fits"]:
        verdict = Note("", [_speed(estimate, estimate, None)])
    else:
        verdict = Note("OOM", [f"It does not fit: {estimate['reason']}."], "bad")
    time = _parts({CAUSES[name]: seconds for name, seconds in estimate["time"].items()}, "s")
    names = {"kv_cache": f"KV cache (room for {estimate['kv_capacity']:,} sequences)"}
    memory = _parts({names.get(k, k): gib for k, gib in estimate["memory"].items()}, "GiB")
    peak, limit = (figure(estimate[key]) for key in ("peak_memory_gib", "memory_limit_gib"))
    cost = Note("Cost", cost_in_words(estimate.get("budget"), estimate))
    sections = [
        Section([Note("Assumed", estimate["assumptions"])]),
        Section([Note("Layout", [name_settings(estimate)]), verdict, cost]),
        Section([time], f"A request takes {figure(estimate['request_seconds'])} s"),
        Section([memory], f"The fullest GPU holds {peak} of {limit} GiB"),
    ]
    if warnings := [*estimate["warnings"], *estimate["unvalidated"]]:
        sections.append(Section([Note("Warning", warnings, "warning")]))
    return Description(_job_in_words(estimate), sections)


def _job_in_words(config: Config) -> str:
    return (
        f"{model_and_hardware(config)}, {config['input_tokens']:,} in, "
        f"{config['output_tokens']:,} out, {config['precision']}, {engine(config['engine']).title}"
    )


def _launch(evidence: Config) -> list[Item]:
    lines, notes = evidence["launch"], evidence["launch_notes"]
    if not lines:
        return [Note("Launch", notes)]
    to_files = ["--to", "baseline"] * bool(evidence.get("baseline_files", {}).get("writable"))
    others = f"Start {len(lines) - 1} more like it, each on the next GPUs and port."
    return [
        Paste("Launch", lines[:1]),
        Note("", [others, *notes] if len(lines) > 1 else notes),
        study_command("Next", "export", evidence, *to_files),
    ]


def _tiles(config: Config) -> list[tuple[str, str]]:
    evidence, at = config["evidence"], _at_percentile(config)
    figures, units = evidence["figures"], _UNITS | {"ttft_ms": _UNITS["ttft_ms"] + at}
    tiles = [(figure(figures[key]), unit) for key, unit in units.items() if figures.get(key)]
    if load := evidence.get("load"):
        verdict = "requests/s are held" if load["held"] else "requests/s are NOT held"
        tiles[:1] = [(figure(load["request_rate"]), verdict)]
        if load["fewest_gpus"]:
            tiles.append((f"{load['fewest_gpus']:,}", "GPUs are the fewest that hold them"))
    if gain := evidence.get("baseline", {}).get("gain"):
        tiles.append((f"{gain:.2f}x", "the baseline"))
    return tiles


def _at_percentile(config: Config) -> str:
    return f" at p{config['percentile']}" if config.get("percentile") else ""


def _speed(config: Config, figures: Config, measured_with: str | None) -> str:
    rate = config.get("request_rate")
    text = f"{'Up to ' if rate else ''}{figure(figures[_THROUGHPUT])} output tokens/s"
    if measured_with:
        times = f" {figures['runs']} times" if figures["runs"] > 1 else ""
        text += f", measured{times} with {measured_with}"
    else:
        low, high = map(figure, figures[f"{_THROUGHPUT}_range"])
        text += f" (likely {low} to {high}), predicted and not measured"
    # An answer tells of a stream's latencies beside its rate.
    latencies = "" if rate and "evidence" in config else _latencies(figures)
    at = "" if measured_with else _at_percentile(config)
    return ". ".join(filter(None, [text, latencies and latencies.capitalize() + at])) + "."


def _latencies(figures: Config) -> str:
    phrases = {"ttft_ms": "first token after {} ms", "tpot_ms": "then one every {} ms"}
    return ", ".join(text.format(figure(figures[k])) for k, text in phrases.items() if k in figures)


def _ties(ties: Sequence[Config]) -> list[str]:
    more = f"; and {len(ties) - 2} more" if len(ties) > 2 else ""
    return ["; ".join(map(name_settings, ties[:2])) + more] if ties else []


def _baseline(evidence: Config) -> list[str]:
    if not (baseline := evidence.get("baseline")):
        return []
    name, basis = words.describe(baseline["settings"]), baseline["basis"]
    if baseline["gain"] is None:
        return [f"{name} falls short ({basis}): {baseline['why']}."]
    speed = figure(baseline["figures"][_THROUGHPUT])
    return [f"{name}: {speed} tokens/s, {basis}. The best is {baseline['gain']:.2f}x as fast."]


def _load(config: Config) -> list[str]:
    load, basis = config["evidence"]["load"], config["evidence"]["basis"]
    rate, capacity = (figure(load[k]) for k in ("request_rate", "capacity_requests_per_second"))
    verdict = "are held" if load["held"] else "are NOT held"
    within = " within the limits" if config["max_ttft_ms"] or config["max_tpot_ms"] else ""
    sentences = [f"{rate} requests/s {verdict}: the {basis} capacity{within} is {capacity}."]
    if point := load["at_this_rate"]:
        sentences.append(
            f"About {point['settings']['concurrency']:,} would be in flight: "
            f"{_latencies(point['figures'])}{_at_percentile(config) or ' on average'}."
        )
    if load["near_capacity"] and not within:
        sentences.append("That is so near the capacity that bursts will queue.")
    if not (fewest := load["fewest_gpus_layout"]):
        sentences.append("No cluster of these GPUs holds it with the settings that were given.")
    elif load["held"] and load["fewest_gpus"] == config["gpus"]:
        sentences.append("No fewer GPUs are predicted to hold it.")
    else:
        sentences.append(
            f"The fewest GPUs predicted to hold it are {load['fewest_gpus']:,}: "
            f"{words.describe(fewest['settings'])}, good for "
            f"{figure(fewest['figures']['requests_per_second'])} requests/s."
        )
    return sentences


def _cells(entry: Config) -> list[str | Cell]:
    """Throughput and the two latencies, as far as they are known."""
    figures, status = entry["figures"], entry.get("status", "ok")
    if status == "oom" or _THROUGHPUT not in figures:
        return [_remark(entry) or status_cell(status), "", ""]
    return [figure(figures[k]) if k in figures else "" for k in (_THROUGHPUT, "ttft_ms", "tpot_ms")]


def _remark(entry: Config) -> str:
    return _REMARKS.get(entry.get("status", "ok"), "")


def _named(entry: Config) -> tuple[str, str]:
    return words.describe(entry["settings"]), f"{entry['settings']['concurrency']:,}"


def _layouts(config: Config, entries: Sequence[Config], best: Config | None = None) -> Table:
    rows = [Row([*_named(e), *_cells(e), _remark(e)], best=e is best) for e in entries]
    columns = ["layout", "in flight", "tokens/s", "TTFT ms", "TPOT ms", ""]
    if config.get("request_rate"):  # the stream sets how many are in flight
        columns[1] = "holds req/s"
        for index, (row, entry) in enumerate(zip(rows, entries, strict=True)):
            held = entry["figures"].get("requests_per_second")
            cells = [row.cells[0], figure(held) if held else "", *row.cells[2:]]
            rows[index] = replace(row, cells=cells)
    return Table(columns, rows, left=(0, 5))


def _rivals(config: Config) -> Table:
    evidence = config["evidence"]
    winner = {"settings": config, "figures": evidence["figures"]}
    table = _layouts(config, [winner, *evidence["alternatives"]], winner)
    if evidence["basis"] == "measured":
        return table
    rows = [replace(row, detail=n >= _RIVALS_PRINTED) for n, row in enumerate(table.rows)]
    return replace(table, rows=rows)


def _splits(splits: Sequence[Config], winner: Config) -> list[Item]:
    fitting = [entry for entry in splits if entry["status"] != "oom"]
    # A ratio says something only between splits that have as many sequences in flight.
    alike = len({entry["settings"]["concurrency"] for entry in fitting}) == 1
    within = [k for k in ("ep", "attention_dp") if any(e["settings"].get(k, 1) > 1 for e in splits)]
    keys, rows = ["tp", "pp", *within], []
    for entry in splits:
        settings, figures, fits = entry["settings"], entry["figures"], entry["status"] != "oom"
        throughput, *latencies = _cells(entry)
        gain, waiting = "", 0
        if fits:
            ratio = figures[_THROUGHPUT] / fitting[0]["figures"][_THROUGHPUT]
            gain = f"{ratio:.2f}x" if alike else figure(figures[f"{_THROUGHPUT}_per_gpu"])
            waiting = settings["concurrency"] - figures["running_batch"]
        counts = [f"{settings[key]:,}" for key in (*keys, "concurrency")]
        remark = _remark(entry) or (f"{waiting:,} wait" if waiting > 0 else "")
        cells = [*counts, throughput, gain, *latencies, figure(figures["peak_memory_gib"]), remark]
        best = all(settings[key] == winner[key] for key in keys)
        rows.append(Row(cells, best, remark=entry["why"], detail=not fits))
    compared = "gain" if alike else "per GPU"
    names = ["adp" if key == "attention_dp" else key for key in keys]
    legend = "adp is attention_dp" if "adp" in names else ""
    columns = (*names, "in flight", "tokens/s", compared, "TTFT ms", "TPOT ms", "GiB", "")
    too_big = [words.describe(entry["settings"]) for entry in splits if entry["status"] == "oom"]
    table = Table(columns, rows, left=(len(columns) - 1,), legend=legend)
    return [table, Note("OOM", [", ".join(too_big)] if too_big else [])]


def _frontier(config: Config) -> list[Section]:
    series: dict[str, list[Point]] = {}
    rows: list[Row] = []
    lines: list[Item] = []
    for number, entry in enumerate(config["evidence"]["frontier"], 1):
        (name, in_flight), figures = _named(entry), entry["figures"]
        label = f"{number}: {name}, {in_flight} in flight, {_latencies(figures)}"
        series.setdefault(name, []).append(Point(figures["tpot_ms"], figures[_THROUGHPUT], label))
        rows.append(Row([str(number), name, in_flight, *reversed(_cells(entry)), _remark(entry)]))
        if launch := launch_of({**config, **entry["settings"]})[0]:
            lines.append(Paste(f"Point {number}", launch[:1]))
    columns = ("point", "layout", "in flight", "TPOT ms", "TTFT ms", "tokens/s", "")
    items: list[Item] = [
        Caption(
            "No other layout beats these on both, under a steady number of requests in flight."
        ),
        Curves(series, _UNITS["tpot_ms"], _UNITS[_THROUGHPUT]),
        Table(columns, rows, left=(1, 6)),
    ]
    return [
        Section(items, "Throughput against latency", "predicted", detail=True),
        *(
            [Section(lines, "Launch lines of those points", detail=True, folded=True)]
            if lines
            else []
        ),
    ]


def _breakdowns(config: Config) -> Section:
    """Charts the winner and its rivals. Of those that were measured, it charts the predictions."""
    evidence = config["evidence"]
    shown = [(f"best: {words.describe(config)}", evidence.get("predicted", evidence["figures"]))]
    for index, entry in enumerate(evidence["alternatives"][:_RIVALS_CHARTED]):
        figures, name = entry.get("predicted", entry["figures"]), words.describe(entry["settings"])
        if "time" in figures:
            shown.append((name if index else f"runner-up: {name}", figures))
    if baseline := evidence.get("baseline"):
        figures = baseline.get("predicted", baseline["figures"])
        shown += [(f"baseline: {words.describe(baseline['settings'])}", figures)] * (
            "time" in figures
        )
    measured = evidence["figures"] if "predicted" in evidence else None
    return breakdowns(shown, "seconds a request", shown[0][1]["memory_limit_gib"], measured)


def _parts(parts: Mapping[str, float], unit: str) -> Table:
    total = sum(parts.values())
    rows = [
        Row([name, figure(amount), f"{amount / total:.0%}", Bar(amount / total)])
        for name, amount in sorted(parts.items(), key=lambda part: -part[1])
        if amount > 0
    ]
    return Table(("", unit, "share", ""), rows, left=(0, 3))
