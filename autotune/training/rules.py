"""Whether a framework really runs a layout. Each rule returns its reason, or None.

The rules come in the order in which a search chooses the settings, so that it can drop a whole
branch at once. A rule that only one framework has is in that framework's module.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.frameworks.profile import framework, frameworks, own_rules, runs_unported
from autotune.settings.training import Job, Layout

Rule = Callable[[Job, Layout], str | None]


def refusal(job: Job, layout: Layout) -> str | None:
    return first_refusal((*GRID_RULES, *STATE_RULES, *BATCH_RULES), job, layout)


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
    def rule(job: Job, layout: Layout) -> str | None:
        profile = framework(layout.framework)
        for key in keys:
            value, offered = getattr(layout, key), profile.runs.get(key)
            if offered is not None and value not in offered:
                listed = " or ".join(str(each).lower() for each in offered)
                return f"{profile.title} takes {key} {listed}, not {str(value).lower()}"
        return None

    return rule


def _tensor_grid(job: Job, layout: Layout) -> str | None:
    if (reason := impossible_grid(layout)) or layout.tp_mode == "1d":
        return reason
    if layout.grid_side < 2:
        return f"{layout.tp_mode} needs a grid at least 2 wide, which tp {layout.tp} is not"
    return None


def _job_kind(job: Job, layout: Layout) -> str | None:
    profile = framework(layout.framework)
    if job.precision == "fp8" and not profile.fp8:
        return f"{profile.title} does not train in fp8"
    if layout.tp_mode != "1d" and (job.shape.gated or job.shape.is_moe):
        return f"{layout.tp_mode} has layers for dense GPT-family models only"
    if job.lora_rank or job.optimizer != "adamw":
        what = "LoRA" if job.lora_rank else job.optimizer
        if not profile.runs_unported:
            return f"{what} is planned for DeepSpeed and native torch only"
        if layout.tp * layout.pp * layout.cp * layout.ep > 1:
            return f"{what} is planned with data parallelism only"
    return None


def _unported(job: Job, layout: Layout) -> str | None:
    if not runs_unported(job, layout.framework):
        return None
    if layout.pp * layout.cp * layout.ep > 1 or layout.sequence_parallel:
        return "a transformers model must be ported for pp, cp, ep or sequence parallelism"
    return None


def _tensor_split(job: Job, layout: Layout) -> str | None:
    shape, tp = job.shape, layout.tp
    if layout.tp_mode == "1d":
        widths = {"heads": (shape.heads, tp), "FFN columns": (shape.ffn_hidden, tp)}
        if not (framework(layout.framework).repeats_kv_heads and tp % shape.kv_heads == 0):
            widths["KV heads"] = (shape.kv_heads, tp)
    else:
        side = layout.grid_side
        widths = {"heads": (shape.heads, side), "FFN columns": (shape.ffn_hidden, side**2)}
        widths["hidden columns"] = (shape.hidden, side**2)
    for name, (width, parts) in widths.items():
        if width % parts:
            return f"{width} {name} do not split across {parts} tensor ranks"
    return None


def _sequence_split(job: Job, layout: Layout) -> str | None:
    if layout.cp > 1 and job.seq_len % (2 * layout.cp):
        return f"cp {layout.cp} cuts a sequence in {2 * layout.cp}, and {job.seq_len} does not cut"
    if layout.cp > 1 and job.attention != "flash":
        return "context parallelism needs flash attention"
    if not layout.sequence_parallel:
        return None
    if layout.tp == 1 or layout.tp_mode != "1d":
        return "sequence parallelism needs 1d tensor parallelism"
    if (job.seq_len // layout.cp) % layout.tp:
        return f"{job.seq_len // layout.cp} tokens do not split across {layout.tp} tensor ranks"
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
    # Megatron's pipeline layout may leave some chunks a layer short, as Llama 3's ends were.
    uneven = framework(layout.framework).uneven_chunks
    if split and uneven and max(split) % chunks == 0 and min(split) >= chunks:
        return None
    if split or layers % (pp * chunks):
        return f"{layers} layers do not split evenly into {pp * chunks} chunks"
    return None


def _expert_split(job: Job, layout: Layout) -> str | None:
    experts, ep = job.architecture.experts, layout.ep
    if experts % ep:
        return f"{experts} expert(s) do not split across {ep} ranks"
    if layout.dp % ep:
        return f"ep {ep} does not divide dp {layout.dp}"
    needs_sequence_parallel = (
        experts > 1 and framework(layout.framework).experts_need_sequence_parallel
    )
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
    if job.weight_bits == 8 and layout.zero > (0 if profile.fsdp else 2):
        return "8-bit weights cannot be sharded"
    return None


def _offload(job: Job, layout: Layout) -> str | None:
    if layout.offload == "none":
        return None
    if job.optimizer != "adamw" or job.weight_bits < 16:
        return "offload needs plain AdamW and unquantised weights"
    if layout.zero == 0:
        return "offload needs a ZeRO stage"
    if layout.offload == "full" and layout.zero < 3 and not framework(layout.framework).fsdp:
        return "offloading the weights needs ZeRO-3"
    return None


def _recompute(job: Job, layout: Layout) -> str | None:
    if runs_unported(job, layout.framework) and layout.recompute == "selective":
        return "transformers recomputes whole layers or nothing"
    return None


def _batch_split(job: Job, layout: Layout) -> str | None:
    if layout.dp * layout.micro_batch * layout.accumulation != job.global_batch:
        per_pass = f"dp {layout.dp} x micro-batch {layout.micro_batch}"
        return f"a global batch of {job.global_batch} does not split into {per_pass}"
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
    _job_kind,
    _unported,
    _tensor_split,
    _sequence_split,
    _pipeline_split,
    _expert_split,
    lambda job, layout: own_rules(layout.framework).grid(job, layout),
)
STATE_RULES: tuple[Rule, ...] = (
    _lacks("zero", "offload", "recompute"),
    _sharding,
    lambda job, layout: own_rules(layout.framework).states(job, layout),
    _offload,
    _recompute,
)
BATCH_RULES: tuple[Rule, ...] = (_batch_split, _lacks("accumulation"))
