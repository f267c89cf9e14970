"""Writes down each allocation and operation, with the phase and the module that it belongs to."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from autotune.jobs.training.tracing.record import EMPTY_CACHE, HOST, Block, Span, Trace, Work
from autotune.workloads.tracing import internals

_FIRST_KIND = {"start-up": "buffers", "forward": "activations"}
# What DDP, DeepSpeed, peft and checkpointing add to a module's name.
_WRAPPERS = re.compile(r"^(module\.)*(base_model\.model\.)?|_checkpoint_wrapped_module\.?")


class Allocation:
    """It hangs on a tensor's storage, and so dies with it."""

    __slots__ = ("block", "known", "number", "on_host", "recorder")

    def __init__(self, recorder: "Recorder", on_host: bool, known: bool) -> None:
        self.recorder, self.on_host = recorder, on_host
        self.known = known  # whether it holds the values that a real run would
        self.number = 0  # of its block, while it has any bytes
        self.block: list[Any] = []

    def resize(self, size: int) -> None:
        old, self.number = self.number, 0
        if size:
            labels = self.block[2:]
            self.number, self.block = self.recorder.allocate(size, self.on_host)
            self.block[2:] = labels or self.block[2:]
        if old:
            self.recorder.free(old)

    def label(self, kind: str, module: str | None = None) -> None:
        if self.block:
            self.block[2:] = kind, self.block[3] if module is None else module

    def __del__(self) -> None:
        if self.number:
            self.recorder.free(self.number)


def allocation_of(tensor: Tensor) -> Allocation | None:
    return getattr(internals.local_tensor(tensor).untyped_storage(), "allocation", None)


class Recorder:
    def __init__(self) -> None:
        self.stand_ins: set[str] = set()
        self._blocks: list[list[Any]] = []
        self._events: list[int] = []
        self._live: set[int] = set()
        self._streams = {id(torch.cpu.current_stream()): 0}
        self._spans: list[tuple[str, int, int, int, Counter[Work]]] = []
        self._step = self._micro_batch = self._backward_from = self._built = 0
        self._open("start-up")
        self._roots: list[nn.Module] = []
        self._names: dict[int, str] = {}
        self._running: list[str] = []
        self._node_numbers, self._node_modules = [0], [""]
        self._sum: tuple[Allocation, int] | None = None
        register_module_forward_pre_hook(self._enter)
        register_module_forward_hook(self._leave, always_call=True)
        register_optimizer_step_post_hook(self._label_optimizer)

    def start_step(self) -> None:
        self._built = self._built or len(self._blocks)
        self._step, self._micro_batch = self._step + 1, 0

    def start_micro_batch(self) -> None:
        self._micro_batch += 1
        self._label_gradients()
        self._open("forward")

    def before_operator(self) -> None:
        self._sum = None
        if self.phase != "start-up" and internals.in_backward() != (self.phase == "backward"):
            self._open("update" if self.phase == "backward" else "backward")

    def count(self, work: Iterable[Work]) -> None:
        for each in work:
            self._operations[each] += 1

    def allocate(self, size: int, on_host: bool = False) -> tuple[int, list[Any]]:
        stream = self._streams.setdefault(id(torch.cpu.current_stream()), len(self._streams))
        kind = "activations" if self._running else _FIRST_KIND.get(self.phase, "temporaries")
        kind = "buffers" if stream else kind  # FSDP communicates on streams of its own
        block = [size, HOST if on_host else stream, kind, self._module()]
        self._blocks.append(block)
        self._events.append(number := len(self._blocks))
        self._live.add(number)
        return number, block

    def free(self, number: int) -> None:
        if self._sum and self._sum[1] == number and self._events[-1] == self._sum[0].number:
            total, self._sum = self._sum[0], None
            self._live.remove(self._events.pop())
            total.number, total.block = number, self._blocks[number - 1]
        else:
            self._events.append(-number)
            self._live.remove(number)

    def may_be_in_place(self, total: Allocation, term: Allocation) -> None:
        """Autograd adds a gradient to another in place, except while a dispatch mode watches.

        It would have done so here if the first term is freed before the next operator.
        """
        if self.phase == "backward" and total.block[:1] == term.block[:1]:
            self._sum = total, term.number

    def workspace(self, *sizes: int) -> None:
        """Records memory that a kernel holds only while it runs."""
        for number, block in [self.allocate(size) for size in sizes if size]:
            block[2] = "temporaries"
            self.free(number)

    def device_bytes(self) -> int:
        blocks = (self._blocks[number - 1] for number in self._live)
        return sum(size for size, stream, *_ in blocks if stream != HOST)

    def empty_cache(self) -> None:
        self._events.append(EMPTY_CACHE)

    def finish(self) -> Trace:
        for root in self._roots:
            zero_3 = getattr(root, "optimizer", None)  # which sums into a buffer from its start-up
            _label(getattr(zero_3, "grad_partitions_flat_buffer", None), "gradients", "")
            for name, tensor in (*root.named_parameters(), *root.named_buffers()):
                # ZeRO-3 keeps a parameter's shard beside it.
                _label(getattr(tensor, "ds_tensor", tensor), "weights", name.rpartition(".")[0])
        return Trace(
            blocks=[Block(*block) for block in self._blocks],
            events=list(self._events),
            spans=[Span(*span[:4], list(span[4].items())) for span in self._spans],
            stand_ins=sorted(self.stand_ins),
        )

    def _open(self, phase: str) -> None:
        if phase == "backward":
            self._backward_from = len(self._blocks)
        self.phase, self._operations = phase, Counter[Work]()
        self._spans.append(
            (phase, self._step, self._micro_batch, len(self._events), self._operations)
        )

    def _module(self) -> str:
        if self._running:
            return self._running[-1]
        node = internals.running_node_number()
        return (
            "" if node is None else self._node_modules[bisect_right(self._node_numbers, node) - 1]
        )

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if id(module) not in self._names and not self._running:
            self._roots.append(module)
            self._names |= {id(each): _plain(name) for name, each in module.named_modules()}
        self._running.append(self._names.get(id(module), self._module()))
        self._note_nodes()
        for parameter in internals.own_parameters(module):
            if allocation := allocation_of(parameter):  # one made since start-up is gathered
                allocation.label("weights" if allocation.number <= self._built else "buffers")

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        del self._running[-1:]
        self._note_nodes()

    def _note_nodes(self) -> None:
        self._node_numbers.append(internals.next_node_number())
        self._node_modules.append(self._running[-1] if self._running else "")

    def _label_gradients(self) -> None:
        """They are what a backward pass leaves to the next pass or to the optimizer."""
        for number in self._live:
            if number > self._backward_from and self._blocks[number - 1][2] == "temporaries":
                self._blocks[number - 1][2] = "gradients"

    def _label_optimizer(self, optimizer: Any, *arguments: Any) -> None:
        """Its parameters are master copies, unless `finish` finds them in the model."""
        self._label_gradients()
        owners = {
            id(allocation_of(parameter)): name.rpartition(".")[0]
            for root in self._roots
            for name, parameter in root.named_parameters()
        }
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            owner = owners.get(id(allocation_of(parameter)), "")
            _label(parameter.grad, "gradients", owner)
            for state in (parameter, *optimizer.state.get(parameter, {}).values()):
                _label(state, "optimizer", owner)


def _label(tensor: Any, kind: str, module: str) -> None:
    if isinstance(tensor, Tensor) and (allocation := allocation_of(tensor)):
        # A flat buffer holds the tensors of many modules.
        is_whole = (
            allocation.block and 2 * internals.local_tensor(tensor).nbytes > allocation.block[0]
        )
        allocation.label(kind, _plain(module) if is_whole else "")


def _plain(name: str) -> str:
    plain = re.sub(r"\b\d+\b", "*", _WRAPPERS.sub("", name + ".")).strip(".")
    return "layers." * plain.startswith("*") + plain  # where the model itself is a Sequential
