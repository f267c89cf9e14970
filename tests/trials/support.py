"""Helpers for tests that start real processes."""

import sys
import time
from pathlib import Path

import psutil

from autotune.trials.command import Command, Workload

REPO = Path(__file__).resolve().parents[2]


def python(code, *arguments, **options):
    return Command([sys.executable, "-u", "-c", code, *map(str, arguments)], **options)


def toy(act, memory_limit_gib=None, **spec):
    """A workload in which the ranks do `act`, one of the functions in toy_workload.py."""
    return Workload(
        module="tests.trials.toy_workload",
        spec={"act": act, **spec},
        memory_limit_gib=memory_limit_gib,
        env={"PYTHONPATH": str(REPO)},
    )


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def listening_addresses(processes):
    return {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
