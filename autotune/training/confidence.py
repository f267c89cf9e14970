"""How far to trust a prediction: its range, and what no published run has checked."""

from collections.abc import Mapping

from autotune.costs.constants import Constants
from autotune.frameworks.profile import framework
from autotune.settings.training import Job, Layout
from autotune.training.caching import reads

# A step's range is wider the more of it goes to what differs between sites: the network and the
# host. Runs go slower than planned more often than faster. docs/accuracy.md gives the coverage.
_STEADY_PARTS = ("matmuls", "attention", "element-wise", "recompute", "output layer")
_STEADY_SPREAD = 0.18
_SITE_SPREAD = 0.47
_SLOW_SIDE = 1.1
_HOST_BOUND_SHARE = 0.6  # a host that sets the pace sets it for all the other parts too
_UNVALIDATED_SPREAD = 0.08


def time_spread(time: Mapping[str, float], seconds: float, unchecked: bool) -> tuple[float, float]:
    """Factors by which a step may be faster, and slower."""
    steady = sum(time.get(name, 0.0) for name in _STEADY_PARTS)
    site_share = 1 - steady / (seconds - time.get("pipeline bubble", 0.0))
    if "kernel launches" in time:
        site_share = max(site_share, _HOST_BOUND_SHARE)
    spread = _STEADY_SPREAD + _SITE_SPREAD * site_share + unchecked * _UNVALIDATED_SPREAD
    return 1 + spread, 1 + _SLOW_SIDE * spread


@reads("framework", "tp_mode", "offload")
def unvalidated(job: Job, layout: Layout, constants: Constants) -> tuple[str, ...]:
    gpu = job.cluster.gpu
    generations = {pair.partition("/")[0] for pair in constants.fitted_on}
    software = {pair.partition("/")[2] for pair in constants.fitted_on}
    title = framework(layout.framework).title
    sentences = {
        "No measured run checks the figures for a mixture of experts.": job.architecture.experts
        > 1,
        f"Few measured runs check {layout.tp_mode} tensor parallelism.": layout.tp_mode != "1d",
        "Few measured runs check offload, whose speed depends on the host.": layout.offload
        != "none",
        "Few measured runs check fp8.": job.precision == "fp8",
        "No measured run checks fp32 on a GPU.": job.precision == "fp32" and not job.on_cpu,
        "LoRA's time is unvalidated, and its memory was checked on CPU only.": job.lora_rank > 0,
        f"{job.weight_bits}-bit weights are unvalidated, in memory and time.": job.weight_bits < 16,
        f"The memory and time of {job.optimizer} are unvalidated.": job.optimizer != "adamw",
        f"No run on {gpu.generation} hardware was fitted. `autotune calibrate` measures yours.": (
            gpu.generation not in generations
        ),
        f"No run of {title} was fitted.": layout.framework not in software and not job.on_cpu,
        "No measured run checks GPUs that talk over PCIe.": (
            gpu.link == "pcie" and job.cluster.gpus > 1 and not job.on_cpu
        ),
    }
    return tuple(sentence for sentence, holds in sentences.items() if holds)
