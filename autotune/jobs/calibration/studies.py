"""Read the trials of a measured study as runs."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from autotune.costs.fitting.predictor import Case
from autotune.errors import InvalidInput
from autotune.frameworks import builtin
from autotune.frameworks.software import software_of
from autotune.jobs.calibration import serving, training
from autotune.jobs.calibration.runs import Run
from autotune.jobs.training.config import read_config
from autotune.jobs.training.learning import case_of, measurement_of
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.settings import declared, plain
from autotune.specs.inputs.values import given
from autotune.specs.settings import serving as serving_settings
from autotune.specs.settings.training import Layout
from autotune.trials.outcome import Status
from autotune.tuning.problem import Run as Trial
from autotune.tuning.storage import studies
from autotune.tuning.storage.base import JOURNAL_SUFFIX

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_JOURNAL_START = b'{"op_code"'


def is_study(source: AnyPath) -> bool:
    """Whether an argument names a study or its journal file, rather than a table."""
    path = os.path.expanduser(source)
    if not os.path.isfile(path):
        is_name = not os.path.dirname(path) and not path.lower().endswith(_TABLE_SUFFIXES)
        return is_name or path.endswith(JOURNAL_SUFFIX)
    try:
        with open(path, "rb") as file:
            return file.read(len(_JOURNAL_START)) == _JOURNAL_START
    except OSError:
        return False  # the reader of tables explains it


def read_study_runs(
    study: AnyPath, storage: AnyPath | None, warn: Callable[[str], None]
) -> list[Run]:
    """Returns the trials that gave a figure or ran out of memory."""
    record = studies.read(studies.find(study, storage))
    if record.kind not in ("search", "inference"):
        raise InvalidInput(
            f"The study {record.name} is one of `autotune {record.kind}`, which predicts nothing. "
            "Name a study of `search` or `inference`."
        )
    if "choices" in record.job:
        raise InvalidInput(
            f"The study {record.name} was measured without a model, so it has no prediction to fit."
        )
    if record.basis == "predicted":
        raise InvalidInput(
            f"The study {record.name} holds only predictions. Measure one with --trials."
        )
    telling = [
        trial
        for trial in record.runs
        if trial.outcome and (trial.outcome.value or trial.outcome.status is Status.OOM)
    ]
    of_trial = _training_run if record.kind == "search" else _serving_run
    runs = [run for trial in telling if (run := of_trial(record, trial))]
    if skipped := len(telling) - len(runs):
        warn(
            f"{skipped} trial(s) of {record.name} stood in for another framework, and are left out."
        )
    if not runs:
        raise InvalidInput(f"The study {record.name} has no trial to learn from.")
    return runs


def _training_run(record: studies.Record, trial: Trial) -> Run | None:
    assert trial.outcome
    batch = {"global_batch": record.job["global_batch"][0]} if not record.config else {}
    job, layout = read_config(_job_of(record, Layout) | batch | trial.settings)
    if record.job.get("measured_by") == "built-in":
        if builtin.stands_in(job, layout):
            return None
        named = given(plain(software_of(job, layout)))  # our own workload leaves nothing unknown
        layout = replace(layout, **{key: declared(Layout)[key].parse(named[key]) for key in named})
    ended = measurement_of(case_of(job, layout), trial.outcome)
    return Run(**vars(ended) | _about(record, trial), kind=training.KIND)


def _serving_run(record: studies.Record, trial: Trial) -> Run:
    assert trial.outcome
    values = given(_job_of(record, serving_settings.Layout) | trial.settings)
    case: Case = serving.KIND.case({k: v for k, v in values.items() if k in serving.KIND.columns})
    rate = trial.outcome.value
    return Run(
        **_about(record, trial),
        kind=serving.KIND,
        case=case,
        status="ok" if rate else "oom",
        measured={serving.KIND.main: rate} if rate else {},
    )


def _job_of(record: studies.Record, layout: type) -> dict[str, Any]:
    """A study in which nothing ran has no answer, and describes its job only in its identity."""
    values: Mapping[str, Any] = record.config or record.hardware | record.job
    return {key: value for key, value in values.items() if key not in declared(layout)}


def _about(record: studies.Record, trial: Trial) -> dict[str, Any]:
    return {
        "table": record.name,
        "sweep": record.name,
        "where": f"{record.name}, trial {trial.number}",
        "repeats": trial.key,
        "refusal": None,
    }
