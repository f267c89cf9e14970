"""Find and end everything that a command started.

Neither parentage nor the process group is enough: torchrun gives each rank a session of its own,
and an orphan is adopted by init. So a command is also given an environment variable, its marker,
which all its descendants inherit.
"""

import os
import sys
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

_GRACE_SECONDS = 2.0  # between SIGTERM and SIGKILL: torchrun and srun clean up in about one
_DYING_SECONDS = 30.0  # a killed rank holds its GPU memory until the driver has freed it


def end_tree(marker: str, leader: int | None, older: Collection[int] = ()) -> float:
    """Ends the tree, waits until it is gone, and returns the CPU seconds of those it ended.

    `older` are process ids from before the start, which need not be looked at.
    """
    members = _members(marker, leader, older)
    if not members:
        return 0.0
    cpu_seconds = 0.0
    for member in members:
        with suppress(psutil.Error):
            if member.pid != leader:
                cpu_seconds += sum(member.cpu_times()[:4])
            member.terminate()
    members = _survivors(members, _GRACE_SECONDS)
    deadline = time.monotonic() + _DYING_SECONDS
    while time.monotonic() < deadline:
        members = list({*members, *_members(marker, leader, older)})
        if not members:
            break
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        members = _survivors(members, 0.1)
    return cpu_seconds


def world_size(marker: str, leader: int, older: Collection[int]) -> int | None:
    """What a launcher in the tree (torchrun, deepspeed, accelerate, mpirun) has told its ranks."""
    for member in _members(marker, leader, older):
        with suppress(psutil.Error, OSError):
            env = member.environ()
            size = env.get("WORLD_SIZE") or env.get("OMPI_COMM_WORLD_SIZE") or ""
            if size.isdecimal():
                return int(size)
    return None


def _members(marker: str, leader: int | None, older: Collection[int]) -> list[psutil.Process]:
    members = []
    others = []
    user = _owner(psutil.Process())
    for pid in psutil.pids():
        if pid in older or pid == os.getpid():
            continue
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if _owner(process) == user and _is_alive(process):
                others.append((process, process.ppid()))
                if _in_session(pid, leader) or marker in process.environ():
                    members.append(process)
    for parent in members:  # grows as it is walked, down to descendants that shed the marker
        members += [child for child, ppid in others if ppid == parent.pid and child not in members]
    return members


def _owner(process: psutil.Process) -> object:
    if sys.platform == "win32":
        return process.username()
    return process.uids().real


def _in_session(pid: int, leader: int | None) -> bool:
    if sys.platform == "win32":
        return False
    return os.getsid(pid) == leader


def _is_alive(process: psutil.Process) -> bool:
    try:
        # The first thread of a process shows as a zombie while the others are still ending.
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not ended
    except psutil.Error:
        return False


def _survivors(processes: list[psutil.Process], seconds: float) -> list[psutil.Process]:
    # psutil.wait_procs would reap the leader, whose exit status belongs to its own waiter.
    deadline = time.monotonic() + seconds
    pause = 0.001
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return processes
