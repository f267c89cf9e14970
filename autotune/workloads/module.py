"""The built-in trial of a user's own module. Its events are those of `autotune.workloads.train`.

spec: config (with its evidence of the module), builder, warmup and steps.
`torchrun ... -m autotune.workloads.module CONFIG.json` runs it on its own, and prints the events.
"""

import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from autotune.jobs.training.sources.module_job import read_config
from autotune.specs.inputs.files import read_json
from autotune.workloads import single_rank
from autotune.workloads.module_loading import built, load
from autotune.workloads.module_training import ModuleTrainer
from autotune.workloads.training.memory import TrainingMemory

SAMPLE_STEPS = 10


def preload(spec: dict[str, Any]) -> None:
    """The user's file is left to each rank: it may compute, which a parent that forks must not."""
    job, layout = read_config(spec["config"])
    os.environ["DS_ACCELERATOR"] = job.cluster.device
    import_module("torch._dynamo")
    if layout.framework == "deepspeed":
        engine = import_module("autotune.workloads.training.deepspeed_engine")
        if job.on_cpu:
            engine.prepare_for_cpu()


def run(spec: dict[str, Any], emit: Callable[[dict[str, Any]], None]) -> None:
    job, layout = read_config(spec["config"])
    if (gpus := job.cluster.gpus) != dist.get_world_size():
        raise ValueError(f"This layout is for {gpus} ranks, not {dist.get_world_size()}.")
    preload(spec)
    device = torch.device("cpu" if job.on_cpu else f"cuda:{torch.cuda.current_device()}")
    if layout.framework == "deepspeed" and layout.offload != "none" and not job.on_cpu:
        from autotune.workloads.training.deepspeed_engine import build_cpu_adam

        build_cpu_adam()
    build, memory = load(spec["builder"]), TrainingMemory(device)
    trainer = ModuleTrainer(job, layout, device, *built(build, layout.micro_batch))
    memory.reset()
    report = emit if dist.get_rank() == 0 else lambda event: None

    def most(*values: float) -> list[float]:
        tensor = torch.tensor(values, device=device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    warmup = max(1, spec["warmup"])  # the first step makes the optimizer's state
    for step in range(warmup + spec["steps"]):
        single_rank.log.clear()
        start = time.perf_counter()
        loss = trainer.step().item()  # which waits for the passes, but not for the update
        if not job.on_cpu:
            torch.cuda.synchronize()
        seconds, sent = time.perf_counter() - start, single_rank.take()
        event = {"step": step, "warmup": step < warmup, "seconds": most(seconds)[0]}
        report(event | {"loss": f"{loss:.4f}"} | sent)
        memory.end_step()
    peak, tensors = memory.gib()
    peak, most_tensors = most(peak, tensors or 0.0)
    held = {"peak_memory_gib": peak, "tensor_memory_gib": most_tensors or None}
    report({"world_size": gpus, **held})


def main(path: str) -> None:
    config = read_json(path)
    job, _ = read_config(config)
    if not job.on_cpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if job.on_cpu else "cpu:gloo,cuda:nccl")

    def show(event: dict[str, Any]) -> None:
        if "step" not in event:
            print(f"peak memory {event['peak_memory_gib']:.2f} GiB", flush=True)
            return
        seconds = event["seconds"]
        rate = "warm-up" if event["warmup"] else f"{job.global_batch / seconds:.1f} samples/s"
        print(f"step {event['step']}: loss {event['loss']}, {seconds:.3f} s, {rate}", flush=True)

    builder = job.module.builder.spec()
    run({"config": config, "builder": builder, "warmup": 2, "steps": SAMPLE_STEPS}, show)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
