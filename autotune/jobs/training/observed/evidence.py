"""What the answer for an observed job says: its figures, its proof, and what else would help."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from autotune.jobs.training.observation import ObservedJob, Training
from autotune.jobs.training.observed.predict import fixed_width, task_of
from autotune.jobs.training.observed.space import CHANGE_THE_TRAINING, why_held
from autotune.jobs.training.observed.trials import ObservedCommand
from autotune.jobs.training.option import Option
from autotune.jobs.training.single_rank import parts_of
from autotune.trials.outcome import Status
from autotune.tuning.problem import Run, Settings
from autotune.tuning.samplers.confirming import LEAST_GAIN, Confirmation
from autotune.tuning.standings import Standing

_PADDING_WORTH_NAMING = 1.1  # the speed without it, over that with it
_WAIT_WORTH_NAMING = 0.1
_TOOLS = {"llamafactory": "LLaMA-Factory", "axolotl": "Axolotl", "swift": "ms-swift", "trl": "TRL"}
_DRIVERS = {
    "trainer": "Trainer job",
    "megatron": "Megatron job",
    "deepspeed": "DeepSpeed loop",
    "loop": "PyTorch loop",
    "log": "command",
}
_BULKY = ("hf_config", "lengths")
_UNCOUNTED = "A step counts as one sample for each replica (--global-batch)."
_UNOBSERVED = (
    "The observer never reported, so the times are from the command's log, and nothing kept it "
    "from saving. It cannot reach into a container, past `python -I`, or past a line that "
    "sets its own PYTHONPATH."
)


def figures_of(option: Option, standing: Standing) -> dict[str, Any]:
    def readings(key: str) -> list[Any]:
        return [
            each.figures[key] for each in standing.outcomes if each.figures.get(key) is not None
        ]

    figures: dict[str, Any] = {
        "samples_per_second": standing.value,
        "step_seconds": option.job.global_batch / standing.value,
        "runs": len(standing.values),
    }
    if seq_len := option.config().get("seq_len"):
        figures["tokens_per_second"] = standing.value * seq_len
    for key in ("tokens_per_second", "padding_share", "data_wait_share"):
        if readings(key):
            figures[key] = median(readings(key))
    for key in ("peak_memory_gib", "tensor_memory_gib"):
        figures[key] = max(readings(key), default=None)
    if by_rank := readings("peak_memory_gib_by_rank"):
        figures["peak_memory_gib_by_rank"] = list(map(max, zip(*by_rank, strict=True)))
    return figures | parts_of(standing.outcomes, figures["step_seconds"])


def tool_of(job: ObservedJob) -> str:
    named = (f"{title} job" for package, title in _TOOLS.items() if job.is_of(package))
    return next(named, _DRIVERS[job.driver])


def assumptions(trials: ObservedCommand) -> list[str]:
    assert trials.first is not None
    carried, usual = trials.carried, trials.first.settings
    held = [f"{k} stays, since {why}." for k, why in why_held(trials.job).items() if k in usual]
    is_counted = carried.fixed_batch or "micro_batch" in carried.keys
    uncounted = [] if is_counted or trials.reference.get("global_batch") else [_UNCOUNTED]
    return [*carried.job.notes, *uncounted, *held]


def observed_evidence(
    trials: ObservedCommand,
    winner: Settings,
    figures: Mapping[str, Any],
    found: Confirmation | None,
    runs: Sequence[Run],
) -> dict[str, Any]:
    assert trials.first is not None
    job, usual = trials.job, trials.first.settings
    ran = [run.outcome for run in runs if run.settings == winner and run.outcome]
    last = next(each.figures for each in reversed(ran) if each.status is Status.OK)
    changed = [key for key in CHANGE_THE_TRAINING if winner.get(key) != usual.get(key)]
    warnings = [_UNOBSERVED] if job.driver == "log" and trials.is_observed else []
    if trials.trials.single_rank and winner != usual:
        warnings.append("One rank's loss means nothing, so nothing shows that both train alike.")
    if changed:
        warnings.append(
            f"{' and '.join(changed)} changes what each step learns from, so it was compared by "
            "real tokens a second. Check your evaluation with it."
        )
    same_split = winner.get("micro_batch") == usual.get("micro_batch")
    observed = {
        "tool": tool_of(job),
        "job": {k: v for k, v in trials.reference.get("job", {}).items() if k not in _BULKY},
        "asked": trials.asked,
        "first": usual,
        "proof": [] if changed or winner == usual else _proof(trials.reference, last, same_split),
        "advice": _advice(trials, winner, figures),
        "confirmation": found
        and {
            "baseline": found.baseline.values,
            "challenger": found.challenger.values,
            "settings": found.challenger.settings,
            "shown": found.is_shown,
        },
    }
    return {
        "observed": observed,
        "why": _why(trials, found, runs),
        "warnings": [*warnings, *_if_unrepeatable(usual, runs)],
    }


def _why(trials: ObservedCommand, found: Confirmation | None, runs: Sequence[Run]) -> list[str]:
    assert trials.first is not None and trials.first.outcome is not None
    tried = len({run.key for run in runs})
    if not (trials.carried.has_baseline and trials.first.outcome.value):
        return [f"It was the fastest of the {tried} settings that were tried."]
    if found is None:
        others = f"Nothing else that was tried trains the same and is {LEAST_GAIN - 1:.0%} faster."
        return [others if tried > 1 else "No other setting was tried."]
    before, after = len(found.baseline.values), len(found.challenger.values)
    if found.is_shown:
        return [f"The gain held over {before + after} runs, in which the two took turns."]
    if found.broke:
        return ["The fastest of the other settings did not run a second time."]
    if found.gain < LEAST_GAIN:
        return ["The gain of the fastest other setting did not hold when it ran again."]
    return [
        f"Another setting was {found.gain - 1:.0%} faster, but {before + after} runs cannot tell "
        "that from noise. To go on, give the same command this study's --study and more --trials."
    ]


def _proof(before: Mapping[str, Any], after: Mapping[str, Any], same_split: bool) -> list[str]:
    """Says what was compared, and so claims nothing that could not be."""
    if "training" not in before.keys() & after.keys():
        return []
    ours, theirs = Training(**before["training"]), Training(**after["training"])
    steps = sum(bool(a and a == b) for a, b in zip(ours.checksums, theirs.checksums, strict=False))
    pairs = [(a, b) for a, b in zip(ours.losses, theirs.losses, strict=False) if a and b]
    sentences = [f"Both trained on the same samples in each of {steps} steps."] if steps else []
    if pairs and ours.differs_by_chance(theirs, same_split):
        gap = abs(pairs[0][1] / pairs[0][0] - 1)
        sentences.append(f"Their first loss differs by {gap:.1%}, as the job draws random numbers.")
    elif pairs:
        gap = max(abs(b / a - 1) for a, b in pairs)
        verdict = "are equal" if not gap else f"differ by {gap:.0e}" if gap < 0.001 else ""
        sentences.append(f"Their first {len(pairs)} losses {verdict or f'differ by {gap:.1%}'}.")
    return sentences


def _advice(trials: ObservedCommand, winner: Settings, figures: Mapping[str, Any]) -> list[str]:
    job = trials.job
    advice, arguments = [], {**job.arguments, **winner}
    padding, waited = figures.get("padding_share", 0.0), figures.get("data_wait_share", 0.0)
    flags = ["--packing true"] if arguments.get("packing") is False else []
    if job.driver == "trainer" and task_of(job) == "lm" and not arguments.get("group_by_length"):
        flags.append("--group-by-length true")
    is_worth_naming = (1 - padding) * _PADDING_WORTH_NAMING <= 1
    if is_worth_naming and (width := fixed_width(job, trials.reference)):
        advice.append(
            f"{padding:.0%} of the tokens are padding, since every sample is padded to {width:,}. "
            "Pad each micro-batch only to its longest sample, and search again."
        )
    elif is_worth_naming:
        remedy = f"{' or '.join(flags)} would cut that" if flags else "Packing would cut that"
        advice.append(
            f"{padding:.0%} of the tokens are padding. {remedy}, for up to "
            f"{1 / (1 - padding):.1f}x the speed, but changes which samples share a step."
        )
    if waited > _WAIT_WORTH_NAMING:
        advice.append(
            f"A step still waits {waited:.0%} of its time for data. Prepare the samples ahead, or "
            "read them from a faster disk."
        )
    return advice


def _if_unrepeatable(usual: Settings, runs: Sequence[Run]) -> list[str]:
    own = [run.outcome.figures for run in runs if run.settings == usual and run.outcome]
    trainings = [Training(**each["training"]) for each in own if "training" in each]
    if len(trainings) < 2 or not (reason := trainings[0].difference(trainings[1], 0.01, True)):
        return []
    return [
        f"Your job does not repeat itself: in a second run, {reason}. So other settings cannot be "
        "shown to train the same. Give its data and its model a fixed seed."
    ]
