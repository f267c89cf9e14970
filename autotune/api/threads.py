"""`autotune.threads`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.api.running import RUN_KEYS, Config, RunOptions, run_measured, run_options
from autotune.cpu.job import JOB_KEYS, resolve_job
from autotune.errors import InvalidInput
from autotune.inputs.files import AnyPath
from autotune.inputs.values import reject_unknown
from autotune.problems.cpu.problem import ThreadTuning
from autotune.problems.timing.criteria import tolerance_from
from autotune.problems.timing.runs import TRIAL_SECONDS
from autotune.tuning.problem import Runner, Settings
from autotune.tuning.racing.race import TOLERANCE
from autotune.tuning.racing.sampler import RacingSampler
from autotune.tuning.studies import Record


def threads(
    model: AnyPath | None = None,
    *,
    engine: str | None = None,
    command: Sequence[str] | None = None,
    **options: Any,
) -> Config:
    """Finds the fastest thread setting of a model on an engine, or of any program, by measuring.

    Args:
        model: A preset, a Hub name or a config.json. Shape keys may stand in for it.
        engine: torch (the built-in decoder), transformers, llama2c or llama.cpp.
        command: The words of your own program, in place of a model and an engine.
        options: Settings to pin or narrow (`threads`, `instances`, `batch`, `wait_policy`, `bind`);
            the engine's own (`binary`, `checkpoint`, `tokenizer`, `tokens`); a command's (`env`,
            `metric`, `direction`, `decimal`); `tolerance`; and those of every job (`trials`,
            `timeout`, `trial_timeout`, `seed`, `jobs`, `study`, `storage`, `launcher`,
            `partition`, `account`, `time_limit`, `slurm_options`).

    Returns:
        `engine`, `threads`, `instances`, `batch`, `wait_policy`, `bind`, `binary` and `evidence`.
    """
    reject_unknown(options, (*JOB_KEYS, "tolerance", *RUN_KEYS), "argument")
    options = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in options.items()}  # arrays
    running = run_options(options).with_defaults(trial_timeout=TRIAL_SECONDS)
    if running.trials == 0:
        raise InvalidInput("threads always measures, so trials must be at least 1.")
    job = resolve_job({**options, "model": model, "engine": engine, "command": command})
    tolerance = tolerance_from(options.get("tolerance"), TOLERANCE)
    tuning = ThreadTuning(job, Path.cwd(), running.open_launcher(), running.jobs, tolerance)
    sampler = RacingSampler(tuning.race, running.seed)
    problem = tuning.problem(running.launcher)
    return run_measured(problem, tuning.runner(), sampler, tuning.answer, running)


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """For `check`: the way to measure a stored study's winner again, and its settings."""
    assert record.config is not None
    evidence = record.config["evidence"]
    cwd = Path(evidence["folders"]["cwd"])
    cwd = cwd if cwd.is_dir() else Path.cwd()
    tuning = ThreadTuning(resolve_job(record.job), cwd, options.open_launcher(), 1, TOLERANCE)
    return tuning.runner(), evidence["winner"]
