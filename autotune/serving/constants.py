"""The constants of the serving model, and what one engine reaches with them on one GPU."""

from functools import lru_cache

from autotune.costs.constants import Constants, Rates
from autotune.costs.operations import Costs
from autotune.costs.profile import ConstantSet
from autotune.costs.roofline import RooflineCosts
from autotune.engines.profile import engines
from autotune.settings.serving import Job

CONSTANTS = ConstantSet("serving", lambda: {"software": engines()})


@lru_cache(maxsize=64)
def costs_for(job: Job, constants: Constants) -> Costs:
    gpu = job.cluster.gpu
    values = CONSTANTS.values(constants, generation=gpu.generation, software=job.engine)
    return RooflineCosts(gpu, job.precision, Rates(values))
