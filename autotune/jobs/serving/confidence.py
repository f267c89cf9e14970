"""How far a prediction can be trusted: its likely range, and what no measured run has checked."""

from autotune.costs.constants import Constants
from autotune.frameworks.engines.profile import engines
from autotune.specs.settings.serving import Job, Layout

# Four in five held-out published runs lie between these multiples of their prediction.
_RANGE = (0.78, 1.24)
_WIDER_FOR_EACH_UNVALIDATED = 1.15


def unvalidated(job: Job, layout: Layout, constants: Constants) -> list[str]:
    gpu, engine = job.cluster.gpu, engines()[job.engine]
    if engine.offloads:
        return _unvalidated_placement(job, layout)
    if job.on_cpu:
        return ["Predictions for CPU ranks only put the layouts in a plausible order."]
    fitted = {name for pair in constants.fitted_on for name in pair.split("/")}
    features = {
        f"{gpu.generation.capitalize()} GPUs": gpu.generation not in fitted
        and not gpu.generation.startswith("cdna"),
        "a current engine on AMD GPUs": gpu.generation.startswith("cdna"),
        engine.title: job.engine not in fitted,
        f"{job.precision} weights on this GPU": job.precision in ("int8", "fp32")
        or (job.precision == "fp8" and not gpu.fp8_tflops)
        or (job.precision == "nvfp4" and not gpu.fp4_tflops),
        "tensor parallelism over PCIe": layout.sharding.attention_tp > 1 and gpu.link == "pcie",
        "experts that span a network": job.architecture.experts > 1
        and layout.tp > job.cluster.gpus_per_domain,
    }
    unchecked = [name for name, applies in features.items() if applies]
    sentences = [f"No measured run checks the model on {name}." for name in unchecked]
    if layout.pp > 1 and layout.max_batch > 1 and engine.micro_batches:
        sentences.append(
            "Some published pipelines ran at half the predicted speed, so measure this one."
        )
    return sentences


def _unvalidated_placement(job: Job, layout: Layout) -> list[str]:
    features = {
        "a machine without a GPU, but for one run": job.on_cpu,
        "AMD's or Pascal GPUs": job.cluster.gpu.capabilities.vendor == "amd"
        or job.cluster.gpu.generation == "pascal",
        "its tensor split": layout.tp > 1,
        "several requests at once": min(layout.max_batch, layout.concurrency) > 1,
    }
    return [
        f"No measured run checks llama.cpp on {name}." for name, is_so in features.items() if is_so
    ]


def likely_range(
    job: Job, constants: Constants, tokens_per_second: float, unchecked: int
) -> tuple[float, float]:
    wider = _WIDER_FOR_EACH_UNVALIDATED**unchecked
    width = constants.get("time_range_factor", job.engine)
    low, high = _RANGE[0] / wider, _RANGE[1] * wider**0.5
    return tokens_per_second * low**width, tokens_per_second * high**width
