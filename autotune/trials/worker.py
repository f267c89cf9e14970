"""A process that stays alive between trials, so that they do not each pay for its imports."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import replace

from autotune.trials import events
from autotune.trials.command import Command, Ending, Finished, OnEvent
from autotune.trials.context import Slot, TrialContext
from autotune.trials.output import Log
from autotune.trials.process import CannotStart, Overdue, Process

_CANCEL_SECONDS = 5.0


class Worker:
    """The tuner's side of `events.serve`. One request at a time.

    The process starts with the first request, and again after one that it did not survive. Stopping
    a request early ends it, unless it is `cancellable`: it watches its input for `events.CANCEL`.
    """

    def __init__(self, command: Command, *, cancellable: bool = False) -> None:
        self._command = command
        self._cancellable = cancellable
        self._process: Process | None = None
        self._slot = Slot()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    def request(
        self, message: events.Event, context: TrialContext, on_event: OnEvent | None = None
    ) -> Finished:
        """As `run_command`, with the output, times and exit code of this request alone."""
        started_at = time.perf_counter()
        with Log(context.folder / self._command.log_name) as log:
            try:
                process = self._started(context.slot)
            except CannotStart as error:
                return Finished(ending=Ending.NOT_STARTED, detail=str(error))
            done = None
            try:
                process.send(json.dumps(message))
                ending, done = _answer(process, log, context, on_event)
                if ending is not Ending.EXITED and self._cancellable:
                    process.send(events.CANCEL)
                    patience = replace(
                        context, timeout_seconds=_CANCEL_SECONDS, interrupted=threading.Event()
                    )
                    _, done = _answer(process, log, patience, None)
            finally:
                if done is None:
                    self.close()
            answered = done or {}
            finished = process.finished(ending, log, context, answered.get(events.DONE))
        return replace(
            finished,
            wall_seconds=time.perf_counter() - started_at,
            cpu_seconds=answered.get("cpu_seconds"),
            output=events.without_events(finished.output),
        )

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.end()

    def _started(self, slot: Slot) -> Process:
        if self._process is None or not self._process.running or slot != self._slot:
            self.close()
            self._process, self._slot = Process(self._command, slot, interactive=True), slot
        return self._process


def _answer(
    process: Process, log: Log, context: TrialContext, on_event: OnEvent | None
) -> tuple[Ending, events.Event | None]:
    reader = events.EventReader()
    with suppress(Overdue):
        for line, _ in process.lines(log, context, [events.PREFIX]):
            event = reader.read(line)
            if event is None:
                continue
            if events.DONE in event:
                return Ending.EXITED, event
            if on_event and on_event(event):
                return Ending.STOPPED, None
        return Ending.EXITED, None
    return Ending.TIMED_OUT, None
