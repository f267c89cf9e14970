"""What the search loop gives a problem for one trial, and how long that trial may run."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.trials.classify import failure
from autotune.trials.command import Ending, Finished
from autotune.trials.outcome import Outcome, Status

_SLOWER_THAN_PREDICTED = 5
# A trial has stalled once it is silent for this long, and for so many of its longest waits.
_STALL_SECONDS = 30.0
_STALL_WAITS = 4


@dataclass(frozen=True, kw_only=True)
class Slot:
    """The share of this machine that one worker's trials may use. None means all of it."""

    gpus: tuple[str, ...] | None = None  # entries for CUDA_VISIBLE_DEVICES
    cpus: tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class TrialContext:
    folder: Path  # this trial's own, for logs and exported files; whoever writes there creates it
    timeout_seconds: float | None = None  # a trial still running then is ended
    slot: Slot = Slot()
    # A metric worse than this cannot win, so the trial may be ended as SLOW once it must be.
    cutoff: float | None = None
    # Hands the pruner one reading of the metric, such as a step's seconds. True means stop: SLOW.
    report: Callable[[float], bool] = lambda reading: False
    # Stores the handle of work that can outlive the tuner (a Slurm job id) in the study.
    remember: Callable[[str], None] = lambda handle: None
    # Takes the seconds spent in a scheduler's queue, which count against no budget.
    queued: Callable[[float], None] = lambda seconds: None
    # Where the tuners of one study take turns on this machine's GPUs and cores.
    study_folder: Path | None = None
    # Set on Ctrl-C. The trial ends its processes and raises KeyboardInterrupt.
    interrupted: threading.Event = field(default_factory=threading.Event)


def with_limit(context: TrialContext, start_seconds: float, work_seconds: float) -> TrialContext:
    """Allows for the start-up and for the predicted work, within what the search has left."""
    limit = round(start_seconds + _SLOWER_THAN_PREDICTED * work_seconds)
    return replace(context, timeout_seconds=min(limit, context.timeout_seconds or limit))


class Headway:
    """Follows a trial's steps or rounds, to tell one that ran out of time from one that hung."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._count = 0
        self._last_at = time.monotonic()
        self._longest_wait = 0.0

    def advance(self, count: int = 1) -> None:
        now = time.monotonic()
        # The wait for the first includes the start-up, so it stands only until there is another.
        earlier = self._longest_wait if self._count > 1 else 0.0
        self._longest_wait, self._last_at = max(earlier, now - self._last_at), now
        self._count += count

    def failure(self, finished: Finished, *, has_timing: bool) -> Outcome | None:
        """As `classify.failure`, but None for a trial that was still at work and has a timing."""
        if finished.ending is not Ending.TIMED_OUT:
            return failure(finished)
        silence = time.monotonic() - self._last_at
        stalled = self._count and silence > max(_STALL_SECONDS, _STALL_WAITS * self._longest_wait)
        more = f", then nothing for {silence:.0f} s" if stalled else " (--trial-timeout)"
        failed = failure(replace(finished, detail=self._account(finished) + more))
        assert failed is not None
        return None if failed.status is Status.HUNG and has_timing and not stalled else failed

    def warnings(self, finished: Finished) -> list[str]:
        """For a trial whose timing is kept."""
        if finished.ending is not Ending.TIMED_OUT:
            return []
        return [
            f"Its trial {self._account(finished)}, so it was timed on fewer than planned. "
            "Raise --trial-timeout or --timeout for more."
        ]

    def _account(self, finished: Finished) -> str:
        return f"{finished.detail}, with {self._count} {self._unit}{'s' * (self._count != 1)} done"
