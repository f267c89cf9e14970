"""Settle the cluster from what the user said, what is detected, and stated assumptions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.hardware.apple import apple_cluster, is_apple
from autotune.specs.hardware.catalogue import catalogue, find_gpu, recognise, sliced
from autotune.specs.hardware.cluster import Cluster, Entry, Gpu, instances
from autotune.specs.hardware.host import this_host
from autotune.specs.hardware.nvml import Device, visible_devices
from autotune.specs.inputs import settings
from autotune.specs.inputs.values import fold

CLUSTER_KEYS = tuple(settings.declared(Cluster))
_DEFAULT_GPU = "a100-80gb"
_DEFAULT_GPUS_PER_NODE = 8
_LEAST_HELD_GIB = 0.05  # an empty GPU reports a few MiB

# One core of a recent server, to an order of magnitude. Trials on CPU ranks test the machinery, so
# these only have to put the layouts in a sensible order; `autotune calibrate` measures them.
_CORE_TFLOPS = 0.1
_CORE_MEMORY_GB_PER_SECOND = 15.0
_GLOO_GB_PER_SECOND = 1.0


def resolve_cluster(
    values: Mapping[str, Any], *, detect: bool = True, allow_apple: bool = False
) -> Cluster:
    """Without `detect` this machine's GPUs are not looked at, as for a table of others' runs."""
    stated = _checked(settings.stated(Cluster, values))
    if is_apple(stated.get("gpu")):
        if not allow_apple:
            raise InvalidInput("On Apple's chips, autotune plans only for serving with llama.cpp.")
        return apple_cluster(stated, detect)
    instance = instances().get(stated.get("instance", ""), {})
    stated = {key: value for key, value in instance.items() if key in CLUSTER_KEYS} | stated
    if stated.get("device") == "cpu":
        return _cpu_cluster(stated)
    # Trials take the idle ones first.
    devices = sorted(visible_devices() if detect else [], key=lambda device: not device.idle)
    entry, detected, notes = _choose_gpu(stated, devices)
    gpus = stated.get("gpus") or (len(devices) if detected else instance.get("gpus_per_node"))
    if gpus is None:
        raise InvalidInput("Say how many GPUs the job has, as in --gpus 8.")

    node = {"gpus_per_node": _DEFAULT_GPUS_PER_NODE, **entry.node}
    known = set(stated)
    if detected:
        host = this_host()
        here = {"node_memory_gib": host.memory_gib, "node_cores": host.cores}
        # A workstation's one GPU says nothing about the nodes of a larger job.
        if gpus <= len(devices) or len(devices) == stated.get("gpus_per_node", len(devices)) > 2:
            node |= here | {"gpus_per_node": len(devices)}
            known |= {*here, "gpus_per_node"}
    node |= {key: stated[key] for key in node if key in stated}
    gpu = entry.gpu
    if instance and gpu.name != instance["gpu"]:
        notes.append(f"{stated['instance']} has {instance['gpu']}, but the plan is for {gpu.name}.")
    elif not instance.get("peer_to_peer", True):
        gpu = replace(gpu, peer_to_peer=False)
    listed = catalogue().get(gpu.name)
    is_own = listed is None or listed.gpu.multiprocessors != gpu.multiprocessors
    if detected and gpus <= len(devices):
        gpu = _less_what_is_held(gpu, devices[:gpus], notes)
    if (limit := stated.get("memory_limit", 0)) > gpu.memory_gib:
        notes.append(f"A memory limit of {limit:g} GiB is above the GPU's own, and has no effect.")
    elif limit:
        gpu = replace(gpu, memory_gib=limit)
    if (domain := stated.get("nvlink_domain")) and domain > node["gpus_per_node"]:
        _check_domain(domain, node["gpus_per_node"], gpu)
    cluster = Cluster(
        gpu=gpu,
        gpus=gpus,
        detected=detected,
        own_gpu=entry.gpu if is_own else None,
        memory_limit=stated.get("memory_limit"),
        stated_figures=entry.stated_figures,
        instance=stated.get("instance"),
        network=stated.get("network"),
        nvlink_domain=stated.get("nvlink_domain"),
        **node,
    )
    return replace(cluster, notes=tuple(notes), node_note=_node_note(cluster, known))


def cluster_of_config(config: Mapping[str, Any]) -> Cluster:
    """Returns the cluster that a config was made for. Of a GPU in a file, only the name is kept."""
    name = str(config.get("gpu") or _DEFAULT_GPU)
    if is_apple(name):
        return resolve_cluster(config, detect=False, allow_apple=True)
    listed = name if name in catalogue() else _DEFAULT_GPU
    on_cpu = config.get("device") == "cpu" or name == "cpu"
    cluster = resolve_cluster({**config, "gpu": "cpu" if on_cpu else listed}, detect=False)
    return cluster if on_cpu else replace(cluster, gpu=replace(cluster.gpu, name=name))


def _checked(stated: dict[str, Any]) -> dict[str, Any]:
    names_cpu = str(stated.get("gpu")).strip().lower() == "cpu"
    if names_cpu:
        stated.setdefault("device", "cpu")
    if "instance" in stated and stated.get("device") == "cpu":
        raise InvalidInput(
            f"device cpu contradicts instance {stated['instance']}. Leave one of them out."
        )
    if "gpu" in stated and names_cpu != (stated.get("device") == "cpu"):
        raise InvalidInput(
            f"device {stated['device']} contradicts gpu {stated['gpu']}. Leave one of them out."
        )
    return stated


def _check_domain(domain: int, gpus_per_node: int, gpu: Gpu) -> None:
    if gpu.link != "nvlink":
        raise InvalidInput(f"{gpu.name} has no NVLink between nodes. Leave nvlink_domain out.")
    if domain % gpus_per_node:
        raise InvalidInput(
            f"nvlink_domain {domain} is not a whole number of nodes of {gpus_per_node} GPUs. "
            f"The nearest is {round(domain / gpus_per_node) * gpus_per_node}."
        )


def _choose_gpu(
    stated: Mapping[str, Any], devices: Sequence[Device]
) -> tuple[Entry, bool, list[str]]:
    """The GPU, whether it is the one in this machine, and what to tell the user."""
    asked = find_gpu(stated["gpu"]) if "gpu" in stated else None
    if asked and any(fold(asked.gpu.name) == fold(device.name) for device in devices):
        asked = None  # a MIG instance of this machine, by the driver's name for it
    if not devices:
        note = f"No GPU found, so {_DEFAULT_GPU} is assumed (--gpu)."
        return (asked, False, []) if asked else (find_gpu(_DEFAULT_GPU), False, [note])
    used = devices[: stated.get("gpus")]
    smallest = min(used, key=lambda device: device.memory_gib)
    found = recognise(smallest.name, smallest.whole_memory_gib)
    if found is None and asked is None:
        raise InvalidInput(
            f"This machine's {smallest.name} is not in the catalogue. Describe it in a file for "
            "--gpu (docs/hardware.md), or name the nearest one that `autotune hardware` lists."
        )
    if asked and (found is None or asked.gpu.name != found.gpu.name):
        # A file of the user's own is how a GPU that we do not know gets measured.
        same_size = abs(asked.gpu.memory_gib / smallest.memory_gib - 1) < 0.1
        describes_it = found is None or (
            bool(asked.stated_figures) and _alike(asked.gpu, found.gpu)
        )
        return asked, same_size and describes_it, []
    assert found is not None
    notes = []
    if len({device.name for device in used}) > 1:
        notes.append(f"The GPUs differ, so all are taken as the smallest, {smallest.name}.")
    gpu = _as_installed(found.gpu, smallest)
    if smallest.share < 1:
        notes.append(f"A MIG instance, with {smallest.share:.0%} of the GPU's multiprocessors.")
    peers = min(device.nvlink_peers for device in used)
    # A DGX-1 links each GPU to four of seven peers, and its rings still run on NVLink.
    if gpu.link == "nvlink" and peers < min(2, len(used) - 1):
        gpu = replace(gpu, link="pcie", link_gb_per_second=gpu.pcie_gb_per_second)
        notes.append("NVLink does not join these GPUs, so they talk over PCIe.")
    elif gpu.link == "pcie" and peers and len(used) > 1:
        gpu = replace(gpu, bridged=bool(gpu.bridge_gb_per_second))
        priced = "in neighbouring pairs" if gpu.bridged else "but they are priced as on PCIe"
        notes.append(f"NVLink bridges join these GPUs, {priced}.")
    return Entry(gpu, found.node), True, notes


def _alike(gpu: Gpu, other: Gpu) -> bool:
    ratios = (gpu.tflops / other.tflops, gpu.memory_gb_per_second / other.memory_gb_per_second)
    return gpu.generation == other.generation and all(abs(ratio - 1) < 0.1 for ratio in ratios)


def _as_installed(gpu: Gpu, device: Device) -> Gpu:
    pcie = min(gpu.pcie_gb_per_second, device.pcie_gb_per_second or gpu.pcie_gb_per_second)
    return replace(
        sliced(gpu, device.share, device.memory_gib) if device.share < 1 else gpu,
        memory_gib=round(device.memory_gib, 2),
        pcie_gb_per_second=pcie,
        link_gb_per_second=pcie if gpu.link == "pcie" else gpu.link_gb_per_second,
    )


def _less_what_is_held(gpu: Gpu, used: Sequence[Device], notes: list[str]) -> Gpu:
    """A job that trials would have to wait for is taken to end first. A desktop stays."""
    if not all(device.idle for device in used):
        notes.append("Other programs are computing on these GPUs. The plan is for when they end.")
    free = [device.memory_gib - device.used_gib for device in used if device.idle]
    smallest = min(device.memory_gib for device in used)
    held = smallest - min(free, default=smallest)
    if held < _LEAST_HELD_GIB:
        return gpu
    left = max(round(gpu.memory_gib - held, 2), _LEAST_HELD_GIB)
    notes.append(f"Other programs hold {held:.1f} GiB of a GPU, so the plan is for {left:.1f} GiB.")
    return replace(gpu, memory_gib=left)


def _node_note(cluster: Cluster, known: set[str]) -> str:
    phrases = {
        "gpus_per_node": f"{cluster.gpus_per_node} GPUs",
        "node_cores": f"{cluster.node_cores} cores",
        "node_memory_gib": f"{cluster.node_memory_gib:g} GiB of RAM",
    }
    if cluster.gpus > cluster.gpus_per_domain:
        phrases["inter_node_gbps"] = f"{cluster.inter_node_gbps:g} Gbit/s to other nodes"
    if cluster.nodes > 1 and cluster.gpus_per_domain > cluster.gpus_per_node:
        phrases["nvlink_domain"] = f"NVLink among {cluster.gpus_per_domain} GPUs"
    assumed = [phrase for key, phrase in phrases.items() if key not in known]
    return f"Nodes of {', '.join(assumed)}." if assumed else ""


def _cpu_cluster(stated: Mapping[str, Any]) -> Cluster:
    host = this_host()
    ranks = stated.get("gpus", 1)
    per_node = stated.get("gpus_per_node", ranks)
    cores = stated.get("node_cores", host.cores)
    memory_gib = stated.get("node_memory_gib", host.memory_gib)
    ranks_here = min(ranks, per_node)
    rank = Gpu(
        name="cpu",
        generation="cpu",
        memory_gib=stated.get("memory_limit", memory_gib / ranks_here),
        tflops=_CORE_TFLOPS * cores / ranks_here,
        multiprocessors=1,
        memory_gb_per_second=_CORE_MEMORY_GB_PER_SECOND * cores / ranks_here,
        link="pcie",
        link_gb_per_second=_GLOO_GB_PER_SECOND,
        pcie_gb_per_second=_CORE_MEMORY_GB_PER_SECOND,
    )
    return Cluster(
        gpu=rank,
        gpus=ranks,
        gpus_per_node=per_node,
        inter_node_gbps=stated.get("inter_node_gbps", 8 * _GLOO_GB_PER_SECOND),
        node_memory_gib=memory_gib,
        node_cores=cores,
        device="cpu",
        detected=True,
        memory_limit=stated.get("memory_limit"),
        notes=("The ranks are CPU processes, whose times say nothing about GPUs.",),
    )
