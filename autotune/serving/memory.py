"""What the fullest GPU of a replica holds, and how many sequences that leaves room for."""

from dataclasses import dataclass

from autotune.hardware.cluster import GIB
from autotune.serving.job import Job
from autotune.serving.shard import shard_of

# The most tokens in one forward pass. Longer prompts go in chunks. It is vLLM's default on large
# GPUs and TensorRT-LLM's, and the exporters set it.
STEP_TOKENS = 8192
# Of the memory that is free once the engine has started. It is TensorRT-LLM's default.
KV_SHARE_OF_FREE = 0.9
_SHARED_PASS_TOKENS = 1024  # about where a pass stops being bound by reading its weights
_HIDDEN_WIDE_BUFFERS = 8  # the residual, its norm, and the two sides of each all-reduce
_LOGIT_BYTES = 2 * 4  # fp32 logits and their probabilities


@dataclass(frozen=True, kw_only=True, slots=True)
class Memory:
    weights_gib: float
    activations_gib: float
    runtime_gib: float
    sequence_gib: float  # the KV cache of one request at its full length
    limit_gib: float

    @property
    def fixed_gib(self) -> float:
        return self.weights_gib + self.activations_gib + self.runtime_gib

    @property
    def kv_pool_gib(self) -> float:
        return max(0.0, KV_SHARE_OF_FREE * (self.limit_gib - self.fixed_gib))

    @property
    def kv_capacity(self) -> float:
        """In sequences, over all stages: each stage keeps its own layers' part of every one."""
        return self.kv_pool_gib / self.sequence_gib

    def share_with(self, sequences: float) -> float:
        """Memory needed over memory at hand."""
        return (self.fixed_gib + sequences * self.sequence_gib / KV_SHARE_OF_FREE) / self.limit_gib

    def parts(self, sequences: float) -> dict[str, float]:
        return {
            "weights": self.weights_gib,
            "kv_cache": sequences * self.sequence_gib,
            "activations": self.activations_gib,
            "runtime": self.runtime_gib,
        }


def replica_memory(job: Job, tp: int, pp: int, max_batch: int, runtime_gib: float) -> Memory:
    shape, shard = job.shape, shard_of(job, tp, pp)
    layer = shard.shared_parameters + shape.experts * shard.expert_parameters
    tables = 1 if shape.tied_embeddings or pp > 1 else 2
    unquantised = tables * shard.head_parameters + shape.learned_positions * shape.hidden
    weights = shard.most_layers * layer * shard.weight_bytes + unquantised * job.value_bytes

    # An engine that pages its cache first sets aside what its largest pass needs.
    tokens = STEP_TOKENS if job.engine.paged else prefill_tokens(job, pp, max_batch)
    width = _HIDDEN_WIDE_BUFFERS * shape.hidden + shard.inner_width
    logits = min(max_batch / pp, STEP_TOKENS / 8) * shape.vocab * _LOGIT_BYTES
    kept = job.sequence_tokens
    if job.engine.paged and shape.sliding_window:
        kept = min(kept, shape.sliding_window)
    return Memory(
        weights_gib=weights / GIB,
        activations_gib=(tokens * width * job.value_bytes + logits) / GIB,
        runtime_gib=runtime_gib,
        sequence_gib=shard.most_layers * kept * shard.kv_bytes / GIB,
        limit_gib=job.cluster.gpu.memory_gib,
    )


def prefill_tokens(job: Job, pp: int, batch: float) -> float:
    """The prompt tokens in one forward pass."""
    prompt = job.input_tokens
    shared = max(prompt, _SHARED_PASS_TOKENS)
    if job.engine.whole_prefill:
        return batch * prompt if pp == 1 else min(batch * prompt, shared)
    micro_batch = min(max(1.0, batch / pp) * prompt, STEP_TOKENS)
    # A server prefills each prompt as it comes, and only short ones share a pass.
    return min(micro_batch, shared) if job.engine.continuous else micro_batch
