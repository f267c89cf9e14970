"""The config that a training search answers with, and the evidence for it."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from autotune.frameworks.profile import framework, unmaintained
from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.planning.ranking import Config, Entry, Ranking, by_measurement, by_prediction
from autotune.jobs.training import problem
from autotune.jobs.training.faster import faster_software
from autotune.jobs.training.method import Method
from autotune.jobs.training.option import must_be_ported
from autotune.jobs.training.plan import Option, Plan
from autotune.jobs.training.predict import throughput
from autotune.jobs.training.rules import needs_porting, refusal
from autotune.jobs.training.strategies import comparison
from autotune.jobs.training.strategy import strategy_of
from autotune.jobs.training.why import best_different_split, why_it_wins, why_slower
from autotune.jobs.training.words import describe_beside
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout, Software
from autotune.tuning.problem import Run
from autotune.tuning.running import Predictions
from autotune.tuning.standings import Standing

_OTHER_STRATEGIES, _OTHER_SOFTWARE = 2, 4
_REASONS_KEPT = 12
_SURPRISING_RATIO = 2.0
_LOW_MFU = 0.1


def predictions_of(plan: Plan, also: Sequence[Option] = ()) -> Predictions:
    """Returns what a study stores of the plan, which has to hold `also`."""
    stored = problem.worth_storing(plan, also)
    candidates = problem.stored_candidates(plan, stored)
    return Predictions(problem.problem_for(plan, stored), candidates, _predicted_answer(plan))


def _predicted_answer(plan: Plan) -> Config | None:
    if not (ranking := by_prediction(plan)):
        return None
    winner = ranking.winner.option
    warnings = [*winner.prediction.unvalidated]
    if winner.prediction.tight:
        warnings.append(
            "It is tight: so close to the memory limit that it may not fit. Measure it first."
        )
    others = [Entry(option) for option in _runners_up(plan, winner)]
    return _answer(plan, ranking, others, why_it_wins(plan, winner), warnings)


def measured_answer(plan: Plan, runs: Sequence[Run], method: Method) -> Config:
    ranking = by_measurement(plan, runs, "samples_per_second", _measured_figures)
    winner, others = ranking.winner, [*ranking.entries[1:], *ranking.failed]
    warnings = list(filter(None, [method.stands_in(winner.option.job, winner.option.layout)]))
    favourite = plan.winner()
    if favourite and (reason := method.refusal(favourite.job, favourite.layout)):
        warnings.append(f"The best predicted layout could not be tried: {reason}.")
    why = _why_measured(plan, winner.option, winner.figures, 1 + len(others))
    config = _answer(plan, ranking, others, why, warnings)
    config["evidence"] |= {"command": list(method.command)} if method.command else {}
    return config


def assumptions(job: Job) -> list[str]:
    return [*job.model.notes, *job.cluster.assumptions, *job.notes]


def layout_warnings(job: Job, layout: Layout) -> list[str]:
    warnings = []
    if reason := refusal(job, layout):
        warnings.append(f"A search would not propose it: {reason}.")
    if reason := unmaintained(layout):
        warnings.append(f"It is unmaintained: {reason.rstrip('.')}.")
    return warnings


def _answer(
    plan: Plan,
    ranking: Ranking[Option],
    others: Sequence[Entry[Option]],
    why: list[str],
    warnings: list[str],
) -> Config:
    winner, more = ranking.winner, dict[str, Any]()
    if len({job.global_batch for job in plan.request.jobs}) > 1:
        best = ranking.best_by(lambda option: option.job.global_batch)
        more["by_batch"] = {str(batch): best[batch].brief() for batch in sorted(best)}
    if baseline := ranking.baseline():
        more["baseline"] = _described(ranking, baseline) | {"gain": ranking.gain_over(baseline)}
    return ranking.config(
        why=why,
        alternatives=[_described(ranking, entry) for entry in others],
        assumptions=[*assumptions(winner.option.job), *plan.request.notes],
        warnings=_warnings(winner.option, winner.figures) + warnings,
        layouts={
            "valid": len(plan.options) + plan.unpredicted.total(),
            "oom": sum(not o.prediction.fits for o in plan.options) + plan.unpredicted["oom"],
            "passed_over": plan.unpredicted["slower"],
            "invalid": plan.invalid.total(),
            "invalid_reasons": dict(plan.invalid.most_common(_REASONS_KEPT)),
        },
        comparison=comparison(plan),
        faster_software=faster_software(plan, winner.option),
        **more,
    )


def _described(ranking: Ranking[Option], entry: Entry[Option]) -> dict[str, Any]:
    option, winner = entry.option, ranking.winner
    if entry.measured is not None:
        return ranking.described(entry, f"{1 - entry.value / winner.value:.1%} slower")
    return ranking.described(entry, why_slower(option, winner.option)) | {
        "unmaintained": unmaintained(option.layout) is not None,
        "objection": option.refusal,
    }


def _warnings(winner: Option, figures: Mapping[str, Any]) -> list[str]:
    job, profile = winner.job, framework(winner.layout.framework)
    warnings = layout_warnings(job, winner.layout)
    if must_be_ported(job, winner.layout.framework):
        warnings.append(f"The model has to be ported to {profile.title}.")
    elif reason := needs_porting(job, winner.layout.framework):
        warnings.append(f"The model has to be ported to {profile.title}: {reason.rstrip('.')}.")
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
    named = filter(None, [best_different_split(rivals, winner)])  # in the answer's "why"
    others = [o for o in dict.fromkeys([*named, *by_strategy]) if o not in by_framework]
    del others[_OTHER_STRATEGIES:]
    software = attrgetter(*declared(Software))  # where lists of it, or of optimizers, were given
    by_software = best_of_each([winner, *rivals], lambda o: (o.job, software(o.layout)))
    others += [o for o in by_software[1:] if o not in (*by_framework, *others)][:_OTHER_SOFTWARE]
    return sorted(by_framework[1:] + others, key=lambda o: (not o.prediction.fits, -o.value))


def _measured_figures(option: Option, standing: Standing) -> dict[str, Any]:
    job = option.job
    step_seconds = job.global_batch / standing.value
    figures: dict[str, Any] = {
        **throughput(job, step_seconds),
        "step_seconds": step_seconds,
        "parameters": job.architecture.parameters,
        "runs": len(standing.values),
    }
    for key in ("peak_memory_gib", "tensor_memory_gib"):
        readings = [o.figures[key] for o in standing.outcomes if o.figures.get(key) is not None]
        figures[key] = max(readings, default=None)
    if timed := standing.outcomes[-1].figures.get("timed_micro_batches"):
        figures["timed_micro_batches"] = timed
    return figures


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
        name = describe_beside(plan.settings(favourite), plan.settings(winner))
        sentences.append(f"Prediction alone would have chosen {name}.")
    if measured > _SURPRISING_RATIO * predicted and not winner.job.on_cpu:
        sentences.append("A gap that wide often means fp32, slow links or a slow data loader.")
    return sentences
