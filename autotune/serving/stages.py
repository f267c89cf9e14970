"""How a replica runs the model, and which blocks each of its stages holds."""

from functools import lru_cache

from autotune.costs.operations import PRECISION_BYTES
from autotune.models.architecture import Architecture, Counts, spread
from autotune.models.execution import Execution, ModelCode, Split
from autotune.settings.serving import Job

_FUSED = ModelCode(fused_gate=True)


@lru_cache(maxsize=256)
def execution_of(job: Job, tp: int) -> Execution:
    return Execution(
        split=Split(tp=tp),
        code=_FUSED,
        precision=job.precision,
        value_bytes=job.value_bytes,
        cache_value_bytes=PRECISION_BYTES[job.kv_precision],
        trains=False,
    )


@lru_cache(maxsize=256)
def stage_counts(model: Architecture, pp: int) -> tuple[set[Counts], Counts]:
    """Returns the make-ups that the stages have, and that of the one with the output layer."""
    held = model.stage_counts(spread(model.layers, pp))
    return set(held), held[-1]
