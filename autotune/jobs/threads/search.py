"""Find the fastest thread setting of a model on an engine, or of any program."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.jobs.threads.job import JOB_KEYS, resolve_job
from autotune.jobs.threads.problem import ThreadTuning
from autotune.jobs.timing.programs import stored_folder
from autotune.jobs.timing.search import read_options
from autotune.specs.settings.criteria import TOLERANCE, tolerance_from
from autotune.tuning.problem import Runner, Settings
from autotune.tuning.running import Config, RunOptions
from autotune.tuning.storage.studies import Record


def run(values: Mapping[str, Any]) -> Config:
    options = read_options(values, (*JOB_KEYS, "tolerance"), "threads always measures")
    job, tolerance = resolve_job(values), tolerance_from(values.get("tolerance"))
    tuning = ThreadTuning(job, Path.cwd(), options.open_launcher(), options.jobs, tolerance)
    return tuning.run(tuning.problem(options.launcher), options)


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """Returns the way to measure a stored study's winner again, and its settings."""
    assert record.config is not None
    evidence = record.config["evidence"]
    cwd = stored_folder(evidence, "cwd")
    tuning = ThreadTuning(resolve_job(record.job), cwd, options.open_launcher(), 1, TOLERANCE)
    return tuning.runner(), evidence["winner"]
