"""What the search loop gives a problem for the length of one trial."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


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
