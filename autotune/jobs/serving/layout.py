"""A serving layout: the rules that it must keep, its completion, its GPUs and its name."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engines.profile import engine
from autotune.frameworks.llamacpp.placement import placement
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import stated
from autotune.specs.settings.serving import Job, Layout, Sharding
from autotune.trials.command import as_text

_FP8_BLOCK = 128  # of the published block-wise checkpoints, such as DeepSeek's and Qwen's

SHARED_HOST = "replicas that keep weights in RAM would share its bandwidth, so a node takes one"

# llama.cpp's users know its placements by these flags.
_PLACEMENT = {
    "gpu_layers": "-ngl",
    "cpu_moe_layers": "-ncmoe",
    "max_batched_tokens": "-ub",
    "threads": "-t",
}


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


def layout_from(values: Mapping[str, Any], job: Job) -> Layout:
    """The layout that `values` describe, whether or not a search would propose it."""
    chosen = {key: within_model(job, key, value) for key, value in stated(Layout, values).items()}
    sharding = sharding_of(chosen)
    if "max_batch" not in chosen and "concurrency" not in chosen:
        if job.request_rate:
            chosen["max_batch"] = engine(job.engine).most_batch * sharding.attention_dp
        elif engine(job.engine).offloads:
            chosen["max_batch"] = 1
        else:
            raise InvalidInput(
                "Say how many sequences are in flight, with max_batch or concurrency."
            )
    if reason := impossible_split(job, sharding):
        raise InvalidInput(f"{reason}.")
    most = most_replicas(job, sharding)
    replicas = chosen.get("replicas", min(most, chosen.get("concurrency", most)))
    if 0 < most < replicas <= replicas_on(job.cluster, sharding.gpus):
        raise InvalidInput(f"{SHARED_HOST}.")
    if not 1 <= replicas <= most:
        raise InvalidInput(f"{too_few_gpus(job.cluster, sharding, max(1, replicas))}.")
    return batched(sharding, replicas, chosen.get("max_batch"), chosen.get("concurrency"))


def within_model(job: Job, key: str, value: Any) -> Any:
    """Returns a setting's value. People write 99 layers for all of them."""
    most = {"gpu_layers": job.shape.layers + 1, "cpu_moe_layers": job.shape.layers}
    return min(value, most[key]) if key in most else value


def sharding_of(values: Mapping[str, Any]) -> Sharding:
    return Sharding(**{key: values[key] for key in Sharding._fields if key in values})


def knobs_in(settings: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Returns the engine's further flags, from a config or from a trial's settings."""
    flags = {key[2:]: value for key, value in settings.items() if key.startswith("--")}
    return tuple(sorted((flags or settings.get("set") or {}).items()))


def batched(
    sharding: Sharding, replicas: int, max_batch: int | None, concurrency: int | None
) -> Layout:
    """Either of `max_batch` and `concurrency` follows from the other."""
    concurrency = concurrency or replicas * (max_batch or 1)
    max_batch = max_batch or -(-concurrency // replicas)
    return Layout(
        **sharding._asdict(), replicas=replicas, max_batch=max_batch, concurrency=concurrency
    )


def uses_host(job: Job, sharding: Sharding) -> bool:
    return engine(job.engine).offloads and placement(job, sharding).offloads


def most_replicas(job: Job, sharding: Sharding) -> int:
    room = replicas_on(job.cluster, sharding.gpus)
    return min(room, job.cluster.nodes) if uses_host(job, sharding) else room


def replicas_on(cluster: Cluster, replica_gpus: int) -> int:
    """How many there is room for. One that fits in a node is never laid across two."""
    if replica_gpus > cluster.gpus_per_node:
        return cluster.gpus // replica_gpus
    nodes, rest = divmod(cluster.gpus, cluster.gpus_per_node)
    return nodes * (cluster.gpus_per_node // replica_gpus) + rest // replica_gpus


def gpus_for(cluster: Cluster, replica_gpus: int, replicas: int) -> int:
    """The fewest GPUs on which `replicas_on` finds room for that many."""
    per_node = cluster.gpus_per_node // replica_gpus
    if not per_node:
        return replicas * replica_gpus
    full_nodes = (replicas - 1) // per_node
    return full_nodes * cluster.gpus_per_node + (replicas - full_nodes * per_node) * replica_gpus


def too_few_gpus(cluster: Cluster, sharding: Sharding, replicas: int) -> str:
    tp, pp = sharding.tp, sharding.pp
    needed = gpus_for(cluster, tp * pp, replicas)
    what = (
        f"{replicas:,} replicas of tp {tp} x pp {pp} need"
        if replicas > 1
        else f"tp {tp} x pp {pp} needs"
    )
    return f"{what} {needed:,} GPUs, but there are {cluster.gpus:,}"


def needs_more_memory(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Whether `a` surely needs at least the memory of `b`, so that b's OOM implies a's."""
    same_split = sharding_of(a)._replace(threads=None) == sharding_of(b)._replace(threads=None)
    loads = [min(each["max_batch"], each["concurrency"] / each["replicas"]) for each in (a, b)]
    return same_split and a["max_batch"] >= b["max_batch"] and loads[0] >= loads[1]


def describe(settings: Mapping[str, Any]) -> str:
    """Such as "2 replicas of tp 4 x pp 2", or "tp 8 (ep 8, attention_dp 8)"."""

    def used(*keys: str) -> list[str]:
        return [f"{key} {settings[key]}" for key in keys if settings.get(key, 1) > 1]

    split, replicas = " x ".join(used("tp", "pp")), settings.get("replicas", 1)
    if within := used("ep", "attention_dp"):
        split += f" ({', '.join(within)})"
    flags = [f"{flag} {n}" for key, flag in _PLACEMENT.items() if (n := settings.get(key))]
    if settings.get("gpu_layers") == 0:
        split = " ".join(["-ngl 0", *flags])
    elif settings.get("gpu_layers") or settings.get("cpu_moe_layers"):
        split = ", ".join(filter(None, [split, " ".join(flags)]))
    if replicas == 1:
        return split or "one GPU"
    return f"{replicas:,} replicas of {split}" if split else f"{replicas:,} unsplit replicas"


def describe_with_batch(settings: Mapping[str, Any]) -> str:
    text = f"{describe(settings)}, max batch {settings['max_batch']:,}"
    full = settings["max_batch"] * (settings["replicas"] if settings.get("request_rate") else 1)
    if settings["concurrency"] != full:
        text += f", {settings['concurrency']:,} in flight"
    return ", ".join(filter(None, [text, describe_knobs(settings)]))


def describe_knobs(settings: Mapping[str, Any]) -> str:
    pairs = knobs_in(settings)
    return ", ".join(f"{name} {'unset' if each is None else as_text(each)}" for name, each in pairs)
