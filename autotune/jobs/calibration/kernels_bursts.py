"""Predict a kernel's timing under the conditions of its benchmark.

The cost model prices a kernel as a job runs it: under a sustained load, on data that comes from the
GPU's memory. A benchmark calls it a few times on the same inputs. Such a burst ends before the
power limit lowers the clock, and small inputs stay in the L2 cache. Left out of the fit, both would
pass for a property of small shapes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.costs.constants import Constants
from autotune.costs.model import Derating, KernelCosts
from autotune.jobs.calibration.kernels import Timing
from autotune.specs.hardware.cluster import Gpu
from autotune.specs.operations import PRECISION_BYTES, Attention, Elementwise, Experts, Matmul

_BURST_SECONDS = 2e-3  # a kernel this long keeps half of the gain in clock


class _Bench:
    def __init__(self, gpu: Gpu, engine: str, constants: Constants) -> None:
        self.costs = costs = KernelCosts(gpu, constants, engine=engine)
        boosted = Derating(clock=1 + costs.kernels.burst_clock_gain)
        cached = Derating(clock=boosted.clock, memory=costs.kernels.burst_cache_gain)
        self.boosted, self.cached = (
            KernelCosts(gpu, constants, derating=each, engine=engine) for each in (boosted, cached)
        )

    def seconds(self, timing: Timing) -> float:
        work, kernels = timing.work, self.costs.kernels
        if not isinstance(work, tuple):
            return work.seconds(self.costs)
        sustained = self.costs.price(work)[0]
        if not timing.burst or isinstance(work, Elementwise):
            return sustained
        burst = self.boosted.price(work)[0]
        if not isinstance(work, Experts):
            room = kernels.burst_matmul_mib if isinstance(work, Matmul) else kernels.burst_cache_mib
            if (filled := footprint(work) / (room * 2**20)) < 4:
                burst += (self.cached.price(work)[0] - burst) / (1 + filled**4)
        return burst + (sustained - burst) * sustained / (sustained + _BURST_SECONDS)


def predictions(timings: Sequence[Timing], kernels: Constants) -> NDArray[np.float64]:
    benches: dict[tuple[int, str], _Bench] = {}
    carrier, seconds = Constants({}, kernels=kernels), []
    for each in timings:
        key = id(each.gpu), each.engine
        if key not in benches:
            benches[key] = _Bench(each.gpu, each.engine, carrier)
        seconds.append(benches[key].seconds(each))
    return np.array(seconds)


def footprint(work: Matmul | Attention) -> float:
    """Returns the bytes that one call touches."""
    if isinstance(work, Matmul):
        weights = work.n * work.k * PRECISION_BYTES[work.precision]
        return work.copies * (weights + 2 * work.m * (work.n + work.k))
    widths = work.head_dim + (0 if work.latent else work.value_dim or work.head_dim)
    cache = work.queries * (work.kv_heads or work.heads) * widths * PRECISION_BYTES[work.precision]
    if work.phase == "decode":
        return cache * work.keys
    return cache + 2 * work.queries * work.heads * widths
