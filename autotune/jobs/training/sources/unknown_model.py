"""The job of a source that does not know its model's architecture."""

from autotune.jobs.training.job import DEFAULT_GLOBAL_BATCH
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.shape import Model, Shape

# It has no blocks and no parameters, so no rule finds a width that fails to split.
UNKNOWN_MODEL = Model(
    name=None,
    source="none",
    shape=Shape(
        family="gpt",
        layers=0,
        hidden=0,
        heads=0,
        kv_heads=0,
        head_dim=0,
        ffn_hidden=0,
        vocab=0,
        tied_embeddings=True,
    ),
    architecture=Architecture(stacks=(), hidden=0, vocab=0, tied_embeddings=True),
)


def usual_batch(cluster: Cluster) -> int:
    return -(-DEFAULT_GLOBAL_BATCH // cluster.gpus) * cluster.gpus


def usual_precision(cluster: Cluster) -> str:
    return "fp32" if cluster.device == "cpu" else "bf16" if cluster.gpu.bf16 else "fp16"
