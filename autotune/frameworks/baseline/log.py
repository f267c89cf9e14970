"""Read the log of a run that the user has made already, as the outcome of a trial."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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
_QUOTED = re.compile(r"""(?<!\w)(?:'[^']{20,}'|"[^"]{20,}")""")
_BAR = re.compile(r"(?:([A-Za-z)]): +)?\d+%\|[^|]*\| *(\d+)/(\d+) \[")
_TRAINING_TITLE = re.compile(r"(?i)(?:^|\] )\W*(train(ing)?|epoch|steps?)\b[^:]*:")
_TRAINING_RECORD = re.compile(r"""['"](loss|train_runtime)['"]:""")
_STEP = re.compile(r""""(?:step|global_step|current_steps)": (\d+)""")
_TOKENS = re.compile(
    r"""['"](?:num_input_tokens_seen|num_tokens|total_tokens)['"]: '?(\d[\d.e+]*)"""
)
_SIZE = r"(\d+(?:\.\d+)?) (bytes|[KMG]iB)"
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
# As c10/cuda/CUDACachingAllocator.cpp words them, today and before torch 2.1.
_OOM_SIZES = {
    "requested_gib": rf"Tried to allocate {_SIZE}",
    "capacity_gib": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity",
    "free_gib": rf"{_SIZE} (?:is )?free",
    "allocated_gib": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
}


@dataclass
class _Run:
    """What a log shows of its last run."""

    steps: dict[Reader, dict[int, Step]]
    start: int = 0  # the line after the last step of the run before it
    out_of_memory: str | None = None
    tokens_per_step: float | None = None


@dataclass(eq=False)
class _Bar:
    total: int
    count: int = 0
    lines: list[int] = field(default_factory=list)
    has_losses: bool = False


def logged_outcome(path: AnyPath, job: Job, trials: Trials | None = None) -> Outcome:
    """Returns the seconds of a step and the peak memory, or else the OOM with its sizes.

    Raises InvalidInput where the log shows neither, or is of another batch or number of GPUs.
    """
    lines = _with_only_the_training_bar(_lines(path))
    run = _read(lines, _readers(job, trials or Trials()))
    if run.start:  # nothing that an earlier run logged counts
        run = _read(lines[run.start :], _readers(job, trials or Trials()))
    steps, readers, out_of_memory = run.steps, [*run.steps], run.out_of_memory
    log = os.fspath(path)
    _check_job(log, job, readers)
    if out_of_memory:
        figures = _oom_sizes(out_of_memory)
        return Outcome(status=Status.OOM, reason=shortened(out_of_memory), figures=figures, log=log)
    figures = _memory(readers)
    if run.tokens_per_step:
        figures["tokens_per_sample"] = run.tokens_per_step / job.global_batch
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


def _read(lines: list[Line], readers: list[Reader]) -> _Run:
    run = _Run({reader: {} for reader in readers})
    hints = {reader: re.compile("|".join(reader.hints)) for reader in readers}
    latest: dict[Reader, tuple[int, int]] = {}  # its last step, and the line of that
    number = failed_at = 0
    for index, line in enumerate(lines):
        # A sample of the data may quote such an error.
        if _LACKS_MEMORY.search(line) and memory_error([_QUOTED.sub("", _message(line))]):
            if not (run.out_of_memory and _oom_sizes(run.out_of_memory)):
                run.out_of_memory, failed_at = _message(line), number
        elif "train_runtime" in line:
            run.out_of_memory = None
        for reader in readers:
            step = reader.read(line) if hints[reader].search(line) else None
            if step and step.seconds and not step.skipped and step.count:
                last, at = latest.get(reader, (0, 0))
                run.start = at + 1 if step.number < last - 1 else run.start  # ranks may lag by one
                if not (failed_at and failed_at <= step.number <= failed_at + 1):
                    run.out_of_memory = None  # it went on, or was started again
                run.steps[reader][step.number] = step
                number, latest[reader] = step.number, (step.number, index)
        if stated := _STEP.search(line) or _BAR.search(line):
            number = int(stated[1] if stated.re is _STEP else stated[2])
        if number and (tokens := _TOKENS.search(line)):
            run.tokens_per_step = float(tokens[1].rstrip(".e+")) / number
    return run


def _with_only_the_training_bar(texts: Iterable[str]) -> list[Line]:
    """Drops the bars of data, weights and evaluations, and the runs before the last."""
    lines, bars, dropped = list[Line](), list[_Bar](), set[int]()
    nested: set[int] = set()  # the lengths of the evaluations
    for index, text in enumerate(texts):
        lines.append(line := Line(_COLOUR.sub("", text)))
        line.at = 0.0
        match = _BAR.search(line) if "%|" in line and "train_step_timing" not in line else None
        if match and (text.endswith("\x1b[A") or (match[1] and not _TRAINING_TITLE.search(line))):
            dropped.add(index)  # tqdm moves the cursor back up after a nested bar
        elif match and int(match[3]) in nested and bars[-1].total != int(match[3]):
            dropped.add(index)
        elif match:
            count, total = int(match[2]), int(match[3])
            same = (bar for bar in bars[:-9:-1] if bar.total == total and count >= bar.count - 1)
            if (bar := next(same, None)) is None or (
                bars[-1].total == total and bar is not bars[-1]
            ):
                bars.append(bar := _Bar(total))
            while bars[-1] is not bar:  # those that began while it was open were nested in it
                nested.add(bars[-1].total)
                dropped.update(bars.pop().lines)
            bar.count = count
            bar.lines.append(index)
        if bars and _TRAINING_RECORD.search(line):
            bars[-1].has_losses = True
    # Without losses to tell, a bar that interrupts one of another length is an evaluation's.
    likely = [bar for bar in bars if bar.has_losses] or [
        bar
        for before, bar in zip([None, *bars], bars, strict=False)
        if not before or before.total == bar.total or before.count == before.total
    ]
    dropped.update(index for bar in bars if bar is not likely[-1] for index in bar.lines)
    start = likely[-2].lines[-1] + 1 if likely[1:] and likely[-2].has_losses else 0
    return [line for index, line in enumerate(lines) if index >= start and index not in dropped]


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


def _lines(path: AnyPath) -> Iterator[str]:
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
    return (text[:4000] for text in content.decode("utf-8-sig", "replace").splitlines())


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
