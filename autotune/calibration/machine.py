"""Measure this machine, and turn the readings into constants."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from statistics import median
from typing import Any

from autotune.costs.collectives import all_reduce_seconds, group_of
from autotune.costs.constants import Constants, Values
from autotune.costs.operations import Attention, Costs, Elementwise, Matmul, total
from autotune.errors import InvalidInput, NothingFits
from autotune.hardware.cluster import Cluster
from autotune.hardware.nvml import visible_devices, why_unavailable
from autotune.hardware.resolve import resolve_cluster
from autotune.inputs.values import given, integer
from autotune.models.resolve import resolve_model
from autotune.settings.training import Job
from autotune.training.constants import CONSTANTS, costs_for
from autotune.training.layout import cores_per_rank
from autotune.trials.classify import failure
from autotune.trials.command import Resources, Workload
from autotune.trials.context import Slot, TrialContext
from autotune.trials.launcher import launcher_for

Reading = dict[str, Any]

SECONDS_PER_READING = {"cuda": 1.0, "cpu": 0.15}
TIMEOUT_SECONDS = 600
CPU_RANKS = 2
MOST_CPU_RANKS = 64
_ROUNDS = 8


def this_cluster(values: Mapping[str, Any]) -> Cluster:
    """Its GPUs where it has any, else CPU ranks."""
    values, devices = given(values), len(visible_devices())
    if not devices and "gpu" not in values:
        values.setdefault("device", "cpu")
    if "cpu" in (str(values.get(key)).lower() for key in ("device", "gpu")):
        values["gpus"] = integer("gpus", values.get("gpus", CPU_RANKS), high=MOST_CPU_RANKS)
        return resolve_cluster(values)
    cluster = resolve_cluster({"gpus": max(1, devices)} | values)
    if not cluster.detected or cluster.gpus > devices:
        raise InvalidInput(
            f"This machine does not have {cluster.gpus} x {cluster.gpu.name} to measure. Run this "
            "where the GPUs are, or name a CSV file of runs."
        )
    if refusal := why_unavailable(cluster):
        raise InvalidInput(f"Cannot measure this machine: {refusal}.")
    return cluster


def measure(cluster: Cluster) -> list[Reading]:
    readings: list[Reading] = []
    spec = {"device": cluster.device, "seconds": SECONDS_PER_READING[cluster.device]}
    resources = Resources(
        ranks=cluster.gpus, device=cluster.device, threads=cores_per_rank(_job_on(cluster))
    )
    devices = visible_devices() if cluster.device == "cuda" else []
    slot = Slot(gpus=tuple(each.uuid for each in devices if each.idle)[: cluster.gpus] or None)
    launcher = launcher_for("local")
    with tempfile.TemporaryDirectory() as folder:
        context = TrialContext(folder=Path(folder), timeout_seconds=TIMEOUT_SECONDS, slot=slot)
        try:
            workload = Workload(module="autotune.workloads.probe", spec=spec)
            finished = launcher.run_workload(workload, context, resources, readings.append)
        finally:
            launcher.close()
    if failure(finished):
        raise NothingFits(f"The probe failed:\n{finished.last_lines(10)}")
    return [reading | _described(reading, cluster.gpus) for reading in readings]


def constants_from(readings: Sequence[Reading], cluster: Cluster, start: Constants) -> Values:
    """Each constant is scaled until the model's own formula gives the probe's time."""
    job, generation = _job_on(cluster), cluster.gpu.generation
    by_probe: dict[str, list[Reading]] = {}
    for reading in readings:
        by_probe.setdefault(reading["probe"], []).append(reading)
    messages = by_probe.get("all-reduce", [])

    def all_reduce(reading: Reading, costs: Costs) -> float:
        return all_reduce_seconds(reading["bytes"], group_of(cluster, cluster.gpus, 1, costs.links))

    def transfer(reading: Reading, costs: Costs) -> float:
        speed = cluster.gpu.pcie_gb_per_second * 1e9 * costs.rates.pcie_efficiency
        return reading["bytes"] / speed

    # The constant, its readings, their formula, and whether time falls (1) or rises (-1) with it.
    solved: list[tuple[str, list[Reading], Callable[[Reading, Costs], float], int]] = [
        ("memory_efficiency", by_probe["memory"], _memory_seconds, 1),
        ("matmul_efficiency", by_probe["matmul"], _matmul_seconds, 1),
        ("attention_efficiency", by_probe["attention"], _attention_seconds, 1),
        ("link_hop_us", messages[:1], all_reduce, -1),
        ("link_efficiency", messages[-1:], all_reduce, 1),
        ("pcie_efficiency", by_probe["host transfer"], transfer, 1),
        ("host_adam_thread_rate", by_probe["CPU Adam"][:1], _adam_seconds, 1),
    ]
    values: Values = {}
    for _ in range(_ROUNDS):
        for name, own, formula, power in solved:
            if own:
                constants = start.updated(values)
                costs = costs_for(job, "other", constants)
                ratio = median(formula(reading, costs) / reading["seconds"] for reading in own)
                value = constants.get(name, generation) * ratio**power
                values[name] = {generation: min(value, CONSTANTS.priors[name].most_for(generation))}
    widest = by_probe["CPU Adam"][-1]
    if widest["threads"] > 1:
        # What the threads fail to gain is put down to the memory that a node's cores share.
        alone = _adam_seconds(widest, costs_for(job, "other", start.updated(values)))
        shared = max(widest["seconds"] - alone, widest["seconds"] / 10)
        node_rate = widest["parameters"] * cluster.ranks_per_node / shared / 1e9
        values["host_adam_node_rate"] = dict.fromkeys(
            start.values["host_adam_node_rate"], node_rate
        )
    return values


def _job_on(cluster: Cluster) -> Job:
    """Costs belong to a job, though none of those probed depends on its model."""
    model = resolve_model({"layers": 1, "hidden": 64, "heads": 1})
    job = Job(model=model, cluster=cluster, seq_len=1, global_batch=1, precision="fp16")
    return replace(job, precision="fp32") if job.on_cpu else job


def _memory_seconds(reading: Reading, costs: Costs) -> float:
    return total(costs, Elementwise(reading["bytes"], "copy"))


def _matmul_seconds(reading: Reading, costs: Costs) -> float:
    rows, columns, depth = reading["shape"]
    return total(costs, Matmul(rows, columns, depth, "fp16"))


def _attention_seconds(reading: Reading, costs: Costs) -> float:
    heads, tokens, width = reading["shape"]
    causal = Attention(tokens, tokens / 2, heads, width)
    return total(costs, causal, *causal.backward())


def _adam_seconds(reading: Reading, costs: Costs) -> float:
    return reading["parameters"] / reading["threads"] / (costs.rates.host_adam_thread_rate * 1e9)


def _described(reading: Reading, ranks: int) -> Reading:
    probe, per_second = reading["probe"], 1 / reading["seconds"]
    if "shape" in reading:
        # Causal attention has seven matmuls in its two passes, each over half of the scores.
        flops = prod(reading["shape"]) * (2 if probe == "matmul" else 7 * reading["shape"][1])
        size = " x ".join(map(str, reading["shape"]))
        return {"size": size, "rate": flops * per_second / 1e12, "unit": "TFLOP/s"}
    if probe == "CPU Adam":
        rate = reading["parameters"] * per_second / 1e9
        return {"size": f"{reading['threads']} thread(s)", "rate": rate, "unit": "billion/s"}
    kib = reading["bytes"] / 2**10
    size = f"{kib / 2**10:g} MiB" if kib >= 2**10 else f"{kib:g} KiB"
    moved = reading["bytes"] * (2 * (ranks - 1) / ranks if probe == "all-reduce" else 1)
    return {"size": size, "rate": moved * per_second / 1e9, "unit": "GB/s"}
