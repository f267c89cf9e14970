"""Say why one layout beats another. Every sentence comes from the computation."""

from collections.abc import Iterable

from autotune.jobs.training.option import setup_steps
from autotune.jobs.training.plan import Option, Plan
from autotune.jobs.training.strategy import strategy_of
from autotune.jobs.training.words import describe_beside
from autotune.reports.words import part_name
from autotune.tuning.standings import TIE_TOLERANCE

_PARTS_NAMED = 3
_SMALLEST_SHARE_NAMED = 0.02


def why_slower(option: Option, winner: Option) -> str:
    if not option.prediction.fits:
        return f"it {option.prediction.reason}"
    loss = 1 - option.value / winner.value
    if option.refusal and loss < TIE_TOLERANCE:
        return option.refusal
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
    return f"{loss:.0%} slower, with {extra:.2g} s more a step in {part_name(cause)}"


def best_different_split(ranked: Iterable[Option], winner: Option) -> Option | None:
    own = strategy_of(winner.layout).family
    return next((o for o in ranked if o.can_win and strategy_of(o.layout).family != own), None)


def why_it_wins(plan: Plan, winner: Option) -> list[str]:
    time = winner.prediction.time
    shares = {part: seconds / winner.prediction.step_seconds for part, seconds in time.items()}
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_PARTS_NAMED]
    named = [
        f"{shares[p]:.0%} {part_name(p)}" for p in largest if shares[p] > _SMALLEST_SHARE_NAMED
    ]
    sentences = [f"Its step is {', '.join(named)}."]
    rivals = [o for o in plan.options if o.job.global_batch == winner.job.global_batch]
    if rival := best_different_split(rivals, winner):
        name = strategy_of(rival.layout).name
        sentences.append(f"The best different split ({name}) is {why_slower(rival, winner)}.")
    ahead = (o for o in rivals if not o.refusal and o.value > winner.value)
    faster = next(ahead, None)
    if faster is None or faster is rival:
        return sentences
    if faster.prediction.fits:
        name = describe_beside(plan.settings(faster), plan.settings(winner))
        sentences.append(f"{name} is {why_slower(faster, winner)}.")
    else:
        sentences.append(f"The smallest faster layout {faster.prediction.reason}.")
    return sentences


def _seconds_per_sample(option: Option) -> dict[str, float]:
    return {part: s / option.job.global_batch for part, s in option.prediction.time.items()}
