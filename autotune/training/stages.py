"""What each pipeline rank holds: its layers, its parameters, and the micro-batches in flight."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.models.shape import Shape
from autotune.training.frameworks import code_of, frameworks
from autotune.training.job import Job
from autotune.training.layout import Layout
from autotune.training.memo import reads

VOCABULARY_MULTIPLE = 128
GRID = ("framework", "tp", "tp_mode", "tp_depth", "ep")


class Linear(NamedTuple):
    """One linear layer of a transformer block, whole."""

    name: str
    inputs: int
    outputs: int

    @property
    def splits_inputs(self) -> bool:
        """Tensor parallelism cuts the second matrix of a pair by rows, the first by columns."""
        return self.name in ("o", "down")

    @property
    def in_mlp(self) -> bool:
        return self.name in ("gate", "up", "down")


@dataclass(frozen=True, kw_only=True, slots=True)
class Share:
    """Parameters on one GPU, before ZeRO shards them."""

    layer: float  # of one layer, its experts included
    layer_experts: float
    layer_adapters: float  # LoRA's, beside `layer`
    embedding: float
    head: float
    vocab: float  # columns of the logits
    logit_bytes: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Stage:
    rank: int
    layers: int
    first: bool
    last: bool
    count: int  # ranks that this one stands for
    tables: float  # parameters of the embedding and the output layer
    parameters: float  # of the base model
    trained: float
    trained_shard: float  # what is left of `trained` on one GPU where ZeRO shards it


def linears(shape: Shape) -> list[Linear]:
    hidden, ffn = shape.hidden, shape.ffn_hidden
    return [
        Linear("q", hidden, shape.q_width),
        Linear("k", hidden, shape.kv_width),
        Linear("v", hidden, shape.kv_width),
        Linear("o", shape.q_width, hidden),
        *([Linear("gate", hidden, ffn)] if shape.gated else []),
        Linear("up", hidden, ffn),
        Linear("down", ffn, hidden),
    ]


def adapter_parameters(job: Job) -> int:
    """Of one layer."""
    return sum(
        job.lora_rank * (each.inputs + each.outputs) * (job.shape.experts if each.in_mlp else 1)
        for each in linears(job.shape)
        if each.name in job.lora_targets
    )


@reads(*GRID)
def share_of(job: Job, layout: Layout) -> Share:
    shape, code = job.shape, code_of(job, layout.framework)
    parts = layout.tp // layout.tp_depth  # 2.5d repeats the weights at each depth
    replicated = 2 * shape.norm_parameters + shape.router_parameters
    # With fewer KV heads than ranks, each rank keeps a whole head.
    kv_heads_repeated = max(0, parts - shape.kv_heads) if layout.tp_mode == "1d" else 0
    attention = shape.attention_parameters + 2 * kv_heads_repeated * shape.head_dim * shape.hidden
    experts = shape.experts * shape.expert_parameters / (parts * layout.ep)
    vocab = shape.vocab
    if frameworks()[layout.framework].pads_vocabulary:
        vocab += -vocab % (VOCABULARY_MULTIPLE * parts)
    table_parts = parts if code.split_logit_bytes else 1
    table = vocab * shape.hidden / table_parts
    logit_bytes = (table_parts > 1 and code.split_logit_bytes) or code.logit_bytes
    return Share(
        layer=attention / parts + experts + replicated,
        layer_experts=experts if shape.is_moe else 0.0,
        layer_adapters=adapter_parameters(job) / parts,
        embedding=table + shape.learned_positions * shape.hidden,
        head=table,
        vocab=vocab / table_parts,
        logit_bytes=max(logit_bytes, 2 * job.value_bytes),
    )


@reads(*GRID, "pp", "stage_layers", "dp", "cp")
def stages_of(job: Job, layout: Layout) -> list[Stage]:
    """The first rank, the last, and the earliest middle rank of each size."""
    pp = layout.pp
    split = layout.stage_layers or (job.shape.layers // pp,) * pp
    middle = split[1:-1]
    counts = {0: 1, pp - 1: 1} | {middle.index(n) + 1: middle.count(n) for n in set(middle)}
    return [_stage(job, layout, rank, split[rank], counts[rank]) for rank in sorted(counts)]


def passes_in_flight(layout: Layout, rank: int) -> float:
    """Micro-batches whose activations a rank holds at once, in units of all its layers.

    Source: Megatron-LM, core/pipeline_parallel/schedules.py (the warm-up of 1F1B).
    """
    chunks, waiting = layout.virtual_stages, layout.pp - rank - 1
    if chunks == 1:
        return min(layout.accumulation, waiting + 1)
    return min(layout.accumulation, (2 * waiting + (chunks - 1) * layout.pp + 1) / chunks)


def _stage(job: Job, layout: Layout, rank: int, layers: int, count: int) -> Stage:
    share = share_of(job, layout)
    first, last = rank == 0, rank == layout.pp - 1
    own_head = last and not (first and job.shape.tied_embeddings)
    tables = first * share.embedding + own_head * share.head
    parameters = layers * share.layer + tables
    trained = layers * share.layer_adapters if job.lora_rank else parameters
    # Fewer ranks hold the same expert, so ZeRO shards experts less.
    experts = 0.0 if job.lora_rank else layers * share.layer_experts
    expert_shards = max(1.0, layout.shards / layout.ep)
    return Stage(
        rank=rank,
        layers=layers,
        first=first,
        last=last,
        count=count,
        tables=tables,
        parameters=parameters,
        trained=trained,
        trained_shard=(trained - experts) / layout.shards + experts / expert_shards,
    )
