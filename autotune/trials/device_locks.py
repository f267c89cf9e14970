"""Keeps a study's trials off each other's GPUs and cores, even when several tuners run them."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from autotune.trials.command import Resources
from autotune.trials.context import TrialContext
from autotune.trials.process import POLL_SECONDS


@contextmanager
def lock_devices(context: TrialContext, resources: Resources) -> Iterator[None]:
    """Waits until no other trial holds the slot's hardware or, if exclusive, any of the machine."""
    if context.study_folder is None or sys.platform != "linux":
        yield
        return
    folder = context.study_folder / ".locks" / socket.gethostname()
    folder.mkdir(parents=True, exist_ok=True)
    if resources.device == "cuda":
        parts = [f"gpu-{gpu.replace('/', '-')}" for gpu in context.slot.gpus or ()]
    else:
        parts = [f"cpu-{cpu}" for cpu in context.slot.cpus or os.sched_getaffinity(0)]
    with ExitStack() as held:
        # One trial at a time gathers its locks, so none can deadlock or be passed over for ever.
        with _locked(folder / "queue", context):
            held.enter_context(_locked(folder / "all", context, shared=not resources.exclusive))
            for part in parts:
                held.enter_context(_locked(folder / part, context))
        yield


@contextmanager
def _locked(path: Path, context: TrialContext, *, shared: bool = False) -> Iterator[None]:
    import fcntl

    with path.open("a+") as file:
        while True:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if context.interrupted.wait(POLL_SECONDS):
                    raise KeyboardInterrupt from None
            except OSError:
                break  # a file system without locks, such as Lustre by default
        yield
