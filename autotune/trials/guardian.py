"""Cleans up after a tuner that dies without a chance to do so itself.

The guardian is a small process in a session of its own. The tuner tells it over a pipe what is
running. The pipe closes however the tuner ends, `kill -9` included, and the guardian then ends
whatever is still listed.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from autotune.trials.command import python_module

MARKER_PREFIX = "AUTOTUNE_TRIAL_"
# Keeps a child out of reach of the terminal's Ctrl-C, which is the tuner's to handle.
DETACHED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


class _Link:
    """The tuner's end of the pipe. The guardian starts with the first message."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._duties: dict[str, dict[str, Any]] = {}

    def update(self, name: str, duty: dict[str, Any] | None) -> None:
        with self._lock:
            if duty is None:
                self._duties.pop(name, None)
            else:
                self._duties[name] = duty
            if self._process is None or self._process.poll() is not None:
                self._process = _start()
            assert self._process.stdin is not None
            with suppress(OSError):  # it has just died: the next message starts another
                self._process.stdin.write(json.dumps(self._duties).encode() + b"\n")

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()

    def disown(self) -> None:
        """In a forked child, whose copy of the pipe would hide the tuner's death."""
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
        self._lock, self._process, self._duties = threading.Lock(), None, {}


def _start() -> subprocess.Popen[bytes]:
    # Under another tuner's marker, it would be ended before it could do its work.
    env = {name: value for name, value in os.environ.items() if not name.startswith(MARKER_PREFIX)}
    process = subprocess.Popen(
        python_module("autotune.trials.guardian"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env=env,
        **DETACHED,
    )
    assert process.stdout is not None
    process.stdout.readline()  # so that its start-up does not compete with the first timing
    return process


_link = _Link()
atexit.register(_link.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_link.disown)


def watch_tree(marker: str, leader: int | None = None) -> None:
    _link.update(marker, {"leader": leader})


def run_on_death(name: str, argv: Sequence[str]) -> None:
    _link.update(name, {"argv": list(argv)})


def release(name: str) -> None:
    _link.update(name, None)


def _guard() -> None:
    from autotune.trials.tree import end_tree

    print("ready", flush=True)
    duties = {}
    for line in sys.stdin:
        if line.endswith("\n"):
            duties = json.loads(line)
    for marker, duty in duties.items():
        if "leader" in duty:
            threading.Thread(target=end_tree, args=(marker, duty["leader"])).start()
        else:
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(duty["argv"], stdout=subprocess.DEVNULL, timeout=60, check=False)


if __name__ == "__main__":
    _guard()
