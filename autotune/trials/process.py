"""The one way in which a trial's command is started, followed and ended."""

import math
import os
import queue
import re
import secrets
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from autotune.trials import guardian
from autotune.trials.command import Command, Ending, Finished, Line, OnLine, Stream
from autotune.trials.context import Slot, TrialContext
from autotune.trials.output import Filter, LineSplitter, Log
from autotune.trials.tree import end_tree, world_size

POLL_SECONDS = 0.05  # how soon Ctrl-C is noticed
_CHUNK_BYTES = 1 << 16
_QUEUED_CHUNKS = 64  # beyond these, the program waits for its output to be read
_REPORTS_POLL_SECONDS = 0.2
_FLUSH_SECONDS = 0.2  # for a helper such as `tee` to write out after the program's exit


class CannotStart(Exception):
    """The program did not start. The message says why."""


class Overdue(Exception):
    """The deadline passed while the program was still running."""


def run_command(
    command: Command,
    context: TrialContext,
    on_line: OnLine | None = None,
    only: Sequence[str] = (),
) -> Finished:
    """Runs `command` until it exits, times out or `on_line` returns something true.

    Given the regular expressions `only`, `on_line` gets just the lines that match one. Raises
    KeyboardInterrupt when the context is interrupted. None of its processes outlives the call.
    """
    with Log(context.folder / command.log_name) as log:
        try:
            process = Process(command, context.slot)
        except CannotStart as error:
            return Finished(ending=Ending.NOT_STARTED, detail=str(error))
        ending = Ending.EXITED
        try:
            for line, stream in process.lines(log, context, only if on_line else None):
                if on_line and on_line(line, stream):
                    ending = Ending.STOPPED
                    break
        except Overdue:
            ending = Ending.TIMED_OUT
        finally:
            process.end()
        return process.finished(ending, log, context)


class Process:
    """A running command and its descendants.

    One thread waits for its exit, so that the wall time is exact, and one drains each stream.
    """

    def __init__(self, command: Command, slot: Slot, *, interactive: bool = False) -> None:
        """An interactive process takes input, and its two streams arrive in order, as stdout."""
        self._marker = guardian.MARKER_PREFIX + secrets.token_hex(8).upper()
        self._older = set() if sys.platform == "win32" else set(psutil.pids())  # it reuses ids soon
        self._oom_kills = _oom_kills()
        self._chunks: queue.Queue[tuple[Stream, bytes, float] | None] = queue.Queue(_QUEUED_CHUNKS)
        self._unread: deque[tuple[Line, Stream]] = deque()
        self._abandoned = False
        self._exited_at: float | None = None
        self._cpu_seconds: float | None = None
        self._leftover_cpu_seconds = 0.0
        self._sweep_lock = threading.Lock()
        self._swept = False
        self._world_size: int | None = None
        self._next_count_at = 0.0 if command.distributed else math.inf

        env = {**os.environ, **slot_environment(slot), **command.env, self._marker: "1"}
        cpus = command.cpus or slot.cpus
        guardian.watch_tree(self._marker)
        try:
            with _children_bound_to(cpus):
                self._started_at = time.perf_counter()
                self._popen = subprocess.Popen(
                    list(command.argv),
                    stdin=subprocess.PIPE if interactive else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT if interactive else subprocess.PIPE,
                    bufsize=0,
                    cwd=command.cwd,
                    env={name: value for name, value in env.items() if value is not None},
                    **guardian.DETACHED,
                )
        except (OSError, ValueError) as error:
            guardian.release(self._marker)
            raise CannotStart(_why_not_started(command, error)) from error
        if cpus and sys.platform == "win32":
            with suppress(psutil.Error):
                psutil.Process(self._popen.pid).cpu_affinity(list(cpus))
        guardian.watch_tree(self._marker, self._popen.pid)

        pipes: dict[Stream, IO[bytes] | None] = {
            "stdout": self._popen.stdout,
            "stderr": self._popen.stderr,
        }
        self._splitters = {stream: LineSplitter() for stream, pipe in pipes.items() if pipe}
        self._readers = [
            threading.Thread(target=self._read, args=(stream, pipes[stream]), daemon=True)
            for stream in self._splitters
        ]
        self._waiter = threading.Thread(target=self._wait, daemon=True)
        for thread in (*self._readers, self._waiter):
            thread.start()
        if command.reports:
            self._splitters["reports"] = LineSplitter()
            threading.Thread(target=self._follow, args=(command.reports,), daemon=True).start()

    @property
    def running(self) -> bool:
        return self._exited_at is None

    def send(self, line: str) -> None:
        """A process that has died misses the line; `lines` then comes to its end."""
        assert self._popen.stdin is not None
        data = memoryview(line.encode() + b"\n")
        with suppress(OSError):
            while data:
                data = data[self._popen.stdin.write(data) :]

    def lines(
        self, log: Log, context: TrialContext, only: Sequence[str] | None = ()
    ) -> Iterator[tuple[Line, Stream]]:
        """Logs the output and yields its lines (none if `only` is None) until the exit.

        Raises Overdue after the context's time-out, counted from now.
        """
        filters = [Filter(pattern) for pattern in only or ()]
        timeout = context.timeout_seconds
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        # What a pipe can hold is still read after the sweep, but not a runaway's endless output.
        last_polls = 4 * _QUEUED_CHUNKS
        while last_polls > 0:
            while self._unread:
                yield self._unread.popleft()
            if context.interrupted.is_set():
                raise KeyboardInterrupt
            left = deadline - time.perf_counter()
            if self._swept and not self._splitters:
                return
            if left <= 0 and self.running:
                raise Overdue
            try:
                item = self._chunks.get(timeout=left if 0 < left < POLL_SECONDS else POLL_SECONDS)
            except queue.Empty:
                last_polls -= 16 * self._swept
                continue
            last_polls -= self._swept
            if item is None:
                continue
            stream, chunk, at = item
            if stream != "reports":
                log.write(chunk, stream)
            splitter = self._splitters[stream] if chunk else self._splitters.pop(stream)
            if only is not None:
                self._unread.extend((line, stream) for line in splitter.lines(chunk, at, filters))
            if self._unread and at >= self._next_count_at:
                self._count_ranks()

    def end(self) -> None:
        """Ends whatever is left of the tree, and returns when it is gone."""
        self._abandoned = True
        with suppress(queue.Empty):
            while True:
                self._chunks.get_nowait()
        if self._popen.stdin is not None:
            self._popen.stdin.close()
        if self.running and sys.platform == "win32":
            self._popen.terminate()
        self._sweep()
        self._waiter.join(timeout=5)

    def finished(
        self, ending: Ending, log: Log, context: TrialContext, exit_code: int | None = None
    ) -> Finished:
        """Call after `end`, or with the exit code of a request that the process has answered."""
        exit_code = self._popen.returncode if exit_code is None else exit_code
        output = log.text
        detail = ""
        if ending is Ending.TIMED_OUT:
            detail = f"was still running after {context.timeout_seconds:g} s"
        elif ending is Ending.EXITED and exit_code and self._killed_for_memory(exit_code, output):
            ending = Ending.OUT_OF_MEMORY
            detail = "the kernel killed a process for lack of host memory"
        cpu_seconds = self._cpu_seconds
        return Finished(
            ending=ending,
            exit_code=exit_code,
            wall_seconds=(self._exited_at or time.perf_counter()) - self._started_at,
            cpu_seconds=None if cpu_seconds is None else cpu_seconds + self._leftover_cpu_seconds,
            output=output,
            stdout_digest=log.stdout_digest,
            world_size=self._world_size,
            log=str(log.path),
            detail=detail,
        )

    def _killed_for_memory(self, exit_code: int, output: str) -> bool:
        """A SIGKILL counts as a lack of memory only if the kernel has killed for that meanwhile."""
        before, self._oom_kills = self._oom_kills, _oom_kills()
        killed = exit_code in (-9, 137) or re.search(r"SIGKILL|return code = -9", output)
        return bool(killed) and self._oom_kills > before

    def _count_ranks(self) -> None:
        self._world_size = world_size(self._marker, self._popen.pid, self._older)
        self._next_count_at = math.inf if self._world_size else time.perf_counter() + 0.5

    def _read(self, stream: Stream, pipe: IO[bytes]) -> None:
        with pipe:
            while True:
                chunk = pipe.read(_CHUNK_BYTES)
                if not self._abandoned:
                    self._chunks.put((stream, chunk, time.perf_counter()))
                if not chunk:
                    return

    def _follow(self, folder: Path | str) -> None:
        """Passes on the whole lines that are added to the folder's files, until the exit."""
        offsets: dict[Path, int] = {}
        exited = False
        while not (exited or self._abandoned):
            self._waiter.join(_REPORTS_POLL_SECONDS)
            exited = not self._waiter.is_alive()
            for path in sorted(Path(folder).glob("*")):
                with path.open("rb") as file:  # opened afresh, so that NFS shows what is new
                    file.seek(offsets.get(path, 0))
                    added = file.read()
                if whole := added[: added.rfind(b"\n") + 1]:
                    offsets[path] = offsets.get(path, 0) + len(whole)
                    self._chunks.put(("reports", whole, time.perf_counter()))
        self._chunks.put(("reports", b"", time.perf_counter()))

    def _wait(self) -> None:
        if sys.platform == "win32":
            self._popen.wait()
        else:
            _, status, usage = os.wait4(self._popen.pid, 0)
            self._popen.returncode = os.waitstatus_to_exitcode(status)
            self._cpu_seconds = usage.ru_utime + usage.ru_stime
        self._exited_at = time.perf_counter()
        for reader in self._readers:
            reader.join(_FLUSH_SECONDS / len(self._readers))
        self._sweep()
        with suppress(queue.Full):
            self._chunks.put_nowait(None)  # wakes `lines`

    def _sweep(self) -> None:
        with self._sweep_lock:
            if not self._swept:
                self._leftover_cpu_seconds = end_tree(self._marker, self._popen.pid, self._older)
                guardian.release(self._marker)
                self._swept = True


def slot_environment(slot: Slot) -> dict[str, str]:
    if slot.gpus is None:
        return {}
    # The indices are NVML's, which follow the bus. CUDA's own order puts the fastest GPU first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(slot.gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@contextmanager
def _children_bound_to(cpus: Sequence[int] | None) -> Iterator[None]:
    """On Linux a child inherits this thread's affinity, and so has it before its runtime loads."""
    if not cpus or sys.platform != "linux":
        yield
        return
    own = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, cpus)
    except OSError:
        raise ValueError(f"it may not use CPUs {', '.join(map(str, cpus))} here") from None
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _why_not_started(command: Command, error: Exception) -> str:
    program = command.argv[0]
    if command.cwd is not None and not Path(command.cwd).is_dir():
        return f"cannot run {program!r} in {command.cwd}: there is no such folder"
    if isinstance(error, PermissionError):
        return f"the program {program!r} is not executable"
    if not isinstance(error, FileNotFoundError):
        return f"cannot run {program!r}: {getattr(error, 'strerror', None) or error}"
    if not Path(command.cwd or ".", program).is_file():
        hint = "; give each argument apart, since no shell splits them" if " " in program else ""
        return f"the program {program!r} was not found{hint}"
    if Path(program).name == program:
        return f"the program {program!r} was not found on PATH; write ./{program}"
    return f"the interpreter that {program!r} names was not found"


def _oom_kills() -> int:
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
