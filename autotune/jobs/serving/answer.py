"""The config that an inference search returns, from predictions alone or from measured runs."""

import statistics
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.planning.ranking import Config, Entry, Ranking, by_measurement, by_prediction
from autotune.jobs.serving.advice import what_would_help
from autotune.jobs.serving.estimate import assumptions
from autotune.jobs.serving.explain import (
    against_runner_up,
    lesson,
    queueing,
    where_time_goes,
    why_slower,
)
from autotune.jobs.serving.export import launch_of
from autotune.jobs.serving.job import length_warning, model_warning
from autotune.jobs.serving.load import fewest_gpus
from autotune.jobs.serving.plan import METRIC, Plan
from autotune.jobs.serving.planner import Option
from autotune.jobs.serving.words import describe
from autotune.tuning.problem import Run
from autotune.tuning.standings import Standing

_MOST_ALTERNATIVES = 5
_BUSY = 0.85  # of capacity; above it, random arrivals build long queues


def predicted_answer(plan: Plan) -> Config | None:
    plan = plan.answerable
    if not (ranking := by_prediction(plan)):
        return None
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
    return _answer(plan, ranking, others[1 : 1 + _MOST_ALTERNATIVES], [])


def measured_answer(
    plan: Plan, runs: Sequence[Run], method: str, notes: Callable[[Option], list[str]]
) -> Config:
    ranking = by_measurement(plan, runs, METRIC, _measured_figures)
    job, winner = plan.job, ranking.winner
    unchecked = [
        f"The trials reported no {key}, so its limit was checked by prediction only."
        for key, limit in (("ttft_ms", job.max_ttft_ms), ("tpot_ms", job.max_tpot_ms))
        if limit and key not in winner.figures
    ]
    config = _answer(plan, ranking, ranking.entries[1:], notes(winner.option) + unchecked)
    config["evidence"]["measured_with"] = method
    return config


def _measured_figures(option: Option, standing: Standing) -> dict[str, Any]:
    figures: dict[str, Any] = {
        METRIC: standing.value,
        f"{METRIC}_per_gpu": standing.value / option.layout.gpus,
        "requests_per_second": standing.value / option.job.output_tokens,
    }
    for key in ("ttft_ms", "tpot_ms", "peak_memory_gib"):
        if values := [each.figures[key] for each in standing.outcomes if key in each.figures]:
            figures[key] = statistics.median(values)
    return figures | {
        "parameters": option.job.architecture.parameters,
        "runs": len(standing.values),
    }


def _answer(
    plan: Plan, ranking: Ranking[Option], others: Sequence[Entry[Option]], warnings: list[str]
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
    warnings = _warnings(plan, winner) + warnings
    if plan.job.request_rate:
        more["load"] = _load(plan, winner, plan.job.request_rate)
    more |= ranking.baseline(lambda entry: _described(ranking, entry))
    if len(counts := space.get("concurrency", [])) > 1:
        best = ranking.best_by(plan.group)
        more["by_batch"] = {str(count): best[count].brief() for count in counts if count in best}
        if unanswered := [str(count) for count in counts if count not in best]:
            warnings.append(
                f"Concurrency {', '.join(unanswered)} has no {winner.basis} layout that runs "
                "within the limits."
            )
    launch, launch_notes = launch_of(winner.option.config())
    return ranking.config(
        why=why,
        alternatives=alternatives + [ranking.described(entry, "") for entry in ranking.failed],
        splits=[_row(option) for option in table],
        frontier=[_row(option) for option in planner.steady.frontier(space)],
        invalid=dict(plan.invalid),
        launch=launch,
        launch_notes=launch_notes,
        assumptions=[*assumptions(plan.job), *plan.request.notes],
        warnings=warnings,
        **more,
    )


def _described(ranking: Ranking[Option], entry: Entry[Option]) -> dict[str, Any]:
    described = ranking.described(entry, _why_behind(entry, ranking.winner))
    option = entry.option
    if entry.measured is not None:
        return described | {"predicted": option.figures()}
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
    if entry.value >= winner.value:
        return entry.option.refusal or "it is no slower"
    if entry.measured is None:
        return why_slower(entry.option, winner.option)
    if entry.option.value < winner.option.value:
        return f"it measured slower; by the model, {why_slower(entry.option, winner.option)}"
    return "it measured slower, against the prediction"


def _warnings(plan: Plan, winner: Entry[Option]) -> list[str]:
    option, job = winner.option, plan.job
    idle = job.cluster.gpus - option.layout.gpus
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


def _load(plan: Plan, winner: Entry[Option], rate: float) -> dict[str, Any]:
    """The capacity is the winner's, measured if it was. The rest is predicted."""
    option, capacity = winner.option, winner.figures["requests_per_second"]
    # What trials showed of the model's error is taken to hold for the other layouts too.
    planner = plan.planner.at_rate(rate * (option.prediction.requests_per_second / capacity))
    fewest = fewest_gpus(planner, plan.request.space, plan.group(option))
    held = capacity >= rate
    return {
        "request_rate": rate,
        "held": held,
        "capacity_requests_per_second": capacity,
        "utilisation": rate / capacity,
        "near_capacity": held and rate / capacity > _BUSY,
        "at_this_rate": _at_its_rate(planner.option(option.layout)) if held else None,
        "fewest_gpus": fewest and fewest[0],
        "fewest_gpus_layout": fewest and _row(fewest[1]),
    }
