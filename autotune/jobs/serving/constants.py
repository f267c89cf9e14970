"""The constants of the serving model: what a whole engine adds to the cost of its kernels."""

from functools import lru_cache

from autotune.costs.constants import Constants, Rates
from autotune.costs.model import KernelCosts
from autotune.costs.profile import ConstantSet, site_factors
from autotune.frameworks.engines.profile import engines
from autotune.specs.hardware.cluster import Gpu
from autotune.specs.settings.serving import Job

CONSTANTS = ConstantSet("serving", lambda: {"software": engines()})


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
