"""Traces two optimizer steps of a built-in trainer, which is set up by our own export."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch

from autotune.frameworks.builtin import runs_on_deepspeed, runs_transformers
from autotune.frameworks.software import software_of
from autotune.jobs.training.config import read_config
from autotune.jobs.training.tracing.record import STEPS, Trace
from autotune.specs.hardware.cluster import GIB, Cluster
from autotune.specs.settings.training import Job
from autotune.workloads import single_rank, train
from autotune.workloads.tracing import gpu, internals
from autotune.workloads.tracing import gpu as stand_ins
from autotune.workloads.tracing.hollow import Hollow
from autotune.workloads.tracing.recorder import Recorder
from autotune.workloads.training import model
from autotune.workloads.training.grid import Grid

_Job = TypeVar("_Job", bound=Job)


def preload(spec: dict[str, Any]) -> None:
    _, layout = read_config(spec["config"])
    if runs_on_deepspeed(layout):
        preload_deepspeed()
    train.preload(spec)


def preload_deepspeed() -> None:
    """It chooses its accelerator once, as it is imported."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import_module("autotune.workloads.training.deepspeed_engine").prepare_for_cpu()


def trace(spec: dict[str, Any]) -> Trace:
    job, layout = read_config(spec["config"])
    recorder = Recorder()
    device = join(job.cluster, recorder, runs_on_deepspeed(layout))
    software = software_of(job, layout)
    if not job.on_cpu and runs_transformers(job, layout):
        stand_ins.for_transformers(recorder, software)
    layout = replace(layout, fused_loss=software.fused_loss)  # whose default depends on the device
    grid = Grid(for_cpu_ranks(job), layout, device)
    grid.pace.mark = recorder.start_micro_batch  # type: ignore[method-assign]
    model.lower_right = cache(internals.empty_lower_right)
    hf_config = spec["config"]["evidence"]["hf_config"]
    return record(Hollow(recorder), lambda: train.build_trainer(grid, {"hf_config": hf_config}))


def join(cluster: Cluster, recorder: Recorder, uses_deepspeed: bool) -> torch.device:
    """Makes this process the first rank on a cluster, and returns its device."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(cluster.gpus))
    single_rank.join(0, cluster.gpus)
    if cluster.device == "cpu":
        return torch.device("cpu")
    gpu.separate_host_memory()
    gpu.use_gpu_kernels(recorder, has_flash=cluster.gpu.bf16)  # both came with Ampere
    if uses_deepspeed:
        gpu.imitate_deepspeed_accelerator(recorder, round(cluster.gpu.memory_gib * GIB))
    return gpu.DEVICE


def record(hollow: Hollow, build_trainer: Callable[[], Any]) -> Trace:
    with hollow:
        trainer = build_trainer()
        for _ in range(STEPS):
            hollow.recorder.start_step()
            trainer.step()
    return hollow.recorder.finish()


def for_cpu_ranks(job: _Job) -> _Job:
    """So that the trainer pins no memory, and compiles no kernel."""
    return replace(job, cluster=replace(job.cluster, device="cpu"))
