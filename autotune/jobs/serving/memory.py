"""What the fullest GPU of a replica holds, and how many sequences that leaves room for."""

from bisect import bisect_left
from functools import lru_cache
from math import inf, prod

from autotune.frameworks.engines.memory import (
    POOL_RULES,
    Held,
    Memory,
    default_vllm_batch,
    peer_buffers_gib,
    step_tokens,
    whole_gpu_gib,
)
from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.passes import execution_of, padded_expert, stage_counts
from autotune.jobs.serving.workload import traffic_of, uncached
from autotune.specs.hardware.cluster import GIB
from autotune.specs.models.architecture import Block, weighted
from autotune.specs.models.execution import Execution, Split
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.settings.serving import Job, Sharding

# The next three follow the activations that vLLM 0.19 logs as it starts.
_HIDDEN_WIDE_BUFFERS = 4  # the residual, its norm, and the two sides of an all-reduce
_KEPT_WHILE_SAMPLING = 2  # of those
_LOGIT_BYTES = 14.3  # fp32 logits, their probabilities and the sampler's noise
_WHOLE_PREFILL_TOKENS = 1024  # the least that a pipeline's micro-batch of whole prompts holds
_LENGTH_STEP = 256
# A cut length leaves this much of the pool free, for the error of the prediction and for the CUDA
# graphs, which vLLM counts within its share since 0.21.
_ERROR_GIB, _GRAPHS_GIB = 1.0, 1.5


def replica_memory(job: Job, sharding: Sharding, max_batch: int, runtime_gib: float) -> Memory:
    profile, copies = engine(job.engine), sharding.attention_dp
    sequences, tokens = max_batch / copies / sharding.pp, float(step_tokens(job, sharding))
    if profile.paged:
        # It first sets aside what its largest pass needs. Room for the engine's default number of
        # sequences lets the user raise the batch without losing the length.
        sequences = default_vllm_batch(job) if profile.kv_pool == "vllm" else min(sequences, 1024)
    elif profile.whole_prefill and sharding.pp == 1:
        tokens = max_batch * job.input_tokens
    elif profile.whole_prefill:
        tokens = min(max_batch * job.input_tokens, max(job.input_tokens, _WHOLE_PREFILL_TOKENS))
    else:
        tokens = min(tokens, max(1.0, sequences) * job.input_tokens)
    weights, sequence, prefix, longest = _stored_gib(job, sharding)
    peers = sum(peer_buffers_gib(job, sharding.tp)) if profile.paged else 0.0
    runtime = 0.0 if job.on_cpu else runtime_gib + peers
    held = Held(weights, _activation_bytes(job, sharding, tokens, sequences) / GIB, runtime)
    rule_of, limit = POOL_RULES[profile.kv_pool], job.cluster.gpu.memory_gib
    rule = rule_of(job, sharding, max_batch, held, whole_gpu_gib(job))
    room = rule.pool_gib(job.gpu_memory_utilization)
    if job.cluster.memory_limit or job.on_cpu:
        room = min(room, rule_of(job, sharding, max_batch, held, limit).default_gib)
    block = _state_block_gib(job, sharding) if profile.kv_pool == "vllm" else 0.0
    return Memory(
        held=held,
        rule=rule,
        room_gib=room,
        sequence_gib=sequence,
        longest_gib=longest,
        limit_gib=limit,
        copies=copies,
        prefix_gib=prefix,
        prefixes=job.distinct_prefixes,
        most_batch=copies * (max(0.0, room) // block) if block else inf,
    )


def least_gib(job: Job) -> float:
    """Returns the size of the weights and of the longest request's cache, on all GPUs together."""
    weights, *_, longest = _stored_gib(job, Sharding())
    return weights + longest


def served_length(job: Job, sharding: Sharding, memory: Memory) -> int | None:
    """Returns the length limit to launch with: the model's own, or what the pool surely holds.

    It is None where the model's own is unknown, which leaves the limit to the engine.
    """
    own, needed = job.model.max_seq_len, job.longest_tokens
    if job.max_model_len or engine(job.engine).offloads or (own and own < needed):
        return needed
    if not own:
        return None
    graphs = job.gpu_memory_utilization and engine(job.engine).kv_pool == "vllm"
    margin = 0.0 if job.on_cpu else _ERROR_GIB + _GRAPHS_GIB * bool(graphs)

    def too_long(length: int) -> bool:
        return _longest_bytes(job, sharding, length) / GIB > memory.kv_pool_gib - margin

    if not too_long(own):
        return own
    steps = bisect_left(range(_LENGTH_STEP, own, _LENGTH_STEP), True, key=too_long)
    return max(needed, steps * _LENGTH_STEP)


@lru_cache(maxsize=4096)
def _stored_gib(job: Job, sharding: Sharding) -> tuple[float, float, float, float]:
    """Returns the weights, and the caches of a running sequence, its prefix and the longest one."""
    model, run, profile = job.architecture, execution_of(job, sharding), engine(job.engine)
    blocks = [block.weight_bytes(run) + _padding_bytes(block, run) for block in model.kinds]
    weights = max(
        weighted(counts, blocks)
        + model.table_bytes(run, first=stage == 0, last=stage == sharding.pp - 1)
        for stage, counts in enumerate(stage_counts(model, sharding.pp))
    )
    prompt, length = traffic_of(job).decode_span
    sequence = _cache_bytes(job, sharding, length, profile.paged)
    # Only a paged cache is shared. A sliding window or a recurrent state stays a request's own.
    unshared = length - prompt + uncached(job, prompt) if job.prefix_hit_rate else length
    prefix = sequence - _cache_bytes(job, sharding, unshared, True) if profile.paged else 0.0
    longest = _longest_bytes(job, sharding, job.longest_tokens)
    return weights / GIB, sequence / GIB, prefix / GIB, longest / GIB


@lru_cache(maxsize=4096)
def _state_block_gib(job: Job, sharding: Sharding) -> float:
    """Returns the size of vLLM's cache block for a model with recurrent layers, and otherwise 0.

    It aborts with fewer blocks than `max_batch` (config/compilation.py). A block holds one state
    for each layer of a group, which is as large as the rarest kind (v1/core/kv_cache_planning.py).
    """
    run = execution_of(job, sharding)
    parts = [p for block in job.architecture.blocks for p in block.parts if p.cache_heads]
    states = [part.cache_bytes(run, 1) for part in parts if isinstance(part, Recurrent)]
    if not states:
        return 0.0
    fewer, more = sorted([len(states), len(parts) - len(states) or len(states)])
    return max(states) * (more if more < 1.5 * fewer else fewer) / sharding.pp / GIB


def _padding_bytes(block: Block, run: Execution) -> float:
    """Returns what the engines' kernels add to the size of its experts."""
    routed = [each for each in block.linears if each.experts > 1]
    if not routed:
        return 0.0
    hidden, width = routed[-1].outputs, routed[-1].inputs / run.split.expert_parts
    growth = prod(padded_expert(routed[-1].precision(run), hidden, width)) / (hidden * width) - 1
    return growth * sum(each.bytes_on_rank(run) for each in routed)


def _cache_bytes(job: Job, sharding: Sharding, length: float, paged: bool) -> float:
    model, run = job.architecture, execution_of(job, sharding)
    caches = [block.cache_bytes(run, length, paged) for block in model.kinds]
    return max(weighted(counts, caches) for counts in set(stage_counts(model, sharding.pp)))


def _longest_bytes(job: Job, sharding: Sharding, length: int) -> float:
    """A sliding window also holds the whole of the chunk that is being prefilled."""
    chunk = min(length, step_tokens(job, sharding))
    paged = engine(job.engine).paged
    beyond = _cache_bytes(job, sharding, chunk, False) - _cache_bytes(job, sharding, chunk, paged)
    return _cache_bytes(job, sharding, length, paged) + beyond


def _activation_bytes(job: Job, sharding: Sharding, tokens: float, sequences: float) -> float:
    """Returns the peak of a pass or of sampling, on top of the experts' lasting workspace."""
    model, (inner, workspace) = job.architecture, _widths(job, sharding)
    each = tokens * job.value_bytes
    # An engine that runs whole batches keeps each buffer apart, and its keys and values with them.
    buffers = _HIDDEN_WIDE_BUFFERS * (2 if engine(job.engine).whole_prefill else 1)
    passing = each * (buffers * model.hidden + inner)
    sampling = each * _KEPT_WHILE_SAMPLING * model.hidden + sequences * model.vocab * _LOGIT_BYTES
    return max(passing, sampling) + each * workspace


@lru_cache(maxsize=4096)
def _widths(job: Job, sharding: Sharding) -> tuple[float, float]:
    """Returns the values for each token inside the widest dense part, and inside the experts."""
    split, inner, workspace = Split(tp=sharding.attention_tp), 0.0, 0.0
    for part in (part for block in job.architecture.kinds for part in block.parts):
        routed = [each for each in part.linears if each.experts > 1]
        if not routed:
            inner = max(inner, part.inner_width(split))
            continue
        # A row for each pair of a token and an expert: the input or output, and the inner values.
        width, hidden = routed[-1].inputs / sharding.expert_tp, routed[-1].outputs
        rows = routed[-1].experts_per_token * max(1.0, sharding.attention_dp / sharding.ep)
        workspace = max(workspace, rows * (max(2 * width, hidden) + max(width, hidden)))
    return inner, workspace
