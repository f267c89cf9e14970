"""How a replica runs the model, and which blocks each of its stages holds."""

from functools import lru_cache

from autotune.specs.models.architecture import Architecture, Counts, spread
from autotune.specs.models.execution import Execution, ModelCode, Split
from autotune.specs.operations import PRECISION_BYTES
from autotune.specs.settings.serving import Job, Sharding

_FUSED = ModelCode(fused_gate=True, fused_rotary=True)


@lru_cache(maxsize=256)
def execution_of(job: Job, sharding: Sharding) -> Execution:
    """Returns that of one copy of attention. The copies share their routed experts."""
    return Execution(
        split=Split(tp=sharding.attention_tp, ep=sharding.ep, expert_tp=sharding.expert_tp),
        code=_FUSED,
        precision=job.precision,
        value_bytes=job.value_bytes,
        cache_value_bytes=PRECISION_BYTES[job.kv_precision],
        trains=False,
    )


@lru_cache(maxsize=256)
def stage_counts(model: Architecture, pp: int) -> list[Counts]:
    """Returns how many blocks of each kind each stage holds."""
    return model.stage_counts(spread(model.layers, pp))


def padded_expert(precision: str, hidden: float, width: float) -> tuple[float, float]:
    """Returns an expert's two sizes on one rank, as the engines' mxfp4 kernels round them up."""
    if not precision.startswith("mxfp4"):
        return hidden, width
    return hidden + -hidden % 256, width + -width % 128
