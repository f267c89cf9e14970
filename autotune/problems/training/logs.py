"""Step times, memory and sizes, read from the output of the user's training program."""

import re
from dataclasses import dataclass
from datetime import datetime

from autotune.errors import InvalidInput
from autotune.trials.command import Line

_NUMBER = r"\d[\d,]*\.?\d*(?:[eE][-+]?\d+)?"


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one line says of the optimizer steps since the last such line."""

    number: int
    seconds: float | None  # for each of them; None where the line only starts the clock
    count: int = 1
    skipped: bool = False  # fp16 overflowed, so no update was made or timed


class Reader:
    """Reads one format. `hints` are regular expressions; each line that it needs matches one."""

    hints: tuple[str, ...] = ()

    def __init__(self, global_batch: int, seq_len: int, gpus: int) -> None:
        self.global_batch = global_batch  # as the log states it, once it has
        self.peak_memory_gib: float | None = None
        self.tensor_memory_gib: float | None = None
        self.world_size: int | None = None
        self.recognised = True  # False while the lines could as well be another program's
        self.whole_run_seconds: float | None = None  # per step, start-up included
        self._seq_len = seq_len
        self._gpus = gpus
        self._last: tuple[int, float] | None = None

    def read(self, line: Line) -> Step | None:
        raise NotImplementedError

    def _since_last(self, number: int, at: float) -> tuple[int, float | None]:
        """How many steps have passed, and the wall-clock seconds of each."""
        last = self._last
        if last is not None and number == last[0]:
            return 0, None  # another rank's copy of the line
        self._last = (number, at)
        if last is None or number < last[0]:
            return max(number, 1) if last is None else 1, None
        return number - last[0], (at - last[1]) / (number - last[0])


class Megatron(Reader):
    """megatron/training/training.py, and Megatron-DeepSpeed's fork of it."""

    hints = ("elapsed time per iteration", r"memory \(MB\)", "using world size")

    def read(self, line: Line) -> Step | None:
        self.world_size = _whole(r"using world size: *", line) or self.world_size
        if "memory (MB)" in line:
            reserved, allocated = _after("max reserved: *", line), _after("max allocated: *", line)
            self.peak_memory_gib = _larger(self.peak_memory_gib, reserved and reserved / 1024)
            self.tensor_memory_gib = _larger(self.tensor_memory_gib, allocated and allocated / 1024)
        milliseconds = _after(r"elapsed time per iteration \(ms\): *", line)
        number = _whole(r"iteration +", line)
        if milliseconds is None or number is None:
            return None
        self.global_batch = _whole(r"global batch size: *", line) or self.global_batch
        return Step(
            number=number,
            seconds=milliseconds / 1000,
            count=self._since_last(number, line.at)[0],
            skipped=bool(_after(r"number of skipped iterations: *", line)),
        )


class DeepSpeed(Reader):
    """deepspeed/utils/timer.py and runtime/pipe/engine.py.

    DeepSpeed's own rate leaves out data loading, so the time between its lines is used.
    """

    hints = ("SamplesPerSec=", r"iter time \(s\)", "skipped=", "OVERFLOW!", "Overflow detected")
    _STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3})\]")
    _overflowed = False
    _skipped_steps = 0

    def read(self, line: Line) -> Step | None:
        skipped_steps = _whole(r"\bstep=\d+, skipped=", line) or 0
        if "OVERFLOW!" in line or "Overflow detected" in line:
            self._overflowed = True
        if skipped_steps > self._skipped_steps:
            self._overflowed, self._skipped_steps = True, skipped_steps
        self.tensor_memory_gib = _larger(self.tensor_memory_gib, _after("MaxMemAllocated=", line))
        number = _whole(r"(?:global_step=|\bsteps: )", line)
        rate = _after(r"(?:CurrSamplesPerSec=|samples/sec: )", line)
        if number is None or not rate:
            return None
        stamp = self._STAMP.search(line)
        count, wall = self._since_last(number, _seconds_of(stamp[1]) if stamp else line.at)
        if not count:
            return None
        skipped, self._overflowed = self._overflowed, False
        # The stamps have whole milliseconds, and the true time is never below DeepSpeed's own.
        seconds = max(wall or 0.0, self.global_batch / rate)
        return Step(number=number, seconds=seconds, count=count, skipped=skipped)


class TorchTitan(Reader):
    """Its rate is tokens per second for each device, over wall-clock time."""

    hints = ("tps: ",)

    def read(self, line: Line) -> Step | None:
        number, rate = _whole(r"(?<!validate )step: *", line), _after(r"\btps: *", line)
        if number is None or not rate:
            return None
        self.peak_memory_gib = _larger(self.peak_memory_gib, _after(r"memory: *", line))
        seconds = self.global_batch * self._seq_len / (rate * self._gpus)
        return Step(number=number, seconds=seconds, count=self._since_last(number, line.at)[0])


class Transformers(Reader):
    """The Trainer prints no step time, so its progress bar is timed as it moves."""

    hints = (r"%\|", "'loss': ", "train_runtime", "Running training", "Total train batch size")
    # The Trainer's bar has no title, unlike those for loading weights and mapping data.
    _BAR = re.compile(r"^(?:\[\w+\]:)? *\d+%\|.*\| *(\d+)/(\d+) \[")
    _total: str | None = None

    def __init__(self, global_batch: int, seq_len: int, gpus: int) -> None:
        super().__init__(global_batch, seq_len, gpus)
        self.recognised = False  # anyone's bar looks the same, and may count micro-batches

    def read(self, line: Line) -> Step | None:
        if re.search(r"\{'loss': .*'epoch': |train_runtime|\* Running training \*", line):
            self.recognised = True
        self.global_batch = _whole(r"Total train batch size .*= ", line) or self.global_batch
        if rate := _after(r"train_samples_per_second['\"]?\s*[:=] *['\"]?", line):
            self.whole_run_seconds = self.global_batch / rate
        bar = self._BAR.match(line)
        if bar is None or (self._total not in (None, bar[2]) and not self._may_be_next(bar)):
            return None  # such as an evaluation's bar
        self._total = bar[2]
        count, seconds = self._since_last(int(bar[1]), line.at)
        if not count or seconds is None:
            return None
        return Step(number=int(bar[1]), seconds=seconds, count=count)

    def _may_be_next(self, bar: re.Match[str]) -> bool:
        """Whether the bar that has been followed so far was some earlier phase's."""
        return not self.recognised and bar[1] == "0"


class Pattern(Reader):
    """The user's own regular expression. docs/measuring.md lists its groups."""

    _TIMES = ("seconds", "ms", "samples_per_second", "tokens_per_second")
    _OTHERS = ("step", "peak_memory_gib", "world_size")

    def __init__(self, pattern: re.Pattern[str], *job: int) -> None:
        super().__init__(*job)
        self.hints = (pattern.pattern,)
        self._pattern = pattern
        self._matches = 0

    @classmethod
    def compile(cls, text: str) -> re.Pattern[str]:
        try:
            pattern = re.compile(text)
        except (re.error, TypeError) as error:
            raise InvalidInput(f"metric_regex is not a regular expression: {error}.") from None
        if unknown := set(pattern.groupindex) - {*cls._TIMES, *cls._OTHERS}:
            raise InvalidInput(
                f"metric_regex has a group named {min(unknown)}. "
                f"The names are {', '.join(cls._TIMES + cls._OTHERS)}."
            )
        return pattern

    def read(self, line: Line) -> Step | None:
        match = self._pattern.search(line)
        if match is None:
            return None
        named = {name: _parsed(text) for name, text in match.groupdict().items()}
        self.peak_memory_gib = _larger(self.peak_memory_gib, named.get("peak_memory_gib"))
        self.world_size = int(named.get("world_size") or 0) or self.world_size
        unnamed = set(range(1, self._pattern.groups + 1)) - set(self._pattern.groupindex.values())
        if unnamed and not named.keys() & set(self._TIMES):
            named["seconds"] = _parsed(match[min(unnamed)])
        seconds = self._seconds(named)
        step = named.get("step")
        if seconds is None and (named.keys() & set(self._TIMES) or (named and step is None)):
            return None  # a line that gives only the memory or the size
        self._matches += 1
        number = self._matches if step is None else int(step)
        count, wall = self._since_last(number, line.at)
        return Step(number=number, seconds=seconds or wall, count=count)

    def _seconds(self, named: dict[str, float | None]) -> float | None:
        if milliseconds := named.get("ms"):
            return milliseconds / 1000
        if rate := named.get("samples_per_second"):
            return self.global_batch / rate
        if rate := named.get("tokens_per_second"):
            return self.global_batch * self._seq_len / rate
        return named.get("seconds") or None


READERS: dict[str, type[Reader]] = {
    "megatron": Megatron,
    "deepspeed": DeepSpeed,
    "torchtitan": TorchTitan,
    "transformers": Transformers,
}


def _after(label: str, line: str) -> float | None:
    match = re.search(f"{label}({_NUMBER})", line)
    return _parsed(match[1]) if match else None


def _whole(label: str, line: str) -> int | None:
    number = _after(label, line)
    return None if number is None else int(number)


def _parsed(text: str | None) -> float | None:
    """A comma separates thousands where three digits follow it, and is a decimal mark otherwise."""
    digits = re.sub(r"(?<!\b0),(?=\d{3}\b)", "", (text or "").strip().rstrip(",."))
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        return None
    return number if 0 <= number < float("inf") else None


def _larger(known: float | None, new: float | None) -> float | None:
    return max(known or 0.0, new or 0.0) or None


def _seconds_of(stamp: str) -> float:
    return datetime.fromisoformat(stamp.replace(",", ".")).timestamp()
