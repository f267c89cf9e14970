"""What the fullest GPU of a replica holds, and how many sequences that leaves room for."""

from functools import lru_cache

from autotune.costs.constants import Rates
from autotune.costs.operations import PRECISION_BYTES
from autotune.engines.memory import STEP_TOKENS, Memory
from autotune.engines.profile import engine
from autotune.hardware.cluster import GIB
from autotune.models.architecture import weighted
from autotune.serving.stages import execution_of, stage_counts
from autotune.settings.serving import Job

_SHARED_PASS_TOKENS = 1024  # about where a pass stops being bound by reading its weights
_HIDDEN_WIDE_BUFFERS = 8  # the residual, its norm, and the two sides of each all-reduce
_LOGIT_BYTES = 2 * 4  # fp32 logits and their probabilities


def replica_memory(job: Job, tp: int, pp: int, max_batch: int, rates: Rates) -> Memory:
    weights, width, sequence = _held(job, tp, pp)
    # An engine that pages its cache first sets aside what its largest pass needs.
    tokens = STEP_TOKENS if engine(job.engine).paged else prefill_tokens(job, pp, max_batch)
    logits = min(max_batch / pp, STEP_TOKENS / 8) * job.architecture.vocab * _LOGIT_BYTES
    return Memory(
        weights_gib=weights / GIB,
        activations_gib=(tokens * width * job.value_bytes + logits) / GIB,
        runtime_gib=0.0 if job.on_cpu else rates.runtime_gib,
        sequence_gib=sequence / GIB,
        limit_gib=job.cluster.gpu.memory_gib,
    )


@lru_cache(maxsize=256)
def _held(job: Job, tp: int, pp: int) -> tuple[float, float, float]:
    """Returns the bytes of weights, the values of a token in a pass, and a sequence's cache."""
    model, run, paged = job.architecture, execution_of(job, tp), engine(job.engine).paged
    stages, _ = stage_counts(model, pp)
    blocks = [block.parameters_on_rank(run.split) for block in model.kinds]
    tables = 1 if model.tied_embeddings or pp > 1 else 2
    unquantised = tables * model.table_parameters / tp + model.learned_positions * model.hidden
    weights = max(weighted(counts, blocks) for counts in stages) * PRECISION_BYTES[job.precision]
    inner = max(sum(part.inner_width(run.split) for part in b.parts) for b in model.kinds)
    length = job.sequence_tokens
    caches = [sum(part.cache_bytes(run, length, paged) for part in b.parts) for b in model.kinds]
    return (
        weights + unquantised * job.value_bytes,
        _HIDDEN_WIDE_BUFFERS * model.hidden + inner,
        max(weighted(counts, caches) for counts in stages),
    )


def prefill_tokens(job: Job, pp: int, batch: float) -> float:
    """The prompt tokens in one forward pass."""
    prompt = job.input_tokens
    shared = max(prompt, _SHARED_PASS_TOKENS)
    if engine(job.engine).whole_prefill:
        return batch * prompt if pp == 1 else min(batch * prompt, shared)
    micro_batch = min(max(1.0, batch / pp) * prompt, STEP_TOKENS)
    # A server prefills each prompt as it comes, and only short ones share a pass.
    return min(micro_batch, shared) if engine(job.engine).continuous else micro_batch
