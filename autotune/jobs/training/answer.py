"""The config that a training search answers with, and the evidence for it."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from autotune.frameworks.profile import framework, unmaintained
from autotune.jobs.planning.plan import PREDICTED_GAIN_NEEDED, best_of_each
from autotune.jobs.planning.ranking import Config, Entry, Ranking
from autotune.jobs.training.layout import Strategy, strategy_of, tensor_strategy
from autotune.jobs.training.method import Method, UserCommand
from autotune.jobs.training.option import must_be_ported, setup_steps
from autotune.jobs.training.plan import SURELY_TOO_BIG, Option, Plan
from autotune.jobs.training.rules import needs_porting, refusal, software_warnings
from autotune.jobs.training.single_rank import parts_of
from autotune.jobs.training.space import layouts, nearest_refusal
from autotune.jobs.training.words import describe_beside
from autotune.reports.words import part_name
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout, Software
from autotune.tuning.standings import TIE_TOLERANCE, Standing

_OTHER_STRATEGIES, _OTHER_SOFTWARE, _LEAST_RUNNERS_UP = 2, 4, 4
_REASONS_KEPT = 12
_SURPRISING_RATIO = 2.0
_LOW_MFU = 0.1
_PARTS_NAMED = 3
_SMALLEST_SHARE_NAMED = 0.02
_READINGS = ("peak_memory_gib", "tensor_memory_gib")  # the answer has the largest of its trials'
_TIGHT = "It is tight: so close to the memory limit that it may not fit. Measure it first."

_GRID_SIZES = (4, 8)  # the tensor grids that get a row even where they are invalid
_CELL_FIGURES = ("samples_per_second", "tflops_per_gpu", "peak_memory_gib", "tight")


def predicted(ranking: Ranking[Option], **own: Any) -> Config:
    """`own` is the evidence that the source adds."""
    winner = ranking.winner.option
    warnings = [*winner.prediction.unvalidated, *([_TIGHT] if winner.prediction.tight else [])]
    others = [Entry(option) for option in _runners_up(ranking)]
    return _answer(ranking, others, _why_it_wins(ranking.plan, winner), warnings, own)


def measured(ranking: Ranking[Option], method: Method, **own: Any) -> Config:
    others = [*ranking.entries[1:], *ranking.failed]
    own |= {"command": list(method.command)} if isinstance(method, UserCommand) else {}
    notes = method.notes(ranking.winner.option)
    return _answer(ranking, others, _why_measured(ranking), notes, own)


def measured_figures(option: Option, standing: Standing) -> dict[str, Any]:
    seconds = option.job.global_batch / standing.value
    figures: dict[str, Any] = {**option.rates(seconds), "step_seconds": seconds}
    figures["runs"] = len(standing.values)
    for key in _READINGS:
        readings = [o.figures[key] for o in standing.outcomes if o.figures.get(key) is not None]
        figures[key] = max(readings, default=None)
    if timed := standing.outcomes[-1].figures.get("timed_micro_batches"):
        figures["timed_micro_batches"] = timed
    return figures | parts_of(standing.outcomes, seconds)


def assumptions(job: Job) -> list[str]:
    return [*job.model.notes, *job.cluster.assumptions, *job.notes]


def layout_warnings(job: Job, layout: Layout) -> list[str]:
    warnings = []
    if reason := refusal(job, layout):
        warnings.append(f"A search would not propose it: {reason}.")
    if reason := unmaintained(layout):
        warnings.append(f"It is unmaintained: {reason.rstrip('.')}.")
    return warnings + software_warnings(job, layout)


def _answer(
    ranking: Ranking[Option],
    others: Sequence[Entry[Option]],
    why: list[str],
    warnings: list[str],
    own: dict[str, Any],
) -> Config:
    plan = ranking.plan
    own["assumptions"] = [*own["assumptions"], *plan.request.notes]
    own["warnings"] = [*own.get("warnings", ()), *warnings]
    if len({job.global_batch for job in plan.request.jobs}) > 1:
        best = ranking.best_by(lambda option: option.job.global_batch)
        own["by_batch"] = {str(batch): best[batch].brief() for batch in sorted(best)}
    if plan.has_predictions:
        own["layouts"] = {
            "valid": len(plan.options) + plan.unpredicted.total(),
            "oom": sum(not o.prediction.fits for o in plan.options) + plan.unpredicted["oom"],
            "passed_over": plan.unpredicted["slower"],
            "invalid": plan.invalid.total(),
            "invalid_reasons": dict(plan.invalid.most_common(_REASONS_KEPT)),
        }
    return ranking.config(
        why=why,
        alternatives=[_described(ranking, entry) for entry in others],
        **ranking.baseline(lambda entry: _described(ranking, entry)),
        **own,
    )


def _described(ranking: Ranking[Option], entry: Entry[Option]) -> dict[str, Any]:
    option, winner = entry.option, ranking.winner
    if entry.measured is not None:
        return ranking.described(entry, f"{1 - entry.value / winner.value:.1%} slower")
    return ranking.described(entry, _why_slower(option, winner.option, ranking.plan)) | {
        "unmaintained": unmaintained(option.layout) is not None,
        "objection": option.refusal,
    }


def model_warnings(winner: Option, figures: Mapping[str, Any]) -> list[str]:
    job, profile = winner.job, framework(winner.layout.framework)
    warnings = layout_warnings(job, winner.layout)
    if must_be_ported(job, winner.layout.framework):
        warnings.append(f"The model has to be ported to {profile.title}.")
    elif reason := needs_porting(job, winner.layout.framework):
        warnings.append(f"The model has to be ported to {profile.title}: {reason.rstrip('.')}.")
    if job.precision == "fp32" and not job.on_cpu:
        warnings.append("fp32 leaves the tensor cores idle: bf16 or fp16 is several times faster.")
    elif figures["mfu"] > 1 and not job.on_cpu and "runs" in figures:
        warnings.append(
            f"An MFU of {figures['mfu']:.0%} is beyond these GPUs. Check that the time is that of "
            "a whole optimizer step of this model and batch."
        )
    elif figures["mfu"] < _LOW_MFU and not job.on_cpu:
        warnings.append(
            f"An MFU of {figures['mfu']:.1%} is low: a larger batch or fewer GPUs would waste less."
        )
    return warnings


def _runners_up(ranking: Ranking[Option]) -> list[Option]:
    """The best of each other framework and of a few other strategies, at the winner's batch."""
    plan, winner = ranking.plan, ranking.winner.option
    rivals = [o for o in plan.options if o.job.global_batch == winner.job.global_batch]
    by_framework = best_of_each(
        [winner, *rivals], lambda option: (option.layout.framework, option.layout.tp_mode == "1d")
    )
    by_strategy = best_of_each(
        [*by_framework, *(option for option in rivals if option.can_win)],
        lambda option: strategy_of(option.layout).family,
    )
    named = filter(None, [_best_different_split(rivals, winner)])  # in the answer's "why"
    others = [o for o in dict.fromkeys([*named, *by_strategy]) if o not in by_framework]
    del others[_OTHER_STRATEGIES:]
    software = attrgetter(*declared(Software))  # where lists of it, or of optimizers, were given
    by_software = best_of_each([winner, *rivals], lambda o: (o.job, software(o.layout)))
    others += [o for o in by_software[1:] if o not in (*by_framework, *others)][:_OTHER_SOFTWARE]
    found = by_framework[1:] + others
    if winner is plan.baseline:  # the best of those that did not gain enough
        found += [entry.option for entry in ranking.entries[1:2] if entry.option not in found]
    sharding = attrgetter("framework", "zero", "offload")
    by_sharding = best_of_each([winner, *found, *rivals], lambda o: sharding(o.layout))
    more = [option for option in by_sharding[1:] if option not in found]
    found += more[: max(0, _LEAST_RUNNERS_UP - len(found))]
    return sorted(found, key=lambda o: (not o.prediction.fits, -o.value))


def _why_measured(ranking: Ranking[Option]) -> list[str]:
    plan, winner, figures = ranking.plan, ranking.winner.option, ranking.winner.figures
    tried = len(ranking.entries) + len(ranking.failed)
    lead = f"the fastest of the {tried} layouts" if tried > 1 else "the only layout"
    if winner is plan.baseline and ranking.tied:
        lead = f"as fast as the best of the {tried} layouts"
    if not plan.has_predictions:
        return [f"It was {lead} tried, of {len(plan.options):,} that the placeholders can carry."]
    expected, seconds = winner.prediction.step_seconds, figures["step_seconds"]
    sentences = [
        f"It was {lead} tried: {seconds:.3g} s a step, against {expected:.3g} s predicted."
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
    if seconds > _SURPRISING_RATIO * expected and not winner.job.on_cpu:
        sentences.append("A gap that wide often means fp32, slow links or a slow data loader.")
    return sentences


def _why_slower(option: Option, winner: Option, plan: Plan) -> str:
    if not option.prediction.fits:
        return f"it {option.prediction.reason}"
    loss = 1 - option.value / winner.value
    if option.refusal and loss < TIE_TOLERANCE:
        return option.refusal
    if loss < 0 and winner is plan.baseline and 1 - loss <= PREDICTED_GAIN_NEEDED:
        return f"{-loss:.1%} faster, which is within the model's error"
    if loss < 0 and option.prediction.tight:
        return f"{-loss:.1%} faster, but tight: too near the memory limit"
    if loss < -TIE_TOLERANCE and option.layout.offload != "none":
        return f"{-loss:.1%} faster, which is too little to rely on the host for"
    more_setup = setup_steps(option.layout.framework) > setup_steps(winner.layout.framework)
    if loss <= 0 and more_setup:
        return f"{abs(loss):.1%} faster, which is within the model's error, and more to set up"
    if loss < TIE_TOLERANCE:
        return "as fast, within what a prediction can tell"
    ours, theirs = _seconds_per_sample(winner), _seconds_per_sample(option)
    cause = max(theirs, key=lambda part: theirs[part] - ours.get(part, 0))
    extra = (theirs[cause] - ours.get(cause, 0)) * option.job.global_batch
    return f"{loss:.0%} slower, with {float(f'{extra:.2g}'):g} s more a step in {part_name(cause)}"


def _best_different_split(ranked: Iterable[Option], winner: Option) -> Option | None:
    own = strategy_of(winner.layout).family
    return next((o for o in ranked if o.can_win and strategy_of(o.layout).family != own), None)


def _why_it_wins(plan: Plan, winner: Option) -> list[str]:
    time = winner.prediction.time
    shares = {part: seconds / winner.prediction.step_seconds for part, seconds in time.items()}
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_PARTS_NAMED]
    named = [
        f"{shares[p]:.0%} {part_name(p)}" for p in largest if shares[p] > _SMALLEST_SHARE_NAMED
    ]
    sentences = [f"Its step is {', '.join(named)}."]
    rivals = [o for o in plan.options if o.job.global_batch == winner.job.global_batch]
    if rival := _best_different_split(rivals, winner):
        name = strategy_of(rival.layout).name
        sentences.append(
            f"The best different split ({name}) is {_why_slower(rival, winner, plan)}."
        )
    ahead = (o for o in rivals if not o.refusal and o.value > winner.value)
    faster = next(ahead, None)
    if faster is None or faster is rival:
        return sentences
    if faster.prediction.fits:
        name = describe_beside(plan.settings(faster), plan.settings(winner))
        sentences.append(f"{name} is {_why_slower(faster, winner, plan)}.")
    elif faster.prediction.memory_share <= SURELY_TOO_BIG:  # larger ones may not have been timed
        sentences.append(f"The smallest faster layout {faster.prediction.reason}.")
    return sentences


def _seconds_per_sample(option: Option) -> dict[str, float]:
    return {part: s / option.job.global_batch for part, s in option.prediction.time.items()}


def comparison(plan: Plan) -> list[dict[str, Any]]:
    """A row for each strategy, with its best predicted layout at each global batch."""
    best: dict[tuple[Strategy, int], Option] = {}
    for option in sorted(plan.options, key=lambda option: not option.can_win):
        best.setdefault((strategy_of(option.layout), option.job.global_batch), option)
    strategies = {strategy for strategy, _ in best} | _grids_to_account_for(plan)
    return [
        {
            "strategy": strategy.name,
            "cells": {
                str(job.global_batch): _cell(plan, found)
                if (found := best.get((strategy, job.global_batch)))
                else {"status": "invalid", "reason": _why_invalid(plan, job, strategy)}
                for job in plan.request.jobs
            },
        }
        for strategy in sorted(strategies, key=lambda strategy: strategy.place_in_table)
    ]


def _grids_to_account_for(plan: Plan) -> set[Strategy]:
    request = plan.request
    allowed = request.space | dict(request.pins)
    if request.listed or not any(option.layout.tp_mode != "1d" for option in plan.options):
        return set()
    return {
        tensor_strategy(mode, tp)
        for mode in allowed["tp_mode"]
        for tp in _GRID_SIZES
        if mode != "1d" and tp in allowed["tp"] and request.job.cluster.gpus % tp == 0
    }


def _cell(plan: Plan, option: Option) -> dict[str, Any]:
    settings = plan.settings(option)
    if not option.prediction.fits:
        return {"status": "oom", "reason": option.prediction.reason, "settings": settings}
    figures = option.figures()
    return {
        "status": "ok",
        "settings": settings,
        "figures": {key: figures[key] for key in _CELL_FIGURES},
        "objection": option.refusal,
    }


def _why_invalid(plan: Plan, job: Job, strategy: Strategy) -> str:
    request = plan.request
    if request.listed:
        return "it is not among the listed layouts"
    pins = dict(request.pins) | strategy.pins
    if pins.get("tp_mode", "1d") not in ("1d", ["1d"]):
        pins["framework"] = "colossalai"  # the others' refusal would only be that they lack it
    if layouts(job, request.space, pins)[0]:
        return "the pins rule it out"
    return nearest_refusal(job, request.space, pins)
