"""The built-in inference trial: every replica generates for its batch, from start to end.

spec: `config`, `dtype`, `batches` (the sequences of each replica), `step_tokens` and `rounds`.
Rank 0 emits the slowest rank's `seconds` and `first_token_seconds` for each round, and
lastly the fullest rank's `peak_memory_gib`.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from autotune.jobs.serving.job import read_config
from autotune.workloads.decoder import SplitDecoder, random_prompts
from autotune.workloads.training.memory import PeakMemory

_WARM_UP_TOKENS = 4
_ENOUGH_SECONDS = 20.0  # no further round starts after these


def run(spec: dict[str, Any], emit: Callable[[dict[str, Any]], None]) -> None:
    job, layout = read_config(spec["config"])
    shape, device = job.shape, torch.device(job.cluster.device)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[spec["dtype"]]
    # Each token has a new attention shape, and cuDNN, preferred on Hopper, builds a plan for each.
    torch.backends.cuda.enable_cudnn_sdp(False)
    memory = PeakMemory(device)
    model = SplitDecoder(shape, tp=layout.tp, pp=layout.pp, dtype=dtype, device=device)
    batch = spec["batches"][model.replica]
    prompts = random_prompts(shape, batch, job.input_tokens, model.replica).to(device)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def largest(*values: float) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def timed(new_tokens: int) -> list[float]:
        largest(0)  # all start together
        marks = [now()]
        model.generate(prompts, new_tokens, spec["step_tokens"], lambda: marks.append(now()))
        return largest(marks[1] - marks[0], now() - marks[0])

    memory.reset()
    timed(min(_WARM_UP_TOKENS, job.output_tokens))
    spent = 0.0
    for _ in range(spec["rounds"]):
        first_token_seconds, seconds = timed(job.output_tokens)
        if model.rank == 0:
            emit({"seconds": seconds, "first_token_seconds": first_token_seconds})
        spent += seconds
        if spent > _ENOUGH_SECONDS:
            break
    (peak_gib,) = largest(memory.gib()[0])
    if model.rank == 0:
        emit({"peak_memory_gib": peak_gib})
