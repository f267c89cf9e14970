"""The kept-alive processes of a torch engine: one for each environment that a setting needs."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from autotune.specs.hardware.host import this_host
from autotune.trials.classify import failure
from autotune.trials.command import Command
from autotune.trials.context import TrialContext
from autotune.trials.events import Event
from autotune.trials.outcome import Outcome
from autotune.trials.worker import Worker

_MEMORY_SHARE = 0.6  # of the machine's, for all of them together


@dataclass(eq=False)
class WarmWorker:
    """Suspended between runs: under an active wait policy its idle threads would spin on."""

    key: object
    worker: Worker
    process: psutil.Process | None = None
    memory_bytes: int = 0

    def load(self, request: Event, context: TrialContext) -> Outcome | None:
        if self.worker.running:
            return None
        events: list[Event] = []
        if failed := failure(self.worker.request(request, context, events.append)):
            return failed
        self.process = psutil.Process(events[0]["pid"])
        return None

    def suspend(self) -> None:
        with suppress(psutil.Error):
            if self.process is not None:
                self.memory_bytes = self.process.memory_info().rss
                self.process.suspend()

    def resume(self) -> None:
        with suppress(psutil.Error):
            if self.process is not None:
                self.process.resume()

    def close(self) -> None:
        self.resume()
        self.worker.close()


class WarmWorkers:
    def __init__(self) -> None:
        self._idle: list[WarmWorker] = []  # the one that ran longest ago first
        self._lock = threading.Lock()

    @contextmanager
    def taken(self, commands: Sequence[Command], *, untouched: bool) -> Iterator[list[WarmWorker]]:
        """One for each command. An `untouched` one has never had its thread count set."""
        keys = [(untouched, c.env, c.cpus, c.log_name) for c in commands]
        with self._lock:
            workers = [self._take(key, c) for key, c in zip(keys, commands, strict=True)]
            each = max((r.memory_bytes for r in (*workers, *self._idle)), default=0)
            room = _MEMORY_SHARE * this_host().memory_gib * 2**30
            while self._idle and (len(self._idle) + len(workers)) * each > room:
                self._idle.pop(0).close()
        try:
            for warm in workers:
                warm.resume()
            yield workers
        finally:
            for warm in workers:
                warm.suspend()
            with self._lock:
                self._idle += workers

    def _take(self, key: object, command: Command) -> WarmWorker:
        for warm in self._idle:
            if warm.key == key:
                self._idle.remove(warm)
                return warm
        return WarmWorker(key, Worker(command))

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()
