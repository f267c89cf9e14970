"""What each pipeline rank holds: its blocks, its parameters, and the micro-batches in flight."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from autotune.frameworks.profile import framework
from autotune.frameworks.software import model_code, software_of
from autotune.frameworks.transformers_model import architecture, architectures, lora_settings
from autotune.jobs.training.caching import reads
from autotune.jobs.training.lengths import Rows, mean_batch
from autotune.jobs.training.vision import trained_tower_parameters
from autotune.specs.models.architecture import Counts, weighted
from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.settings.training import Job, Layout

VOCABULARY_MULTIPLE = 128
GRID = ("framework", "tp", "tp_mode", "tp_depth", "ep", "expert_tp")
PIPELINE = ("pp", "stage_layers", "virtual_stages")
SHARDING = ("dp", "cp", "dp_shard")


@dataclass(frozen=True, kw_only=True, slots=True)
class Share:
    """Parameters on one GPU, before ZeRO shards them. Lists go by the kind of block."""

    blocks: list[float]  # with their experts
    experts: list[float]
    trained: list[float]  # LoRA's adapters, or else the blocks' own
    trained_experts: list[float]
    embedding: float
    head: float
    vocab: float  # columns of the logits


class Stage(NamedTuple):
    rank: int
    counts: Counts
    layers: int
    first: bool
    last: bool
    ranks: int  # that this one stands for
    tables: float  # parameters of the embedding and the output layer
    blocks: float  # the other parameters of the base model
    experts: float  # those among them that belong to routed experts
    trained: float
    trained_experts: float
    # What is left on one GPU where ZeRO shards them:
    blocks_shard: float
    trained_shard: float


@reads(*GRID, "cp", "sequence_parallel")
def split_of(job: Job, layout: Layout) -> Split:
    """Returns the layout's split, with the kind of context parallelism that its software has."""
    return replace(layout.split, cp_mode=software_of(job, layout).cp_mode or "ring")


def upcasts(job: Job, layout: Layout) -> bool:
    """Whether peft's prepare_model_for_kbit_training has made all that is not quantised fp32.

    It cannot be used where weights are sharded, and recipes with fused kernels leave it out.
    """
    if job.weight_bits >= 16 or layout.shards_weights:
        return False
    software = software_of(job, layout)
    return software.implementation == "transformers" and software.fused_loss == "none"


@reads(*GRID, "cp", "sequence_parallel", "zero")
def execution_of(job: Job, layout: Layout) -> Execution:
    code, software = model_code(job, layout), software_of(job, layout)
    fp32_weights = framework(layout.framework).fsdp or layout.tp_mode != "1d"
    fp32_weights &= job.optimizer != "adamw-bf16"
    return Execution(
        split=split_of(job, layout),
        code=code,
        precision=job.precision,
        value_bytes=4 if upcasts(job, layout) else job.value_bytes,
        flash=job.attention == "flash",
        attention_kernel=software.attention_kernel,
        fp8_recipe=software.fp8_recipe,
        on_cpu=job.on_cpu,
        autocasts=code.autocast and fp32_weights and layout.unsharded and job.value_bytes == 2,
        frozen=job.frozen,
        lora_rank=job.lora_rank,
        lora_targets=job.lora_targets,
        stacked_experts=job.stacks_experts and framework(layout.framework).runs_transformers_models,
        gate_up_ranks=_gate_up_ranks(job),
    )


@lru_cache(maxsize=64)
def _gate_up_ranks(job: Job) -> int:
    if not job.lora_rank or architecture(job) not in architectures("doubled_rank"):
        return 1
    modules = lora_settings(job)["target_modules"]
    return 2 if modules == "all-linear" or "gate_proj" in modules else 1


def tokens_of(job: Job, layout: Layout) -> float:
    """Returns one rank's part of the mean micro-batch."""
    return mean_batch(job, layout.micro_batch).tokens / layout.cp


def attended(job: Job, run: Execution, rows: Rows) -> tuple[Execution, int]:
    """Returns how these rows are run, and the length of the sequences that attention sees.

    FlashAttention keeps joined samples apart at no cost. Other kernels mask the whole row.
    """
    if not job.joins_samples:
        return replace(run, masked=True) if rows.padded else run, rows.length
    if run.flash and run.attention_kernel != "sdpa":
        return run, rows.document
    return replace(run, masked=True), rows.length


def adapter_parameters(job: Job) -> list[int]:
    run = execution_of(job, Layout(framework="torch"))
    return [block.adapter_parameters(run) for block in job.architecture.kinds]


@reads(*GRID)
def share_of(job: Job, layout: Layout) -> Share:
    model, code, split = job.architecture, model_code(job, layout), split_of(job, layout)
    parts, vocab = split.weight_parts, model.vocab
    if framework(layout.framework).pads_vocabulary:
        vocab += -vocab % (VOCABULARY_MULTIPLE * parts)
    table_parts = parts if code.split_logit_bytes else 1
    table = model.table_parameters * vocab / model.vocab / table_parts
    blocks = [block.parameters_on_rank(split) for block in model.kinds]
    experts = [block.expert_parameters_on_rank(split) for block in model.kinds]
    return Share(
        blocks=blocks,
        experts=experts,
        trained=[each / parts for each in adapter_parameters(job)] if job.frozen else blocks,
        trained_experts=[0.0] * len(blocks) if job.frozen else experts,
        embedding=table + model.learned_positions * model.hidden,
        head=model.labels * model.hidden or table,
        vocab=model.labels or vocab / table_parts,
    )


@reads(*GRID, *PIPELINE, *SHARDING)
def stages_of(job: Job, layout: Layout) -> list[Stage]:
    """Returns the first rank, the last, and the earliest middle rank of each make-up."""
    return [_stage(job, layout, *each) for each in _distinct_ranks(job, layout)]


@reads(*PIPELINE)
def _distinct_ranks(job: Job, layout: Layout) -> list[tuple[int, Counts, int]]:
    model = job.architecture
    chunks = [len(chunk) for chunk in layout.chunk_layers(model.layers)]
    held = model.stage_counts(chunks, layout.pp)
    if job.mtp_layers:  # each is one more block like the last, on the last stage
        last = model.kinds.index(model.blocks[-1])
        held[-1] = tuple(n + job.mtp_layers * (kind == last) for kind, n in enumerate(held[-1]))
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


def recomputed_share(layout: Layout, stage: Stage) -> float:
    """Returns the share of a stage's layers that `recompute` applies to."""
    if layout.recompute_layers is None or layout.recompute != "full" or not stage.layers:
        return 1.0
    return min(1.0, layout.recompute_layers * layout.chunks_per_rank / stage.layers)


def expert_replicas(job: Job, layout: Layout, ranks: int) -> float:
    """Returns how many of `ranks` data-parallel ranks' GPUs hold the same piece of an expert.

    Megatron folds a stage's GPUs a second time for the experts, as expert_tp x ep x the rest.
    """
    split = split_of(job, layout)
    return max(1.0, ranks * split.weight_parts / (split.ep * split.expert_parts))


def _stage(job: Job, layout: Layout, rank: int, counts: Counts, ranks: int) -> Stage:
    share, shards = share_of(job, layout), layout.zero_ranks
    first, last = rank == 0, rank == layout.pp - 1
    own_head = last and not (first and job.architecture.tied_embeddings)
    # A prediction layer embeds the next token, so the last stage needs the token table too.
    embeds = first or (last and job.mtp_layers > 0 and not job.architecture.tied_embeddings)
    tables = embeds * share.embedding + own_head * share.head
    blocks, experts = weighted(counts, share.blocks), weighted(counts, share.experts)
    # Towers and the like are held with the first stage.
    extra, tower = first * job.architecture.extra_parameters, first * trained_tower_parameters(job)
    blocks += extra + (first * job.architecture.tower_parameters - tower if job.frozen else tower)
    trained = weighted(counts, share.trained) + tower + (0.0 if job.frozen else tables + extra)
    trained_experts = weighted(counts, share.trained_experts)
    expert_shards = expert_replicas(job, layout, shards) if experts else 1.0
    return Stage(
        rank=rank,
        counts=counts,
        layers=sum(counts),
        first=first,
        last=last,
        ranks=ranks,
        tables=tables,
        blocks=blocks,
        experts=experts,
        trained=trained,
        trained_experts=trained_experts,
        blocks_shard=(blocks - experts) / shards + experts / expert_shards,
        trained_shard=(trained - trained_experts) / shards + trained_experts / expert_shards,
    )


@lru_cache(maxsize=256)
def balanced_stage_layers(job: Job, pp: int) -> tuple[int, ...] | None:
    """Returns the layers of each stage that make the slowest one quickest, going by FLOPs.

    The last stage also has the output layer and any prediction layers. Among equal splits the
    first stages, which hold the most micro-batches, get the fewest layers. None means even stages.
    """
    model, token = job.architecture, Tokens(1, 0, mean_batch(job, 1).rows.document)
    if not 1 < pp <= model.layers:
        return None
    flops = {b: sum(e.flops for e in b.operations(Execution(), token)) for b in model.kinds}
    costs = [flops[block] for block in reversed(model.blocks)]
    costs[0] += job.mtp_layers * costs[0] + (1 + job.mtp_layers) * 2 * model.table_parameters
    low, high = max(costs), sum(costs)
    while high - low > 1e-4 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if _filled(costs, pp, middle) else (middle, high)
    counts = _filled(costs, pp, high * (1 + 1e-9))[::-1]
    # Filling from the end may leave the first stages nearly empty, where the others can spare some.
    while counts[0] + 1 < (most := max(counts[1:-1], default=0)) and len(model.kinds) == 1:
        counts[counts.index(most, 1)] -= 1
        counts[0] += 1
    return tuple(counts) if len(set(counts)) > 1 else None


def _filled(costs: list[float], stages: int, limit: float) -> list[int]:
    """Fills each stage in turn up to the limit. Returns no counts if layers are left over."""
    counts, start = [], 0
    for later in reversed(range(stages)):
        end, load = start + 1, costs[start]
        while end < len(costs) - later and load + costs[end] <= limit:
            end, load = end + 1, load + costs[end]
        counts.append(end - start)
        start = end
    return counts if start == len(costs) else []
