"""The config that an inference search returns, from predictions alone or from measured runs."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.exporters.base import launch_line
from autotune.exporters.engines.deployment import each_server
from autotune.exporters.targets import ENGINE_TARGETS, export_for, refusal_of
from autotune.problems.serving.plan import METRIC, Plan
from autotune.serving.estimate import assumptions, trusted_figures
from autotune.serving.explain import explain_splits, queueing, why_slower
from autotune.serving.layout import describe
from autotune.serving.load import at_load, fewest_gpus
from autotune.serving.planning import Option
from autotune.tuning.problem import Run, settings_key
from autotune.tuning.standings import TIE_TOLERANCE, Standing, standings, ties

Config = dict[str, Any]
_MOST_ALTERNATIVES = 5
_MOST_TIES = 10
_BUSY = 0.85  # of capacity; above it, random arrivals build long queues


@dataclass(frozen=True)
class _Entry:
    """A layout in the ranking, with the figures that put it there."""

    option: Option
    basis: str
    figures: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return self.option.layout.settings()

    def as_json(self, why: str) -> dict[str, Any]:
        status = "ok" if not self.option.fault or self.basis == "measured" else "rejected"
        return {
            "settings": self.settings,
            "basis": self.basis,
            "status": status if self.figures.get("fits", True) else "oom",
            "figures": self.figures,
            "why": why,
        }


def predicted_answer(plan: Plan) -> Config | None:
    entries = [_predicted(plan, option) for option in plan.options if not option.fault]
    if not entries:
        return None
    winner = entries[0]
    least = winner.option.throughput * (1 - TIE_TOLERANCE)
    tied = [entry.settings for entry in entries[1:] if entry.option.throughput >= least]
    return _answer(plan, entries, tied)


def measured_answer(
    plan: Plan, runs: Sequence[Run], method: str, notes: Callable[[Option], list[str]]
) -> Config:
    ranked = standings(runs, "maximize")
    entries = [_measured(plan, standing) for standing in ranked]
    lost = {
        settings_key(run.settings): (run.settings, run.outcome)
        for run in runs
        if run.outcome and all(run.settings != entry.settings for entry in entries)
    }
    config = _answer(plan, entries, [each.settings for each in ties(ranked)])
    evidence = config["evidence"]
    for settings, outcome in lost.values():
        figures = outcome.figures | ({METRIC: outcome.value} if outcome.value else {})
        entry = _Entry(plan.option(settings), "measured", figures)
        headline = outcome.reason.partition("\n")[0]
        evidence["alternatives"].append(entry.as_json(headline) | {"status": outcome.status.value})
    evidence["predicted"] = trusted_figures(entries[0].option, plan.constants)
    evidence["measured_with"] = method
    evidence["warnings"] += notes(entries[0].option)
    evidence["warnings"] += ranked[0].outcomes[-1].figures.get("warnings", [])
    job, seen = plan.job, entries[0].figures
    for key, limit in (("ttft_ms", job.max_ttft_ms), ("tpot_ms", job.max_tpot_ms)):
        if limit and key not in seen:
            evidence["warnings"].append(
                f"The trials reported no {key}, so its limit was checked by prediction only."
            )
    return config


def _predicted(plan: Plan, option: Option) -> _Entry:
    return _Entry(option, "predicted", trusted_figures(option, plan.constants))


def _measured(plan: Plan, standing: Standing) -> _Entry:
    """Only what was measured, or follows from it by counting."""
    option = plan.option(standing.settings)
    figures: dict[str, Any] = {
        METRIC: standing.value,
        f"{METRIC}_per_gpu": standing.value / option.layout.gpus,
        "requests_per_second": standing.value / plan.job.output_tokens,
    }
    for key in ("ttft_ms", "tpot_ms", "peak_memory_gib"):
        if values := [each.figures[key] for each in standing.outcomes if key in each.figures]:
            figures[key] = statistics.median(values)
    figures |= {"parameters": plan.job.shape.parameters, "runs": len(standing.values)}
    return _Entry(option, "measured", figures)


def _best_of_each_split(entries: Sequence[_Entry]) -> list[_Entry]:
    firsts: dict[tuple[int, int, int], _Entry] = {}
    for entry in entries:
        layout = entry.option.layout
        firsts.setdefault((layout.tp, layout.pp, layout.replicas), entry)
    return list(firsts.values())


def _answer(plan: Plan, entries: Sequence[_Entry], tied: Sequence[Mapping[str, Any]]) -> Config:
    winner, planner = entries[0], plan.planner
    config = plan.config(winner.settings)
    concurrency = plan.group(winner.settings)
    rivals = [entry for entry in entries if plan.group(entry.settings) == concurrency]
    others = entries[1:]
    if winner.basis == "predicted":
        others = _best_of_each_split(rivals)[1 : 1 + _MOST_ALTERNATIVES]
    alternatives = [entry.as_json(why=_why_behind(entry, winner)) for entry in others]
    table = planner.one_replica_table(plan.space, concurrency)
    why = explain_splits(planner, table)
    if winner.basis == "measured":
        why = [f"Predicted: {sentence}" for sentence in why]
    if others:
        runner_up = others[0]
        why.append(
            f"The runner-up is {describe(runner_up.settings)}, at "
            f"{runner_up.figures[METRIC] / winner.figures[METRIC]:.2f}x: {alternatives[0]['why']}."
        )
    launch, launch_notes = _launch(config)
    evidence: dict[str, Any] = {
        "figures": winner.figures,
        "ties": list(tied[:_MOST_TIES]),
        "why": why,
        "alternatives": alternatives,
        "splits": [_row(option) for option in table],
        "frontier": [_row(option) for option in planner.frontier(plan.space)],
        "invalid": dict(plan.invalid),
        "launch": launch,
        "launch_notes": launch_notes,
        "assumptions": assumptions(plan.job),
        "warnings": _warnings(plan, winner),
    }
    if plan.job.request_rate:
        evidence["load"] = _load(plan, winner, plan.job.request_rate)
    if len(plan.space.get("concurrency", ())) > 1:
        firsts = {plan.group(entry.settings): entry for entry in reversed(entries)}
        evidence["by_batch"] = {
            str(count): plan.config(entry.settings)
            | {"evidence": {"basis": entry.basis, "figures": entry.figures}}
            for count in plan.space["concurrency"]
            if (entry := firsts.get(count))
        }
        if unanswered := [str(n) for n in plan.space["concurrency"] if n not in firsts]:
            evidence["warnings"].append(
                f"Concurrency {', '.join(unanswered)} has no {winner.basis} layout that runs "
                "within the limits."
            )
    return config | {"evidence": evidence}


def _row(option: Option) -> dict[str, Any]:
    return _Entry(option, "predicted", option.figures()).as_json(why=option.fault)


def _why_behind(entry: _Entry, winner: _Entry) -> str:
    if entry.basis == "predicted":
        return why_slower(entry.option, winner.option)
    if entry.option.throughput < winner.option.throughput:
        return f"it measured slower; by the model, {why_slower(entry.option, winner.option)}"
    return "it measured slower, against the prediction"


def _launch(config: Config) -> tuple[list[str], list[str]]:
    engine = config["engine"]
    if engine not in ENGINE_TARGETS:
        return [], []
    if refusal := refusal_of(config, engine):
        return [], [f"There is no launch line: {refusal}."]
    export = export_for(config)
    notes = [note for note in export.notes if "CUDA_VISIBLE_DEVICES" not in note]
    notes += [f"`autotune export` writes {name}." for name in export.files if name in export.argv]
    return [launch_line(server) for server in each_server(export, config)], notes


def _warnings(plan: Plan, winner: _Entry) -> list[str]:
    option, job = winner.option, plan.job
    idle = job.cluster.gpus - option.layout.gpus
    unlimited = not (job.max_tpot_ms or job.max_ttft_ms or plan.listed)
    free_batch = not plan.space.keys() & {"concurrency", "max_batch"}
    warnings = [
        job.length_warning,
        *winner.figures.get("unvalidated", ()),
        queueing(option),
        idle and f"This leaves {idle} of the {job.cluster.gpus} GPUs idle.",
        unlimited
        and free_batch
        and "Nothing limits the latency, so the batch is as large as will pay. Set --max-tpot-ms "
        "or --concurrency for another point of the frontier.",
    ]
    return [warning for warning in warnings if isinstance(warning, str)]


def _load(plan: Plan, winner: _Entry, rate: float) -> dict[str, Any]:
    """The capacity is the winner's, measured if it was. The rest is predicted."""
    planner, option = plan.planner, winner.option
    capacity = winner.figures["requests_per_second"]
    # What trials showed of the model's error is taken to hold for the other layouts too.
    as_predicted = rate * option.prediction.requests_per_second / capacity
    fewest = fewest_gpus(planner, plan.space, plan.group(winner.settings), as_predicted)
    held = capacity >= rate
    return {
        "request_rate": rate,
        "held": held,
        "capacity_requests_per_second": capacity,
        "utilisation": rate / capacity,
        "near_capacity": held and rate / capacity > _BUSY,
        "at_this_rate": _row(at_load(planner, option, as_predicted)) if held else None,
        "fewest_gpus": fewest and fewest[0],
        "fewest_gpus_layout": fewest and _row(fewest[1]),
    }
