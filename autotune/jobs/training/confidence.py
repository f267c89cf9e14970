"""How far to trust a prediction: its ranges, and what no published run has checked."""

from collections.abc import Mapping
from itertools import repeat

from autotune.costs.constants import Constants, Rates
from autotune.frameworks.profile import framework
from autotune.jobs.training.caching import reads
from autotune.jobs.training.memory import Memory
from autotune.jobs.training.states import wide_share
from autotune.specs.settings.training import Job, Layout

# A step's range is wider the more of it goes to what differs between sites: the network and the
# host. Runs go slower than planned more often than faster. docs/accuracy.md gives the coverage.
_STEADY_PARTS = ("matmuls", "attention", "element-wise", "recompute", "output layer")
_STEADY_SPREAD = 0.22
_SITE_SPREAD = 0.45
_SLOW_SIDE = 1.25
_EXPERT_SPREAD = 0.1  # their kernels and their routing differ more than dense layers' do
_UNVALIDATED_SPREAD = 0.08

# Weights and optimizer state are counted nearly exactly. Activations depend on the model's code.
_STATE_SPREAD = 0.04
_PASSING_SPREAD = 0.15
_MOST_CACHED = 1.2  # times what we expect the allocator to cache
_UNKNOWN_FRAMEWORK = 2.0  # times those
_UNEVEN_ROUTING = 1.5  # times the second, where a rank may get more than its share of tokens


def time_spread(
    job: Job, layout: Layout, time: Mapping[str, float], unchecked: bool, rates: Rates
) -> tuple[float, float]:
    """Returns the factors by which a step may be faster, and slower."""
    steady = sum(map(time.get, _STEADY_PARTS, repeat(0.0)))
    site_share = 1 - steady / (sum(time.values()) - time.get("pipeline bubble", 0.0))
    spread = _STEADY_SPREAD + _SITE_SPREAD * site_share + unchecked * _UNVALIDATED_SPREAD
    spread += (job.architecture.experts > 1) * _EXPERT_SPREAD
    spread *= rates.time_range_factor
    return 1 + spread, 1 + _SLOW_SIDE * spread


def memory_range(job: Job, layout: Layout, memory: Memory, rates: Rates) -> tuple[float, float]:
    """Returns the GiB between which the peak should lie. Past the GPU's, it is tight."""
    passing = _PASSING_SPREAD * memory.passing_gib
    if layout.ep > 1 and layout.routing != "balanced":
        passing *= _UNEVEN_ROUTING
    spread = (_STATE_SPREAD * memory.least_gib + passing) * rates.memory_range_factor
    if layout.framework == "other":
        spread *= _UNKNOWN_FRAMEWORK
    # torch's own readings leave out the CUDA context.
    low = max(0.0, memory.least_gib - memory.parts["context"] - spread)
    needed = memory.least_gib + max(spread, _MOST_CACHED * memory.cached_gib)
    # The allocator may cache more than that, but only while the GPU has room.
    cached = min(memory.peak_gib + spread, job.cluster.gpu.memory_gib)
    return low, max(needed, cached)


@reads("framework", "tp_mode", "offload")
def unvalidated(job: Job, layout: Layout, constants: Constants) -> tuple[str, ...]:
    gpu = job.cluster.gpu
    generations = {pair.partition("/")[0] for pair in constants.fitted_on}
    software = {pair.partition("/")[2] for pair in constants.fitted_on}
    title, offloads = framework(layout.framework).title, layout.offload != "none"
    has_quantised_experts = job.weight_bits < 16 and job.architecture.experts > 1
    sentences = {
        f"Few measured runs check {layout.tp_mode} tensor parallelism.": layout.tp_mode != "1d",
        "Few measured runs check offload, whose speed depends on the host.": offloads,
        "No measured run checks fp32 on a GPU.": job.precision == "fp32" and not job.on_cpu,
        "The experts are taken to be quantised, but transformers 5 with bitsandbytes "
        "holds them in 16 bits.": has_quantised_experts and not wide_share(job),
        "The experts stay in 16 bits, as transformers 5 with bitsandbytes leaves them.": (
            has_quantised_experts and wide_share(job) > 0
        ),
        "8-bit weights are unvalidated, in memory and time.": job.weight_bits == 8,
        f"The memory and time of {job.optimizer} are unvalidated.": (
            job.optimizer in ("adamw-8bit", "adafactor")
        ),
        f"No run on {gpu.generation} hardware was fitted. `autotune calibrate` measures yours.": (
            gpu.generation not in generations
        ),
        f"No run of {title} was fitted.": layout.framework not in software and not job.on_cpu,
        "How fast GPUs talk over PCIe depends on the host. `autotune calibrate` measures yours.": (
            gpu.link == "pcie" and job.cluster.gpus > 1 and not job.on_cpu
        ),
    }
    return tuple(sentence for sentence, holds in sentences.items() if holds)
