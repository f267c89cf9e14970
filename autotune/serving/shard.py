"""What one GPU of a replica holds of the model."""

from dataclasses import dataclass
from functools import lru_cache

from autotune.serving.job import KV_BYTES, WEIGHT_BYTES, Job


@dataclass(frozen=True, kw_only=True, slots=True)
class Shard:
    """Of one layer, unless the name says otherwise."""

    shared_parameters: float  # attention and router, which every token passes through
    expert_parameters: float  # of one MLP
    head_parameters: float  # of the output head, and likewise of the embedding
    weight_bytes: float  # of one of the layer's parameters
    query_width: float
    inner_width: float  # what attention and the MLPs write for one token
    kv_bytes: float  # of one token
    most_layers: int  # on a stage
    last_layers: int  # on the stage that has the head


@lru_cache(maxsize=4096)
def shard_of(job: Job, tp: int, pp: int) -> Shard:
    shape = job.shape
    # Where ranks outnumber KV heads, each head is repeated, with its weights and its cache.
    kv_width = max(1.0, shape.kv_heads / tp) * shape.head_dim
    query_width = shape.q_width / tp
    mlp_width = shape.experts_per_token * shape.ffn_hidden * (3 if shape.gated else 2) / tp
    return Shard(
        shared_parameters=2 * shape.hidden * (query_width + kv_width) + shape.router_parameters,
        expert_parameters=shape.expert_parameters / tp,
        head_parameters=shape.embedding_parameters / tp,
        weight_bytes=WEIGHT_BYTES[job.precision],
        query_width=query_width,
        inner_width=2 * (query_width + kv_width) + mlp_width,
        kv_bytes=2 * kv_width * KV_BYTES[job.kv_precision],
        most_layers=-(-shape.layers // pp),
        last_layers=shape.layers // pp,
    )


def mean_attended(job: Job, first: int, last: int) -> float:
    """The tokens that attention looks back at, averaged over positions `first` to `last`."""
    window = job.shape.sliding_window or last
    if window <= first:
        return window
    growing = min(window, last) - first
    return ((first + growing / 2) * growing + window * (last - first - growing)) / (last - first)
