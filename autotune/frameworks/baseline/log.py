"""Read the log of a run that the user has made already, as the outcome of a trial."""

import os
import re
from collections.abc import Iterable
from statistics import median
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.logs import OTHER_READERS, Pattern, ProgressBar, Reader, Step
from autotune.frameworks.targets import log_readers
from autotune.specs.inputs.values import AnyPath, choice
from autotune.specs.settings.training import Job, Trials
from autotune.trials.classify import memory_error
from autotune.trials.command import Line, shortened
from autotune.trials.outcome import Outcome, Status

HEAD_BYTES, TAIL_BYTES = 2**21, 2**22  # what is read of a longer log
_WARMUP_STEPS = 2
_MOST_SAMPLES = 200
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_LACKS_MEMORY = re.compile(r"(?i)memory|alloc|oom")
_SIZE = r"([\d.]+) (bytes|[KMG]iB)"
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
# As c10/cuda/CUDACachingAllocator.cpp words them, today and before torch 2.1.
_OOM_SIZES = {
    "requested_gib": rf"Tried to allocate {_SIZE}",
    "capacity_gib": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity",
    "free_gib": rf"{_SIZE} (?:is )?free",
    "allocated_gib": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
}


def logged_outcome(path: AnyPath, job: Job, trials: Trials | None = None) -> Outcome:
    """Returns the seconds of a step and the peak memory, or else the OOM with its sizes.

    Raises InvalidInput where the log shows neither, or is of another batch or number of GPUs.
    """
    readers = _readers(job, trials or Trials())
    steps: dict[Reader, dict[int, Step]] = {reader: {} for reader in readers}
    hints = {reader: re.compile("|".join(reader.hints)) for reader in readers}
    out_of_memory = None
    for line in _lines(path):
        if _LACKS_MEMORY.search(line) and memory_error([_message(line)]):
            has_sizes = out_of_memory and _oom_sizes(out_of_memory)
            out_of_memory = out_of_memory if has_sizes else _message(line)
        for reader in readers:
            step = reader.read(line) if hints[reader].search(line) else None
            if step and step.seconds and not step.skipped and step.count:
                # A run that goes on after an OOM was started again. Ranks may lag by one step.
                lags = (
                    out_of_memory
                    and step.number - 1 in steps[reader]
                    and step.number not in steps[reader]
                )
                out_of_memory = out_of_memory if lags else None
                steps[reader][step.number] = step
    log = os.fspath(path)
    _check_job(log, job, readers)
    if out_of_memory:
        figures = _oom_sizes(out_of_memory)
        return Outcome(status=Status.OOM, reason=shortened(out_of_memory), figures=figures, log=log)
    figures = _memory(readers)
    timed = next(([*found.values()] for found in steps.values() if found), [])
    settled = [step for step in timed[1:] if step.number > timed[0].number + _WARMUP_STEPS - 1]
    samples = [step.seconds or 0.0 for step in settled or timed[-1:]]
    if timed and not settled:
        figures["warnings"] = [f"{log} shows only the first steps, which are slower than the rest."]
    if not timed:
        samples = [reader.whole_run_seconds for reader in readers if reader.whole_run_seconds][:1]
        figures["warnings"] = [
            f"Only the summary in {log} gave a time, which includes the warm-up."
        ]
    if not samples:
        raise InvalidInput(
            f"baseline_log: {log} shows neither a step's time nor a lack of memory. The formats "
            f"are {', '.join(_formats())}; --metric-regex reads any other."
        )
    # The median, since a real run also saves checkpoints and evaluates.
    return Outcome(
        status=Status.OK,
        value=median(samples),
        samples=tuple(samples[-_MOST_SAMPLES:]),
        figures=figures,
        log=log,
    )


def _formats() -> dict[str, type[Reader]]:
    """Returns the most exact first. A saved log has no clock to time the Trainer's bar with."""
    live = log_readers()
    first = {"megatron": live["megatron"], **OTHER_READERS, "transformers": ProgressBar}
    return first | {name: reader for name, reader in live.items() if name not in first}


def _readers(job: Job, trials: Trials) -> list[Reader]:
    sizes = (job.global_batch, job.seq_len, job.cluster.gpus)
    if trials.metric_regex:
        return [Pattern(Pattern.compile(trials.metric_regex), *sizes)]
    formats = _formats()
    names = [choice("log_format", trials.log_format, formats)] if trials.log_format else formats
    return [formats[name](*sizes) for name in names]


def _lines(path: AnyPath) -> Iterable[Line]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(HEAD_BYTES)
            if (
                len(content) == HEAD_BYTES
                and (size := os.fstat(file.fileno()).st_size) > HEAD_BYTES + TAIL_BYTES
            ):
                file.seek(size - TAIL_BYTES)
                content = content.rpartition(b"\n")[0] + b"\n"
                file.readline(2**16)
            content += file.read(TAIL_BYTES)
    except OSError as error:
        raise InvalidInput(f"baseline_log: cannot read {path}: {error.strerror}.") from None
    for text in _COLOUR.sub("", content.decode("utf-8-sig", "replace")).splitlines():
        line = Line(text[:4000])
        line.at = 0.0
        yield line


def _message(line: str) -> str:
    """Without the rank or the node that a launcher puts in front."""
    return re.sub(r"^(\s*(\[[\w:]+\]:?|\d+:))*\s*", "", line)


def _oom_sizes(message: str) -> dict[str, Any]:
    sizes = {}
    for name, pattern in _OOM_SIZES.items():
        if match := re.search(pattern, message):
            number, unit = filter(None, match.groups())
            sizes[name] = round(float(number) * _GIB[unit], 3)
    return sizes


def _memory(readers: list[Reader]) -> dict[str, Any]:
    names = ("peak_memory_gib", "tensor_memory_gib")
    peaks = {name: max(getattr(reader, name) or 0 for reader in readers) for name in names}
    return {name: gib for name, gib in peaks.items() if gib}


def _check_job(log: str, job: Job, readers: list[Reader]) -> None:
    for reader in readers:
        for name, logged, planned in (
            ("global_batch", reader.global_batch, job.global_batch),
            ("gpus", reader.world_size or job.cluster.gpus, job.cluster.gpus),
        ):
            if logged != planned:
                raise InvalidInput(
                    f"baseline_log: {log} is of a run with {name} {logged}, and this job has "
                    f"{planned}. Give --{name.replace('_', '-')} {logged}, or leave the log out."
                )
