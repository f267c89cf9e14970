"""How each engine sizes its KV cache on one GPU. The planner and the exports both go by it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import floor, inf
from typing import NamedTuple

from autotune.frameworks.engines.profile import engine
from autotune.specs.hardware.catalogue import find_gpu
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.models.parts.attention import LatentAttention
from autotune.specs.settings.serving import Job, Sharding

# These come from the start-up logs of vLLM 0.19 on H100s (llm-d-incubation/llm-d-planner, pull
# request 205). CUDA sees 79.19 of the 79.65 GiB that nvidia-smi totals.
_VISIBLE_SHARE = 79.19 / 79.65
_CONTEXT_GIB, _PEERS_CONTEXT_GIB = 0.51, 1.25  # held before loading: alone, and more with peers
_NON_TORCH_GIB, _PEERS_NON_TORCH_GIB = 0.25, 1.85  # likewise, taken outside torch after that

_VLLM_MARGIN_GIB = 0.5  # KV_CACHE_NON_TORCH_RESERVE_BYTES in vllm/v1/worker/extensible_kv_cache.py
_SHARE_OF_FREE = 0.9  # TensorRT-LLM's default
_STARVED_SHARE_OF_FREE, _LEAST_SHARE_OF_FREE = 0.25, 0.5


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
    prefix_gib: float = 0.0  # the part of `sequence_gib` that others with its prefix share
    prefixes: int = 1
    most_batch: float = inf  # with a larger `max_batch`, the engine refuses to start

    @property
    def kv_pool_gib(self) -> float:
        return max(0.0, self.room_gib)

    @property
    def kv_capacity(self) -> int:
        """In sequences, on the replica. Each stage keeps its own layers' part of every one."""
        pool, unshared = self.kv_pool_gib, self.sequence_gib - self.prefix_gib
        sharing = (pool - self.prefixes * self.prefix_gib) / unshared
        return self.copies * int(max(pool / self.sequence_gib, sharing))

    def cache_gib(self, sequences: float) -> float:
        """Returns what so many sequences take on one copy, which holds each prefix once."""
        return sequences * self.sequence_gib - max(0, sequences - self.prefixes) * self.prefix_gib

    def share_with(self, sequences: float) -> float:
        """Returns the memory needed over the memory at hand."""
        cache_gib = max(self.longest_gib, self.cache_gib(-(-sequences // self.copies)))
        return 1 + (cache_gib - self.room_gib) / self.limit_gib

    def parts(self, sequences: float) -> dict[str, float]:
        weights, activations, runtime = self.held
        return {
            "weights": weights,
            "kv_cache": self.cache_gib(sequences / self.copies),
            "activations": activations,
            "runtime": runtime,
        }


def whole_gpu_gib(job: Job) -> float:
    """Returns all of the GPU, whatever `memory_limit` leaves of it."""
    return _whole_gib(job.cluster)


def _whole_gib(cluster: Cluster) -> float:
    if cluster.device == "cpu":
        return cluster.node_memory_gib
    if not cluster.memory_limit:
        return cluster.gpu.memory_gib
    return (cluster.own_gpu or find_gpu(cluster.gpu.name).gpu).memory_gib


def peer_buffers_gib(job: Job, ranks: int) -> tuple[float, float]:
    """Returns what a GPU holds to reach the others: before loading, and outside torch after it.

    Cards without peer access map none. On two RTX 4090s, vLLM logs 0.25 GiB outside torch, as it
    does on one (vLLM issue 13061).
    """
    mapped = ranks > 1 and job.cluster.gpu.peer_to_peer
    return (_PEERS_CONTEXT_GIB, _PEERS_NON_TORCH_GIB) if mapped else (0.0, 0.0)


def step_tokens(job: Job, sharding: Sharding) -> int:
    """Returns the most tokens that one copy of attention takes in a pass."""
    return sharding.max_batched_tokens or default_step_tokens(
        job.engine, job.cluster, sharding.attention_dp
    )


def default_step_tokens(name: str, cluster: Cluster, copies: int) -> int:
    """Returns the engine's own choice for this GPU.

    Sources: vLLM's engine/arg_utils.py, `get_batch_defaults`; SGLang's arg_groups/memory_hook.py.
    """
    profile, gib = engine(name), _whole_gib(cluster)
    if profile.kv_pool == "vllm":
        return 2048 if not _is_large_for_vllm(cluster) else 8192 if gib < 160 else 16384
    if profile.kv_pool == "sglang":
        return (2048 if gib < 20 else 4096 if gib < 60 else 8192 if gib < 160 else 16384) // copies
    return profile.step_tokens


def default_vllm_batch(job: Job) -> int:
    """Returns the sequences that a vLLM server runs at most, unless it is told otherwise."""
    return 1024 if _is_large_for_vllm(job.cluster) else 256


def _is_large_for_vllm(cluster: Cluster) -> bool:
    return cluster.device != "cpu" and _whole_gib(cluster) >= 70 and "a100" not in cluster.gpu.name


def _share_of_free(job: Job, sharding: Sharding, batch: int, held: Held, gib: float) -> PoolRule:
    """TensorRT-LLM's flag is the cache's share of what is free once all else is in place."""
    free = gib - sum(held)
    return PoolRule(free, 0.0, _SHARE_OF_FREE * free, free)


def _vllm(job: Job, sharding: Sharding, batch: int, held: Held, gib: float) -> PoolRule:
    """vLLM's flag is its share of the whole GPU. Without one it takes what it finds free."""
    visible = gib * _VISIBLE_SHARE
    non_torch = _NON_TORCH_GIB + peer_buffers_gib(job, sharding.tp)[1]
    free = visible - sum(held) - (0.0 if job.on_cpu else _VLLM_MARGIN_GIB)
    return PoolRule(visible, held.weights + held.activations + non_torch, free, free)


def _sglang(job: Job, sharding: Sharding, batch: int, held: Held, gib: float) -> PoolRule:
    """SGLang's flag is the share of the weights and the cache in what was free before loading.

    The default follows `handle_mem_fraction_static` in its arg_groups/memory_hook.py, in MiB.
    """
    visible, copies = gib * _VISIBLE_SHARE, sharding.attention_dp
    before = visible - _CONTEXT_GIB - peer_buffers_gib(job, sharding.gpus)[0]
    tokens, each_copy = step_tokens(job, sharding), -(-batch // copies)
    decode_graphs = 2 * each_copy + (0 if copies == 1 else batch * (4.5 if each_copy > 300 else 3))
    is_latent = any(isinstance(p, LatentAttention) for b in job.architecture.kinds for p in b.parts)
    graph_sizes = 38 + min(tokens - 1024, 3072) // 256 + max(0, tokens - 4096) // 512
    prefill_graphs = 0 if sharding.pp > 1 else 1536 if is_latent else 8 * graph_sizes

    def default_gib(graphs: float) -> float:
        activations = 512 + 1.5 * max(2048, tokens * copies) + 128 * sharding.gpus
        reserved = max(activations + graphs + prefill_graphs, 10 * 1024 if gib > 60 else 0)
        return (1 - reserved / 1024 / gib) * before - held.weights

    pool, free = default_gib(decode_graphs), visible - sum(held)
    # Where that would leave next to no cache at any batch, for a model that does fit, the export
    # raises the flag. A large batch still pays for its graphs, of which `held` has 512 MiB.
    is_usual = tokens <= default_step_tokens(job.engine, job.cluster, copies)
    if is_usual and default_gib(0) < _STARVED_SHARE_OF_FREE * free:
        pool = max(pool, _LEAST_SHARE_OF_FREE * (free - max(0.0, decode_graphs - 512) / 1024))
    return PoolRule(before, held.weights, pool, free)


POOL_RULES: dict[str, Callable[[Job, Sharding, int, Held, float], PoolRule]] = {
    "share_of_free": _share_of_free,
    "vllm": _vllm,
    "sglang": _sglang,
}
