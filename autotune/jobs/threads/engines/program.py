"""Anyone's program, given its thread count in variables or in a `{threads}` placeholder."""

from pathlib import Path

from autotune.errors import InvalidInput
from autotune.jobs.threads.controls import USUAL_VARIABLES
from autotune.jobs.threads.engines.base import Engine
from autotune.jobs.threads.job import Job
from autotune.trials import placeholders
from autotune.tuning.problem import Settings


class Program(Engine):
    uses_openmp = False  # it may, but only the user knows, and can ask for the policies

    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        if not job.command:
            raise InvalidInput("Give the program after two dashes: autotune threads -- ./program")
        placeholders.check(job.command, ("threads", "batch", "instance"))
        named = placeholders.names_in(job.command)
        if bool(job.batch) != ("batch" in named):
            raise InvalidInput("--batch and a {batch} in the command go together. Give both.")
        self.subject = job.command[0]
        self.has_default = "threads" not in named
        self.variables = job.env or (USUAL_VARIABLES if self.has_default else ())
        self.metric, self.direction = "seconds", job.direction or "minimize"
        if job.metric is not None:
            if job.direction is None:
                raise InvalidInput(
                    "Is more of --metric better? Add --direction maximize or minimize."
                )
            self.metric, self.reading = "metric", {"regex": job.metric, "decimal": job.decimal}
        elif len(job.batch) > 1:
            self.assumptions.append(
                "Batches are compared by wall time, as if each did the same work in all. "
                "If not, have the program print its throughput, and give --metric."
            )

    def argv(self, settings: Settings, instance: int = 0) -> list[str]:
        return placeholders.fill_all(self.job.command, settings | {"instance": instance})
