"""Ranks that behave, and misbehave, on request."""

import os
import signal
import time

import psutil
import torch
import torch.distributed as dist

from tests.trials.support import listening_addresses


def run(spec, emit):
    globals()[spec["act"]](spec, emit)


def introduce(spec, emit):
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    emit(
        {
            "rank": dist.get_rank(),
            "total": total.item(),
            "threads": torch.get_num_threads(),
            "parent": os.getppid(),
            "node": os.environ.get("SLURMD_NODENAME"),
            "listening": sorted(listening_addresses([psutil.Process()])),
            "padding": "x" * spec.get("padding", 0),
        }
    )


def allocate(spec, emit):
    if dist.get_rank() == 1:
        torch.ones(spec["mib"] << 20, dtype=torch.uint8)
    dist.barrier()


def make_groups(spec, emit):
    groups = [dist.new_group() for _ in range(spec["groups"])]
    dist.barrier(groups[-1])


def fail(spec, emit):
    if dist.get_rank() == 1:
        raise ValueError("heads do not divide")
    dist.barrier()


def die(spec, emit):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def hang(spec, emit):
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank() == 0:
        emit({"pids": pids})
    time.sleep(600)
