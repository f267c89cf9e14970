"""The most memory that this rank has held since it finished building its model."""

import gc
from contextlib import suppress
from pathlib import Path

import torch

GIB = 2**30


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


def _status() -> dict[str, int]:
    lines = [line.split() for line in Path("/proc/self/status").read_text().splitlines()]
    sizes = {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}
    # Some sandboxes give the resident size alone.
    return dict.fromkeys(("RssAnon", "VmHWM"), sizes["VmRSS"]) | sizes
