"""Starts the ranks of a workload on one node, and ends them all when one fails.

This process takes its requests on stdin. Ranks that torchrun starts need no such parent:
`torchrun ... -m autotune.workloads.ranks_main PLAN.json`.

Imports cost each rank seconds, so CPU ranks are forked from a parent that has made them and has
done no tensor work. A process that has touched CUDA cannot fork, and importing DeepSpeed may touch
it, so CUDA ranks start afresh.
"""

import ctypes
import gc
import json
import os
import select
import signal
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module

from autotune.trials import events
from autotune.trials.classify import signal_name
from autotune.trials.command import python_module
from autotune.trials.plan import RankPlan

_RANK_MAIN = "autotune.workloads.ranks_main"
_PR_SET_PDEATHSIG = 1  # linux/prctl.h
_POLL_SECONDS = 0.01
_LAST_WORDS_SECONDS = 0.3  # for the other ranks, one of which may hold the real error


def preload(plan: RankPlan) -> None:
    if plan.device != "cpu":
        return
    import_module(_RANK_MAIN)
    workload = import_module(plan.module)
    if hasattr(workload, "preload"):
        workload.preload(plan.spec)
    gc.freeze()  # or each rank's first collection copies every page that it shares


def run_node(plan: RankPlan) -> int:
    """Returns 0 if all of this node's ranks did."""
    first = 0 if plan.store else int(os.environ["NODE_RANK"]) * plan.ranks_per_node
    ranks = range(first, min(first + plan.ranks_per_node, plan.ranks))
    running: dict[int, int] = {}
    exit_code = 0
    deadline = float("inf")
    try:
        for rank in ranks:
            running[_start(plan, rank, ranks)] = rank
        while running and time.monotonic() < deadline:
            if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                return 1  # the tuner has cancelled the request, or is gone
            for pid, rank in list(running.items()):
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                    continue
                del running[pid]
                code = _end(pid)
                if code < 0:
                    print(f"rank {rank} was killed by {signal_name(-code)}", flush=True)
                if code and not exit_code:
                    exit_code = max(code, 1)
                    deadline = time.monotonic() + _LAST_WORDS_SECONDS
        return exit_code
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
        for pid in running:
            _end(pid)


def _start(plan: RankPlan, rank: int, neighbours: range) -> int:
    parent = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which are all idle
        pid = os.fork()
    if pid:
        return pid
    try:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:  # it did not die before the signal was armed
            _become_rank(plan, rank, neighbours)
    finally:
        os._exit(1)


def _become_rank(plan: RankPlan, rank: int, neighbours: range) -> None:
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(plan.ranks),
        LOCAL_RANK=str(rank - neighbours.start),
        LOCAL_WORLD_SIZE=str(len(neighbours)),
        OMP_NUM_THREADS=str(plan.threads),
    )
    if plan.device == "cpu":
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        import_module(_RANK_MAIN).main(plan)
    else:
        plan_file = _unnamed_file()
        os.write(plan_file, json.dumps(asdict(plan)).encode())
        os.dup2(plan_file, 0)
        argv = python_module(_RANK_MAIN, "/proc/self/fd/0")
        os.execv(argv[0], argv)


def _end(pid: int) -> int:
    """Kills whatever the rank started, reaps it and returns its exit code."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _unnamed_file() -> int:
    """Returns its descriptor. conda's Python has no os.memfd_create."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _handle(request: events.Event, emit: events.Emit) -> int:
    if "preload" in request:
        preload(RankPlan(**request["preload"]))
        return 0
    plan = RankPlan(**request["run"])
    if plan.ranks > plan.ranks_per_node:
        return run_node(plan)
    with tempfile.TemporaryFile() as store:  # it has no name, so a crash leaves nothing behind
        return run_node(replace(plan, store=f"/proc/{os.getpid()}/fd/{store.fileno()}"))


def main() -> None:
    # These would override each rank's thread count, or bind all ranks to the parent's one CPU.
    for name in ("MKL_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES"):
        os.environ.pop(name, None)
    events.serve(_handle)


if __name__ == "__main__":
    main()
