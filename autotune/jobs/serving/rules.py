"""Whether an engine really runs a sharding. Each rule returns its reason, or None."""

from autotune.frameworks.engines.profile import engine
from autotune.specs.settings.serving import Job, Sharding

_FP8_BLOCK = 128  # of the published block-wise checkpoints, such as DeepSeek's and Qwen's


def impossible_split(job: Job, sharding: Sharding) -> str | None:
    model, (tp, pp, ep, copies, *_) = job.architecture, sharding
    if pp > model.layers:
        return f"{model.layers} layers do not fill {pp} pipeline stages"
    for name, count in (("ep", ep), ("attention_dp", copies)):
        if tp % count:
            return f"{name} {count} shares out the GPUs of tp, and does not divide tp {tp}"
    if ep > model.experts:
        experts = f"only {model.experts}" if model.experts > 1 else "no"
        return f"ep {ep} shares out experts, and the model has {experts} experts"
    if job.shape.heads % sharding.attention_tp:
        return f"{job.shape.heads} heads do not split across {sharding.attention_tp} tensor ranks"
    return None


def refusal(job: Job, sharding: Sharding) -> str | None:
    rules = (impossible_split, _engine_modes, _uneven_layers, _uneven_experts, _uneven_nodes)
    return next(filter(None, (rule(job, sharding) for rule in rules)), None)


def _engine_modes(job: Job, sharding: Sharding) -> str | None:
    profile, (tp, pp, ep, copies, *_) = engine(job.engine), sharding
    if tp > 1 and pp > 1 and not profile.tp_with_pp:
        return f"{profile.title} splits by tp or by pp, never by both"
    for name, count, mode in (
        ("ep", ep, profile.ep),
        ("attention_dp", copies, profile.attention_dp),
    ):
        if count > 1 and mode == "none":
            return f"{profile.title} has no {name}"
        if 1 < count < tp and mode == "all":
            return f"on {profile.title}, {name} is either 1 or all of tp"
    if copies > 1 and job.architecture.experts == 1:
        return "without experts to share, copies of attention are plain replicas"
    return None


def _uneven_layers(job: Job, sharding: Sharding) -> str | None:
    ranks, kv_heads = sharding.attention_tp, job.architecture.cache_heads
    if kv_heads and kv_heads % ranks and ranks % kv_heads:
        return f"{kv_heads} KV heads neither split nor repeat evenly across {ranks} ranks"
    for width in _inputs_cut(job, routed=False):
        if width % ranks and job.engine != "builtin":
            return f"a layer {width} wide does not split across {ranks} tensor ranks"
    return None


def _uneven_experts(job: Job, sharding: Sharding) -> str | None:
    experts, ranks = job.architecture.experts, sharding.expert_tp
    if experts % sharding.ep:
        return f"{experts} experts do not split evenly over ep {sharding.ep}"
    block = _fp8_block(job) if engine(job.engine).paged else 1
    for width in _inputs_cut(job, routed=True):
        if width % ranks and job.engine != "builtin":
            return f"an expert {width} wide does not split across {ranks} tensor ranks"
        if width % block == 0 and width // ranks % block:
            return (
                f"an expert {width} wide, cut over {ranks} GPUs, breaks the blocks of {block} that "
                "fp8 checkpoints are scaled in; raise ep"
            )
    return None


def _uneven_nodes(job: Job, sharding: Sharding) -> str | None:
    per_node, (tp, pp, *_) = job.cluster.gpus_per_node, sharding
    if tp * pp > per_node and (tp * pp % per_node or (per_node % tp and tp % per_node)):
        return f"tp {tp} x pp {pp} does not fill whole nodes of {per_node} GPUs"
    return None


def _inputs_cut(job: Job, *, routed: bool) -> set[int]:
    """Returns the inner widths of the routed experts, or of the other parts."""
    linears = (each for block in job.architecture.kinds for each in block.linears)
    return {e.inputs for e in linears if e.cut == "inputs" and (e.experts > 1) == routed}


def _fp8_block(job: Job) -> int:
    """An unseen fp8 checkpoint is taken to be block-wise, as most with experts are."""
    if job.precision != "fp8":
        return 1
    return (job.model.fp8_block or 1) if job.model.weight_precision == "fp8" else _FP8_BLOCK
