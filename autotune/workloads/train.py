"""The built-in training workload: a real transformer and optimizer, on synthetic tokens.

spec: config, warmup and steps (those timed after it), and optionally deepspeed_config (a path),
hf_config (a config.json's content) and seed. Rank 0 emits one event a step, and lastly the memory.

`torchrun ... -m autotune.workloads.train CONFIG.json` runs it on its own, and prints the events.
"""

import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from math import isfinite
from typing import Any, Protocol

import torch
import torch.distributed as dist

from autotune.frameworks.builtin import refusal, runs_on_deepspeed, runs_transformers
from autotune.frameworks.deepspeed import export as deepspeed
from autotune.jobs.training.config import read_config
from autotune.specs.inputs.files import read_json
from autotune.specs.models.resolve import resolve_model
from autotune.specs.settings.training import Job, Layout
from autotune.workloads import single_rank
from autotune.workloads.training.grid import Grid
from autotune.workloads.training.memory import TrainingMemory
from autotune.workloads.training.native import NativeTrainer
from autotune.workloads.training.update import StepResult

MAX_SKIPPED_STEPS = 40  # DeepSpeed halves its loss scale of 2**16 every other one
SAMPLE_STEPS = 10


class Trainer(Protocol):
    def step(self) -> StepResult: ...


def _read_spec(spec: dict[str, Any]) -> tuple[Job, Layout]:
    return read_config(spec["config"] | {"evidence": {"hf_config": spec.get("hf_config")}})


def preload(spec: dict[str, Any]) -> None:
    """Imports what this layout needs. CPU ranks inherit that from their parent."""
    job, layout = _read_spec(spec)
    # Left to itself, DeepSpeed takes any GPU that it sees.
    os.environ["DS_ACCELERATOR"] = job.cluster.device
    os.environ["HF_HUB_OFFLINE"] = "1"  # or bitsandbytes looks for kernels on the Hub
    import_module("torch._dynamo")
    if runs_on_deepspeed(layout):
        from autotune.workloads.training import deepspeed_engine

        if job.on_cpu:
            deepspeed_engine.prepare_for_cpu()
    if runs_transformers(job, layout):
        from autotune.workloads.training import hugging_face

        hugging_face.preload(job)


def run(spec: dict[str, Any], emit: Callable[[dict[str, Any]], None]) -> None:
    job, layout = _read_spec(spec)
    if (gpus := job.cluster.gpus) != dist.get_world_size():
        raise ValueError(f"This layout is for {gpus} ranks, not {dist.get_world_size()}.")
    if reason := refusal(job, layout):
        raise ValueError(f"The built-in workload cannot run this layout: {reason}.")
    preload(spec)
    device = (
        torch.device("cpu") if job.on_cpu else torch.device("cuda", torch.cuda.current_device())
    )
    report = emit if dist.get_rank() == 0 or single_rank.is_active() else lambda event: None
    memory = TrainingMemory(device)
    grid = Grid(job, layout, device, spec.get("seed") or 0)
    torch.manual_seed(grid.seed)
    trainer = build_trainer(grid, spec)
    memory.reset()

    # The first step makes the optimizer's state, so it is never one of the timed ones.
    warmup = max(1, spec["warmup"])
    done = skipped = 0
    while done < warmup + spec["steps"]:
        event = _timed_step(trainer, grid)
        report({"step": done + skipped, "warmup": done < warmup} | event)
        memory.end_step()
        skipped += event["skipped"]
        done += not event["skipped"]
        if skipped > MAX_SKIPPED_STEPS:
            raise FloatingPointError("The fp16 gradients overflow at every loss scale.")

    peak, tensors = memory.gib()
    most = torch.tensor([peak, tensors or 0.0], device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    report(
        {
            "peak_memory_gib": most[0].item(),
            "tensor_memory_gib": None if tensors is None else most[1].item(),
            "world_size": dist.get_world_size(),
        }
    )


def build_trainer(grid: Grid, spec: dict[str, Any]) -> Trainer:
    job, layout = grid.job, grid.layout
    if runs_on_deepspeed(layout):
        from autotune.workloads.training import deepspeed_engine

        path = spec.get("deepspeed_config")
        settings = read_json(path) if path else deepspeed.settings(job, layout)
        deepspeed_engine.start(grid)
        if not runs_transformers(job, layout):
            return deepspeed_engine.own_model_trainer(grid, settings)
    elif not runs_transformers(job, layout):
        return NativeTrainer(grid)

    from autotune.workloads.training import hugging_face

    config = hugging_face.model_config(job, spec.get("hf_config"))
    if runs_on_deepspeed(layout):
        return hugging_face.deepspeed_trainer(grid, settings, config)
    return hugging_face.TransformersTrainer(grid, config)


def _timed_step(trainer: Trainer, grid: Grid) -> dict[str, Any]:
    """The ranks start together, because each step ends in a collective that they all wait for."""
    single_rank.log.clear()
    start = time.perf_counter()
    result = trainer.step()
    if grid.device.type == "cuda":
        torch.cuda.synchronize()
    seconds, (pace, sent) = time.perf_counter() - start, grid.pace.take()
    sets_pace = grid.pp.index == 0 or single_rank.is_active()
    slowest = torch.tensor([seconds, pace if sets_pace else 0.0], device=grid.device)
    losses = torch.tensor(0.0 if result.loss is None else result.loss.item(), device=grid.device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    dist.all_reduce(losses)
    loss = losses.item() / (grid.job.cluster.gpus // grid.layout.pp)
    if not isfinite(loss) and not result.skipped:
        raise FloatingPointError(f"The loss is {loss}.")
    return {
        "seconds": slowest[0].item(),
        "micro_batch_seconds": slowest[1].item(),
        "loss": loss if isfinite(loss) else None,
        "grad_norm": result.grad_norm,
        "skipped": result.skipped,
        **sent,
    }


def main(path: str) -> None:
    config = read_json(path)
    job, _ = read_config(config)
    if not job.on_cpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if job.on_cpu else "cpu:gloo,cuda:nccl")
    hf_config = resolve_model(config).hf_config if job.model.model_type else None
    spec = {"config": config, "hf_config": hf_config, "warmup": 2, "steps": SAMPLE_STEPS}
    run(spec, lambda event: print(_described(event, job), flush=True))
    dist.destroy_process_group()


def _described(event: dict[str, Any], job: Job) -> str:
    if "step" not in event:
        return f"peak memory {event['peak_memory_gib']:.2f} GiB"
    if event["skipped"]:
        return f"step {event['step']}: skipped, as fp16 overflowed"
    rate = "warm-up" if event["warmup"] else f"{job.global_batch / event['seconds']:.1f} samples/s"
    return f"step {event['step']}: loss {event['loss']:.4f}, {event['seconds']:.3f} s, {rate}"


if __name__ == "__main__":
    main(sys.argv[1])
