"""What a framework and a GPU can run. The search, the exports and the rewrites all ask these.

A rule returns its reason for refusing a layout, or None. One that only a single tool has is in
that tool's `RULES`. A software setting is checked only where the user named it, since its default
is what the framework launches.
"""

from collections.abc import Iterable
from dataclasses import replace

from autotune.frameworks import transformers_model
from autotune.frameworks.export import Refusal
from autotune.frameworks.hyperparameters import traits
from autotune.frameworks.profile import Rule, framework, own_rules
from autotune.frameworks.software import applying, expert_tp, software_of
from autotune.specs.hardware.cluster import generations
from autotune.specs.settings.training import Job, Layout

# The settings that a framework lacks altogether if its profile lists one value for them.
_FEATURES = {
    "tp": "tensor parallelism",
    "pp": "pipeline parallelism",
    "cp": "context parallelism",
    "ep": "expert parallelism",
    "virtual_stages": "virtual stages",
    "sequence_parallel": "sequence parallelism",
}
# The settings whose values may need a kernel that only some generations of GPU have.
_NEED_KERNELS = ("attention_kernel", "fp8_recipe", "dispatcher")


def enforce(job: Job, layout: Layout, name: str) -> Layout:
    """Returns the layout on framework `name`, or raises a Refusal. The batch is not looked at."""
    own = replace(
        layout,
        framework=name,
        # A layout that was given by hand may have settings with nothing to act on.
        tp_mode=layout.tp_mode if layout.tp > 1 else "1d",
        tp_depth=layout.tp_depth if layout.tp > 1 else 1,
        sequence_parallel=layout.splits_sequence,
        virtual_stages=layout.chunks_per_rank,
    )
    if reason := first_refusal((*GRID_RULES, *STATE_RULES), job, own):
        raise Refusal(reason)
    return own


def first_refusal(rules: Iterable[Rule], job: Job, layout: Layout) -> str | None:
    for rule in rules:
        if reason := rule(job, layout):
            return reason
    return None


def _lacking(layout: Layout, keys: Iterable[str]) -> str | None:
    """Refuses the first of these settings whose value the framework's profile does not list."""
    profile = framework(layout.framework)
    for key in keys:
        value, offered = getattr(layout, key), profile.runs.get(key)
        if offered is None or value is None or value in offered:
            continue
        if key in profile.why_not:
            return profile.why_not[key].format(value)
        if key == "tp_mode":
            return f"{profile.title} has no {value} tensor parallelism"
        if not offered or key in _FEATURES:
            return f"{profile.title} has no {_FEATURES.get(key, key)}"
        listed = " or ".join(str(each).lower() for each in offered)
        return f"{profile.title} takes {key} {listed}, not {str(value).lower()}"
    return None


def _lacks(*keys: str) -> Rule:
    return lambda job, layout: _lacking(layout, keys)


def _job_refusal(job: Job, layout: Layout) -> str | None:
    profile = framework(layout.framework)
    if job.precision not in profile.runs.get("precision", [job.precision]):
        return f"{profile.title} does not train in {job.precision}"
    if job.lora_rank and not profile.runs_transformers_models:
        return "LoRA is planned for DeepSpeed and native torch only"
    if job.weight_bits < 16 and job.precision in ("fp8", "fp4"):
        return f"bitsandbytes multiplies its weights in 16 bits, not in {job.precision}"
    if job.optimizer not in profile.runs.get("optimizer", [job.optimizer]):
        return f"{profile.title} has no {job.optimizer}"
    if job.optimizer == "adamw-bf16" and job.precision in ("fp16", "fp32"):
        return f"adamw-bf16 keeps the weights in bf16, so it cannot train in {job.precision}"
    if job.mtp_layers and "mtp_layers" in profile.runs:
        return f"{profile.title} does not train extra prediction layers"
    return None


def software_refusal(job: Job, layout: Layout) -> str | None:
    named = applying(job, layout)
    if not named:
        return None
    if reason := _lacking(layout, named):
        return reason
    gpu, kernel = job.cluster.gpu, named.get("attention_kernel")
    for key in filter(named.get, _NEED_KERNELS):
        able = [name for name, each in generations().items() if named.get(key) in each.runs]
        if able and gpu.generation not in able:
            needed = (
                f"{able[0].title()} or later" if able[2:] else " or ".join(map(str.title, able))
            )
            return f"{key} {named[key]} does not run on {gpu.name}: it needs {needed}"
    if named.get("fused_loss") == "chunked" and software_of(job, layout).implementation == "native":
        return "the chunked loss is TRL's own, which runs transformers' model code"
    if kernel and job.attention != "flash":
        return f"attention_kernel {kernel} is a kernel of flash attention, not of eager"
    if kernel not in (None, "sdpa") and job.precision == "fp32":
        return "FlashAttention needs 16 bits"
    if named.get("grad_precision") == "bf16" and job.precision == "fp32":
        return "fp32 training has fp32 gradients"
    if named.get("dispatcher", "alltoall") != "alltoall" and gpu.link != "nvlink":
        return f"dispatcher {layout.dispatcher} needs NVLink, which {gpu.name} lacks"
    if named.get("tp_overlap") and not layout.splits_sequence:
        return "tp_overlap needs sequence parallelism"
    if job.on_cpu and named.get("cuda_graphs", "none") != "none":
        return "CPU ranks have no CUDA graphs"
    if job.on_cpu and named.get("activation_offload"):
        return "CPU ranks keep their activations on the host already"
    return None


def fixed_gradients(job: Job, layout: Layout) -> str | None:
    """A rule for the frameworks that have no switch for the gradients' precision."""
    if layout.grad_precision is None:
        return None
    usual = software_of(job, replace(layout, grad_precision=None)).grad_precision
    if layout.grad_precision == usual:
        return None
    title = framework(layout.framework).title
    return f"{title} has no switch for grad_precision, which is {usual} with these weights"


def partial_refusal(job: Job, layout: Layout) -> str | None:
    """Of sharding over some of the replicas, and of recomputing some of the layers."""
    if layout.recompute_layers is not None:
        if layout.recompute != "full":
            return "recompute_layers needs recompute full"
        most = max(map(len, layout.chunk_layers(job.architecture.layers)))
        if layout.recompute_layers > most:
            return f"recompute_layers {layout.recompute_layers} is more than a stage's {most}"
        if layout.recompute_layers < most and (reason := _lacking(layout, ["recompute_layers"])):
            return reason
    if layout.dp_shard is None or layout.dp_shard == layout.shards:
        return None
    if not layout.zero:
        return "dp_shard needs a ZeRO stage"
    if layout.shards % layout.dp_shard:
        return f"dp_shard {layout.dp_shard} does not divide dp x cp, {layout.shards}"
    if layout.dp_shard == 1:
        return "dp_shard 1 shards nothing, which is zero 0"
    return _lacking(layout, ["dp_shard"])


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


def _tensor_grid(job: Job, layout: Layout) -> str | None:
    if (reason := impossible_grid(layout)) or layout.tp_mode == "1d":
        return reason
    if layout.grid_side < 2:
        return f"{layout.tp_mode} needs a grid at least 2 wide, which tp {layout.tp} is not"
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
    pieces = cp if ulysses and framework(layout.framework).runs_transformers_models else 2 * cp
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
    if not layers:  # the model is unknown
        return "virtual stages need a pipeline" if layout.virtual_stages > 1 and pp == 1 else None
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


def batch_refusal(job: Job, layout: Layout) -> str | None:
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
    return _lacking(layout, ["accumulation"])


def _of_model_code(kind: str) -> Rule:
    """Returns transformers' own rule of this kind, for the layouts that run its model code."""

    def rule(job: Job, layout: Layout) -> str | None:
        applies = transformers_model.is_used(job, layout)
        return getattr(own_rules("transformers"), kind)(job, layout) if applies else None

    return rule


# In the order in which a search chooses the settings, so that it can drop a whole branch at once.
GRID_RULES: tuple[Rule, ...] = (
    _tensor_grid,
    _lacks("tp_mode", *_FEATURES),
    _job_refusal,
    software_refusal,
    _of_model_code("grid"),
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
    _of_model_code("states"),
)
