"""The CPU time that other processes take during a run. The load average cannot tell that."""

import os
import time
from collections.abc import Sequence

import psutil

_IDLE = ("idle", "iowait", "guest", "guest_nice")  # guest time is in user time already


class LoadWatch:
    """Counts from its making, on the given CPUs or else on all that we may use."""

    def __init__(self, cpus: Sequence[int] | None = None) -> None:
        self._cpus = cpus or (os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None)
        self._busy, self._own = self._busy_seconds(), time.process_time()

    def others_seconds(self, trial_cpu_seconds: float) -> float:
        """The system counts in ticks of 10 ms, so only a sum over runs means much."""
        ours = trial_cpu_seconds + time.process_time() - self._own
        return self._busy_seconds() - self._busy - ours

    def _busy_seconds(self) -> float:
        return sum(
            seconds
            for cpu, times in enumerate(psutil.cpu_times(percpu=True))
            if self._cpus is None or cpu in self._cpus
            for kind, seconds in times._asdict().items()
            if kind not in _IDLE
        )
