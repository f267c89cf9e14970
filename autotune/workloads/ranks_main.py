"""The life of one rank: threads, device, process group, memory limit, and then the workload."""

import ctypes
import json
import os
import resource
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from autotune.trials.events import emit
from autotune.trials.plan import RankPlan
from autotune.workloads import single_rank

_GIB = 2**30
_THREAD_STACK_BYTES = 512 << 10
# How a refused allocation shows where nobody checks for one.
_STARVED = ("can't start new thread", "failed to map segment", "Resource temporarily unavailable")


def main(plan: RankPlan) -> NoReturn:
    exit_code = 1
    try:
        workload = import_module(plan.module)
        _join(plan)
        with _memory_limit(plan):
            workload.run(plan.spec, emit)
        if dist.is_initialized():
            dist.barrier()  # a rank that leaves early breaks its peers' last collective
        exit_code = 0
    except BaseException:
        # In one write, so that the ranks' tracebacks do not mingle.
        prefix = f"[rank{os.environ['RANK']}]: "
        lines = traceback.format_exc().splitlines(keepends=True)
        sys.stderr.write("".join(prefix + line for line in lines))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)


def _join(plan: RankPlan) -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if world_size != plan.ranks:
        raise RuntimeError(f"{world_size} ranks were started, but {plan.ranks} were asked for")
    torch.set_num_threads(plan.threads)
    options: dict[str, Any] = {"backend": "gloo"}
    if plan.device == "cuda":
        local_rank = int(os.environ["LOCAL_RANK"])
        if local_rank >= torch.cuda.device_count():
            raise RuntimeError(
                f"{plan.ranks_per_node} GPUs are needed on this node, "
                f"but torch {torch.__version__} sees {torch.cuda.device_count()}"
            )
        torch.cuda.set_device(local_rank)
        # gloo serves the collectives on offloaded tensors.
        options = {"backend": "cpu:gloo,cuda:nccl"}
    if place := plan.spec.get("single_rank"):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # DeepSpeed wants them set
        single_rank.stand_in(**place)
        dist.init_process_group()
        return
    store = _loopback_store(plan, rank)
    if store is not None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(store=store, rank=rank, world_size=world_size, **options)


def _loopback_store(plan: RankPlan, rank: int) -> "dist.Store | None":
    """None where the ranks are on several machines, or torchrun keeps the store."""
    if plan.store is not None:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # DeepSpeed wants them set
        return dist.FileStore(plan.store, plan.ranks)
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if address != "127.0.0.1" or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    # Left to open its own socket, the store would listen on every interface.
    listener = socket.create_server((address, port)).detach() if rank == 0 else None
    return dist.TCPStore(address, port, plan.ranks, rank == 0, master_listen_fd=listener)


@contextmanager
def _memory_limit(plan: RankPlan) -> Iterator[None]:
    """On CPU the limit counts what the workload allocates, on top of the loaded libraries."""
    if plan.memory_limit_gib is None:
        yield
        return
    limit_bytes = int(plan.memory_limit_gib * _GIB)
    if plan.device == "cuda":
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total_bytes))
        yield
        return
    torch.ones(1 << 20).sum()  # starts the thread pool, whose stacks would count
    _shrink_thread_stacks()
    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    allowed = psutil.Process().memory_info().data + limit_bytes
    if soft != resource.RLIM_INFINITY:
        allowed = min(allowed, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, hard))
    try:
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)  # a traceback needs memory too
    except Exception as error:
        if any(sign in str(error) for sign in _STARVED):
            raise MemoryError(f"over the limit of {plan.memory_limit_gib:g} GiB") from error
        raise


def _shrink_thread_stacks() -> None:
    """Each gloo group starts threads, and at 8 MiB their untouched stacks would fill the limit."""
    libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()  # room for a pthread_attr_t
    if hasattr(libc, "pthread_setattr_default_np"):
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_THREAD_STACK_BYTES))
        libc.pthread_setattr_default_np(attributes)


if __name__ == "__main__":
    main(RankPlan(**json.loads(Path(sys.argv[1]).read_text())))
