"""What each pipeline rank holds: its blocks, its parameters, and the micro-batches in flight."""

from dataclasses import dataclass

from autotune.frameworks.profile import framework
from autotune.frameworks.software import model_code
from autotune.models.architecture import Counts, weighted
from autotune.models.execution import Execution, Tokens
from autotune.settings.training import Job, Layout
from autotune.training.caching import reads

VOCABULARY_MULTIPLE = 128
GRID = ("framework", "tp", "tp_mode", "tp_depth", "ep")
PIPELINE = ("pp", "stage_layers", "virtual_stages")


@dataclass(frozen=True, kw_only=True, slots=True)
class Share:
    """Parameters on one GPU, before ZeRO shards them. Lists go by the kind of block."""

    blocks: list[float]  # with their experts
    experts: list[float]
    trained: list[float]  # LoRA's adapters, or else the blocks' own
    embedding: float
    head: float
    vocab: float  # columns of the logits
    logit_bytes: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Stage:
    rank: int
    counts: Counts
    layers: int
    first: bool
    last: bool
    ranks: int  # that this one stands for
    tables: float  # parameters of the embedding and the output layer
    blocks: float  # the other parameters of the base model
    trained: float
    trained_shard: float  # what is left of `trained` on one GPU where ZeRO shards it


@reads(*GRID, "cp", "sequence_parallel", "unsharded")
def execution_of(job: Job, layout: Layout) -> Execution:
    code = model_code(job, layout)
    fp32_weights = framework(layout.framework).fsdp or layout.tp_mode != "1d"
    return Execution(
        split=layout.split,
        code=code,
        precision=job.precision,
        value_bytes=job.value_bytes,
        flash=job.attention == "flash",
        on_cpu=job.on_cpu,
        autocasts=code.autocast and fp32_weights and layout.unsharded and job.value_bytes == 2,
        lora_rank=job.lora_rank,
        lora_targets=job.lora_targets,
    )


def tokens_of(job: Job, layout: Layout) -> Tokens:
    """Returns one rank's part of a micro-batch."""
    return Tokens(layout.micro_batch * job.seq_len / layout.cp, 0, job.seq_len)


def adapter_parameters(job: Job) -> list[int]:
    return [b.adapter_parameters(job.lora_rank, job.lora_targets) for b in job.architecture.kinds]


@reads(*GRID)
def share_of(job: Job, layout: Layout) -> Share:
    model, code, split = job.architecture, model_code(job, layout), layout.split
    parts, vocab = split.weight_parts, model.vocab
    if framework(layout.framework).pads_vocabulary:
        vocab += -vocab % (VOCABULARY_MULTIPLE * parts)
    table_parts = parts if code.split_logit_bytes else 1
    table = vocab * model.hidden / table_parts
    logit_bytes = (table_parts > 1 and code.split_logit_bytes) or code.logit_bytes
    blocks = [block.parameters_on_rank(split) for block in model.kinds]
    return Share(
        blocks=blocks,
        experts=[block.expert_parameters_on_rank(split) for block in model.kinds],
        trained=[each / parts for each in adapter_parameters(job)] if job.lora_rank else blocks,
        embedding=table + model.learned_positions * model.hidden,
        head=table,
        vocab=vocab / table_parts,
        logit_bytes=max(logit_bytes, 2 * job.value_bytes),
    )


@reads(*GRID, *PIPELINE, "dp", "cp")
def stages_of(job: Job, layout: Layout) -> list[Stage]:
    """Returns the first rank, the last, and the earliest middle rank of each make-up."""
    return [_stage(job, layout, *each) for each in _distinct_ranks(job, layout)]


@reads(*PIPELINE)
def _distinct_ranks(job: Job, layout: Layout) -> list[tuple[int, Counts, int]]:
    chunks = [len(chunk) for chunk in layout.chunk_layers(job.architecture.layers)]
    held = job.architecture.stage_counts(chunks, layout.pp)
    middle = held[1:-1]
    ranks = {0: 1, layout.pp - 1: 1} | {middle.index(n) + 1: middle.count(n) for n in set(middle)}
    return [(rank, held[rank], ranks[rank]) for rank in sorted(ranks)]


def passes_in_flight(layout: Layout, rank: int) -> float:
    """Returns the micro-batches whose activations a rank holds at once, over all its layers.

    Source: Megatron-LM, core/pipeline_parallel/schedules.py (the warm-up of 1F1B).
    """
    chunks, waiting = layout.virtual_stages, layout.pp - rank - 1
    if chunks == 1:
        return min(layout.accumulation, waiting + 1)
    return min(layout.accumulation, (2 * waiting + (chunks - 1) * layout.pp + 1) / chunks)


def _stage(job: Job, layout: Layout, rank: int, counts: Counts, ranks: int) -> Stage:
    share = share_of(job, layout)
    first, last = rank == 0, rank == layout.pp - 1
    own_head = last and not (first and job.architecture.tied_embeddings)
    tables = first * share.embedding + own_head * share.head
    trained = weighted(counts, share.trained) + (0.0 if job.lora_rank else tables)
    # Fewer ranks hold the same expert, so ZeRO shards experts less.
    experts = 0.0 if job.lora_rank else weighted(counts, share.experts)
    expert_shards = max(1.0, layout.shards / layout.ep)
    return Stage(
        rank=rank,
        counts=counts,
        layers=sum(counts),
        first=first,
        last=last,
        ranks=ranks,
        tables=tables,
        blocks=weighted(counts, share.blocks),
        trained=trained,
        trained_shard=(trained - experts) / layout.shards + experts / expert_shards,
    )
