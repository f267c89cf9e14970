"""Time a program for `threads` and `tune`: its wall time, the values that it reports, its files."""

import hashlib
import os
import re
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import psutil

from autotune.jobs.timing.readings import Found, Reading
from autotune.trials.classify import failure, missing
from autotune.trials.command import Command, Ending, Finished, Line, Resources, Stream, shortened
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.racing.standings import finite

_IDLE = ("idle", "iowait", "guest", "guest_nice")  # guest time is in user time already

_Item = TypeVar("_Item")
_T = TypeVar("_T")

WALL = "seconds"  # the name of the metric where none is read
TRIAL_SECONDS = 600.0  # a run has hung after this, unless the user allows more
_WALL_MARGIN, _WALL_MARGIN_SECONDS = 1.5, 0.3  # where a cut-off is inferred from a printed metric
_KEPT_LINES = 20_000
# Added to a cut-off, for a hiccup in a very short run and for a scheduler's coarse clock.
_LOCAL_GRACE_SECONDS, _REMOTE_GRACE_SECONDS = 0.03, 10.0
_MOST_HASHED_BYTES = 256 * 2**20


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


@dataclass(frozen=True)
class ProgramRun:
    finished: Finished
    failed: Outcome | None = None  # unless it ran to its end and gave every reading
    found: dict[str, Any] = field(default_factory=dict)  # by the readings' names
    # Likewise: figures from which the evidence can tell that a metric may have been misread.
    remarks: dict[str, dict[str, Any]] = field(default_factory=dict)


class ProgramTimer:
    """Runs the programs of a search, cuts off those that cannot win, and reads their metric."""

    def __init__(self, launcher: Launcher, metric: str, direction: str, threads: int = 1) -> None:
        self._launcher, self._metric, self._direction = launcher, metric, direction
        # A cluster's node is taken whole. On this machine, the slots keep trials apart.
        whole_node = Resources(threads=threads, exclusive=True)
        self.resources = whole_node if launcher.remote else Resources()
        self._one_pipe = threading.Event()
        self._quickest: dict[str, tuple[float, float]] = {}  # the wall time and metric, by work

    def measure(
        self,
        commands: Sequence[Command],
        readings: Mapping[str, Reading],
        context: TrialContext,
        work: str | None = None,
    ) -> tuple[Outcome, dict[str, Any]]:
        """Runs the commands at once. Returns their outcome, and the first one's readings by name.

        Trials with equal `work` do the same work, so their wall time follows their printed metric.
        """
        reading = readings.get(self._metric)
        cutoff = self._cutoff_seconds(context.cutoff, reading, len(commands), work)
        watch = None if self._launcher.remote else LoadWatch(context.slot.cpus)
        runs = at_once(commands, lambda each: self.run(each, readings, context, cutoff), context)
        outcome = self.outcome(runs, watch, reading)
        if outcome.status is Status.SLOW and reading is None:
            outcome = replace(outcome, value=context.cutoff)
        elif outcome.value is not None and work is not None:
            seen = (outcome.figures["wall_seconds"], outcome.value)
            self._quickest[work] = min(self._quickest.get(work, seen), seen)
        return outcome, runs[0].found

    def _cutoff_seconds(
        self, cutoff: float | None, reading: Reading | None, copies: int, work: str | None
    ) -> float | None:
        if cutoff is None or reading is None:
            return cutoff * copies if cutoff and self._direction == "minimize" else None
        wall, value = self._quickest.get(work or "", (0.0, 0.0))
        if min(value, cutoff) <= 0:
            return None
        return wall * max(value / cutoff, cutoff / value) * _WALL_MARGIN + _WALL_MARGIN_SECONDS

    def run(
        self,
        command: Command,
        readings: Mapping[str, Reading],
        context: TrialContext,
        cutoff_seconds: float | None = None,
    ) -> ProgramRun:
        """A run that is still going after `cutoff_seconds` is ended as SLOW.

        Two pipes do not keep the order of lines written in quick succession. So once a pattern has
        matched on both streams, that run and all later ones get one pipe for both.
        """
        hung_after = context.timeout_seconds or float("inf")
        grace = _REMOTE_GRACE_SECONDS if self._launcher.remote else _LOCAL_GRACE_SECONDS
        cutting = cutoff_seconds is not None and cutoff_seconds + grace < hung_after
        if cutoff_seconds is not None and cutting:
            context = replace(context, timeout_seconds=cutoff_seconds + grace)
        output, joined = _Output(readings), self._one_pipe.is_set()
        if output.either_stream:  # a buffer would deliver early lines at the exit, after later ones
            command = replace(command, env={"PYTHONUNBUFFERED": "1", **command.env})
        if joined:
            command = replace(
                command, argv=["/bin/sh", "-c", 'exec "$@" 2>&1', "sh", *command.argv]
            )
        files = {n: Path(command.cwd or ".", r.file) for n, r in readings.items() if r.file}
        before = {name: _stamp(path) for name, path in files.items()}
        finished = self._launcher.run_command(
            command,
            context,
            self.resources,
            output.take if output.wanted else None,
            output.patterns,
        )

        def ended(status: Status, reason: str) -> ProgramRun:
            return ProgramRun(finished, Outcome(status=status, reason=reason, log=finished.log))

        if cutting and finished.ending is Ending.TIMED_OUT:
            headline = f"cut off after {context.timeout_seconds:.3g} s, far behind the best"
            lines = finished.last_lines()
            reason = "\n  ".join([f"{headline}\nLast lines:", *lines]) if lines else headline
            return ended(Status.SLOW, reason)
        if failed := failure(finished):
            return ProgramRun(finished, failed)
        values, remarks = {}, {}
        for name, reading in readings.items():
            if name in files and _stamp(files[name]) in (None, before[name]):
                reason = f"the program did not write {reading.file}"
                return ended(Status.FAILED, reason)
            if reading.whole:
                values[name] = (
                    file_digest(files[name]) if name in files else output.digest(finished)
                )
                continue
            if name in files:
                lines = files[name].read_text("utf-8-sig", errors="replace").splitlines()
                found = list(filter(None, [reading.last(lines)]))
            else:
                found = output.find(reading)
            if not found:
                where = reading.file or reading.stream
                what = reading.describe() + (f" (in {where})" if where else "")
                return ProgramRun(finished, missing(finished, what))
            both = found[0].value != found[-1].value
            if both and output.may_join and sys.platform != "win32":
                self._one_pipe.set()
                reason = f"{reading.describe()} matched on both stdout and stderr"
                return ended(Status.TRANSIENT, reason)
            values[name] = found[-1].value
            noted = {"metric_unit": found[-1].unit, "metric_on_both_streams": both or joined}
            remarks[name] = {key: value for key, value in noted.items() if value}
        return ProgramRun(finished, None, values, remarks)

    def outcome(
        self, runs: Sequence[ProgramRun], watch: LoadWatch | None, reading: Reading | None
    ) -> Outcome:
        """Joins runs that were made at the same time. `watch` was made just before them.

        Rates add up. A time is that of the slowest run, shared among them all.
        """
        metric, direction = self._metric, self._direction
        figures = _usage([ran.finished for ran in runs], watch)
        if failures := [ran.failed for ran in runs if ran.failed]:
            return replace(min(failures, key=lambda f: f.status is Status.SLOW), figures=figures)
        values = []
        for ran in runs:
            value = reading.number(ran.found[metric]) if reading else ran.finished.wall_seconds
            if value is None:
                reason = f"{metric} is not a number: {shortened(repr(ran.found[metric]), 80)}"
                return Outcome(status=Status.FAILED, reason=reason, log=ran.finished.log)
            values.append(value)
        total = finite(sum(values)) if direction == "maximize" else max(values) / len(values)
        figures |= runs[0].remarks.get(metric, {})
        log = runs[0].finished.log
        return Outcome(status=Status.OK, value=total, samples=(total,), figures=figures, log=log)


def at_once(items: Sequence[_Item], call: Callable[[_Item], _T], context: TrialContext) -> list[_T]:
    if len(items) == 1:
        return [call(items[0])]
    with ThreadPoolExecutor(len(items)) as pool:
        try:
            return list(pool.map(call, items))
        except KeyboardInterrupt:  # which reaches this thread alone
            context.interrupted.set()
            raise


def _usage(runs: Sequence[Finished], watch: LoadWatch | None) -> dict[str, Any]:
    figures = {"wall_seconds": max(run.wall_seconds for run in runs)}
    cpu = [run.cpu_seconds for run in runs if run.cpu_seconds is not None]
    if len(cpu) == len(runs):
        figures["cpu_seconds"] = sum(cpu)
        if watch is not None:
            figures["others_cpu_seconds"] = watch.others_seconds(sum(cpu))
    return {name: round(value, 6) for name, value in figures.items()}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Differs once the file has been written, so that an earlier run's is not read for this."""
    if not path.is_file():
        return None
    status = os.stat(path)
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


class _Output:
    """The lines that the readings need. Unchanged output is that without the metric's lines."""

    def __init__(self, readings: Mapping[str, Reading]) -> None:
        streamed = [reading for reading in readings.values() if not reading.file]
        self._parts = [reading for reading in streamed if not reading.whole]
        self.wanted = bool(self._parts)
        regexes = [reading.regex for reading in streamed if reading.regex is not None]
        self.patterns = regexes if len(regexes) == len(streamed) else []
        self.either_stream = any(part.stream is None for part in self._parts)
        self.may_join = all(each.regex is not None and not each.stream for each in streamed)
        self._metric_lines = [re.compile(regex) for regex in regexes]
        self._lines: deque[tuple[Line, Stream]] = deque(maxlen=_KEPT_LINES)
        self._matched: deque[tuple[Line, Stream]] = deque(maxlen=_KEPT_LINES)
        self._digest = hashlib.sha256()

    def take(self, line: Line, stream: Stream) -> None:
        if any(pattern.search(line) for pattern in self._metric_lines):
            self._matched.append((line, stream))
        elif stream == "stdout" and not self._is_json_metric(line):
            self._digest.update(line.encode() + b"\n")
        self._lines.append((line, stream))

    def _is_json_metric(self, line: str) -> bool:
        return any(part.json and part.find(line) is not None for part in self._parts)

    def digest(self, finished: Finished) -> str:
        return self._digest.hexdigest()[:16] if self.wanted else finished.stdout_digest

    def find(self, reading: Reading) -> list[Found]:
        """The last value on each stream that has one, in the order in which they arrived."""
        kept = self._lines if reading.regex is None else self._matched
        timed = []
        # Stream by stream, since the lines of one would break up the other's JSON.
        for stream in [reading.stream] if reading.stream else ["stdout", "stderr"]:
            lines = [line for line, source in kept if source == stream]
            if found := reading.last(lines):
                timed.append((lines[found.line].at, found))
        return [found for _, found in sorted(timed, key=lambda pair: pair[0])]


def files_behind(argv: Sequence[str], cwd: Path) -> list[str]:
    """Returns the program, and each argument that names a file."""
    if not argv:
        return []
    program = argv[0] if os.path.dirname(argv[0]) else shutil.which(argv[0]) or argv[0]
    paths = (os.path.join(cwd, word) for word in (program, *argv[1:]))
    return [os.path.abspath(path) for path in paths if os.path.isfile(path)]


def stored_folder(evidence: Mapping[str, Any], name: str) -> Path:
    """Returns a folder that a study ran in, or the present one if that is gone."""
    folder = Path(evidence["folders"][name])
    return folder if folder.is_dir() else Path.cwd()


def file_identities(paths: Iterable[str]) -> dict[str, str]:
    return {path: _identity(Path(path)) for path in paths}


def _identity(path: Path) -> str:
    try:
        size = path.stat().st_size
        content = f"sha256 {file_digest(path)}" if size <= _MOST_HASHED_BYTES else f"{size:,} bytes"
    except OSError:
        return "missing"
    return f"{path.resolve()}, {content}" if path.is_symlink() else content
