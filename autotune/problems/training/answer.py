"""The config that a training search answers with, and the evidence for it."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from autotune.problems.training.method import Method
from autotune.problems.training.plan import Option, Plan, best_of_each
from autotune.problems.training.strategies import comparison, strategy_of
from autotune.problems.training.why import why_it_wins, why_slower
from autotune.reports.layout_words import describe_layout
from autotune.training.frameworks import frameworks, unmaintained
from autotune.training.predict import throughput
from autotune.training.rules import violation
from autotune.trials.outcome import Status
from autotune.tuning.problem import Run, settings_key
from autotune.tuning.standings import TIE_TOLERANCE, Standing, standings, ties

Config = dict[str, Any]

_MOST_TIES = 10
_OTHER_STRATEGIES = 2
_REASONS_KEPT = 12
_SURPRISING_RATIO = 2.0
_LOW_MFU = 0.1


def predicted_answer(plan: Plan, winner: Option) -> Config:
    rivals = [option for option in plan.options if option.can_win and option is not winner]
    tied = [
        option
        for option in rivals
        if abs(math.log(option.samples_per_second / winner.samples_per_second)) <= TIE_TOLERANCE
    ]
    figures = winner.figures()
    evidence: dict[str, Any] = _common_evidence(plan, winner, figures) | {
        "figures": figures,
        "ties": [plan.settings(option) for option in tied[:_MOST_TIES]],
        "why": why_it_wins(plan, winner),
        "alternatives": [_predicted_entry(plan, o, winner) for o in _runners_up(plan, winner)],
    }
    evidence["warnings"] += winner.prediction.unvalidated
    if winner.prediction.tight:
        evidence["warnings"].append(
            "It is tight: so close to the memory limit that it may not fit. Measure it first."
        )
    if len(plan.request.jobs) > 1:
        evidence["by_batch"] = _predicted_by_batch(plan)
    if plan.baseline:
        entry = _predicted_entry(plan, plan.baseline, winner)
        gain = winner.samples_per_second / plan.baseline.samples_per_second
        evidence["baseline"] = entry | {"gain": gain if plan.baseline.prediction.fits else None}
    return winner.config() | {"evidence": evidence}


def measured_answer(
    plan: Plan,
    options: Mapping[str, Option],
    runs: Sequence[Run],
    method: Method,
) -> Config:
    """`options` are those that could have been measured, by the key of their settings."""
    runs = [run for run in runs if settings_key(run.settings) in options]
    ranked = standings(runs, "maximize")
    measured = {settings_key(s.settings): _measured_figures(options, s) for s in ranked}
    best, *_ = measured
    winner, figures = options[best], measured[best]
    entries = {
        key: _measured_entry(run, measured.get(key), figures)
        for key, run in {settings_key(run.settings): run for run in runs}.items()
    }
    order = [*measured, *(key for key in entries if key not in measured)]
    evidence: dict[str, Any] = _common_evidence(plan, winner, figures) | {
        "figures": figures,
        "predicted": winner.figures(),
        "ties": [standing.settings for standing in ties(ranked)],
        "why": _why_measured(plan, winner, figures, len(entries)),
        "alternatives": [entries[key] for key in order[1:]],
    }
    evidence["warnings"] += ranked[0].outcomes[-1].figures.get("warnings", [])
    if caveat := method.stands_in(winner.config()):
        evidence["warnings"].append(caveat)
    favourite = plan.winner()
    if favourite and (obstacle := method.obstacle(favourite.config())):
        evidence["warnings"].append(f"The best predicted layout could not be tried: {obstacle}.")
    if len(plan.request.jobs) > 1:
        evidence["by_batch"] = _predicted_by_batch(plan) | {
            str(options[key].job.global_batch): _brief(options[key], "measured", measured[key])
            for key in reversed(measured)
        }
    if plan.baseline and (key := settings_key(plan.settings(plan.baseline))) in entries:
        gain = (
            figures["samples_per_second"] / measured[key]["samples_per_second"]
            if key in measured
            else None
        )
        evidence["baseline"] = entries[key] | {"gain": gain}
    return winner.config() | {"evidence": evidence}


def _common_evidence(plan: Plan, winner: Option, figures: Mapping[str, Any]) -> dict[str, Any]:
    job, hf = winner.job, winner.job.model.hf_config
    return {
        "assumptions": [
            *job.model.notes,
            *job.cluster.assumptions,
            *job.notes,
            *plan.request.notes,
        ],
        "warnings": _warnings(winner, figures),
        "layouts": {
            "valid": len(plan.options),
            "oom": sum(not option.prediction.fits for option in plan.options),
            "invalid": plan.invalid.total(),
            "invalid_reasons": dict(plan.invalid.most_common(_REASONS_KEPT)),
        },
        "comparison": comparison(plan),
        # For the exports, should the file move. A study holds strict JSON, which has no Infinity.
        **({"hf_config": json.loads(json.dumps(dict(hf)), parse_constant=str)} if hf else {}),
    }


def _warnings(winner: Option, figures: Mapping[str, Any]) -> list[str]:
    job, layout = winner.job, winner.layout
    profile = frameworks()[layout.framework]
    warnings = []
    if reason := unmaintained(layout):
        warnings.append(f"It is unmaintained: {reason.rstrip('.')}.")
    if reason := violation(job, layout):
        warnings.append(f"A search would not propose it: {reason}.")
    if job.runs_transformers and not profile.runs_unported:
        warnings.append(f"The model has to be ported to {profile.title}.")
    if job.precision == "fp32" and not job.on_cpu:
        warnings.append("fp32 leaves the tensor cores idle: bf16 or fp16 is several times faster.")
    elif figures["mfu"] > 1 and not job.on_cpu:
        warnings.append(
            f"An MFU of {figures['mfu']:.0%} is beyond these GPUs. Check that the time is that of "
            "a whole optimizer step of this model and batch."
        )
    elif figures["mfu"] < _LOW_MFU and not job.on_cpu:
        warnings.append(
            f"An MFU of {figures['mfu']:.1%} is low: a larger batch or fewer GPUs would waste less."
        )
    return warnings


def _runners_up(plan: Plan, winner: Option) -> list[Option]:
    """The best of each other framework and of a few other strategies, at the winner's batch."""
    rivals = [o for o in plan.options if o.job.global_batch == winner.job.global_batch]
    by_framework = best_of_each(
        [winner, *rivals], lambda option: (option.layout.framework, option.layout.tp_mode == "1d")
    )
    by_strategy = best_of_each(
        [*by_framework, *(option for option in rivals if option.can_win)],
        lambda option: strategy_of(option.layout).family,
    )
    others = [option for option in by_strategy if option not in by_framework][:_OTHER_STRATEGIES]
    return sorted(
        by_framework[1:] + others, key=lambda o: (not o.prediction.fits, -o.samples_per_second)
    )


def _predicted_entry(plan: Plan, option: Option, winner: Option) -> dict[str, Any]:
    return {
        "settings": plan.settings(option),
        "basis": "predicted",
        "status": "ok" if option.prediction.fits else "oom",
        "figures": option.figures(),
        "unmaintained": unmaintained(option.layout) is not None,
        "objection": option.objection,
        "why": why_slower(option, winner),
    }


def _predicted_by_batch(plan: Plan) -> dict[str, Config]:
    winners = (option for option in plan.options if option.can_win)
    best = best_of_each(winners, lambda option: option.job.global_batch)
    return {
        str(option.job.global_batch): _brief(option, "predicted", option.figures())
        for option in sorted(best, key=lambda option: option.job.global_batch)
    }


def _brief(option: Option, basis: str, figures: Mapping[str, Any]) -> Config:
    return option.config() | {"evidence": {"basis": basis, "figures": figures}}


def _measured_figures(options: Mapping[str, Option], standing: Standing) -> dict[str, Any]:
    """Only what was measured, or follows from it by counting."""
    job = options[settings_key(standing.settings)].job
    step_seconds = job.global_batch / standing.value
    figures: dict[str, Any] = {
        **throughput(job, step_seconds),
        "step_seconds": step_seconds,
        "parameters": job.shape.parameters,
        "runs": len(standing.values),
    }
    for key in ("peak_memory_gib", "tensor_memory_gib"):
        readings = [o.figures[key] for o in standing.outcomes if o.figures.get(key) is not None]
        figures[key] = max(readings, default=None)
    if timed := standing.outcomes[-1].figures.get("timed_micro_batches"):
        figures["timed_micro_batches"] = timed
    return figures


def _measured_entry(
    run: Run, figures: Mapping[str, Any] | None, best: Mapping[str, Any]
) -> dict[str, Any]:
    assert run.outcome is not None
    status, why = run.outcome.status, run.outcome.reason.partition("\n")[0]
    if figures and status is not Status.OOM:
        status = Status.OK
        why = f"{1 - figures['samples_per_second'] / best['samples_per_second']:.1%} slower"
    return {
        "settings": run.settings,
        "basis": "measured",
        "status": status.value,
        "figures": figures or {},
        "why": why,
    }


def _why_measured(plan: Plan, winner: Option, figures: Mapping[str, Any], tried: int) -> list[str]:
    predicted, measured = winner.prediction.step_seconds, figures["step_seconds"]
    lead = f"the fastest of the {tried} layouts" if tried > 1 else "the only layout"
    sentences = [
        f"It was {lead} tried: {measured:.3g} s a step, against {predicted:.3g} s predicted."
    ]
    if timed := figures.get("timed_micro_batches"):
        whole = winner.layout.accumulation
        sentences.append(
            f"That time is scaled from steps of {timed} of its {whole} micro-batches. "
            f"--timed-micro-batches {whole} times whole steps."
        )
    favourite = plan.winner()
    if favourite and favourite is not winner:
        name = describe_layout(plan.settings(favourite))
        sentences.append(f"Prediction alone would have chosen {name}.")
    if measured > _SURPRISING_RATIO * predicted and not winner.job.on_cpu:
        sentences.append("A gap that wide often means fp32, slow links or a slow data loader.")
    return sentences
