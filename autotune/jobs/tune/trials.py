"""Measure a setting of `tune`: run the space's command or call its function, under its guard."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.timing.runs import LoadWatch, ProgramTimer
from autotune.jobs.tune.knobs import require_placeholder_names
from autotune.jobs.tune.space import Guard, KnobSpace
from autotune.trials import command as placeholders
from autotune.trials.command import Command
from autotune.trials.context import TrialContext
from autotune.trials.function import call_function
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Settings, settings_key

OWN_PLACEHOLDERS = ("python", "here", "folder", "trial")
Function = Callable[[Settings], Any]
_WATCHED_SECONDS = 0.01  # of a shorter call the load says nothing, and is not stored
Measure = Callable[[Settings, TrialContext], Outcome]


@dataclass(frozen=True)
class Folders:
    cwd: Path  # where commands run
    here: Path  # the space file's folder


class CommandTrials:
    """Set-up runs once for each of its variants if it writes to `{folder}`, which is that variant's
    own. Otherwise variants overwrite each other, as `make` targets do, so it runs at each change.
    """

    def __init__(self, space: KnobSpace, folders: Folders, launcher: Launcher, width: int) -> None:
        self.space, self.folders = space, folders
        self._timer = ProgramTimer(launcher, space.metric, space.direction, width)
        self._readings = {space.metric: space.reading} if space.reading else {}
        self._readings |= {space.guard.name: space.guard.reading} if space.guard else {}
        self._files = [reading.file for reading in self._readings.values() if reading.file]
        in_setup = placeholders.names_in(word for words in space.setup for word in words)
        self.setup_knobs = [name for name in space.knobs if name in in_setup]
        varies = any(len(space.knobs[name].values) > 1 for name in self.setup_knobs)
        self._overwrites = varies and "folder" not in in_setup
        shared_file = any("trial" not in placeholders.names_in([file]) for file in self._files)
        self.one_at_a_time = self._overwrites or shared_file
        self._set_up: dict[str, tuple[Path, Outcome | None]] = {}
        self._setup_lock = threading.Lock()
        self._check()

    def _check(self) -> None:
        space = self.space
        require_placeholder_names(space.knobs)
        words = [
            word for line in (space.command, *space.setup, *space.before_each) for word in line
        ]
        words += [*filter(None, space.env.values()), *self._files]
        placeholders.check(words, [*space.knobs, *OWN_PLACEHOLDERS])
        used = placeholders.names_in(words)
        for name, knob in space.knobs.items():
            if not (name in used or knob.env or knob.flag):
                raise InvalidInput(
                    f"The knob {name} never reaches the command. Write {{{name}}} in it, "
                    "or give the knob an `env` or a `flag`."
                )

    @property
    def program_knobs(self) -> list[str]:
        """Those that choose what is loaded: the build and the interpreter."""
        chosen = {*self.setup_knobs, *placeholders.names_in(self.space.command[:1])}
        return [name for name in self.space.knobs if name in chosen]

    def command(self, settings: Settings, folder: Path, trial: Path) -> Command:
        space, values = self.space, self._values(settings, folder, trial)
        argv = self._filled(space.command, values)
        env = {k: v if v is None else placeholders.fill(v, values) for k, v in space.env.items()}
        for name, knob in space.knobs.items():
            argv += knob.arguments(settings[name])
            text = None if values[name] is None else placeholders.as_text(values[name])
            env |= dict.fromkeys(knob.env, text)
        return Command(argv, env, self.folders.cwd)

    def setup_to_repeat(self, settings: Settings, folder: Path) -> list[list[str]]:
        """The set-up of these settings, if a later variant's may have overwritten it."""
        values = self._values(settings, folder, Path())
        return [self._filled(words, values) for words in self.space.setup if self._overwrites]

    def _values(self, settings: Settings, folder: Path, trial: Path) -> dict[str, Any]:
        own = {
            "python": sys.executable,
            "here": self.folders.here,
            "folder": folder,
            "trial": trial,
        }
        return own | {name: knob.meaning(settings[name]) for name, knob in self.space.knobs.items()}

    @staticmethod
    def _filled(words: Sequence[str], values: dict[str, Any]) -> list[str]:
        """A named value that stands for a list of words gives those words."""
        argv: list[str] = []
        for word in words:
            whole = re.fullmatch(r"\{([\w-]+)\}", word)
            if whole and isinstance(listed := values.get(whole[1]), list | tuple):
                argv += map(placeholders.as_text, listed)
            else:
                argv.append(placeholders.fill(word, values))
        return argv

    def measure(self, settings: Settings, context: TrialContext) -> Outcome:
        trial = context.folder.absolute()
        trial.mkdir(parents=True, exist_ok=True)
        folder, failed = self._after_setup(settings, context)
        values = self._values(settings, folder, trial)
        if failed := failed or self._run_steps("before_each", values, context):
            return failed
        space = self.space
        readings = {
            name: replace(reading, file=reading.file and placeholders.fill(reading.file, values))
            for name, reading in self._readings.items()
        }
        command = self.command(settings, folder, trial)
        outcome, found = self._timer.measure([command], readings, context)
        if outcome.status is not Status.OK:
            return outcome
        figures = dict(outcome.figures)
        if space.guard:
            held = found[space.guard.name]
            number = None if space.guard.tolerance is None else space.guard.reading.number(held)
            figures[space.guard.name] = held if number is None else number
        if space.setup:
            figures["folder"] = str(folder)
        return replace(outcome, figures=figures)

    def _after_setup(
        self, settings: Settings, context: TrialContext
    ) -> tuple[Path, Outcome | None]:
        variant = settings_key({name: settings[name] for name in self.setup_knobs})
        with self._setup_lock:
            if variant not in self._set_up:
                if self._overwrites:
                    self._set_up.clear()
                folder = context.folder.absolute() / "setup"
                if self.space.setup:
                    folder.mkdir(exist_ok=True)
                values = self._values(settings, folder, context.folder.absolute())
                failed = self._run_steps("setup", values, context)
                if failed and failed.status is Status.TRANSIENT:
                    return folder, failed
                self._set_up[variant] = (folder, failed)
            return self._set_up[variant]

    def _run_steps(
        self, step: str, values: dict[str, Any], context: TrialContext
    ) -> Outcome | None:
        for index, words in enumerate(getattr(self.space, step), 1):
            command = Command(
                self._filled(words, values), cwd=self.folders.cwd, log_name=f"{step}-{index}.log"
            )
            if failed := self._timer.run(command, {}, context).failed:
                return replace(failed, reason=f"{step}: {failed.reason}")
        return None


@dataclass(frozen=True)
class FunctionTrials:
    space: KnobSpace
    function: Function
    setup: Function | None  # called before each call, outside its timing

    def measure(self, settings: Settings, context: TrialContext) -> Outcome:
        space, figures = self.space, dict[str, float]()

        def timed(values: Settings) -> Any:
            if self.setup is not None:
                self.setup(dict(values))
            watch, children, cpu = LoadWatch(), _children_seconds(), time.thread_time()
            started = time.perf_counter()
            result = self.function(values)
            wall = time.perf_counter() - started
            if wall >= _WATCHED_SECONDS:
                figures["wall_seconds"] = wall
                figures["cpu_seconds"] = time.thread_time() - cpu
                figures["others_cpu_seconds"] = watch.others_seconds(_children_seconds() - children)
            if space.reading is not None:
                return result
            if isinstance(result, Mapping):
                return {**result, space.metric: wall}
            return {space.metric: wall} | ({space.guard.name: result} if space.guard else {})

        values = {name: knob.meaning(settings[name]) for name, knob in space.knobs.items()}
        outcome = call_function(timed, values, key=space.metric, folder=context.folder)
        if outcome.status is Status.OK and space.guard and space.guard.name not in outcome.figures:
            reason = (
                f"the guard needs the function to return a dict with {space.guard.name!r} "
                f"beside {space.metric!r}"
            )
            return Outcome(status=Status.FAILED, reason=reason)
        return replace(outcome, figures=figures | outcome.figures)


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def guarded(
    measure: Measure, guard: Guard, reference_for: Callable[[Settings], Settings]
) -> Measure:
    """`measure`, with a run that breaks the guard rejected.

    The reference's value is that of its first run. A race starts with that run; a resumed one, or
    one with another worker, makes it once more, uncounted.
    """
    references: dict[str, Outcome] = {}
    lock = threading.Lock()

    def measure_guarded(settings: Settings, context: TrialContext) -> Outcome:
        wanted = guard.expected
        if wanted is None:
            reference = reference_for(settings)
            key = settings_key(reference)
            with lock:
                if key not in references:
                    own = settings == reference
                    folder = context.folder if own else context.folder / "reference"
                    first = measure(reference, replace(context, folder=folder, cutoff=None))
                    if first.status is not Status.TRANSIENT:
                        references[key] = first
                    if own or key not in references:
                        return first
            first = references[key]
            if first.status is not Status.OK:
                reason = f"the guard's reference setting did not run: {first.reason}"
                return Outcome(status=Status.FAILED, reason=reason, log=first.log)
            wanted = first.figures[guard.name]
        outcome = measure(settings, context)
        if outcome.status is not Status.OK:
            return outcome
        if refusal := guard.refusal(outcome.figures[guard.name], wanted):
            if guard.expected is None and settings == reference_for(settings):
                refusal += ", between two runs of the reference setting itself"
            return replace(outcome, status=Status.REJECTED, value=None, reason=refusal)
        return outcome

    return measure_guarded
