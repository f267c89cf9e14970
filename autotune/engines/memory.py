"""How an engine shares out the memory of one GPU. The planner and the exports both go by it."""

from dataclasses import dataclass

# The most tokens in one forward pass. Longer prompts go in chunks. It is vLLM's default on large
# GPUs and TensorRT-LLM's, and the exporters set it.
STEP_TOKENS = 8192
# Of the memory that is free once the engine has started. It is TensorRT-LLM's default.
KV_SHARE_OF_FREE = 0.9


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
