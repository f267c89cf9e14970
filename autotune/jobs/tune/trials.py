"""Measure a setting of `tune` by running the space's command."""

import re
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.timing.load import LoadWatch
from autotune.jobs.timing.runs import outcome_of, run_program, timed_resources
from autotune.jobs.tune.knobs import require_placeholder_names
from autotune.jobs.tune.space import Space
from autotune.trials import placeholders
from autotune.trials.classify import failure
from autotune.trials.command import Command
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Settings, settings_key

OWN_PLACEHOLDERS = ("python", "here", "folder", "trial")


@dataclass(frozen=True)
class Places:
    cwd: Path  # where commands run
    here: Path  # the space file's folder


class CommandTrials:
    """Set-up runs once for each of its variants if it writes to `{folder}`, which is that variant's
    own. Otherwise variants overwrite each other, as `make` targets do, so it runs at each change.
    """

    def __init__(self, space: Space, places: Places, launcher: Launcher, width: int) -> None:
        self.space, self.places, self._launcher = space, places, launcher
        self._resources = timed_resources(launcher, width)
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
        self._one_pipe = threading.Event()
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
        return Command(argv, env, self.places.cwd)

    def setup_to_repeat(self, settings: Settings, folder: Path) -> list[list[str]]:
        """The set-up of these settings, if a later variant's may have overwritten it."""
        values = self._values(settings, folder, Path())
        return [self._filled(words, values) for words in self.space.setup if self._overwrites]

    def _values(self, settings: Settings, folder: Path, trial: Path) -> dict[str, Any]:
        own = {"python": sys.executable, "here": self.places.here, "folder": folder, "trial": trial}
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
        cutoff = context.cutoff if space.reading is None and space.direction == "minimize" else None
        watch = None if self._launcher.remote else LoadWatch(context.slot.cpus)
        ran = run_program(
            self._launcher,
            self.command(settings, folder, trial),
            context,
            readings,
            resources=self._resources,
            one_pipe=self._one_pipe,
            cutoff_seconds=cutoff,
        )
        outcome = outcome_of([ran], watch, space.metric, space.reading, space.direction)
        if outcome.status is not Status.OK:
            return replace(outcome, value=cutoff if outcome.status is Status.SLOW else None)
        figures = dict(outcome.figures)
        if space.guard:
            found = ran.found[space.guard.name]
            number = None if space.guard.tolerance is None else space.guard.reading.number(found)
            figures[space.guard.name] = found if number is None else number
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
                self._filled(words, values), cwd=self.places.cwd, log_name=f"{step}-{index}.log"
            )
            if failed := failure(self._launcher.run_command(command, context, self._resources)):
                return replace(failed, reason=f"{step}: {failed.reason}")
        return None
