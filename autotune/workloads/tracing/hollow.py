"""Hollow tensors: ordinary CPU tensors whose pages are never touched, and so take no RAM.

Each result gets its shape from the operator's meta kernel. Unlike fake tensors, these can be
swapped into parameters, resized and read, which DeepSpeed and FSDP need. Indices, masks and tiny
tensors are computed for real, because libraries branch on them.
"""

import mmap
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from autotune.jobs.training.tracing.record import Work
from autotune.workloads import single_rank
from autotune.workloads.single_rank import tensors_in
from autotune.workloads.tracing import internals
from autotune.workloads.tracing.internals import aten
from autotune.workloads.tracing.recorder import Allocation, Recorder, allocation_of
from autotune.workloads.tracing.work import work_of, workspace_of

HOST_DEVICE = torch.device("cpu", 1)  # as the argument of an operator that makes a host tensor

_MOST_REAL_FLOATS = 1024
_MOST_REAL_INTEGERS = 2**21
_MOST_ZEROED_BYTES = 2**14
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's, which Python names from 3.13


class Untraceable(BaseException):
    """The code may be sound, but cannot run without values. No library's `except` catches it."""


class _New(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    shares: int | None  # the input whose storage it uses
    offset: int | None  # in that storage, or None if it is that input itself


class _Outcome(NamedTuple):
    """What an operator does to arguments of one shape."""

    results: Any  # with a `_New` for each tensor
    is_small: bool
    work: list[Work]
    workspace: list[int]


class Hollow(internals.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.on_unknown_value: Callable[[], None] = lambda: None  # the code reads one, and gets 0
        self._outcomes: dict[Any, _Outcome] = {}
        resize = torch.UntypedStorage.resize_

        def recorded_resize(storage: Any, size: int) -> Any:  # as FSDP frees its parameters
            if hasattr(storage, "allocation") and size != storage.nbytes():
                storage.allocation.resize(size)
            return resize(storage, size)

        torch.UntypedStorage.resize_ = recorded_resize

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if internals.is_inferring_shapes():
            return operator(*args, **kwargs)
        if types and not all(each is Tensor or issubclass(each, Parameter) for each in types):
            return NotImplemented  # a DTensor comes back here as its local shard
        if _only_views(operator):
            return operator(*args, **kwargs)
        self.recorder.before_operator()
        if operator is internals.WRAPS_A_LIST or torch.Tag.inplace_view in operator.tags:
            return self._adopt(operator(*args, **kwargs), on_host=False)
        inputs, device = tensors_in((*args, *kwargs.values())), kwargs.get("device")
        if device.type == "meta" if device else any(each.is_meta for each in inputs):
            return operator(*args, **kwargs)
        held = [allocation_of(each) for each in inputs]
        if operator.namespace == "c10d":
            return self._collective(operator, args, kwargs, held)
        known = all(each.known for each in held if each)
        if torch.Tag.data_dependent_output in operator.tags:
            return operator(*args, **kwargs) if known else self._unknown_value(operator, args[0])

        places = {each.on_host for each in held if each}
        on_host = device == HOST_DEVICE if device else places == {True}
        if device:
            kwargs = kwargs | {"device": torch.device("cpu")}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        outcome = self._outcome(operator, args, kwargs, inputs, known)
        if known and outcome.is_small and not any(each.is_meta for each in inputs):
            result = self._adopt(operator(*args, **kwargs), on_host)
            if operator.overloadpacket in (aten.empty, aten.empty_like, aten.new_empty):
                result.zero_()
        else:
            result = self._made(outcome.results, inputs, on_host)
            for each in _written(operator, args, kwargs):
                if allocation := allocation_of(each):
                    allocation.known = False
        self.recorder.workspace(*outcome.workspace)
        if operator in internals.COPIES and len(places | {on_host}) > 1:
            self.recorder.count([("transfer", min(inputs[-1].nbytes, result.nbytes))])
        elif not on_host:
            self.recorder.count(outcome.work)
        self._relate(operator, held, result)
        return result

    def _relate(self, operator: Any, held: Sequence[Allocation | None], result: Any) -> None:
        if operator is aten.add.Tensor and held[0] and (total := allocation_of(result)):
            self.recorder.may_be_in_place(total, held[0])
        is_weight = held and held[0] and held[0].block[2:3] == ["weights"]
        casts = is_weight and operator is internals.CAST and self.recorder.phase == "forward"
        if casts and (copy := allocation_of(result)):
            copy.label("buffers")

    def _outcome(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], known: bool
    ) -> _Outcome:
        key = (operator, _signature(args), _signature(kwargs.items()) if kwargs else ())
        if key in self._outcomes:
            return self._outcomes[key]
        twins = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in inputs
        ]
        each_twin = iter(twins)
        meta_args = _mapped(args, Tensor, lambda _: next(each_twin))
        meta_kwargs = {k: _mapped(v, Tensor, lambda _: next(each_twin)) for k, v in kwargs.items()}
        if any(each.name == "device" and each.kwarg_only for each in _arguments(operator)):
            meta_kwargs["device"] = torch.device("meta")
        if "generator" in meta_kwargs:
            meta_kwargs["generator"] = None
        try:
            has_results = internals.schema_of(operator).returns
            results = operator(*meta_args, **meta_kwargs) if has_results else None
        except Exception as error:
            by_values = torch.Tag.dynamic_output_shape in operator.tags
            if not (by_values or isinstance(error, NotImplementedError)):
                raise
            if known:
                return _Outcome(None, True, [], [])
            self.on_unknown_value()
            why = "the shape of its result depends on values" if by_values else "no meta kernel"
            raise Untraceable(f"{operator.name()} cannot be traced: {why}") from None
        written = tensors_in([results]) or _written(operator, meta_args, meta_kwargs)
        self._outcomes[key] = _Outcome(
            results=_mapped(results, Tensor, lambda each: _described(each, twins)),
            is_small=all(map(_is_small, written)) and operator not in internals.ATTENTION,
            work=work_of(operator, args, inputs, written),
            workspace=workspace_of(operator, args),
        )
        return self._outcomes[key]

    def _made(self, results: Any, inputs: list[Tensor], on_host: bool) -> Any:
        def make(new: _New) -> Tensor:
            if new.shares is None:
                return self._adopt(_empty(new), on_host, known=False)
            source = inputs[new.shares]
            if new.offset is not None:
                return source.as_strided(
                    new.shape, new.strides, source.storage_offset() + new.offset
                )
            return (
                source
                if source.shape == new.shape
                else self._adopt(source.resize_(new.shape), on_host)
            )

        return _mapped(results, _New, make)

    def _adopt(self, result: Any, on_host: bool, known: bool = True) -> Any:
        """Records the storages that are new, or have grown."""
        for tensor in tensors_in([result]):
            if tensor.is_meta:
                continue
            storage = tensor.untyped_storage()
            if not hasattr(storage, "allocation"):
                storage.allocation = Allocation(self.recorder, on_host, known)
            allocation = storage.allocation
            if storage.nbytes() != (allocation.block[0] if allocation.number else 0):
                allocation.resize(storage.nbytes())
        return result

    def _collective(self, operator: Any, args: Any, kwargs: Any, held: Any) -> Any:
        """The fake group copies its inputs to its outputs, so it is given none that is hollow."""
        self.recorder.count(single_rank.described(operator, args))
        if operator is internals.ALL_REDUCE:
            for tensor, allocation in zip(args[0], held, strict=False):
                if allocation and allocation.known and single_rank.is_sum(args[2]):
                    tensor.copy_(tensor * single_rank.group_in(args).size())  # all are alike
                elif allocation and allocation.block[2:] == ["activations", ""]:
                    allocation.label("buffers")  # DDP makes its buckets anew in a forward pass
            return args[0], single_rank.finished_work(args[0])
        if all(each.known for each in held if each):
            return operator(*args, **kwargs)
        for each in filter(None, held):
            each.known = False
        return operator(*_mapped(args, Tensor, lambda each: each.new_empty(0)), **kwargs)

    def _unknown_value(self, operator: Any, tensor: Tensor) -> Any:
        self.on_unknown_value()
        if operator is not internals.READS_A_VALUE:
            return True  # whether two tensors are equal, as those of two ranks are
        return torch.zeros((), dtype=tensor.dtype).item()


@cache
def _only_views(operator: Any) -> bool:
    is_view = operator.is_view and operator is not internals.WRAPS_A_LIST
    is_no_kernel = operator.namespace in ("profiler", "prim")
    return is_view or is_no_kernel or operator in internals.VIEWS_IN_DISGUISE


@cache
def _arguments(operator: Any) -> list[Any]:
    return internals.schema_of(operator).arguments


@cache
def _writes(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(_arguments(operator))
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    return tensors_in(args[i] if i < len(args) else kwargs.get(k) for i, k in _writes(operator))


def _signature(values: Any) -> tuple[Any, ...]:
    """With each number's type, since 1 and 1.0 are equal but promote a tensor differently."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            parts.append(_signature(value))
        elif not isinstance(value, torch.Generator):
            parts.append((type(value), value))
    return tuple(parts)


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_mapped(each, kind, function) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _described(result: Tensor, inputs: Sequence[Tensor]) -> _New:
    storage = result.untyped_storage()
    shares = next((i for i, each in enumerate(inputs) if each.untyped_storage() is storage), None)
    offset = None if shares is None or result is inputs[shares] else result.storage_offset()
    return _New(tuple(result.shape), result.stride(), result.dtype, shares, offset)


def _is_small(tensor: Tensor) -> bool:
    is_index = not (
        tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.uint8
    )
    return tensor.numel() <= (_MOST_REAL_INTEGERS if is_index else _MOST_REAL_FLOATS)


def _empty(new: _New) -> Tensor:
    try:
        tensor = torch.empty_strided(new.shape, new.strides, dtype=new.dtype)
    except RuntimeError:  # Linux refuses one allocation of more than its RAM, unless it is told so
        size = 1 + sum((n - 1) * stride for n, stride in zip(new.shape, new.strides, strict=True))
        try:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            pages = mmap.mmap(-1, size * new.dtype.itemsize, flags)
        except (OSError, AttributeError, OverflowError):
            raise Untraceable("this system has no address space for so large a tensor") from None
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=new.dtype).set_(storage, 0, new.shape, new.strides)
    return tensor.zero_() if tensor.nbytes <= _MOST_ZEROED_BYTES else tensor
