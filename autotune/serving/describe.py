"""Describe the answer of an inference search, or the estimate of one serving layout."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.answers.description import (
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
from autotune.answers.figures import figure
from autotune.answers.sections import breakdowns, status_cell, study_command, study_sections
from autotune.answers.words import model_and_hardware
from autotune.engines.profile import engine
from autotune.serving import words
from autotune.serving.explain import CAUSES
from autotune.tuning.studies import Record

Config = Mapping[str, Any]

_THROUGHPUT = "output_tokens_per_second"
_UNITS = {
    _THROUGHPUT: "output tokens/s",
    "ttft_ms": "ms to the first token",
    "tpot_ms": "ms a token",
    "peak_memory_gib": "GiB per GPU",
}
_FRONTIER_ROWS = 6
_REMARKS = {"slow": "too slow", "rejected": "over limit"}


def name_settings(settings: Config) -> str:
    return words.describe_with_batch(settings)


def describe(config: Config, record: Record | None = None) -> Description:
    evidence = config["evidence"]
    figures, basis = evidence["figures"], evidence["basis"]
    tiles = [(figure(figures[key]), unit) for key, unit in _UNITS.items() if figures.get(key)]
    speed = _speed(figures, evidence.get("measured_with"))
    answer: list[Item] = [
        Headline(name_settings(config), speed, basis, tiles),
        Note("Ties", _ties(evidence["ties"])),
        Note("Load", _load(evidence["load"], basis) if "load" in evidence else []),
    ]
    sections = [Section([Note("Assumed", evidence["assumptions"])]), Section(answer)]
    if "by_batch" in evidence:
        bests = [{"settings": best, **best["evidence"]} for best in evidence["by_batch"].values()]
        sections.append(Section([_layouts(bests)], "The best for each concurrency"))
    if basis == "measured":
        winner = {"settings": config, "figures": figures}
        table = _layouts([winner, *evidence["alternatives"]], winner)
        sections.append(Section([table], "Measured"))
    reasons = [Note("" if index else "Why", [why]) for index, why in enumerate(evidence["why"])]
    sections += [
        Section(_splits(evidence["splits"], config), "One replica, by split", "predicted"),
        Section(reasons),
        *([_frontier(evidence["frontier"])] if evidence["frontier"] else []),
        Section([Note("Warning", evidence["warnings"], "warning"), *_launch(evidence)]),
        _breakdowns(config),
        *study_sections(record, evidence, name_settings),
    ]
    return Description(_job_in_words(config), sections)


def describe_estimate(estimate: Config) -> Description:
    if estimate["fits"]:
        verdict = Note("", [_speed(estimate, None)])
    else:
        verdict = Note("OOM", [f"It does not fit: {estimate['reason']}."], "bad")
    time = _parts({CAUSES[name]: seconds for name, seconds in estimate["time"].items()}, "s")
    names = {"kv_cache": f"KV cache (room for {estimate['kv_capacity']:,} sequences)"}
    memory = _parts({names.get(k, k): gib for k, gib in estimate["memory"].items()}, "GiB")
    peak, limit = (figure(estimate[key]) for key in ("peak_memory_gib", "memory_limit_gib"))
    sections = [
        Section([Note("Assumed", estimate["assumptions"])]),
        Section([Note("Layout", [name_settings(estimate)]), verdict]),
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
    others = f"Start {len(lines) - 1} more like it, each on the next GPUs and port."
    return [
        Paste("Launch", lines[:1]),
        Note("", [others, *notes] if len(lines) > 1 else notes),
        study_command("Next", "export", evidence),
    ]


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
    phrases = {"ttft_ms": "first token after {} ms", "tpot_ms": "then one every {} ms"}
    return ", ".join(text.format(figure(figures[k])) for k, text in phrases.items() if k in figures)


def _ties(ties: Sequence[Config]) -> list[str]:
    more = f"; and {len(ties) - 2} more" if len(ties) > 2 else ""
    return ["; ".join(map(name_settings, ties[:2])) + more] if ties else []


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
            f"{words.describe(fewest['settings'])}, good for "
            f"{figure(fewest['figures']['requests_per_second'])} requests/s."
        )
    else:
        sentences.append("No number of these GPUs holds it with the settings that are pinned.")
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


def _layouts(entries: Sequence[Config], winner: Config | None = None) -> Table:
    rows = [Row([*_named(e), *_cells(e), _remark(e)], best=e is winner) for e in entries]
    return Table(("layout", "in flight", "tokens/s", "TTFT ms", "TPOT ms", ""), rows, left=(0, 5))


def _splits(splits: Sequence[Config], winner: Config) -> list[Item]:
    fitting = [entry for entry in splits if entry["status"] != "oom"]
    # A ratio says something only between splits that have as many sequences in flight.
    alike = len({entry["settings"]["concurrency"] for entry in fitting}) == 1
    rows = []
    for entry in splits:
        settings, figures, fits = entry["settings"], entry["figures"], entry["status"] != "oom"
        throughput, *latencies = _cells(entry)
        gain, waiting = "", 0
        if fits:
            ratio = figures[_THROUGHPUT] / fitting[0]["figures"][_THROUGHPUT]
            gain = f"{ratio:.2f}x" if alike else figure(figures[f"{_THROUGHPUT}_per_gpu"])
            waiting = settings["concurrency"] - figures["running_batch"]
        counts = [f"{settings[key]:,}" for key in ("tp", "pp", "concurrency")]
        remark = _remark(entry) or (f"{waiting:,} wait" if waiting > 0 else "")
        cells = [*counts, throughput, gain, *latencies, figure(figures["peak_memory_gib"]), remark]
        best = all(settings[key] == winner[key] for key in ("tp", "pp"))
        rows.append(Row(cells, best, remark=entry["why"], detail=not fits))
    compared = "gain" if alike else "per GPU"
    columns = ("tp", "pp", "in flight", "tokens/s", compared, "TTFT ms", "TPOT ms", "GiB", "")
    too_big = [words.describe(entry["settings"]) for entry in splits if entry["status"] == "oom"]
    return [Table(columns, rows, left=(8,)), Note("OOM", [", ".join(too_big)] if too_big else [])]


def _frontier(frontier: Sequence[Config]) -> Section:
    series: dict[str, list[Point]] = {}
    for entry in frontier:
        (name, in_flight), figures = _named(entry), entry["figures"]
        point = Point(figures["tpot_ms"], figures[_THROUGHPUT], f"{name}, {in_flight} in flight")
        series.setdefault(name, []).append(point)
    last, most = len(frontier) - 1, frontier[-1]["figures"][_THROUGHPUT]
    picks = sorted({round(last * n / (_FRONTIER_ROWS - 1)) for n in range(_FRONTIER_ROWS)})
    rows = []
    for entry in (frontier[index] for index in picks):
        bar = Bar(entry["figures"][_THROUGHPUT] / most)
        rows.append(Row([*_named(entry), *reversed(_cells(entry)), _remark(entry) or bar]))
    items: list[Item] = [
        Caption("These are the layouts that no other beats on both."),
        Curves(series, _UNITS["tpot_ms"], _UNITS[_THROUGHPUT]),
        Table(("layout", "in flight", "TPOT ms", "TTFT ms", "tokens/s", ""), rows, left=(0, 5)),
    ]
    return Section(items, "Throughput against latency, at any concurrency", "predicted")


def _breakdowns(config: Config) -> Section:
    evidence = config["evidence"]
    shown = [(f"best: {words.describe(config)}", evidence.get("predicted", evidence["figures"]))]
    fitting = (entry for entry in evidence["splits"] if entry["status"] != "oom")
    shown += [(words.describe(entry["settings"]), entry["figures"]) for entry in fitting]
    return breakdowns(shown, "seconds a request")


def _parts(parts: Mapping[str, float], unit: str) -> Table:
    total = sum(parts.values())
    rows = [
        Row([name, figure(amount), f"{amount / total:.0%}", Bar(amount / total)])
        for name, amount in sorted(parts.items(), key=lambda part: -part[1])
        if amount > 0
    ]
    return Table(("", unit, "share", ""), rows, left=(0, 3))
