"""The constants of the training model, and what one framework reaches with them on one GPU."""

from functools import lru_cache

from autotune.costs.constants import Constants, Rates
from autotune.costs.operations import Costs
from autotune.costs.profile import ConstantSet
from autotune.costs.tiles import TileCosts
from autotune.frameworks.profile import frameworks, kernels_of
from autotune.settings.training import Job

# CPU ranks communicate on the cores that compute, and malloc hands large blocks straight back.
_ON_CPU = {"exposed_reduction": 1, "exposed_exchange": 1, "cached_passing": 0, "cached_share": 0}


def _scopes() -> dict[str, list[str]]:
    kernels = dict.fromkeys(each.kernels or name for name, each in frameworks().items())
    return {"software": [*frameworks()], "kernels": [*kernels, "transformers"]}


CONSTANTS = ConstantSet("training", _scopes)


@lru_cache(maxsize=64)
def costs_for(job: Job, framework: str, constants: Constants) -> Costs:
    gpu = job.cluster.gpu
    values = CONSTANTS.values(
        constants, generation=gpu.generation, software=framework, kernels=kernels_of(job, framework)
    )
    return TileCosts(gpu, job.precision, Rates(values | _ON_CPU if job.on_cpu else values))
