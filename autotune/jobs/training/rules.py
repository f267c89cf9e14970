"""Whether a framework really runs a layout. Each rule returns its reason, or None.

The rules come in the order in which a search chooses the settings, so that it can drop a whole
branch at once. A rule that only one framework has is in that framework's module.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from autotune.frameworks import unported
from autotune.frameworks.export import Refusal
from autotune.frameworks.profile import (
    Rule,
    framework,
    frameworks,
    module_of,
    own_rules,
)
from autotune.frameworks.software import software_of
from autotune.frameworks.support import (
    expert_tp,
    job_refusal,
    lacking,
    partial_refusal,
    software_refusal,
)
from autotune.frameworks.traits import traits
from autotune.specs.settings.training import Job, Layout

# These optimizers work on whole matrices or come from other packages, unless Megatron has them.
_DATA_PARALLEL_OPTIMIZERS = ("adamw-8bit", "adafactor", "muon")


def refusal(job: Job, layout: Layout) -> str | None:
    return first_refusal((*GRID_RULES, *STATE_RULES, *BATCH_RULES), job, layout)


@lru_cache(maxsize=256)
def needs_porting(job: Job, name: str) -> str | None:
    """Why the framework's own export could not build this model, whatever the layout.

    A user who names the framework may have their own model code, so this is not a refusal.
    """
    if not framework(name).runs_unported and (
        job.sample_lengths or job.packing or job.image_tokens
    ):
        return "its export trains on rows of text that all have one length"
    check = getattr(module_of(name), "check_model", None)
    try:
        if check:
            check(job)
    except Refusal as refused:
        return refused.reason
    return None


@lru_cache(maxsize=256)
def has_native(job: Job, name: str) -> bool:
    """Whether a framework that takes transformers' model also has code of its own for it."""
    return any(
        has_model(job)
        for target in framework(name).targets
        if (has_model := getattr(module_of(target), "has_model", None))
    )


def first_refusal(rules: Sequence[Rule], job: Job, layout: Layout) -> str | None:
    for rule in rules:
        if reason := rule(job, layout):
            return reason
    return None


def default_framework(job: Job, settings: Mapping[str, Any]) -> str:
    """Returns the first framework that runs these settings, else the generic profile."""
    for name, profile in frameworks().items():
        if profile.searched and not refusal(job, Layout(framework=name, **settings)):
            return name
    return "other" if settings.get("tp_mode", "1d") == "1d" else "colossalai"


def impossible_grid(layout: Layout) -> str | None:
    if layout.tp_mode != "2.5d" and layout.tp_depth > 1:
        return f"tp_depth belongs to 2.5d, not {layout.tp_mode}"
    if layout.tp_mode == "1d":
        return None
    tp, side, depth = layout.tp, layout.grid_side, layout.tp_depth
    if layout.tp_mode == "2d" and side**2 != tp:
        return f"2d needs a square; {tp} is not one"
    if layout.tp_mode == "2.5d" and depth * side**2 != tp:
        return f"2.5d needs its depth, {depth}, times a square; {tp} is not that"
    if layout.tp_mode == "3d" and side**3 != tp:
        return f"3d needs a cube; {tp} is not one"
    return None


def _lacks(*keys: str) -> Rule:
    return lambda job, layout: lacking(layout.framework, layout, keys)


def _tensor_grid(job: Job, layout: Layout) -> str | None:
    if (reason := impossible_grid(layout)) or layout.tp_mode == "1d":
        return reason
    if layout.grid_side < 2:
        return f"{layout.tp_mode} needs a grid at least 2 wide, which tp {layout.tp} is not"
    return None


def _job_kind(job: Job, layout: Layout) -> str | None:
    if layout.tp_mode != "1d" and not traits(job).dense_gpt:
        return f"{layout.tp_mode} has layers for dense GPT-family models only"
    if not framework(layout.framework).runs_unported:
        return None
    if job.lora_rank and layout.implementation == "native":
        return "LoRA is planned for transformers' own model code, with peft"
    if job.lora_rank or job.optimizer in _DATA_PARALLEL_OPTIMIZERS:
        what = "LoRA" if job.lora_rank else job.optimizer
        if layout.tp * layout.pp * layout.ep > 1:
            return f"{what} is planned with data and context parallelism only"
    return None


def _task(job: Job, layout: Layout) -> str | None:
    if job.task == "lm":
        return None
    if not unported.holds(job, layout):
        return f"{job.task.upper()} is planned for transformers' model code, on torch or DeepSpeed"
    if layout.dp < job.cluster.gpus or layout.ep > 1:
        return f"{job.task.upper()} is planned with data parallelism only"
    return None


def generation_refusal(job: Job, layout: Layout) -> str | None:
    tp = layout.vllm_tp
    if job.generation != "colocate":
        if tp or layout.gpu_memory_utilization or layout.vllm_sleep:
            return (
                "gpu_memory_utilization, vllm_tp and vllm_sleep belong to task grpo with "
                "generation colocate"
            )
    elif tp and job.cluster.ranks_per_node % tp:
        return f"vllm_tp {tp} does not divide a node's {job.cluster.ranks_per_node} GPUs"
    elif tp and job.shape.heads % tp:
        return f"{job.shape.heads} heads do not split across vllm_tp {tp}"
    return None


def _tensor_split(job: Job, layout: Layout) -> str | None:
    tp = layout.tp
    if layout.tp_mode == "1d":
        repeats = framework(layout.framework).repeats_kv_heads
        splits = [
            (name, width, tp)
            for name, width in traits(job).widths
            if not (name == "KV heads" and repeats and tp % width == 0)
        ]
    else:
        side = layout.grid_side
        widths = [*traits(job).widths, ("hidden columns", job.architecture.hidden)]
        splits = [(name, width, side if "heads" in name else side**2) for name, width in widths]
        splits = [split for split in splits if split[0] != "KV heads"]
    for name, width, parts in splits:
        if width % parts:
            return f"{width} {name} do not split across {parts} tensor ranks"
    return None


def _sequence_split(job: Job, layout: Layout) -> str | None:
    if layout.cp > 1 and (reason := _context_split(job, layout)):
        return reason
    if not layout.sequence_parallel:
        return None
    if layout.tp == 1 or layout.tp_mode != "1d":
        return "sequence parallelism needs 1d tensor parallelism"
    if (job.seq_len // layout.cp) % layout.tp:
        return f"{job.seq_len // layout.cp} tokens do not split across {layout.tp} tensor ranks"
    return None


def _context_split(job: Job, layout: Layout) -> str | None:
    cp, ulysses = layout.cp, software_of(job, layout).cp_mode == "ulysses"
    # Megatron balances its causal attention over two chunks a rank, in either mode.
    pieces = cp if ulysses and framework(layout.framework).runs_unported else 2 * cp
    if job.seq_len % pieces:
        return f"cp {cp} cuts a sequence in {pieces}, and {job.seq_len} does not cut"
    if job.attention != "flash":
        return "context parallelism needs flash attention"
    if not traits(job).causal:
        return "context parallelism is planned for causal decoders only"
    ranks = cp * layout.tp
    for name, heads in traits(job).widths if ulysses else ():
        repeated = name == "KV heads" and layout.framework == "deepspeed" and ranks % heads == 0
        if "heads" in name and heads % ranks and not repeated:
            return f"Ulysses cannot split {heads} {name} across {ranks} ranks"
    return None


def _pipeline_split(job: Job, layout: Layout) -> str | None:
    layers, pp, split = job.architecture.layers, layout.pp, layout.stage_layers
    if pp > layers:
        return f"{layers} layers cannot fill {pp} stages"
    if split and (len(split) != pp or sum(split) != layers or 0 in split):
        return f"stage_layers does not put {layers} layers on {pp} stages"
    if split and layout.tp_mode != "1d":
        return f"{layers} layers do not split evenly over {pp} stages"
    if layout.virtual_stages == 1:
        return None
    if pp == 1:
        return "virtual stages need a pipeline"
    if layout.tp_mode != "1d":
        return f"{layout.tp_mode} has no virtual stages"
    chunks = layout.virtual_stages
    if framework(layout.framework).uneven_chunks:
        fewest = min(split) if split else layers // pp
        if fewest < chunks:
            return f"a stage of {fewest} layer(s) cannot fill {chunks} virtual stages"
    elif split or layers % (pp * chunks):
        return f"{layers} layers do not split evenly into {pp * chunks} chunks"
    return None


def _expert_split(job: Job, layout: Layout) -> str | None:
    """Experts are folded over all the ranks of a stage, whatever attention does with them."""
    experts, ep, tensor = job.architecture.experts, layout.ep, expert_tp(layout)
    if experts % ep:
        return f"{experts} expert(s) do not split across {ep} ranks"
    if experts == 1:
        return None
    profile, ranks = framework(layout.framework), layout.shards * layout.tp
    if tensor != layout.tp and "ep" in profile.runs:
        return f"{profile.title} splits its experts as it does attention, so expert_tp must be tp"
    if ranks % (ep * tensor):
        return f"ep {ep} x expert_tp {tensor} does not divide the {ranks} GPUs of a stage"
    for width in traits(job).expert_widths:
        if width % tensor:
            return f"{width} expert columns do not split across {tensor} tensor ranks"
    needs_sequence_parallel = profile.experts_need_sequence_parallel or tensor != layout.tp
    if needs_sequence_parallel and layout.tp > 1 and not layout.sequence_parallel:
        return "experts under tensor parallelism need sequence parallelism"
    return None


def _sharding(job: Job, layout: Layout) -> str | None:
    if layout.tp_mode != "1d" and (layout.zero or layout.offload != "none"):
        return f"{layout.tp_mode} runs without ZeRO or offload"
    profile = framework(layout.framework)
    if layout.pp > 1 and layout.zero > 1 and not profile.fsdp:
        return f"{profile.title} has no ZeRO-{layout.zero} in a pipeline"
    if job.optimizer == "adafactor" and layout.zero:
        return "adafactor factors whole matrices, which ZeRO would cut up"
    if job.weight_bits == 8 and layout.shards_weights:
        return "8-bit weights cannot be sharded"
    return None


def _offload(job: Job, layout: Layout) -> str | None:
    if layout.offload == "none":
        return None
    profile = framework(layout.framework)
    if job.optimizer not in ("adamw", "adamw-bf16"):
        return f"{job.optimizer} has no kernel for the host, so it cannot be offloaded"
    if job.weight_bits < 16 and not profile.fsdp:
        return "only FSDP offloads quantised weights"
    if layout.zero == 0:
        return "offload needs a ZeRO stage"
    if layout.offload == "full" and layout.zero < 3 and not profile.fsdp:
        return "offloading the weights needs ZeRO-3"
    return None


def _if_unported(rule: Rule) -> Rule:
    return lambda job, layout: rule(job, layout) if unported.holds(job, layout) else None


def _batch_split(job: Job, layout: Layout) -> str | None:
    if layout.dp * layout.micro_batch * layout.accumulation != job.global_batch:
        per_pass = f"dp {layout.dp} x micro-batch {layout.micro_batch}"
        return f"a global batch of {job.global_batch} does not split into {per_pass}"
    if job.generated % (layout.dp * layout.micro_batch):
        per_pass = f"dp {layout.dp} x micro-batch {layout.micro_batch}"
        return f"a generation batch of {job.generated} does not split into {per_pass}"
    if layout.tp_mode != "1d":
        side = layout.grid_side
        parts = side**2 if layout.tp_mode == "3d" else side * layout.tp_depth
        if layout.micro_batch % parts:
            return f"{layout.tp_mode} at tp {layout.tp} needs a micro-batch divisible by {parts}"
    if layout.virtual_stages > 1 and layout.accumulation % layout.pp:
        return f"interleaving needs the micro-batches in rounds of pp {layout.pp}"
    if (
        layout.accumulation < layout.pp
        and (profile := framework(layout.framework)).needs_full_pipeline
    ):
        return f"{profile.title} needs a micro-batch for each of {layout.pp} stages"
    return None


GRID_RULES: tuple[Rule, ...] = (
    _tensor_grid,
    _lacks("tp_mode", "tp", "pp", "virtual_stages", "cp", "ep", "sequence_parallel"),
    job_refusal,
    _job_kind,
    _task,
    generation_refusal,
    software_refusal,
    _if_unported(unported.grid_refusal),
    _tensor_split,
    _sequence_split,
    _pipeline_split,
    _expert_split,
    lambda job, layout: own_rules(layout.framework).grid(job, layout),
)
STATE_RULES: tuple[Rule, ...] = (
    _lacks("zero", "offload", "recompute"),
    partial_refusal,
    _sharding,
    lambda job, layout: own_rules(layout.framework).states(job, layout),
    _offload,
    _if_unported(unported.states_refusal),
)
BATCH_RULES: tuple[Rule, ...] = (_batch_split, _lacks("accumulation"))
