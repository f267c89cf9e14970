"""The constants of the training model, and what a whole job reaches with them on one GPU."""

from functools import lru_cache

from autotune.costs.constants import Constants, Rates
from autotune.costs.model import Derating, KernelCosts
from autotune.costs.profile import ConstantSet
from autotune.frameworks.profile import frameworks, kernels_of
from autotune.specs.settings.training import Job

# CPU ranks communicate on the cores that compute, and malloc hands large blocks straight back.
_ON_CPU = {"exposed_reduction": 1, "exposed_exchange": 1, "cached_passing": 0, "cached_share": 0}
# Of a DGX A100's 16 channels of DDR4-3200. The optimizer's rate was fitted on hosts of that age.
_FITTED_RAM_GB_PER_SECOND = 410


def _scopes() -> dict[str, list[str]]:
    kernels = dict.fromkeys(each.kernels or name for name, each in frameworks().items())
    return {"software": [*frameworks()], "kernels": [*kernels, "transformers"]}


CONSTANTS = ConstantSet("training", _scopes)


@lru_cache(maxsize=64)
def costs_for(
    job: Job, framework: str, constants: Constants, implementation: str | None = None
) -> KernelCosts:
    gpu, kernels = job.cluster.gpu, kernels_of(job, framework, implementation)
    values = CONSTANTS.values(
        constants, generation=gpu.generation, software=framework, kernels=kernels
    )
    ram = gpu.capabilities.server_ram_gb_per_second
    if ram and gpu.link != "pcie" and f"{gpu.generation}/probe" not in constants.fitted_on:
        rate = values["host_adam_node_rate"] * ram / _FITTED_RAM_GB_PER_SECOND
        values = values | {"host_adam_node_rate": rate}
    rates = Rates(values | _ON_CPU if job.on_cpu else values)
    derating = Derating(
        clock=1.0 if job.on_cpu else rates.sustained_clock,
        link=1.0 if job.on_cpu else rates.link_share,
        network=1.0 if job.on_cpu else rates.network_share,
        traffic={
            "layer": rates.traffic_factor,
            "scores": rates.score_traffic_factor,
            "loss": rates.loss_traffic_factor,
            "summing": rates.summing_traffic_factor,
            "update": rates.update_traffic_factor,
        },
    )
    return KernelCosts(gpu, constants, rates, derating)
