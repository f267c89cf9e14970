"""The constants of the serving model, and how far its predictions can be trusted."""

from functools import lru_cache

from autotune.costs.constants import Constants, Rates
from autotune.costs.model import KernelCosts
from autotune.costs.profile import ConstantSet, site_factors
from autotune.frameworks.engines.profile import engines
from autotune.specs.hardware.cluster import Gpu
from autotune.specs.settings.serving import Job, Layout

CONSTANTS = ConstantSet("serving", lambda: {"software": engines()})

# Four in five held-out published runs lie between these multiples of their prediction.
_RANGE = (0.78, 1.24)
_WIDER_FOR_EACH_UNVALIDATED = 1.15


def rates_for(job: Job, constants: Constants) -> Rates:
    return _rates(job.cluster.gpu.generation, job.engine, constants)


def kernel_costs(job: Job, constants: Constants) -> KernelCosts:
    """The same object comes back while the kernels' constants stay, so that prices can be kept."""
    rates = rates_for(job, constants)
    factors = tuple(getattr(rates, name) for name in site_factors())
    return _kernel_costs(job.cluster.gpu, job.engine, constants.kernels, factors)


@lru_cache(maxsize=256)
def _rates(generation: str, engine: str, constants: Constants) -> Rates:
    return Rates(CONSTANTS.values(constants, generation=generation, software=engine))


@lru_cache(maxsize=256)
def _kernel_costs(
    gpu: Gpu, engine: str, kernels: Constants | None, factors: tuple[float, ...]
) -> KernelCosts:
    rates = Rates(dict(zip(site_factors(), factors, strict=True)))
    return KernelCosts(gpu, Constants({}, kernels=kernels), rates, engine=engine)


def unvalidated(job: Job, layout: Layout, constants: Constants) -> list[str]:
    gpu, engine = job.cluster.gpu, engines()[job.engine]
    if engine.offloads:
        return _unvalidated_placement(job, layout)
    if job.on_cpu:
        return ["Predictions for CPU ranks only put the layouts in a plausible order."]
    fitted = {name for pair in constants.fitted_on for name in pair.split("/")}
    features = {
        f"{gpu.generation.capitalize()} GPUs": gpu.generation not in fitted
        and gpu.capabilities.vendor != "amd",
        "a current engine on AMD GPUs": gpu.capabilities.vendor == "amd",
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
