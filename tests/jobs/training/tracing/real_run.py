"""A workload that trains for real, and reads its peak from the log of torch's CPU allocator.

It shares no code with the tracer, and no dispatch mode watches it. DDP runs on two gloo ranks.
The sharded strategies run as the first of two ranks whose collectives send nothing, because gloo
copies their buffers and frees them on threads of its own, at moments that differ from run to run.
"""

import os
from itertools import accumulate

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore

from autotune.jobs.training.config import read_config
from autotune.jobs.training.sources import module_job
from autotune.workloads import module, module_loading, train
from autotune.workloads.module_training import ModuleTrainer
from autotune.workloads.training.grid import Grid


def preload(spec):
    (module if "builder" in spec else train).preload(spec)


def run(spec, emit):
    preload(spec)
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        os.environ["WORLD_SIZE"] = "2"
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        trainer = _trainer(spec, torch.device("cpu"))
        trainer.step()
        trainer.step()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    if dist.get_rank() == 0:
        emit({"peak_gib": max(accumulate(changes)) / 2**30})


def _trainer(spec, device):
    if "builder" not in spec:
        return train.build_trainer(Grid(*read_config(spec["config"]), device), spec)
    job, layout = module_job.read_config(spec["config"])
    built = module_loading.built(module_loading.load(spec["builder"]), layout.micro_batch)
    return ModuleTrainer(job, layout, device, *built)
