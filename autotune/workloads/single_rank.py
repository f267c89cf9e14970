"""Lets one process stand in for a rank of a cluster. Its collectives send nothing, and are logged.

The other ranks are taken to be like this one, so each collective leaves values of the usual size.
The observer loads this file in the user's own environment, so it needs Python 3.9 and torch alone.
"""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

# torch's operators, by how they are priced. A reduce-scatter costs what an all-gather does.
_OPERATORS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": (
        *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
        *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
        *("broadcast_", "reduce_", "gather_", "scatter_"),
    ),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "send": ("send", "recv_"),
}
_KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names}
_MOST_SUMMED_ELEMENTS = 8  # of a loss or a norm. Larger sums keep the size of one term
_RECEIVED_DEVIATION = 0.02
_MIXTURE = re.compile(r"Mo[Ee]|Experts$")  # in the name of a module's class
_MOST_EXPERTS = 2048  # a wider top-k samples from a vocabulary

# Each is (kind, bytes, ranks, stride, the pass that it may run beside or None).
log: list[tuple[Any, ...]] = []
_kernels: list[Any] = []  # which stay registered for as long as they are held
_routing = {"has_experts": False, "is_even": False}


def is_active() -> bool:
    return bool(_kernels)


def join(rank: int, ranks: int) -> None:
    """Makes this process one rank of a group whose collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)


def stand_in(rank: int, ranks: int, local_ranks: int, allowed_gib: float | None) -> None:
    """From here on, whatever group the job makes is one of stubs, in which it has this rank."""
    os.environ.update(
        RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(local_ranks)
    )
    library = torch.library.Library("c10d", "IMPL")
    _kernels.append(library)
    for name in _KINDS:
        # Every call passes this key just before it reaches a device's own kernel.
        operator = getattr(torch.ops.c10d, name).default
        library.impl(name, functools.partial(_collective, operator), "BackendSelect")
    real_init, real_new_group = dist.init_process_group, dist.new_group

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("rank", -1) not in (-1, 0, rank):  # the job has spawned its other ranks
            os._exit(0)
        real_init("fake", store=FakeStore(), rank=rank, world_size=ranks)
        if allowed_gib:  # so that the allocator frees its cache, or fails, where it really would
            total_gib = torch.cuda.get_device_properties(0).total_memory / 2**30
            torch.cuda.set_per_process_memory_fraction(min(1.0, allowed_gib / total_gib), 0)

    def new_group(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real_new_group(ranks)

    for module in (dist, dist.distributed_c10d, dist.device_mesh):
        vars(module).update(init_process_group=init_process_group, new_group=new_group)
    dist.monitored_barrier = lambda *args, **kwargs: None  # which only gloo has
    torch.nn.modules.module.register_module_module_registration_hook(_notice_experts)


def take(steady: Sequence[int] = (0, 0), micro_batches: int = 1) -> dict[str, Any]:
    """Returns what a step's event says of its collectives, and empties the log.

    Each comes with its count in the step, and in one of the `micro_batches` that made the entries
    from `steady[0]` to `steady[1]`.
    """
    if not is_active():
        return {}
    if _routing["has_experts"] and not _routing["is_even"]:
        raise RuntimeError(
            "One rank cannot stand in for this model: its router does not use torch.topk, so its "
            "experts cannot be given even shares of the tokens."
        )
    whole, repeated = Counter(log), Counter(log[steady[0] : steady[1]])
    log.clear()
    sent = [[*each, count, repeated[each] / micro_batches] for each, count in whole.items()]
    return {"collectives": sent}


def described(operator: Any, args: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Returns the kind, bytes, ranks and stride of a collective, unless its group is one rank.

    Its size is that of the whole tensor, gathered or not yet scattered.
    """
    ranks = dist.get_process_group_ranks(group_in(args))
    size = max(sum(each.nbytes for each in tensors_in([argument])) for argument in args)
    kind = _KINDS.get(operator.name().partition("::")[2], "all_gather")
    return [(kind, size, len(ranks), ranks[1] - ranks[0])] if len(ranks) > 1 else []


def group_in(args: Sequence[Any]) -> Any:
    """Returns the process group among the arguments of a collective's operator."""
    return dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))


def is_sum(reduction: Any) -> bool:
    return bool(reduction.op() == dist.ReduceOp.SUM.value)


def finished_work(tensors: list[Tensor]) -> Any:
    """Returns what a collective does. The fake group's own has no result, which DDP needs."""
    # Given its devices, it makes a stream that waits for it wait for the present one.
    future: Any = torch.futures.Future(devices=[*{each.device for each in tensors if each.is_cuda}])
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def _collective(operator: Any, *args: Any) -> Any:
    schema = operator._schema
    named = dict(zip((each.name for each in schema.arguments), args))  # noqa: B905
    outputs, inputs = tensors_in(args[:1]), tensors_in(args[1:2])
    beside = _pass_beside(named.get("async_op", True), tensors_in(args)[0])
    log.extend((*each, beside) for each in described(operator, args))
    with torch.no_grad():
        _fill(schema.name, [each.detach() for each in outputs], inputs, group_in(args), named)
    work = finished_work(outputs)
    return (args[0], work) if len(schema.returns) == 2 else work


def _pass_beside(is_async: bool, tensor: Tensor) -> str | None:
    """FSDP and DeepSpeed wait for their collectives, but on streams of their own."""
    on_side_stream = tensor.is_cuda and torch.cuda.current_stream() != torch.cuda.default_stream()
    if not (is_async or on_side_stream):
        return None
    return "forward" if torch._C._current_graph_task_id() == -1 else "backward"


def _fill(name: str, outputs: list[Tensor], inputs: list[Tensor], group: Any, named: Any) -> None:
    rank, ranks = group.rank(), group.size()
    if "allreduce" in name and is_sum(named["reduce_op"]):
        for each in outputs:
            is_count = each.dtype in (torch.int32, torch.int64)
            if is_count or (each.is_floating_point() and each.numel() <= _MOST_SUMMED_ELEMENTS):
                each.mul_(ranks)
    elif "recv" in name:
        for each in outputs:
            each.normal_(0, _RECEIVED_DEVIATION) if each.is_floating_point() else each.fill_(1)
    elif "scatter" in name and len(inputs) > len(outputs):  # a list, with a tensor for each rank
        _repeat(inputs[rank], outputs[0])
    elif inputs:
        for number, output in enumerate(outputs):
            source = inputs[number % len(inputs)]
            _repeat(source.flatten().chunk(ranks)[rank] if "scatter" in name else source, output)


def _repeat(source: Tensor, output: Tensor) -> None:
    """Fills `output` with copies of `source`, which may be a part of it."""
    if source.data_ptr() == output.data_ptr() and source.numel() == output.numel():
        return
    if source.numel() == output.numel():
        output.copy_(source.reshape_as(output))
    elif not source.numel() or output.numel() % source.numel():
        output.copy_(source.flatten()[:1] if source.numel() else output.new_zeros(()))
    else:
        rows = output.view(-1, source.numel())
        own, into = divmod(source.data_ptr() - output.data_ptr(), source.nbytes)
        is_inside = not into and 0 <= own < len(rows)
        for others in (rows[:own], rows[own + 1 :]) if is_inside else (rows,):
            others.copy_(source.flatten())


def _notice_experts(parent: Any, name: str, module: Any) -> None:
    if _MIXTURE.search(type(module).__name__) and not _routing["has_experts"]:
        _routing["has_experts"] = True
        torch.topk = torch.Tensor.topk = _with_even_shares(torch.topk)


def _with_even_shares(topk: Any) -> Any:
    """A gather repeats one shard of a router, after which every token picks the same experts."""

    def dealing(input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        best, experts = topk(input, k, dim, *args, **kwargs), input.shape[dim]
        if input.dim() < 2 or dim not in (-1, input.dim() - 1) or experts > _MOST_EXPERTS:
            return best
        _routing["is_even"] = True
        in_turn = torch.arange(best.indices.numel(), device=input.device) % experts
        return type(best)((best.values, in_turn.view_as(best.indices)))

    return dealing
