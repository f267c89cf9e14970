"""The most memory that this rank has held since it finished building its model."""

import ctypes
import gc
import resource
from contextlib import suppress
from pathlib import Path

import torch

GIB = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h
_FILLING_STEPS = 2  # the second has the optimizer's state at its peak


class PeakMemory:
    """Make it before the model, so that on CPU the loaded libraries do not count."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.before_bytes = _status()["RssAnon"]

    def reset(self) -> None:
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        else:
            with suppress(OSError):  # some sandboxes have no such file
                Path("/proc/self/clear_refs").write_text("5")  # proc(5): resets VmHWM

    def gib(self) -> tuple[float, float | None]:
        """(All that it held, and what of that was in tensors, where torch counts them.)"""
        if not self.on_gpu:
            status = _status()
            mapped = status["VmRSS"] - status["RssAnon"]
            return max(0, status["VmHWM"] - mapped - self.before_bytes) / GIB, None
        free, total = torch.cuda.mem_get_info()
        outside_torch = max(0, total - free - torch.cuda.memory_reserved())  # the context and NCCL
        peak = torch.cuda.max_memory_reserved() + outside_torch
        return peak / GIB, torch.cuda.max_memory_allocated() / GIB


class TrainingMemory(PeakMemory):
    """glibc keeps freed tensors, so that a CPU rank's peak can be twice what they need.

    Handing them back slows a step, so it lasts only for the first steps, or while a limit holds.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._steps = 0
        self._early: tuple[float, float | None] | None = None
        self._keep_freed_blocks(2**16)

    def end_step(self) -> None:
        self._steps += 1
        is_limited = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
        if self._steps == _FILLING_STEPS and not (self.on_gpu or is_limited):
            self._early = self.gib()
            self._keep_freed_blocks(2**25)  # the most that glibc would choose

    def gib(self) -> tuple[float, float | None]:
        return self._early or super().gib()

    def _keep_freed_blocks(self, below_bytes: int) -> None:
        if not self.on_gpu and hasattr(libc := ctypes.CDLL(None), "mallopt"):
            libc.mallopt(_M_MMAP_THRESHOLD, below_bytes)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * below_bytes)


def _status() -> dict[str, int]:
    lines = [line.split() for line in Path("/proc/self/status").read_text().splitlines()]
    sizes = {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}
    # Some sandboxes give the resident size alone.
    return dict.fromkeys(("RssAnon", "VmHWM"), sizes["VmRSS"]) | sizes
