"""JSON events from a trial's processes to the tuner, carried in their standard output.

Standard output is the one channel that survives torchrun and srun. Ranks share it, and srun breaks
lines at 1,024 bytes, so an event travels as short pieces that name their sender.
"""

import json
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

PREFIX = "@autotune "
DONE = "request done"  # the key of the event that ends a worker's answer
CANCEL = "cancel"  # the line that asks a worker to give up its request
_PIECE_CHARACTERS = 400  # a whole piece stays below 512 bytes, which any pipe writes atomically
_PIECE = re.compile(re.escape(PREFIX) + r"(\S+) ([+.])(.*)\n?")

Event = dict[str, Any]
Emit = Callable[[Event], None]


def emit(event: Event) -> None:
    text = json.dumps(event)
    sender = f"{os.environ.get('SLURM_NODEID', 0)}.{os.getpid()}"
    sys.stdout.flush()
    for start in range(0, len(text), _PIECE_CHARACTERS):
        end = start + _PIECE_CHARACTERS
        mark = "+" if end < len(text) else "."
        os.write(1, f"{PREFIX}{sender} {mark}{text[start:end]}\n".encode())


def without_events(output: str) -> str:
    return _PIECE.sub("", output)


class EventReader:
    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {}

    def read(self, line: str) -> Event | None:
        """The event that this line of output completes, if any."""
        piece = _PIECE.search(line)
        if piece is None:
            return None
        sender, mark, text = piece.groups()
        self._pieces.setdefault(sender, []).append(text)
        if mark == "+":
            return None
        try:
            event = json.loads("".join(self._pieces.pop(sender)))
        except ValueError:
            return None  # its sender was killed halfway through
        return event if isinstance(event, dict) else None


def serve(handle: Callable[[Event, Emit], int | None]) -> None:
    """A worker's main loop: answers requests until the tuner closes its input.

    A request fails if `handle` raises, or returns an exit code other than 0.
    """
    for line in sys.stdin:
        if line.strip() == CANCEL:
            continue  # for a request that ended by itself meanwhile
        cpu_before = _cpu_seconds()
        try:
            exit_code = handle(json.loads(line), emit) or 0
        except Exception:
            traceback.print_exc()
            exit_code = 1
        sys.stderr.flush()
        emit({DONE: exit_code, "cpu_seconds": _cpu_seconds() - cpu_before})


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
