"""One timed run of a program: its wall time, the values that it reports, and the load beside it."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.cpu.load import LoadWatch
from autotune.problems.timing.readings import Reading, as_number
from autotune.trials.classify import failure, missing
from autotune.trials.command import Command, Ending, Finished, Resources, Stream, shortened
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status

WALL = "seconds"  # the name of the metric where none is read
TRIAL_SECONDS = 600.0  # a run has hung after this, unless the user allows more
_KEPT_LINES = 20_000
# Added to a cut-off, for a hiccup in a very short run and for a scheduler's coarse clock.
_LOCAL_GRACE_SECONDS, _REMOTE_GRACE_SECONDS = 0.03, 10.0


@dataclass(frozen=True)
class Ran:
    finished: Finished
    fault: Outcome | None = None  # unless it ran to its end and gave every reading
    found: dict[str, Any] = field(default_factory=dict)  # by the readings' names

    def number(self, name: str) -> float | Outcome:
        value = as_number(self.found[name])
        if value is not None:
            return value
        reason = f"{name} is not a number: {shortened(repr(self.found[name]), 80)}"
        return Outcome(status=Status.FAILED, reason=reason, log=self.finished.log)


def timed_resources(launcher: Launcher, threads: int = 1) -> Resources:
    """A cluster's node is taken whole. On this machine, the lanes keep trials apart."""
    return Resources(threads=threads, exclusive=True) if launcher.remote else Resources()


def run_program(
    launcher: Launcher,
    command: Command,
    context: TrialContext,
    readings: Mapping[str, Reading],
    *,
    resources: Resources,
    cutoff_seconds: float | None = None,
) -> Ran:
    """A run that is still going after `cutoff_seconds` is ended as SLOW."""
    hung_after = context.timeout_seconds or float("inf")
    grace = _REMOTE_GRACE_SECONDS if launcher.remote else _LOCAL_GRACE_SECONDS
    cutting = cutoff_seconds is not None and cutoff_seconds + grace < hung_after
    if cutoff_seconds is not None and cutting:
        context = replace(context, timeout_seconds=cutoff_seconds + grace)
    output = _Output(readings)
    files = {n: Path(command.cwd or ".", r.file) for n, r in readings.items() if r.file}
    before = {name: _stamp(path) for name, path in files.items()}
    finished = launcher.run_command(
        command, context, resources, output.take if output.wanted else None, output.patterns
    )
    if cutting and finished.ending is Ending.TIMED_OUT:
        headline = f"cut off after {context.timeout_seconds:.3g} s, far behind the best"
        lines = finished.last_lines()
        reason = "\n  ".join([f"{headline}\nLast lines:", *lines]) if lines else headline
        return Ran(finished, Outcome(status=Status.SLOW, reason=reason, log=finished.log))
    if fault := failure(finished):
        return Ran(finished, fault)
    found = {}
    for name, reading in readings.items():
        if name not in files:
            found[name] = output.find(reading, finished)
        elif _stamp(files[name]) in (None, before[name]):
            reason = f"the program did not write {reading.file}"
            return Ran(finished, Outcome(status=Status.FAILED, reason=reason, log=finished.log))
        elif reading.whole:
            found[name] = file_digest(files[name])
        else:
            found[name] = reading.find(files[name].read_text("utf-8-sig", errors="replace"))
        if found[name] is None:
            where = reading.file or reading.stream
            what = reading.describe() + (f" (in {where})" if where else "")
            return Ran(finished, missing(finished, what))
    return Ran(finished, None, found)


def usage(runs: Sequence[Finished], watch: LoadWatch | None) -> dict[str, float]:
    """The figures of runs made at the same time. `watch` was made just before them."""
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
        self._metric_lines = [re.compile(regex) for regex in regexes]
        self._lines: deque[tuple[str, Stream]] = deque(maxlen=_KEPT_LINES)
        self._matched: deque[tuple[str, Stream]] = deque(maxlen=_KEPT_LINES)
        self._digest = hashlib.sha256()

    def take(self, line: str, stream: Stream) -> None:
        if any(pattern.search(line) for pattern in self._metric_lines):
            self._matched.append((line, stream))
        elif stream == "stdout" and not self._is_json_metric(line):
            self._digest.update(line.encode() + b"\n")
        self._lines.append((line, stream))

    def _is_json_metric(self, line: str) -> bool:
        return any(part.json and part.find(line) is not None for part in self._parts)

    def find(self, reading: Reading, finished: Finished) -> Any:
        if reading.whole:
            return self._digest.hexdigest()[:16] if self.wanted else finished.stdout_digest
        lines = self._lines if reading.regex is None else self._matched
        # Stream by stream: the two arrive in no fixed order, and one would break the other's JSON.
        for stream in [reading.stream] if reading.stream else ["stdout", "stderr"]:
            found = reading.find("\n".join(line for line, source in lines if source == stream))
            if found is not None:
                return found
        return None
