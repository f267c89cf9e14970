"""The engines that run in PyTorch: our own decoder, and a transformers model's `generate`."""

from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autotune.cpu.engines.base import WarmEngine
from autotune.cpu.job import Job
from autotune.errors import InvalidInput, missing_extra
from autotune.models.resolve import hub_name
from autotune.tuning.problem import Settings


class _Torch(WarmEngine):
    variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    source: dict[str, Any]  # what the workload builds its model from
    tokens: int

    def request(self, settings: Settings) -> dict[str, Any]:
        run = {"threads": settings["threads"], "batch": settings.get("batch", 1)}
        return {"model": self.source, "tokens": self.tokens, **run}

    def argv_to_paste(self, settings: Settings, instance: int = 0) -> list[str]:
        return ["python", "your_script.py"]


class Decoder(_Torch):
    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        shape, longest = self.random_shape(bytes_per_weight=4)
        self.source = {"shape": asdict(shape)}
        # Up to about 16 sequences share one read of the weights; more are bound by arithmetic.
        reads = 5e8 / max(max(job.batch, default=1) / 16, 1)
        self.tokens = self.token_count(
            shape.decoder.active_parameters, reads, min(longest - 1, 128)
        )
        self.assumptions.append(
            f"Each run decodes {self.tokens} tokens a sequence on the built-in KV-cache decoder, "
            "from random fp32 weights."
        )


class Transformers(_Torch):
    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        if find_spec("transformers") is None:
            raise InvalidInput(f"This engine needs {missing_extra('transformers')}.")
        name = hub_name(job.model)
        if name is None:
            raise InvalidInput(
                "The transformers engine loads real weights: give --model a Hub name such as "
                "google-t5/t5-small, or a folder."
            )
        self.source, self.tokens = {"hub_name": name}, job.tokens or 16
        self.assumptions.append(
            f"Each run is a greedy `generate` of {self.tokens} tokens a sequence in fp32, "
            "after a prompt of 32."
        )
