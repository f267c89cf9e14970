"""How each engine sizes its KV cache on one GPU. The planner and the exports both go by it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import floor
from typing import NamedTuple

from autotune.frameworks.engines.profile import engine
from autotune.specs.hardware.catalogue import find_gpu
from autotune.specs.settings.serving import Job, Sharding

# These come from the start-up logs of vLLM 0.19 on H100s (llm-d-incubation/llm-d-planner, pull
# request 205). CUDA sees 79.19 of the 79.65 GiB that nvidia-smi totals.
_VISIBLE_SHARE = 79.19 / 79.65
_CONTEXT_GIB, _PEERS_CONTEXT_GIB = 0.51, 1.25  # held before loading: alone, and more with peers
_NON_TORCH_GIB, _PEERS_NON_TORCH_GIB = 0.25, 1.85  # likewise, taken outside torch after that
PEERS_GIB = _PEERS_CONTEXT_GIB + _PEERS_NON_TORCH_GIB  # the buffers of tensor parallelism

_VLLM_MARGIN_GIB = 0.5  # KV_CACHE_NON_TORCH_RESERVE_BYTES in vllm/v1/worker/extensible_kv_cache.py
_SHARE_OF_FREE = 0.9  # TensorRT-LLM's default
_LEAST_SHARE_OF_FREE = 0.5


class Held(NamedTuple):
    """What one GPU holds beside its KV cache, in GiB."""

    weights: float
    activations: float
    runtime: float


class PoolRule(NamedTuple):
    """An engine's memory flag gives it a KV cache of `flag x whole_gib - charged_gib`."""

    whole_gib: float
    charged_gib: float
    default_gib: float  # the pool without the flag
    most_gib: float  # the largest pool that the GPU has room for

    def pool_gib(self, flag: float | None) -> float:
        asked = self.default_gib if flag is None else flag * self.whole_gib - self.charged_gib
        return min(asked, self.most_gib)

    def flag_for(self, pool_gib: float) -> float:
        flag = (pool_gib + self.charged_gib) / self.whole_gib if self.whole_gib > 0 else 1.0
        return min(1.0, max(0.001, floor(flag * 1000 + 1e-6) / 1000))


@dataclass(frozen=True, kw_only=True, slots=True)
class Memory:
    held: Held
    rule: PoolRule  # on the whole GPU
    room_gib: float  # for the KV cache; below 0 where the rest is already too much
    sequence_gib: float  # the KV cache of a running request at its full length
    longest_gib: float  # and of the longest that the server accepts
    limit_gib: float
    copies: int  # of attention, each of which caches its own sequences

    @property
    def kv_pool_gib(self) -> float:
        return max(0.0, self.room_gib)

    @property
    def kv_capacity(self) -> int:
        """In sequences, on the replica. Each stage keeps its own layers' part of every one."""
        return self.copies * int(self.kv_pool_gib / self.sequence_gib)

    def share_with(self, sequences: float) -> float:
        """Returns the memory needed over the memory at hand."""
        cache_gib = max(self.longest_gib, -(-sequences // self.copies) * self.sequence_gib)
        return 1 + (cache_gib - self.room_gib) / self.limit_gib

    def parts(self, sequences: float) -> dict[str, float]:
        weights, activations, runtime = self.held
        return {
            "weights": weights,
            "kv_cache": sequences / self.copies * self.sequence_gib,
            "activations": activations,
            "runtime": runtime,
        }


def whole_gpu_gib(job: Job) -> float:
    """Returns all of the GPU, whatever `memory_limit` leaves of it."""
    cluster = job.cluster
    if job.on_cpu:
        return cluster.node_memory_gib
    if not cluster.memory_limit:
        return cluster.gpu.memory_gib
    return (cluster.own_gpu or find_gpu(cluster.gpu.name).gpu).memory_gib


def step_tokens(job: Job, sharding: Sharding) -> int:
    """Returns the most tokens that one copy of attention takes in a pass."""
    if sharding.max_batched_tokens:
        return sharding.max_batched_tokens
    profile = engine(job.engine)
    if profile.kv_pool != "sglang":
        return profile.step_tokens
    # SGLang sets memory aside by this size, so it is its own default. The copies share it.
    gib = job.cluster.gpu.memory_gib
    return (
        2048 if gib < 20 else 4096 if gib < 60 else profile.step_tokens
    ) // sharding.attention_dp


def _share_of_free(job: Job, sharding: Sharding, held: Held, gpu_gib: float) -> PoolRule:
    """TensorRT-LLM's flag is the cache's share of what is free once all else is in place."""
    free = gpu_gib - sum(held)
    return PoolRule(free, 0.0, _SHARE_OF_FREE * free, free)


def _vllm(job: Job, sharding: Sharding, held: Held, gpu_gib: float) -> PoolRule:
    """vLLM's flag is its share of the whole GPU. Without one it takes what it finds free."""
    visible = gpu_gib * _VISIBLE_SHARE
    non_torch = _NON_TORCH_GIB + _PEERS_NON_TORCH_GIB * (sharding.tp > 1)
    free = visible - sum(held) - (0.0 if job.on_cpu else _VLLM_MARGIN_GIB)
    return PoolRule(visible, held.weights + held.activations + non_torch, free, free)


def _sglang(job: Job, sharding: Sharding, held: Held, gpu_gib: float) -> PoolRule:
    """SGLang's flag is the share of the weights and the cache in what was free before loading."""
    visible = gpu_gib * _VISIBLE_SHARE
    before = visible - _CONTEXT_GIB - _PEERS_CONTEXT_GIB * (sharding.gpus > 1)
    # Its default leaves this much to the rest (sglang/srt/arg_groups/memory_hook.py, in MiB).
    tokens = step_tokens(job, sharding) * sharding.attention_dp
    reserved = (512 + 1.5 * tokens + 128 * sharding.gpus + 2 * 256) / 1024
    default = (1 - reserved / gpu_gib) * before - held.weights
    # Where that starves the cache of a model that does fit, the export raises the flag.
    free = visible - sum(held)
    return PoolRule(before, held.weights, max(default, _LEAST_SHARE_OF_FREE * free), free)


POOL_RULES: dict[str, Callable[[Job, Sharding, Held, float], PoolRule]] = {
    "share_of_free": _share_of_free,
    "vllm": _vllm,
    "sglang": _sglang,
}
