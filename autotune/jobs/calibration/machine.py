"""Measure this machine, and turn the readings into constants."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.costs.constants import Constants, Values
from autotune.costs.profile import KERNELS, Section
from autotune.errors import InvalidInput, NothingFits
from autotune.jobs.calibration.kernels import Collective, HostTransfer, Timing, Work, footprint
from autotune.jobs.calibration.kernels_fit import changes_of, fit_kernels, section_of
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.layout import cores_per_rank
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.hardware.nvml import visible_devices, why_unavailable
from autotune.specs.hardware.resolve import resolve_cluster
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.values import given, integer
from autotune.specs.models.resolve import resolve_model
from autotune.specs.operations import Attention, Elementwise, Matmul
from autotune.specs.settings.training import Job
from autotune.trials.classify import failure
from autotune.trials.command import Resources, Workload
from autotune.trials.context import Slot, TrialContext
from autotune.trials.launcher import launcher_for

Reading = dict[str, Any]

SECONDS_PER_READING = {"cuda": 1.0, "cpu": 0.15}
TIMEOUT_SECONDS = 600
CPU_RANKS = 2
MOST_CPU_RANKS = 64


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
    return [reading | _described(reading, cluster) for reading in readings]


def calibrated(
    readings: Sequence[Reading], cluster: Cluster, profile: AnyPath | None = None
) -> tuple[dict[str, Section], list[dict[str, Any]]]:
    """Returns the sections of a profile for this machine, and the constants that moved."""
    timings, generation = timings_from(readings, cluster), cluster.gpu.generation
    kernels, training = KERNELS.load(profile), CONSTANTS.load(profile)
    fitted = fit_kernels(timings, kernels, one_site=True)
    on_host = host_constants(readings, cluster, training)
    updated = training.updated(on_host, frozenset({f"{generation}/probe"}))
    changes = changes_of(timings, kernels, fitted) + [
        {"constant": name, "scope": generation}
        | {"before": training.get(name, generation), "after": updated.get(name, generation)}
        for name in on_host
    ]
    values, fitted_on = section_of(updated, CONSTANTS.shipped)[:2]
    sections: dict[str, Section] = {
        CONSTANTS.section: (values, fitted_on, updated.software),
        KERNELS.section: section_of(fitted, KERNELS.shipped),
    }
    return sections, changes


def timings_from(readings: Sequence[Reading], cluster: Cluster) -> list[Timing]:
    """Returns the readings that inform the kernels' constants, as rows of a kernel table."""
    return [
        Timing(found[0], cluster.gpu, found[1], reading["seconds"], burst=False)
        for reading in readings
        if (found := _work(reading, cluster))
    ]


def host_constants(readings: Sequence[Reading], cluster: Cluster, start: Constants) -> Values:
    """Returns the rates of the optimizer on the host, which are constants of training."""
    adam = [reading for reading in readings if reading["probe"] == "CPU Adam"]
    thread_rate, widest = adam[0]["parameters"] / adam[0]["seconds"] / 1e9, adam[-1]
    values = {"host_adam_thread_rate": {cluster.gpu.generation: thread_rate}}
    if widest["threads"] > 1:
        # What the threads fail to gain is put down to the memory that a node's cores share.
        alone = widest["parameters"] / widest["threads"] / (thread_rate * 1e9)
        shared = max(widest["seconds"] - alone, widest["seconds"] / 10)
        node_rate = widest["parameters"] * cluster.ranks_per_node / shared / 1e9
        values["host_adam_node_rate"] = dict.fromkeys(
            start.values["host_adam_node_rate"], node_rate
        )
    return values


def _work(reading: Reading, cluster: Cluster) -> tuple[str, Work] | None:
    """Returns the table that the reading belongs to, and what was timed."""
    probe, shape = reading["probe"], reading.get("shape", ())
    precision = "fp32" if cluster.device == "cpu" else "fp16"
    if probe in ("matmul", "fp8 matmul"):
        rows, columns, depth = shape
        return "matmul", Matmul(rows, columns, depth, precision if probe == "matmul" else "fp8")
    if probe == "experts":
        experts, rows, columns, depth = shape
        return "matmul", Matmul(rows, columns, depth, precision, experts, grouped=True)
    if probe in ("attention", "attention backward"):
        heads, tokens, width = shape
        work = Attention(
            tokens, tokens / 2, heads, width, kernel=reading["kernel"], precision=precision
        )
        return "attention", work if probe == "attention" else work.backward()[0]
    if probe == "decode attention":
        sequences, kv_heads, group, tokens, width = shape
        work = Attention(sequences, tokens, kv_heads * group, width, "decode")
        return "decode", work._replace(kv_heads=kv_heads, precision=precision)
    if probe == "memory":
        return "elementwise", Elementwise(reading["bytes"], "copy")
    if probe == "host transfer":
        return "transfers", HostTransfer(reading["bytes"])
    if probe == "CPU Adam":
        return None
    return "collectives", Collective(probe, cluster, reading["bytes"])


def _job_on(cluster: Cluster) -> Job:
    """Returns a job of any model, to share out the cores as a trial would."""
    model = resolve_model({"layers": 1, "hidden": 64, "heads": 1})
    job = Job(model=model, cluster=cluster, seq_len=1, global_batch=1, precision="fp16")
    return replace(job, precision="fp32") if job.on_cpu else job


def _described(reading: Reading, cluster: Cluster) -> Reading:
    probe, per_second = reading["probe"], 1 / reading["seconds"]
    found = _work(reading, cluster)
    if not found:
        rate = reading["parameters"] * per_second / 1e9
        return {"size": f"{reading['threads']} thread(s)", "rate": rate, "unit": "billion/s"}
    if isinstance(work := found[1], Matmul | Attention):
        size = " x ".join(map(str, reading["shape"]))
        size += f" ({reading['kernel']})" if "kernel" in reading else ""
        if probe == "decode attention":
            return {"size": size, "rate": footprint(work) * per_second / 1e9, "unit": "GB/s"}
        return {"size": size, "rate": work.flops * per_second / 1e12, "unit": "TFLOP/s"}
    kib, moved = reading["bytes"] / 2**10, reading["bytes"]
    if isinstance(work, Collective):  # the bus bandwidth, as nccl-tests states it
        moved *= (1 - 1 / cluster.gpus) * (2 if probe == "all-reduce" else 1)
    size = f"{kib / 2**10:.3g} MiB" if kib >= 1000 else f"{kib:.3g} KiB"
    return {"size": size, "rate": moved * per_second / 1e9, "unit": "GB/s"}
