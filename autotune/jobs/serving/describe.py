"""Describe the answer of an inference search, or the estimate of one serving layout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving import layout
from autotune.jobs.serving.explain import CAUSES
from autotune.reports.answer import (
    Answer,
    Result,
    baseline_note,
    breakdowns,
    closing,
    opening,
    status_cell,
    study_sections,
    untried_note,
)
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
from autotune.reports.words import figure, model_and_hardware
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
    if "tp" in settings:
        return layout.describe_with_batch(settings)
    return layout.describe_knobs(settings) or "the server as it stands"


def describe(config: Config, record: Record | None = None) -> Description:
    """The terminal gets the answer and its nearest rivals. The report gets the rest too."""
    answer, evidence = Answer.of(config), config["evidence"]
    figures, basis, is_planned = answer.winner.figures, answer.winner.basis, "tp" in config
    speed = _speed(config, figures, evidence.get("measured_with"))
    summary: list[Item] = [
        Headline(name_settings(config), speed, basis, _tiles(config)),
        Note("Load", _load(config) if "load" in evidence else []),
        _baseline(answer),
        untried_note(answer, layout.describe),
        Note("Cost", cost_in_words(evidence.get("budget"), figures)),
        Note("Ties", _ties(answer.ties) if basis == "measured" else []),
    ]
    clusters = cluster_sections(config, name_settings)
    sections = [opening(answer), *clusters, Section(summary)]
    if "by_batch" in evidence:
        results = [
            Result.of({"settings": b, **b["evidence"]}) for b in evidence["by_batch"].values()
        ]
        sections.append(Section([_layouts(config, results)], "The best for each concurrency"))
    teaches = evidence.get("compares_pp", False)
    if answer.alternatives:
        replaced = basis != "measured" and bool(teaches or clusters or "by_batch" in evidence)
        title = "The best layouts" if is_planned else "The best settings"
        sections.append(Section([_rivals(answer)], title, basis, detail=replaced))
    if loads := evidence.get("loads"):
        title = "The loads on one replica" if config.get("replicas", 1) > 1 else "The loads"
        sections.append(
            Section([_loads(config, loads)], title, basis, detail=not config.get("url"))
        )
    if is_planned:
        splits = _splits([Result.of(each) for each in evidence["splits"]], config)
        lesson = [] if teaches else [Caption(each) for each in evidence.get("lesson", ())]
        title = "One replica, by split"
        sections.append(Section([*splits, *lesson], title, "predicted", detail=not teaches))
    first, rest = evidence["why"][:2], evidence["why"][2:]
    warning, *next_step = closing(answer)
    reasons = [Note("Why", first), *(Note("", [sentence]) for sentence in rest), warning]
    is_exported = evidence["launch"] and "server_line" not in evidence
    # Files that are kept are the answer, and our own line would lack their other flags.
    launch = _launch(evidence) if next_step or "server_line" in evidence else []
    sections.append(Section([*reasons, *launch, *(next_step if is_exported else [])]))
    if is_planned:
        sections += [*(_frontier(config) if record else []), _breakdowns(answer)]
    sections += study_sections(record, evidence, name_settings)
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
    lengths = f"{config['input_tokens']:,} in, {config['output_tokens']:,} out"
    title = config["engine"] and engine(config["engine"]).title
    if "tp" not in config:
        return f"{config['url'] or title or 'Your server'}, {lengths}"
    return f"{model_and_hardware(config)}, {lengths}, {config['precision']}, {title}"


def _launch(evidence: Config, label: str = "Launch") -> list[Item]:
    lines, notes = evidence["launch"], evidence.get("launch_notes", [])
    if not lines:
        return [Note(label, notes)]
    others = f"Start {len(lines) - 1} more like it, each on the next GPUs and port."
    return [Paste(label, lines[:1]), Note("", [others, *notes] if len(lines) > 1 else notes)]


def _tiles(config: Config) -> list[tuple[str, str]]:
    evidence, at = config["evidence"], _at_percentile(config)
    figures, units = evidence["figures"], _UNITS | {"ttft_ms": _UNITS["ttft_ms"] + at}
    units |= {key: f"{units[key]} (limit {most:g})" for key, most in _limits(config).items()}
    tiles = [(figure(figures[key]), unit) for key, unit in units.items() if figures.get(key)]
    if (load := evidence.get("load")) and load["request_rate"]:
        verdict = "requests/s are held" if load["held"] else "requests/s are NOT held"
        tiles[:1] = [(figure(load["request_rate"]), verdict)]
        if load.get("fewest_gpus"):
            tiles.append((f"{load['fewest_gpus']:,}", "GPUs are the fewest that hold them"))
    if gain := evidence.get("baseline", {}).get("gain"):
        tiles.append((f"{gain:.2f}x", "the baseline"))
    return tiles


def _limits(config: Config) -> dict[str, float]:
    return {key: most for key in ("ttft_ms", "tpot_ms") if (most := config.get(f"max_{key}"))}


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
    at = _at_percentile(config) if not measured_with or "percentiles" in figures else ""
    return ". ".join(filter(None, [text, latencies and latencies.capitalize() + at])) + "."


def _latencies(figures: Config) -> str:
    phrases = {"ttft_ms": "first token after {} ms", "tpot_ms": "then one every {} ms"}
    return ", ".join(text.format(figure(figures[k])) for k, text in phrases.items() if k in figures)


def _ties(ties: Sequence[Config]) -> list[str]:
    more = f"; and {len(ties) - 2} more" if len(ties) > 2 else ""
    return ["; ".join(map(name_settings, ties[:2])) + more] if ties else []


def _baseline(answer: Answer) -> Note:
    baseline = answer.baseline
    name = layout.describe if "tp" in answer.config else name_settings
    if baseline and baseline.status == "rejected":
        why = f"falls short ({answer.basis_of(baseline)}): {baseline.why}"
        return Note("Baseline", [f"{name(baseline.settings)} {why}."])
    if baseline and (gpus := answer.evidence["baseline"].get("gpus")):
        fewer = f"on {gpus:,} GPUs, where the best needs {answer.config['gpus']:,}"
        return Note("Baseline", [f"{name(baseline.settings)} holds the rate too, but {fewer}."])
    return baseline_note(answer, name, lambda figures: f"{figure(figures[_THROUGHPUT])} tokens/s,")


def _load(config: Config) -> list[str]:
    load, figures = config["evidence"]["load"], config["evidence"]["figures"]
    limits = _limits(config)
    within = " within the limits" if limits and limits.keys() <= figures.keys() else ""
    if "capacity_requests_per_second" not in load:  # a steady load on a server that is not planned
        return [f"It falls short: {load['why']}."] if load["why"] else []
    at_least = "at least " if load.get("capacity_is_a_floor") else ""
    capacity = f"{config['evidence']['basis']} capacity{within} is {at_least}"
    capacity += figure(load["capacity_requests_per_second"])
    if not load["request_rate"]:
        return [f"The {capacity} requests/s."]
    verdict = "are held" if load["held"] else "are NOT held"
    sentences = [f"{figure(load['request_rate'])} requests/s {verdict}: the {capacity}."]
    point, at = load["at_this_rate"], _at_percentile(config) or " on average"
    if point and point["basis"] == "predicted":
        sentences.append(
            f"About {point['settings']['concurrency']:,} are predicted to be in flight: "
            f"{_latencies(point['figures'])}{at}."
        )
    elif point and _latencies(point["figures"]):
        sentences.append(f"Measured at that rate: {_latencies(point['figures'])}{at}.")
    if load.get("why"):
        sentences.append(f"It falls short because {load['why']}.")
    if load.get("near_capacity") and not limits:
        sentences.append("That is so near the capacity that bursts will queue.")
    return [*sentences, _fewest(config)] if "fewest_gpus" in load else sentences


def _fewest(config: Config) -> str:
    load = config["evidence"]["load"]
    if not (fewest := load["fewest_gpus_layout"]):
        return "No cluster of these GPUs holds it with the settings that were given."
    if load.get("gpus_at_hand", 0) > config["gpus"]:
        return f"It takes only {config['gpus']:,} of your {load['gpus_at_hand']:,} GPUs."
    if load["held"] and load["fewest_gpus"] >= config["gpus"]:
        return "No fewer GPUs are predicted to hold it."
    return (
        f"The fewest GPUs predicted to hold it are {load['fewest_gpus']:,}: "
        f"{layout.describe(fewest['settings'])}, good for "
        f"{figure(fewest['figures']['requests_per_second'])} requests/s."
    )


def _loads(config: Config, loads: Sequence[Config]) -> Table:
    offered = "request_rate" if "request_rate" in loads[0] else "concurrency"
    rows = []
    for load in loads:
        speeds = (load.get(k) for k in ("requests_per_second", _THROUGHPUT, "ttft_ms", "tpot_ms"))
        cells = [figure(each) if each else "" for each in (load[offered], *speeds)]
        verdict = "held" if load["held"] else "not held"
        rows.append(Row([*cells, str(load["errors"]), verdict], remark=load["why"]))
    first = "sent req/s" if offered == "request_rate" else "in flight"
    columns = (first, "served req/s", "tokens/s", "TTFT ms", "TPOT ms", "errors", "")
    legend = f"Latencies are{_at_percentile(config) or ' means'}"
    return Table(columns, rows, left=(6,), legend=legend)


def _cells(result: Result) -> list[str | Cell]:
    """Throughput and the two latencies, as far as they are known."""
    figures = result.figures
    if result.status == "oom" or _THROUGHPUT not in figures:
        return [_remark(result) or status_cell(result.status), "", ""]
    return [figure(figures[k]) if k in figures else "" for k in (_THROUGHPUT, "ttft_ms", "tpot_ms")]


def _remark(result: Result) -> str:
    return _REMARKS.get(result.status, "")


def _layouts(config: Config, results: Sequence[Result]) -> Table:
    """Under a stream, the latencies are at its rate, so the capacity stands apart from them."""
    rows, rate = [], config.get("request_rate")
    for result in results:
        settings, (speed, *latencies) = result.settings, _cells(result)
        cells = [name_settings(settings), speed, *latencies]
        if "tp" in settings:
            cells[:1] = [_named(config, result, results), f"{settings['concurrency']:,}"]
        if rate:
            most = result.figures.get("requests_per_second")
            gpus = (
                [f"{settings['tp'] * settings['pp'] * settings['replicas']:,}"]
                if "tp" in config
                else []
            )
            cells = [cells[0], *gpus, *latencies, figure(most) if most else speed]
        rows.append(Row([*cells, _remark(result)], best=settings is config))
    first = ["layout", "GPUs" if rate else "in flight"] if "tp" in config else ["settings"]
    rest = ["TTFT ms", "TPOT ms", "holds req/s"] if rate else ["tokens/s", "TTFT ms", "TPOT ms"]
    legend = f"Latencies are at {figure(rate)} requests/s" if rate else ""
    return Table([*first, *rest, ""], rows, left=(0, len(first) + 3), legend=legend)


def _named(config: Config, result: Result, others: Sequence[Result]) -> str:
    """Adds to the split whichever other settings tell apart the rows that share it."""
    name, settings = layout.describe(result.settings), result.settings
    alike = [each.settings for each in others if layout.describe(each.settings) == name]
    labels = {"max_batched_tokens": "{:,} tokens a pass", "max_batch": "batch {:,}"}
    if not config.get("request_rate") and len({each["concurrency"] for each in alike}) > 1:
        del labels["max_batch"]  # the next column shows it
    differing = [key for key in labels if len({each.get(key) for each in alike}) > 1]
    more = [labels[key].format(settings[key]) for key in differing if settings.get(key)]
    return ", ".join(filter(None, [name, *more, layout.describe_knobs(settings)]))


def _rivals(answer: Answer) -> Table:
    table = _layouts(answer.config, [answer.winner, *answer.alternatives])
    if answer.winner.basis == "measured":
        return table
    rows = [replace(row, detail=n >= _RIVALS_PRINTED) for n, row in enumerate(table.rows)]
    return replace(table, rows=rows)


def _splits(splits: Sequence[Result], winner: Config) -> list[Item]:
    fitting = [entry for entry in splits if entry.status != "oom"]
    # A ratio says something only between splits that have as many sequences in flight.
    alike = len({entry.settings["concurrency"] for entry in fitting}) == 1
    within = [k for k in ("ep", "attention_dp") if any(e.settings.get(k, 1) > 1 for e in splits)]
    keys, rows = ["tp", "pp", *within], []
    # llama.cpp's rows differ in what they place on the GPU, and not in how they split.
    by_name = len({tuple(entry.settings[key] for key in keys) for entry in splits}) < len(splits)
    for entry in splits:
        settings, figures, fits = entry.settings, entry.figures, entry.status != "oom"
        throughput, *latencies = _cells(entry)
        gain, waiting = "", 0
        if fits:
            ratio = figures[_THROUGHPUT] / fitting[0].figures[_THROUGHPUT]
            gain = f"{ratio:.2f}x" if alike else figure(figures[f"{_THROUGHPUT}_per_gpu"])
            waiting = settings["concurrency"] - figures["running_batch"]
        counts = [layout.describe(settings)] if by_name else [f"{settings[k]:,}" for k in keys]
        counts.append(f"{settings['concurrency']:,}")
        remark = _remark(entry) or (f"{waiting:,} wait" if waiting > 0 else "")
        cells = [*counts, throughput, gain, *latencies, figure(figures["peak_memory_gib"]), remark]
        best = all(settings[key] == winner[key] for key in keys)
        if by_name:
            best = layout.describe(settings) == layout.describe(winner)
        rows.append(Row(cells, best, remark=entry.why, detail=not fits))
    compared = "gain" if alike else "per GPU"
    names = ["layout"] if by_name else ["adp" if key == "attention_dp" else key for key in keys]
    legend = "adp is attention_dp" if "adp" in names else ""
    columns = (*names, "in flight", "tokens/s", compared, "TTFT ms", "TPOT ms", "GiB", "")
    too_big = [layout.describe(entry.settings) for entry in splits if entry.status == "oom"]
    last = len(columns) - 1
    table = Table(columns, rows, left=(0, last) if by_name else (last,), legend=legend)
    return [table, Note("OOM", [", ".join(too_big)] if too_big else [])]


def _frontier(config: Config) -> list[Section]:
    series: dict[str, list[Point]] = {}
    rows: list[Row] = []
    lines: list[Item] = []
    for number, entry in enumerate(config["evidence"]["frontier"], 1):
        point, figures = Result.of(entry), entry["figures"]
        name, in_flight = layout.describe(point.settings), f"{point.settings['concurrency']:,}"
        label = f"{number}: {name}, {in_flight} in flight, {_latencies(figures)}"
        series.setdefault(name, []).append(Point(figures["tpot_ms"], figures[_THROUGHPUT], label))
        rows.append(Row([str(number), name, in_flight, *reversed(_cells(point)), _remark(point)]))
        if entry.get("launch"):
            lines += _launch(entry, f"Point {number}")
    columns = ("point", "layout", "in flight", "TPOT ms", "TTFT ms", "tokens/s", "")
    items: list[Item] = [
        Caption(
            "No other layout beats these on both, under a steady number of requests in flight."
        ),
        Curves(series, _UNITS["tpot_ms"], _UNITS[_THROUGHPUT]),
        Table(columns, rows, left=(1, 6)),
    ]
    sections = [Section(items, "Throughput against latency", "predicted", detail=True)]
    if lines:
        sections.append(Section(lines, "Launch lines of those points", detail=True, folded=True))
    return sections if rows else []


def _breakdowns(answer: Answer) -> Section:
    """Charts the winner and its rivals. Of those that were measured, it charts the predictions."""
    rivals = answer.alternatives[:_RIVALS_CHARTED]
    labels = ["best: ", "runner-up: ", *[""] * len(rivals)]
    results = [
        *zip(labels, [answer.winner, *rivals], strict=False),
        ("baseline: ", answer.baseline),
    ]
    shown = [
        (label + layout.describe(each.settings), each.prediction)
        for label, each in results
        if each and each.prediction
    ]
    measured = answer.winner.figures if answer.winner.predicted else None
    return breakdowns(shown, "seconds a request", shown[0][1]["memory_limit_gib"], measured)


def _parts(parts: Mapping[str, float], unit: str) -> Table:
    total = sum(parts.values())
    rows = [
        Row([name, figure(amount), f"{amount / total:.0%}", Bar(amount / total)])
        for name, amount in sorted(parts.items(), key=lambda part: -part[1])
        if amount > 0
    ]
    return Table(("", unit, "share", ""), rows, left=(0, 3))
