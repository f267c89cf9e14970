"""Why a run failed, from its exit and its output.

When one rank fails, the others then report lost connections, and the launcher adds an error of its
own. So the causes are ranked: a lack of memory, a taken port, the first exception that is not such
an echo, a signal, and only then the echoes.

The first line of a reason is equal for equal faults. Any further lines quote the output.
"""

import re
import signal
from collections.abc import Iterable, Iterator, Sequence

from autotune.trials.command import Ending, Finished, shortened
from autotune.trials.outcome import Outcome, Status

# Sources: torch 2.13, NCCL 2.30, Triton, NumPy, glibc, libgomp, libstdc++, Rust and Slurm.
OUT_OF_MEMORY = (
    r"(CUDA|HIP|XPU|MPS backend) out of memory",
    r"(CUDA|HIP) (driver |runtime )?error: out of memory|Cuda failure (2 )?'out of memory'",
    r"Triton Error \[(CUDA|HIP)\]:.* out of memory",
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory",
    r"^[\w.]*(OutOfMemoryError|MemoryError)(:|$)",
    r"CU(BLAS|DNN|SPARSE)_STATUS_ALLOC_FAILED|Failed to CUDA (host )?c?alloc",
    r"DefaultCPUAllocator: (can't allocate|not enough) memory",
    r"[Cc]annot allocate memory|std::bad_alloc|memory allocation of \d+ bytes failed",
    r"libgomp: (Thread creation failed|Out of memory)|Fatal glibc error: .*out of memory",
    r"[Dd]etected \d+ oom.kill event|Exceeded job memory limit",
)
# InfiniBand pins its buffers and queues, and reports the limit on that as a lack of memory.
_LOCKED_MEMORY = re.compile(r"\bibv_(reg|create)_\w+.*Cannot allocate memory")
_PORT_TAKEN = re.compile(r"EADDRINUSE|[Aa]ddress already in use")
_ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|remote process exited or there was a network"
    r"|Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send)"
    r"|Gloo connectFullMesh failed|DistNetworkError|DistStoreError|RendezvousConnectionError"
    r"|RendezvousTimeoutError|TCPStore server has shut down"
)
_LAUNCHER_ERROR = re.compile(
    r"ChildFailedError|SignalException|ProcessRaisedException|ProcessExitedException"
    r"|CalledProcessError: .*(returned non-zero|died with)|^srun: |^slurmstepd: |error_file:"
    r"|errors\.html|elastic/multiprocessing/api\.py|exits with return code"
    r"|See (the )?(root cause above|stack trace.* for the root cause|stack trace for root cause)"
)
_PREFIXES = (
    r"\[(rank|default)\d+\]: ?",  # torch and torchrun
    r"\(\w[\w.:-]* pid=\d+(, ip=[\d.]+)?\) ?",  # a process of vLLM or Ray
    r"(ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[?[\w./]+:\d+\] ?",  # vLLM's logger
    r"\[\d+,\d+\]<std(out|err)>:",  # mpirun --tag-output
)
_RANK_PREFIX = re.compile(f"^({'|'.join(_PREFIXES)})+", re.MULTILINE)
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(: .*|:)?$")
_NAMED_ERROR = re.compile(r"[\w.]*(Error|Exception): ")
_CHAINED = ("During handling of the above", "The above exception was the direct cause")
_ERROR_WORD = re.compile(r"\b(error|fatal)\b ?[:\]]|panicked at|assert(ion)?\b.*failed", re.I)
_RANK_SIGNAL = re.compile(
    r"was killed by (SIG\w+)|Signal \d+ \((SIG(?!TERM)\w+)\) received"
    r"|exits with return code = -(\d+)"
)
_REASON_CHARACTERS = 500


def failure(finished: Finished, oom_patterns: Sequence[str] = ()) -> Outcome | None:
    """None if the run exited with 0 or its caller stopped it.

    `oom_patterns` are further regular expressions for a line that reports a lack of memory.
    """
    if finished.ok or finished.ending is Ending.STOPPED:
        return None
    status, reason = _cause(finished, oom_patterns)
    return Outcome(status=status, reason=reason, log=finished.log)


def missing(finished: Finished, what: str) -> Outcome:
    """For a run that ended well but never printed `what`."""
    lines = _RANK_PREFIX.sub("", finished.output).splitlines()
    if line := memory_error(dict.fromkeys(_messages(lines))):  # it caught the error and gave up
        return Outcome(status=Status.OOM, reason=line, log=finished.log)
    reason = _with_last_lines(f"{what} never appeared in the output", finished)
    return Outcome(status=Status.FAILED, reason=reason, log=finished.log)


def memory_error(lines: Iterable[str], oom_patterns: Sequence[str] = ()) -> str | None:
    """The first of `lines` that reports a lack of memory."""
    patterns = [re.compile(pattern) for pattern in (*OUT_OF_MEMORY, *oom_patterns)]
    found = (line for line in lines if any(each.search(line) for each in patterns))
    return next((line for line in found if not _LOCKED_MEMORY.search(line)), None)


def _cause(finished: Finished, oom_patterns: Sequence[str]) -> tuple[Status, str]:
    settled = {
        Ending.NOT_STARTED: Status.FAILED,
        Ending.LOST: Status.TRANSIENT,
        Ending.OUT_OF_MEMORY: Status.OOM,
    }
    if finished.ending in settled:
        return settled[finished.ending], finished.detail

    lines = _RANK_PREFIX.sub("", finished.output).splitlines()
    messages = list(dict.fromkeys(_messages(lines)))
    exceptions = [line for line in _exceptions(lines) if not _LAUNCHER_ERROR.search(line)]
    real = next((line for line in exceptions if not _ECHO.search(line)), None)

    # A rank that fails may leave the others waiting, so this holds for a run that hung too.
    if line := memory_error(messages, oom_patterns):
        return Status.OOM, line
    locked = next(filter(_LOCKED_MEMORY.search, messages), None)
    if locked and (not real or "NCCL" in real or _LOCKED_MEMORY.search(real)):
        return Status.FAILED, f"the limit on locked memory is too low; raise `ulimit -l`\n{locked}"
    if finished.ending is Ending.TIMED_OUT:
        return Status.HUNG, _with_last_lines(finished.detail, finished)
    if line := next(filter(_PORT_TAKEN.search, [real] if real else messages), None):
        return Status.TRANSIENT, line
    if real:
        return Status.FAILED, real
    if killed := _RANK_SIGNAL.search(finished.output):
        name = killed[1] or killed[2] or signal_name(int(killed[3]))
        return Status.FAILED, _with_last_lines(f"a rank {_killed_by(name)}", finished)
    if line := next(filter(_ECHO.search, messages), None):
        return Status.TRANSIENT, line

    code = finished.exit_code or 0
    headline = _killed_by(signal_name(-code)) if code < 0 else f"exited with code {code}"
    errors = (line for line in messages if _ERROR_WORD.search(line))
    if line := next((line for line in errors if not _LAUNCHER_ERROR.search(line)), None):
        headline += f": {line}"
    return Status.FAILED, _with_last_lines(headline, finished)


def _messages(lines: list[str]) -> Iterator[str]:
    """The lines that are not blank, and not source code quoted by a traceback."""
    in_frame = False
    for line in lines:
        in_frame = line.startswith('  File "') or (in_frame and line.startswith("    "))
        if line.strip() and not in_frame:
            yield shortened(line.strip(), _REASON_CHARACTERS)


def _exceptions(lines: list[str]) -> list[str]:
    """The last line of each Python traceback, in order. A chain counts as its final exception."""
    found: list[str] = []
    open_tracebacks = 0  # those of several ranks may be interleaved
    for number, line in enumerate(lines):
        if line.startswith("Traceback (most recent call last)"):
            open_tracebacks += 1
        elif line.startswith(_CHAINED):
            del found[-1:]
        elif _NAMED_ERROR.match(line) or (open_tracebacks and _is_exception(line)):
            open_tracebacks = max(0, open_tracebacks - 1)
            if line.rstrip().endswith(":"):  # as transformers' ImportError, it goes on below
                line = " ".join([line.strip(), *filter(str.strip, lines[number + 1 : number + 3])])
            found.append(shortened(line.strip(), _REASON_CHARACTERS))
    return found


def _is_exception(line: str) -> bool:
    name = line.partition(":")[0].rpartition(".")[2]
    return bool(_EXCEPTION.match(line)) and name[:1].isupper() and not name.isupper()


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _killed_by(name: str) -> str:
    if name == "SIGKILL":
        return "was killed by SIGKILL: by someone else, or for a lack of host memory"
    return f"was killed by {name}"


def _with_last_lines(headline: str, finished: Finished) -> str:
    lines = finished.last_lines()
    if not lines:
        # A workload's events are left out of its output, so at a limit it only seems silent.
        return (
            headline if finished.ending is Ending.TIMED_OUT else f"{headline}; it printed nothing"
        )
    return "\n  ".join([f"{headline}\nLast lines:", *lines])
