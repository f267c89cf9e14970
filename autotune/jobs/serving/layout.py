"""Complete a layout from the settings that were given, and place its replicas on the GPUs."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engines.profile import engine
from autotune.frameworks.llamacpp.placement import placement
from autotune.jobs.serving.rules import impossible_split
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import stated
from autotune.specs.settings.serving import Job, Layout, Sharding

SHARED_HOST = "replicas that keep weights in RAM would share its bandwidth, so a node takes one"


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
