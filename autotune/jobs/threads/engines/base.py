"""What `threads` needs to know of an engine."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput, NothingFits
from autotune.jobs.threads.controls import USUAL_VARIABLES
from autotune.jobs.threads.job import Job
from autotune.specs.hardware.host import this_host
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.resolve import resolve_model
from autotune.specs.models.shape import Model, Shape
from autotune.tuning.problem import Settings

DEFAULT_MODEL = "stories15M"
MEMORY_SHARE = 0.25  # of the machine's, for one copy of the random weights


class Engine:
    """A program that is started for each run."""

    metric = "tokens_per_second"
    direction = "maximize"
    reading: Mapping[str, Any] | None = None  # where the metric is printed; None for wall time
    variables: tuple[str, ...] = USUAL_VARIABLES  # those that are set to the thread count
    uses_openmp = True  # and so is tried with each wait policy and binding
    has_default = True  # runs without being told a thread count

    def __init__(self, job: Job, cwd: Path) -> None:
        self.job, self.cwd = job, cwd
        self.subject = job.checkpoint or job.model  # what is run, for the answer's title
        self.variants: dict[str, list[Any]] = {}  # settings of its own, such as its builds
        self.assumptions: list[str] = []
        self.warnings: list[str] = []

    def prepare(self, folder: Path) -> None:
        """Writes the files that its runs need. Called once, before the first."""

    def argv(self, settings: Settings, instance: int = 0) -> list[str]:
        raise NotImplementedError

    def argv_to_paste(self, settings: Settings, instance: int = 0) -> list[str]:
        return self.argv(settings, instance)

    def is_serial(self, settings: Settings) -> bool:
        return False

    def described_model(self) -> Model:
        job = self.job
        model = resolve_model(
            {"model": job.model or (None if job.shape else DEFAULT_MODEL), **job.shape}
        )
        self.subject = model.name or "the given shape"
        self.assumptions += model.notes
        if not (job.model or job.shape):
            self.assumptions.append(f"No model was named, so this is {DEFAULT_MODEL}.")
        return model

    def random_shape(self, bytes_per_weight: float) -> tuple[Shape, int]:
        """The shape to fill with random weights, and its longest sequence."""
        model = self.described_model()
        if not model.is_plain:
            raise InvalidInput(
                f"{self.subject} is not a plain decoder, so random weights of it cannot be written "
                f"for {self.job.engine}. Give its --checkpoint, or use --engine torch."
            )
        layers = self.layers_that_fit(model.shape.decoder, bytes_per_weight)
        return replace(model.shape, layers=layers), model.max_seq_len or 2048

    def layers_that_fit(self, model: Architecture, bytes_per_weight: float) -> int:
        """A model too large for this machine keeps as many of its first layers as fit.

        Together they are still far larger than the caches, so the best setting carries over.
        """
        memory_gib = this_host().memory_gib
        room = MEMORY_SHARE * memory_gib * 2**30 / bytes_per_weight / max(self.job.instances)
        blocks = [sum(part.parameters for part in block.parts) for block in model.blocks]
        sizes = list(accumulate(blocks, initial=model.parameters - sum(blocks)))
        layers = max(bisect_right(sizes, room) - 1, 1)
        if sizes[layers] > 2 * room:
            raise NothingFits(
                f"One layer of {self.subject} with its embeddings takes "
                f"{sizes[layers] * bytes_per_weight / 2**30:.0f} GiB, and this machine has "
                f"{memory_gib:.0f}. Time a smaller model of the same family."
            )
        if layers < model.layers:
            self.warnings.append(
                f"{self.subject} is too large for this machine, so {layers} of its {model.layers} "
                "layers were timed. The tokens/s are those of the shortened model."
            )
        return layers

    def token_count(self, parameters: int, weight_reads: float, most: int) -> int:
        """The user's, or as many as read that many weights: a fraction of a second's work."""
        return self.job.tokens or max(min(round(weight_reads / parameters), most), 3)


class WarmEngine(Engine):
    """A program that is slow to start, and so stays alive and answers a request for each run."""

    reading = {"json": "rate"}  # noqa: RUF012
    module = "autotune.workloads.thread_timing"

    def request(self, settings: Settings) -> dict[str, Any]:
        raise NotImplementedError
