"""Watch how many threads a program keeps busy, and say whether that follows the setting.

A busy thread is one that is running or waiting for a CPU. Unlike CPU time, their number stays the
same when other programs load the machine. Only Linux shows it.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import psutil

from autotune.tuning.problem import Run, Settings

_MARKER = "AUTOTUNE_WATCHED"
_POLL_SECONDS = 0.02
_MOST_CPU_SHARE = 0.02  # of one CPU, which watching may take
_LEAST_SAMPLES, _LEAST_CPU_SECONDS = 5, 0.1  # a shorter run is mostly its start-up
_QUANTILE = 0.9  # of the samples, so that a moment's overlap of two processes does not count
_SPIN_SECONDS, _SPIN_SHARE = 0.15, 0.3  # a thread's CPU time, and its share of the busiest one's
_FOLLOWING = 1.25  # times the busy threads of the smallest count


class _Thread(NamedTuple):
    is_busy: bool
    cpu_seconds: float


class BusyThreadWatch:
    """Samples the processes that start while it is open and are given its `variables`."""

    def __init__(self) -> None:
        self.variables = {_MARKER: secrets.token_hex(8)}
        self._others = set(psutil.pids())
        self._ours: set[int] = set()
        self._samples: list[set[int]] = []  # the threads that were busy
        self._last_seen: dict[int, dict[int, _Thread]] = {}  # the threads of each process
        self._has_loky = False
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "BusyThreadWatch":
        self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._sampler.join()

    def figures(self, cpu_seconds: float) -> dict[str, Any]:
        found: dict[str, Any] = {"loky_workers": True} if self._has_loky else {}
        idle = set[int]().union(*map(_idle_pool, self._last_seen.values()))
        busy = sorted(filter(None, (len(sample - idle) for sample in self._samples)))
        if len(busy) >= _LEAST_SAMPLES and cpu_seconds >= _LEAST_CPU_SECONDS:
            found["busy_threads"] = busy[int(_QUANTILE * (len(busy) - 1))]
        return found

    def _sample(self) -> None:
        pause, doubted = _POLL_SECONDS, set[int]()
        while not self._done.wait(pause):
            started, alive = time.thread_time(), set(psutil.pids())
            new = alive - self._others - self._ours
            self._ours = (self._ours & alive) | set(filter(self._is_ours, new))
            # Between its fork and its exec a process has no marker yet, so each is asked twice.
            self._others |= (new & doubted) - self._ours
            doubted = new
            seen = {pid: threads for pid in self._ours if (threads := _threads_of(pid))}
            self._samples.append({n for own in seen.values() for n in own if own[n].is_busy})
            # A process that is ending has dropped its pools, which are still to be judged.
            self._last_seen |= {
                pid: own
                for pid, own in seen.items()
                if len(own) >= len(self._last_seen.get(pid, ()))
            }
            pause = max(_POLL_SECONDS, (time.thread_time() - started) / _MOST_CPU_SHARE)

    def _is_ours(self, pid: int) -> bool:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.environ().get(_MARKER) == self.variables[_MARKER]:
                self._has_loky |= "popen_loky" in " ".join(process.cmdline())
                return True
        return False


def _threads_of(pid: int) -> dict[int, _Thread]:
    threads = {}
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError, IndexError):
                # proc(5): after the name in brackets come the state and, later, utime and stime.
                fields = (
                    Path(f"/proc/{pid}/task/{name}/stat").read_bytes().rpartition(b")")[2].split()
                )
                seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
                threads[int(name)] = _Thread(fields[0] == b"R", seconds)
    return threads


def _idle_pool(threads: dict[int, _Thread]) -> set[int]:
    """Returns the threads that only spun for a moment, as OpenBLAS's do when NumPy is imported."""
    least = min(_SPIN_SECONDS, _SPIN_SHARE * max(each.cpu_seconds for each in threads.values()))
    return {number for number, each in threads.items() if each.cpu_seconds < least}


class Effect(NamedTuple):
    followed: bool
    asked: int  # the smallest count that was tried
    busy: int  # the threads that were busy then


def effect_of_counts(
    runs: Sequence[Run], count_of: Callable[[Settings], int], usable: int
) -> Effect | None:
    """Returns None unless two counts were watched that the machine's CPUs can tell apart."""
    seen: dict[int, list[int]] = {}
    for run in runs:
        if run.outcome and run.settings["threads"] and "busy_threads" in run.outcome.figures:
            seen.setdefault(count_of(run.settings), []).append(run.outcome.figures["busy_threads"])
    busy = {count: median_low(values) for count, values in seen.items()}
    if len(busy) < 2:
        return None
    smallest = min(busy)
    followed = max(busy.values()) > _FOLLOWING * busy[smallest]
    # BLAS libraries start no more threads than there are cores.
    return Effect(followed, smallest, busy[smallest]) if followed or smallest < usable else None
