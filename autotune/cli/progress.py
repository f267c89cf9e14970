"""Says on stderr what a slow command is doing, whether or not that is a terminal."""

import logging
import sys
import threading
import time

from autotune.specs.inputs.secrets import without_secrets

# Slow code logs what it is about to do here. An empty message asks for silence.
ACTIVITY = logging.getLogger("autotune.progress")
FIRST_SECONDS, LONGEST_SECONDS = 5.0, 30.0


class Heartbeat(logging.Handler):
    """Prints the latest activity after five seconds, and then at growing intervals."""

    def __init__(self) -> None:
        super().__init__()
        self._activity = "Working"
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        self._activity = record.getMessage()

    def __enter__(self) -> None:
        ACTIVITY.setLevel(logging.INFO)
        ACTIVITY.addHandler(self)
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._thread.join()
        ACTIVITY.removeHandler(self)
        ACTIVITY.setLevel(logging.NOTSET)

    def _beat(self) -> None:
        started, pause = time.monotonic(), FIRST_SECONDS
        while not self._ended.wait(pause):
            if activity := self._activity:
                line = f"  {activity} ... {time.monotonic() - started:.0f} s so far"
                print(without_secrets(line), file=sys.stderr, flush=True)
            pause = min(2 * pause, LONGEST_SECONDS)
