"""A layout: how the model is split, how often it is repeated, and how many sequences it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from autotune.errors import InvalidInput
from autotune.hardware.cluster import Cluster
from autotune.inputs.values import given, integer
from autotune.serving.job import Job

MAX_COUNT = 2**24


@dataclass(frozen=True, kw_only=True, slots=True)
class Layout:
    tp: int = 1
    pp: int = 1
    replicas: int = 1
    max_batch: int  # the most sequences in flight on one replica, over all its stages
    concurrency: int  # sequences in flight over all replicas; those past max_batch wait

    @property
    def replica_gpus(self) -> int:
        return self.tp * self.pp

    @property
    def gpus(self) -> int:
        return self.replica_gpus * self.replicas

    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in LAYOUT_KEYS}


LAYOUT_KEYS = tuple(field.name for field in fields(Layout))


def setting(key: str, value: Any) -> int:
    return integer(key, value, high=MAX_COUNT)


def settings_in(values: Mapping[str, Any]) -> dict[str, int]:
    return {key: setting(key, value) for key, value in given(values).items() if key in LAYOUT_KEYS}


def layout_from(values: Mapping[str, Any], job: Job) -> Layout:
    """The layout that `values` describe, whether or not a search would propose it."""
    chosen = settings_in(values)
    tp, pp = chosen.get("tp", 1), chosen.get("pp", 1)
    if "max_batch" not in chosen and "concurrency" not in chosen:
        raise InvalidInput("Say how many sequences are in flight, with max_batch or concurrency.")
    if fault := impossible_split(job, tp, pp):
        raise InvalidInput(f"{fault}.")
    most = replicas_on(job.cluster, tp * pp)
    replicas = chosen.get("replicas", min(most, chosen.get("concurrency", most)))
    if not 1 <= replicas <= most:
        raise InvalidInput(f"{too_few_gpus(job.cluster, tp, pp, max(1, replicas))}.")
    return batched(tp, pp, replicas, chosen.get("max_batch"), chosen.get("concurrency"))


def batched(
    tp: int, pp: int, replicas: int, max_batch: int | None, concurrency: int | None
) -> Layout:
    """Either of `max_batch` and `concurrency` follows from the other."""
    concurrency = concurrency or replicas * (max_batch or 1)
    max_batch = max_batch or -(-concurrency // replicas)
    return Layout(tp=tp, pp=pp, replicas=replicas, max_batch=max_batch, concurrency=concurrency)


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


def too_few_gpus(cluster: Cluster, tp: int, pp: int, replicas: int) -> str:
    needed = gpus_for(cluster, tp * pp, replicas)
    what = (
        f"{replicas:,} replicas of tp {tp} x pp {pp} need"
        if replicas > 1
        else f"tp {tp} x pp {pp} needs"
    )
    return f"{what} {needed:,} GPUs, but there are {cluster.gpus:,}"


def impossible_split(job: Job, tp: int, pp: int) -> str | None:
    if pp > job.shape.layers:
        return f"{job.shape.layers} layers do not fill {pp} pipeline stages"
    if job.shape.heads % tp:
        return f"{job.shape.heads} heads do not split across {tp} tensor ranks"
    return None


def violation(job: Job, tp: int, pp: int) -> str | None:
    """Why the engine would refuse this split."""
    shape, per_node = job.shape, job.cluster.gpus_per_node
    if fault := impossible_split(job, tp, pp):
        return fault
    if shape.kv_heads % tp and tp % shape.kv_heads:
        return f"{shape.kv_heads} KV heads neither split nor repeat evenly across {tp} ranks"
    if shape.ffn_hidden % tp and job.engine.name != "builtin":
        return f"an MLP {shape.ffn_hidden} wide does not split across {tp} tensor ranks"
    if tp > 1 and pp > 1 and not job.engine.tp_with_pp:
        return f"{job.engine.title} splits by tp or by pp, never by both"
    if tp * pp > per_node and (tp * pp % per_node or (per_node % tp and tp % per_node)):
        return f"tp {tp} x pp {pp} does not fill whole nodes of {per_node} GPUs"
    return None


def describe(settings: Mapping[str, Any]) -> str:
    """Such as "2 replicas of tp 4 x pp 2"."""
    parts = [f"{key} {settings[key]}" for key in ("tp", "pp") if settings[key] > 1]
    split, replicas = " x ".join(parts), settings.get("replicas", 1)
    if replicas == 1:
        return split or "one GPU"
    return f"{replicas:,} replicas of {split}" if split else f"{replicas:,} unsplit replicas"


def describe_with_batch(settings: Mapping[str, Any]) -> str:
    text = f"{describe(settings)}, max batch {settings['max_batch']:,}"
    if settings["concurrency"] != settings["max_batch"]:
        text += f", {settings['concurrency']:,} in flight"
    return text


def needs_more_memory(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Whether `a` surely needs at least the memory of `b`, so that b's OOM implies a's."""
    same_split = (a["tp"], a["pp"]) == (b["tp"], b["pp"])
    loads = [min(each["max_batch"], each["concurrency"] / each["replicas"]) for each in (a, b)]
    return same_split and a["max_batch"] >= b["max_batch"] and loads[0] >= loads[1]
