"""The seconds that one more micro-batch would add to a step, read from a short step."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


class Pace:
    """Notes when each micro-batch enters the first stage. On a GPU, that waits for nothing."""

    def __init__(self, device: torch.device, pp: int) -> None:
        self._on_gpu, self._pp = device.type == "cuda", pp
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def marking(self, batches: Iterable[_T]) -> Iterator[_T]:
        for batch in batches:
            self.mark()
            yield batch

    def take_seconds(self) -> float:
        """Call once the device has finished the step. It is 0 for a step with no steady state.

        What happens once a step lies outside the marks that are used: the first gather and the
        filling of a pipeline come before them, and its draining, the reduction of the gradients
        and the optimizer after them. A pipeline's pace repeats every `pp` micro-batches.
        """
        steady, self._marks = self._marks[2 * self._pp - 1 :], []
        count = (len(steady) - 1) // self._pp * self._pp
        if count < 1:
            return 0.0
        first, last = steady[-1 - count], steady[-1]
        return (first.elapsed_time(last) / 1000 if self._on_gpu else last - first) / count
