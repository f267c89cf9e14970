"""A workload that reports the tokens of the split decoder beside those of the whole one."""

import torch

from autotune.specs.models.shape import Shape
from autotune.workloads.decoder import Decoder, SplitDecoder, random_prompts

CPU = torch.device("cpu")


def run(spec, emit):
    for keys in spec["shapes"]:
        shape = Shape(**keys)
        split = SplitDecoder(shape, tp=spec["tp"], pp=spec["pp"], dtype=torch.float64, device=CPU)
        prompts = random_prompts(shape, 5, 6, seed=split.replica)
        tokens = split.generate(prompts, 8, step_tokens=12)
        if tokens is not None:
            whole = Decoder(shape, dtype=torch.float64).generate(prompts, 8)
            emit({"split": tokens.tolist(), "whole": whole.tolist()})
