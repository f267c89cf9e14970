"""Run one of the four jobs from the command line: live progress, the answer, and Ctrl-C."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.text import Text

from autotune.api.jobs import describe
from autotune.cli.progress import ACTIVITY
from autotune.cli.terminal import draw, open_console, print_json, print_to_paste
from autotune.reports.words import with_unit
from autotune.specs.inputs.shell import shell_line
from autotune.trials.outcome import Status
from autotune.tuning import running
from autotune.tuning.loop import Budget, Progress
from autotune.tuning.problem import Run
from autotune.tuning.storage.address import without_password

Namer = Callable[[Mapping[str, Any]], str]
_SECONDS_BETWEEN_PIPED_LINES = 10.0


def answer(
    job: Callable[[], Mapping[str, Any]],
    name_settings: Namer,
    *,
    as_json: bool,
    list_trials: bool = True,
) -> None:
    """Prints the config that `job` returns. Without `list_trials`, only failures get a line."""
    live = _LiveProgress(name_settings, list_trials)
    token = running.progress.set(live)
    ACTIVITY.info("Planning")
    try:
        with live:
            config = job()
    except running.Interrupted as interrupted:
        errors = open_console(stderr=True)
        best = interrupted.config
        errors.print("\nInterrupted. " + ("The best so far:" if best else "No trial has run yet."))
        if best:
            print_config(best, as_json=as_json)
        print_to_paste(errors, shell_line(_resuming(sys.argv[1:], interrupted.study)), "Resume")
        if any(without_password(argument) != argument for argument in sys.argv[1:]):
            errors.print("The database's password is left out: add it, or set PGPASSWORD.")
        raise
    finally:
        running.progress.reset(token)
    print_config(config, as_json=as_json)


def print_config(config: Mapping[str, Any], *, as_json: bool) -> None:
    ACTIVITY.info("")
    if as_json:
        print_json(config)
    else:
        draw(describe(config), open_console())


def _resuming(arguments: Sequence[str], study: str) -> list[str]:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    ours = [without_password(argument) for argument in arguments[:end]]
    if not any(argument.partition("=")[0] == "--study" for argument in ours):
        ours += ["--study", study]
    return ["autotune", *ours, *arguments[end:]]


class _LiveProgress(Progress):
    """On stderr, so that stdout holds the answer alone."""

    def __init__(self, name_settings: Namer, list_trials: bool) -> None:
        self._name = name_settings
        self._list_trials = list_trials
        self._console = open_console(stderr=True)
        # Redrawn only between trials where they are short, since redrawing would disturb them.
        self._status = self._console.status("", refresh_per_second=4 if list_trials else 0.5)
        self._last_line = time.monotonic()
        self._metric = self._of = ""
        self._done = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._status.stop()

    def began(self, study: str, metric: str, budget: Budget, runs: Sequence[Run]) -> None:
        if self._metric:  # a search that observes its job begins again once it knows the job
            return
        self._metric = metric
        self._done = sum(run.outcome is not None for run in runs)
        self._of = f"/{budget.trials}" if budget.trials else ""
        limits = [f"{budget.trials} trials"] if budget.trials else []
        limits += [f"{budget.seconds:g} s"] if budget.seconds else []
        line = f"Resuming {study} after {self._done} trials" if runs else f"Measuring {study}"
        self._console.print(line + (f", within {' and '.join(limits)}" if limits else ""))
        if self._console.is_terminal:
            self._status.start()

    def trial_started(self, run: Run) -> None:
        text = f"{self._done + 1}{self._of}  {self._name(run.settings)}"
        ACTIVITY.info("" if self._console.is_terminal else text)
        if self._console.is_terminal:
            self._status.update(Text(text, no_wrap=True, overflow="ellipsis"))

    def trial_finished(self, run: Run) -> None:
        assert run.outcome is not None
        self._done += 1
        outcome = run.outcome
        failed = outcome.status not in (Status.OK, Status.SLOW)
        silent_for = time.monotonic() - self._last_line
        overdue = not self._console.is_terminal and silent_for > _SECONDS_BETWEEN_PIPED_LINES
        if not (self._list_trials or failed or overdue):
            return
        self._last_line = time.monotonic()
        if outcome.status is Status.OK:
            digits = ",.0f" if abs(outcome.value or 0) >= 1000 else ",.4g"
            result = with_unit(f"{outcome.value:{digits}}", self._metric)
        else:
            first_line = outcome.reason.partition("\n")[0]
            result = f"{outcome.status}, {first_line:.160}"
        purpose = f" ({run.purpose})" if run.purpose else ""
        line = f"  {self._done}{self._of}  {self._name(run.settings)}{purpose}: {result}"
        self._console.print(line, style="yellow" if failed else "dim", soft_wrap=True)
