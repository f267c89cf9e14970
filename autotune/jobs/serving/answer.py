"""The config that an inference search returns, from predictions alone or from measured runs."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from math import ceil, inf, isclose
from typing import Any

from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning.plan import PREDICTED_GAIN_NEEDED, best_of_each
from autotune.jobs.planning.ranking import Config, Entry, Ranking, by_measurement, by_prediction
from autotune.jobs.serving.estimate import assumptions
from autotune.jobs.serving.explain import (
    against_runner_up,
    lesson,
    queueing,
    what_would_help,
    where_time_goes,
    why_slower,
)
from autotune.jobs.serving.export import launch_of
from autotune.jobs.serving.job import length_warning, model_warning
from autotune.jobs.serving.layout import describe, describe_knobs, gpus_for
from autotune.jobs.serving.method import Method
from autotune.jobs.serving.plan import METRIC, Plan
from autotune.jobs.serving.planner import Option, fewest_gpus
from autotune.specs.inputs.shell import shell_line
from autotune.tuning.problem import Run
from autotune.tuning.standings import Standing

_MOST_ALTERNATIVES = 5
_BUSY = 0.85  # of capacity; above it, random arrivals build long queues


def predicted_answer(plan: Plan, method: Method | None = None) -> Config | None:
    """Without a method the answer takes its whole cluster, as a comparison of clusters needs."""
    plan = plan.answerable
    if not (ranking := by_prediction(plan)):
        return None
    ranking = _as_fleets(plan, ranking) if method else ranking
    group = plan.group(ranking.winner.option)
    rivals = (entry for entry in ranking.entries if plan.group(entry.option) == group)
    others = best_of_each(rivals, lambda entry: describe(entry.option.layout.settings()))
    if len(others) == 1:  # then the runner-up is the nearest that fits, though it could not win
        own, fitting = (
            others[0].option.layout.sharding,
            (o for o in plan.options if o.prediction.fits),
        )
        near = (o for o in fitting if plan.group(o) == group and o.layout.sharding != own)
        others += map(Entry, islice(near, 1))
    return _answer(plan, ranking, others[1 : 1 + _MOST_ALTERNATIVES], [], method)


def measured_answer(plan: Plan, runs: Sequence[Run], method: Method) -> Config:
    tried = by_measurement(plan, runs, METRIC, _measured_figures)
    ranking = _as_fleets(plan, tried)
    job, winner = plan.job, ranking.winner
    unchecked = [
        f"The trials reported no {key}, so its limit was checked by prediction only."
        for key, limit in (("ttft_ms", job.max_ttft_ms), ("tpot_ms", job.max_tpot_ms))
        if limit and key not in winner.figures
    ]
    warnings = method.notes(winner.option) + unchecked
    config = _answer(plan, ranking, ranking.entries[1:], warnings, method)
    evidence = config["evidence"] | {"measured_with": method.title}
    if "loads" in winner.figures:
        evidence |= {"loads": winner.figures["loads"], "figures": _shown(winner.figures)}
    whole = next(e for e in tried.entries if _fleet(plan, e).option is winner.option or e is winner)
    if whole.option is not winner.option:  # `check` measures it again
        evidence["measured_layout"] = whole.option.layout.settings()
    return config | {"evidence": evidence}


def _measured_figures(option: Option, standing: Standing) -> dict[str, Any]:
    """A server's figures all come from one trial. Any other method's are medians."""
    own, value = standing.median_outcome.figures, standing.value
    figures = {key: each for key, each in own.items() if key != "warnings" and "loads" in own}
    for key in () if figures else ("ttft_ms", "tpot_ms", "peak_memory_gib"):
        if values := [each.figures[key] for each in standing.outcomes if key in each.figures]:
            figures[key] = statistics.median(values)
    value = (figures.get("loads") and standing.median_outcome.value) or value
    counts = {"parameters": option.job.architecture.parameters, "runs": len(standing.values)}
    return figures | _speeds(option, value) | counts


def _speeds(option: Option, value: float) -> dict[str, float]:
    return {
        METRIC: value,
        f"{METRIC}_per_gpu": value / option.layout.gpus,
        "requests_per_second": value / option.job.output_tokens,
    }


def _shown(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: each for key, each in figures.items() if key not in ("load", "loads", "fleet_size")
    }


def _as_fleets(plan: Plan, ranking: Ranking[Option]) -> Ranking[Option]:
    """Under a request rate, the best layout is the one that holds it on the fewest GPUs."""
    if not plan.sizes_fleet:
        return ranking
    fleets = {entry.option: _fleet(plan, entry) for entry in ranking.entries}
    entries = sorted(fleets.values(), key=lambda e: _gpus(e.option) if _holds(e) else inf)
    theirs = next((each for each in ranking.entries if each.option is plan.baseline), None)
    if plan.baseline and ranking.winner.measured is None:
        theirs = theirs or Entry(plan.baseline)
    if theirs and _holds(theirs) and plan.may_keep_baseline:
        best, spare = entries[0], _gpus(theirs.option) - _gpus(entries[0].option)
        if spare <= 0 and best.value <= PREDICTED_GAIN_NEEDED * theirs.value:
            entries = [theirs, *(each for each in entries if each.option is not theirs.option)]
    if theirs and theirs.measured and all(each.option is not theirs.option for each in entries):
        # Its latencies were measured for a smaller fleet.
        entries.append(Entry(theirs.option, _speeds(theirs.option, theirs.value), theirs.value))
    level = [fleets[option].option for option in (ranking.winner.option, *ranking.tied)]
    first = entries[0].option
    tied = [o for o in level if first in level and o is not first and _gpus(o) == _gpus(first)]
    return replace(ranking, entries=entries, tied=tied)


def _fleet(plan: Plan, entry: Entry[Option]) -> Entry[Option]:
    """Returns it with no more replicas than the rate needs. Only a server's trial tells that."""
    layout, rate = entry.option.layout, plan.job.request_rate or 0
    size = entry.figures.get("fleet_size") if entry.measured else None
    if entry.measured is None and entry.option.prediction.requests_per_second >= rate:
        size = ceil(rate * layout.replicas / entry.option.prediction.requests_per_second)
    if not plan.sizes_fleet or not size or size >= layout.replicas:
        return entry
    option = plan.planner.option(
        replace(layout, replicas=size, concurrency=size * layout.max_batch)
    )
    if entry.measured is None:
        return Entry(option)
    value = entry.measured[METRIC] * size / layout.replicas
    return Entry(option, {**entry.measured, **_speeds(option, value)}, value)


def _holds(entry: Entry[Option]) -> bool:
    job = entry.option.job
    if entry.measured and "fleet_size" in entry.measured:
        return bool(entry.measured["fleet_size"])
    return entry.value >= (job.request_rate or 0) * job.output_tokens


def _gpus(option: Option) -> int:
    return gpus_for(option.job.cluster, option.layout.replica_gpus, option.layout.replicas)


def _answer(
    plan: Plan,
    ranking: Ranking[Option],
    others: Sequence[Entry[Option]],
    warnings: list[str],
    method: Method | None,
) -> Config:
    winner, planner, space = ranking.winner, plan.planner, plan.request.space
    alternatives = [_described(ranking, entry) for entry in others]
    table = planner.steady.one_replica_table(space, plan.group(winner.option))
    offloads = engine(plan.job.engine).offloads
    teaching = [] if offloads else lesson(planner.steady, table)
    why = [where_time_goes(winner.option, "A request")]
    if winner.measured is not None:
        why, teaching = ([f"Predicted: {each}" for each in text] for text in (why, teaching))
    if others:
        ratio = others[0].value / winner.value
        why.append(
            against_runner_up(winner.option, others[0].option, ratio, alternatives[0]["why"])
        )
    if offloads:
        why += what_would_help(plan, winner.option)
    more: dict[str, Any] = {"lesson": teaching, "compares_pp": _compares_pp(plan)}
    if more["compares_pp"]:
        why += teaching[1:]
    is_fleet = bool(method and plan.sizes_fleet and _holds(winner))
    is_fleet &= winner.option is not plan.baseline and (
        not winner.measured or "load" in winner.measured
    )
    warnings = _warnings(plan, winner, is_fleet) + warnings
    if plan.job.request_rate:
        more["load"] = _load(plan, winner, plan.job.request_rate, is_fleet)
    more |= _baseline(plan, ranking, is_fleet)
    if len(counts := space.get("concurrency", [])) > 1:
        best = ranking.best_by(plan.group)
        more["by_batch"] = {str(count): best[count].brief() for count in counts if count in best}
        if unanswered := [str(count) for count in counts if count not in best]:
            warnings.append(
                f"Concurrency {', '.join(unanswered)} has no {winner.basis} layout that runs "
                "within the limits."
            )
    config = ranking.config(
        why=why,
        alternatives=alternatives + [ranking.described(entry, "") for entry in ranking.failed],
        splits=[_row(option) for option in table],
        frontier=[_row(each) | _launch(each, method) for each in planner.steady.frontier(space)],
        invalid=dict(plan.invalid),
        assumptions=[*assumptions(plan.job), *plan.request.notes],
        warnings=warnings,
        **_launch(winner.option, method),
        **more,
    )
    return config | {"gpus": _gpus(winner.option)} if is_fleet else config


def _launch(option: Option, method: Method | None) -> dict[str, Any]:
    """Returns the evidence of how to start it: by the user's own line, or else by our export."""
    found = launch_of(option.exportable())
    if line := method and found["launch"] and method.their_line(option):
        return found | {"server_line": line, "launch": [shell_line(line)]}
    return found


def _baseline(plan: Plan, ranking: Ranking[Option], is_fleet: bool) -> dict[str, Any]:
    if option := plan.failing_baseline:
        return {"baseline": _described(ranking, Entry(option)) | {"gain": None, "kept": False}}
    found = ranking.baseline(lambda entry: _described(ranking, entry))
    if found and is_fleet and plan.baseline and found["baseline"]["gain"]:
        theirs, ours = _gpus(plan.baseline), _gpus(ranking.winner.option)
        holds = found["baseline"]["figures"]["requests_per_second"] >= (plan.job.request_rate or 0)
        if holds and theirs > ours:  # the gain then lies in the GPUs that are freed
            found["baseline"] |= {"gain": theirs / ours, "gpus": theirs}
    return found


def _described(ranking: Ranking[Option], entry: Entry[Option]) -> dict[str, Any]:
    described = ranking.described(entry, _why_behind(entry, ranking.winner))
    option = entry.option
    if entry.measured is not None:
        return described | {"figures": _shown(entry.figures)}
    breaks_limit = option.prediction.fits and option.refusal and not option.overloaded
    return described | ({"status": "rejected"} if breaks_limit else {})


def _compares_pp(plan: Plan) -> bool:
    """Returns whether the user has asked about a pipeline: by a pin, a list or the baseline."""
    written = [layout for _, layout in plan.request.listed or ()]
    written += [plan.baseline.layout] if plan.baseline else []
    return max([1, *plan.request.space.get("pp", ()), *(layout.pp for layout in written)]) > 1


def _row(option: Option) -> dict[str, Any]:
    return {
        "settings": option.layout.settings(),
        "basis": "predicted",
        "status": "ok" if option.can_win else "rejected" if option.prediction.fits else "oom",
        "figures": option.figures(),
        "why": option.refusal or "",
    }


def _why_behind(entry: Entry[Option], winner: Entry[Option]) -> str:
    if entry.option.job.request_rate and _gpus(entry.option) > _gpus(winner.option):
        return entry.option.refusal or f"it takes {_gpus(entry.option):,} GPUs"
    if entry.value >= winner.value:
        return entry.option.refusal or "it is no slower"
    if entry.measured is None:
        return why_slower(entry.option, winner.option)
    if entry.option.layout.knobs != winner.option.layout.knobs:
        knobs = describe_knobs(entry.option.layout.settings())
        return f"it measured slower with {knobs or 'the flags as they stand'}"
    if entry.option.value < winner.option.value:
        return f"it measured slower; by the model, {why_slower(entry.option, winner.option)}"
    return "it measured slower, against the prediction"


def _warnings(plan: Plan, winner: Entry[Option], is_fleet: bool) -> list[str]:
    option, job = winner.option, plan.job
    idle = 0 if is_fleet else job.cluster.gpus - option.layout.gpus
    unlimited = not (job.max_tpot_ms or job.max_ttft_ms or job.request_rate or plan.request.listed)
    free_batch = not plan.request.space.keys() & {"concurrency", "max_batch"}
    warnings = [
        length_warning(job),
        model_warning(job),
        *winner.figures.get("unvalidated", ()),
        not job.request_rate and queueing(option),
        idle and f"This leaves {idle} of the {job.cluster.gpus} GPUs idle.",
        unlimited
        and free_batch
        and "Nothing limits the latency, so the batch is as large as will pay. Set --max-tpot-ms, "
        "--concurrency or --request-rate.",
    ]
    return [warning for warning in warnings if isinstance(warning, str)]


def _at_its_rate(option: Option) -> dict[str, Any]:
    """Returns the row of a stream's layout, with what it serves in place of what it could."""
    row, prediction = _row(option), option.prediction
    figures = row["figures"]
    share = prediction.served_per_second / prediction.requests_per_second
    for key in (METRIC, f"{METRIC}_per_gpu", "requests_per_second"):
        figures[key] *= share
    figures[f"{METRIC}_range"] = [figures[METRIC]] * 2
    in_flight = prediction.served_per_second * figures["request_seconds"]
    row["settings"]["concurrency"] = max(1, round(in_flight))
    return row


def _load(plan: Plan, winner: Entry[Option], rate: float, is_fleet: bool) -> dict[str, Any]:
    """The capacity is measured if the winner was, and the latencies if a server was loaded."""
    option, figures = winner.option, winner.figures
    capacity = figures["requests_per_second"]
    # What trials showed of the model's error is taken to hold for the other layouts too.
    planner = plan.planner.at_rate(rate * (option.prediction.requests_per_second / capacity))
    if "load" in figures:
        load = measured_load(rate, capacity, figures["load"], figures["loads"])
    else:
        held = capacity >= rate
        load = {"request_rate": rate, "held": held, "capacity_requests_per_second": capacity}
        load["at_this_rate"] = _at_its_rate(planner.option(option.layout)) if held else None
    fewest: tuple[int, Option] | None = (_gpus(option), option)
    if not is_fleet:
        fewest = fewest_gpus(planner, plan.request.space, plan.group(option))
    return load | {
        "utilisation": rate / capacity,
        "near_capacity": load["held"] and rate / capacity > _BUSY,
        "gpus_at_hand": plan.job.cluster.gpus,
        "fewest_gpus": fewest and fewest[0],
        "fewest_gpus_layout": fewest and _row(fewest[1]) | launch_of(fewest[1].exportable()),
    }


def measured_load(
    rate: float | None, capacity: float, own: Mapping[str, Any], loads: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """`own` is the load that stood for one replica's share of the rate, if the trial got to it."""
    copies = (rate or 0) / own["request_rate"]
    is_at_rate = copies > 0 and isclose(copies, round(copies))
    totals = {key: own[key] * copies for key in ("request_rate", "requests_per_second", METRIC)}
    return {
        "request_rate": rate,
        "held": own["held"] and (is_at_rate or not rate),
        "why": own["why"],
        "capacity_requests_per_second": capacity,
        "capacity_is_a_floor": loads[-1]["held"] or loads[-1]["client_limited"],
        "at_this_rate": {"basis": "measured", "figures": {**own, **totals}} if is_at_rate else None,
    }
