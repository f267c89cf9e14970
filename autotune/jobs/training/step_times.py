"""From a trial's steps to its outcome: warm-up, skipped steps, early stopping and drift."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from autotune.frameworks.logs import Step
from autotune.trials.command import Finished
from autotune.trials.context import Headway
from autotune.trials.outcome import Outcome, Status

_DRIFT = 0.05  # between the halves of a run, when no step of one overlaps with the other's
_STEPS_TO_SEE_DRIFT = 6  # noise alone separates two halves of three in one run of ten


class StepTimes:
    def __init__(
        self, steps: int, warmup: int, report: Callable[[float], bool], cycle: int = 1
    ) -> None:
        """Where long and short steps alternate, as in GRPO, `cycle` steps make one reading."""
        self._steps, self._cycle = steps, cycle
        self._warmup_left = warmup
        self._report = report
        self._timed: dict[int, Step] = {}
        self._last_warmup: Step | None = None
        self._updates: list[float | None] = []  # the seconds of each, the warm-up included
        self.headway = Headway("step")
        self.skipped = 0
        self.too_slow = False

    def __len__(self) -> int:
        return len(self._timed)

    @property
    def seen_any(self) -> bool:
        return bool(self._timed or self._last_warmup)

    @property
    def enough(self) -> bool:
        """A line that averages many steps counts for them all, but two are needed for a spread."""
        readings = self._readings()
        covered = sum(step.count for step in readings)
        return covered >= self._steps and len(readings) >= min(2, self._steps)

    def _readings(self) -> list[Step]:
        """Returns the mean step of each whole cycle."""
        readings, seconds, count = [], 0.0, 0
        for step in self._timed.values():
            seconds, count = seconds + (step.seconds or 0.0) * step.count, count + step.count
            if count % self._cycle == 0:
                readings.append(Step(number=step.number, seconds=seconds / count, count=count))
                seconds, count = 0.0, 0
        return readings

    def failure(self, finished: Finished) -> Outcome | None:
        """At the time limit, any step but the first, which allocates and compiles, is a timing."""
        has_timing = bool(self._timed) or any(self._updates[1:])
        failed = self.headway.failure(finished, has_timing=has_timing)
        return failed and replace(failed, samples=tuple(filter(None, self._updates)))

    def add(self, step: Step, *, warmup: bool = False) -> None:
        """`warmup` is for a program that marks its own."""
        if step.count:
            self.headway.advance(step.count)
            self._updates += [] if step.skipped else [step.seconds]
        if not step.count:  # another rank's report of the same step: the slowest rank counts
            known = self._timed.get(step.number)
            if known and (step.seconds or 0) > (known.seconds or 0):
                self._timed[step.number] = Step(**{**vars(known), "seconds": step.seconds})
        elif step.skipped:
            self.skipped += 1
        elif warmup or self._warmup_left > 0 or not step.seconds:
            # Counted in updates that were really made, since the first allocates the optimizer.
            self._warmup_left -= step.count if step.seconds or self.seen_any else 1
            self._last_warmup = step if step.seconds else self._last_warmup
        else:
            reported = self.enough  # further readings would only cost the storage a write each
            self._timed[step.number] = step
            last = [] if reported or self.too_slow else self._readings()[-1:]
            if last and last[0].number == step.number:
                self.too_slow = self._report(last[0].seconds or 0.0)

    def outcome(self, figures: dict[str, Any], finished: Finished, scale: float = 1.0) -> Outcome:
        """Call when `seen_any`. `scale` converts the program's step to the job's global batch."""
        warnings = [*figures.get("warnings", ()), *self.headway.warnings(finished)]
        steps = self._readings()
        if self._cycle > 1 and not steps:
            reason = f"it ended before a whole cycle of {self._cycle} steps had been timed"
            return Outcome(status=Status.FAILED, reason=reason, log=finished.log)
        if not steps:
            assert self._last_warmup is not None
            steps = [self._last_warmup]
            warnings.append("The program ended during the warm-up, so its last step was used.")
        samples = [(step.seconds or 0.0) * scale for step in steps]
        counts = [step.count for step in steps]
        settled_from = 0
        if drift := _drift(samples):
            settled_from = len(samples) // 2
            figures = figures | {"drift": round(drift, 4)}
            warnings.append(
                f"Steps grew {abs(drift):.0%} {'slower' if drift > 0 else 'faster'} during the "
                "trial, so only its second half counts. Raise --warmup or --steps to let it settle."
            )
        if self.skipped:
            figures = figures | {"skipped_steps": self.skipped}
        return Outcome(
            status=Status.SLOW if self.too_slow else Status.OK,
            value=fmean(samples[settled_from:], counts[settled_from:]),
            samples=tuple(samples),
            figures=figures | ({"warnings": warnings} if warnings else {}),
            reason=f"stopped after {len(samples)} steps: it cannot win" if self.too_slow else "",
            log=finished.log,
        )


def _drift(samples: list[float]) -> float:
    if len(samples) < _STEPS_TO_SEE_DRIFT:
        return 0.0
    early, late = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    change = fmean(late) / fmean(early) - 1
    apart = min(late) > max(early) or max(late) < min(early)
    return change if apart and abs(change) > _DRIFT else 0.0
