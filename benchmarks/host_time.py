"""Host time of one layer, forward and backward, where the tensors are too small to matter.

The ratios to the plain GPT layer are the launch shares in autotune/specs/models/parts, and
`operators` in autotune/frameworks/model_code.yaml.
Run: python benchmarks/host_time.py
"""

import time
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.workloads.train import build_trainer
from autotune.workloads.training.grid import Grid

TINY = {"hidden": 16, "heads": 2, "vocab": 16, "seq_len": 4, "global_batch": 1, "gpus": 1}
TINY |= {"device": "cpu", "framework": "torch"}
DEPTHS = (2, 18)
ROUNDS = 25
CASES = {
    "gpt": ({"family": "gpt"}, None),
    "llama": ({"family": "llama"}, None),
    "gpt, recomputed": ({"family": "gpt", "recompute": "full"}, None),
    "transformers' llama": ({"family": "llama"}, "llama"),
    "the same, with 7 adapters": ({"family": "llama", "lora_rank": 2}, "llama"),
}


def passes(values, model_type, layers):
    job = resolve_job(TINY | values | {"layers": layers})
    job = replace(job, model=replace(job.model, model_type=model_type))
    grid = Grid(job, layout_from(TINY | values, job), torch.device("cpu"))
    return build_trainer(grid, {}).passes


def seconds(work):
    start = time.process_time()
    work(1.0)
    return time.process_time() - start


def main():
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    works = {(name, n): passes(*case, n) for name, case in CASES.items() for n in DEPTHS}
    rounds = [{key: seconds(work) for key, work in works.items()} for _ in range(ROUNDS)]
    least = {key: min(each[key] for each in rounds) for key in works}
    shallow, deep = DEPTHS
    layer = {name: (least[name, deep] - least[name, shallow]) / (deep - shallow) for name in CASES}
    for name, each in layer.items():
        print(f"{name:<28}{each * 1e6:6.0f} us{each / layer['gpt']:6.2f} x")


if __name__ == "__main__":
    main()
