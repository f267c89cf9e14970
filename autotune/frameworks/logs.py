"""Step times, memory and sizes, read from the output of the user's training program."""

import re
from dataclasses import dataclass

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
    states_step_time = False  # otherwise it is worked out from a rate or from the clock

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


class Pattern(Reader):
    """The user's own regular expression. docs/your-job.md lists its groups."""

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
        self.peak_memory_gib = larger(self.peak_memory_gib, named.get("peak_memory_gib"))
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


class Nemo(Reader):
    """Reads NeMo's progress bar and its printed lines, which both hold its timing callback's."""

    hints = ("train_step_timing",)
    states_step_time = True
    _lines = 0

    def read(self, line: Line) -> Step | None:
        seconds = number_after(r"train_step_timing(?: in s)?['\"]?[:=] *", line)
        self.global_batch = count_after(r"global_batch_size[:=] *", line) or self.global_batch
        for name, label in (("peak", "max_memory_reserved"), ("tensor", "peak_memory_usage")):
            size, attribute = number_after(f"{label}[:=] *", line), f"{name}_memory_gib"
            setattr(self, attribute, larger(getattr(self, attribute), size and size / 2**30))
        if not seconds:
            return None
        self._lines += 1
        number = count_after(r"global_step[:=] *", line)
        number = self._lines if number is None else number + 1  # it counts from 0
        return Step(number=number, seconds=seconds, count=self._since_last(number, line.at)[0])


class MegatronBridge(Reader):
    """Reads what training/utils/train_utils.py prints beside Megatron's own line."""

    hints = ("Step Time ?:", "mem-max-")
    states_step_time = True
    _lines = 0

    def read(self, line: Line) -> Step | None:
        for name, kind in (("peak_memory_gib", "reserved"), ("tensor_memory_gib", "allocated")):
            size = number_after(f"mem-max-{kind}-gigabytes: *", line)
            setattr(self, name, larger(getattr(self, name), size and size * 1e9 / 2**30))
        if not (seconds := number_after(r"Step Time ?: *", line)):
            return None
        self._lines += 1
        return Step(number=self._lines, seconds=seconds)


class ProgressBar(Reader):
    """Reads a saved log of the Trainer, Axolotl or LLaMA-Factory by the times that it states.

    It must be given no bar but that of training.
    """

    hints = (r"%\|", "train_samples_per_second", "Total train batch", "memory/", "current_steps")
    _BAR = re.compile(r"\d+%\|[^|]*\| *(\d+)/\d+ \[[^\]]*?([\d.]+)(s/it|it/s)")
    _CLOCK = re.compile(r"\[(?:(\d+):)?(\d\d):(\d\d)<")
    _RECORD = re.compile(r'"current_steps": (\d+),.*"elapsed_time": "(\d+):(\d\d):(\d\d)"')
    _DECAY = 0.7  # of tqdm's moving average
    _average = (0, 0.0)  # the last step, and the average after it

    def read(self, line: Line) -> Step | None:
        self.global_batch = count_after(r"Total train batch size .*= ", line) or self.global_batch
        if rate := number_after(r"train_samples_per_second['\"]?\s*[:=] *['\"]?", line):
            self.whole_run_seconds = self.global_batch / rate
        for name, label in (("peak", "device_reserved"), ("tensor", "max_allocated")):
            size = number_after(rf"memory/{label} ?\((?:GiB|gib)\)': *'?", line)
            setattr(self, f"{name}_memory_gib", larger(getattr(self, f"{name}_memory_gib"), size))
        if record := self._RECORD.search(line):
            number, hours, minutes, seconds = map(int, record.groups())
            count, each = self._since_last(number, 3600 * hours + 60 * minutes + seconds)
            return Step(number=number, seconds=each, count=count)
        bar = self._BAR.search(line)
        if bar is None or not (speed := _parsed(bar[2])) or int(bar[1]) == self._average[0]:
            return None
        number, average = int(bar[1]), speed if bar[3] == "s/it" else 1 / speed
        (last, before), self._average = self._average, (number, average)
        # The bar shows a moving average, in which a slow step lingers. Two in a row give the step.
        now, then = (1 - self._DECAY**n for n in (number, last))
        own = (average * now - self._DECAY * before * then) / (1 - self._DECAY)
        step = own if number == last + 1 and own > average / 4 else average
        # A resumed run's jump to its step inflates the rate for some twenty steps. The bar's own
        # clock is right, though only to a second.
        clock = self._CLOCK.search(bar[0])
        at = clock and 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + int(clock[3])
        waited = None if at is None else self._since_last(number, at)[1]
        return Step(number=number, seconds=waited if waited and waited > 1 + 1.5 * step else step)


# The formats of programs that we export nothing for, by `log_format`.
OTHER_READERS: dict[str, type[Reader]] = {"nemo": Nemo, "megatron-bridge": MegatronBridge}


def number_after(label: str, line: str) -> float | None:
    match = re.search(f"{label}({_NUMBER})", line)
    return _parsed(match[1]) if match else None


def count_after(label: str, line: str) -> int | None:
    number = number_after(label, line)
    return None if number is None else int(number)


def _parsed(text: str | None) -> float | None:
    """A comma separates thousands where three digits follow it, and is a decimal mark otherwise."""
    digits = re.sub(r"(?<!\b0),(?=\d{3}\b)", "", (text or "").strip().rstrip(",."))
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        return None
    return number if 0 <= number < float("inf") else None


def larger(known: float | None, new: float | None) -> float | None:
    return max(known or 0.0, new or 0.0) or None
