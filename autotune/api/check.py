"""Measure a study's winner again, and compare it with its stored score. For `autotune check`."""

import secrets
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.api.best import answer_of
from autotune.api.jobs import runner_for
from autotune.errors import InvalidInput
from autotune.jobs.timing.evidence import BUSY_CORES, free_cores, load_sentence, others_cores
from autotune.jobs.timing.runs import TRIAL_SECONDS, file_identities
from autotune.specs.hardware.topology import detect
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.secrets import secrets_of, with_secrets
from autotune.specs.inputs.values import integer
from autotune.specs.settings.criteria import tolerance_from
from autotune.trials.context import TrialContext
from autotune.trials.environment import fingerprint
from autotune.trials.outcome import Status
from autotune.tuning.loop import measure_trial
from autotune.tuning.problem import Run
from autotune.tuning.racing.race import WARM_UP
from autotune.tuning.racing.result import change
from autotune.tuning.running import RunOptions, run_options
from autotune.tuning.storage import studies

TOLERANCE = 0.10
# The fewest and the most runs. A trial of training or serving is itself a median of many steps.
RACED_RUNS, OTHER_RUNS = (5, 20), (2, 5)
_RACED_KINDS = ("threads", "tune")


def check(
    study: AnyPath, storage: AnyPath | None = None, tolerance: Any = None, **values: Any
) -> dict[str, Any]:
    """`passed` is false if the winner no longer runs, or is really worse by over `tolerance`."""
    place = studies.find(study, storage)
    record = studies.read(place)
    config, allowed = answer_of(record), tolerance_from(tolerance, TOLERANCE)
    if record.basis == "predicted":
        raise InvalidInput(
            f"The study {record.name} holds predictions, so it has no score to check against. "
            f"Measure first, with `autotune {record.kind} --trials N`."
        )
    values["launcher"] = values.get("launcher") or record.job.get("launcher")
    options = run_options(values)
    if record.kind in _RACED_KINDS:  # the other jobs derive a trial's limit from its prediction
        options = options.with_defaults(trial_timeout=TRIAL_SECONDS)
    fewest, most = RACED_RUNS if record.kind in _RACED_KINDS else OTHER_RUNS
    if options.trials is not None:
        most = integer("trials", options.trials)

    record = replace(record, job=with_secrets(record.job))
    runner, settings = runner_for(config["evidence"]["kind"], record, options)
    stored = _scores([run for run in record.runs if run.settings == settings])
    sign = 1 if record.direction == "maximize" else -1
    folder = _log_folder(place)
    runs: list[Run] = []
    failure = None
    try:
        for number in range(0 if record.kind in _RACED_KINDS else 1, most + 1):
            context = TrialContext(
                folder=folder / f"trial-{number:03}",
                timeout_seconds=options.trial_timeout,
                slot=runner.slots(1)[0],
            )
            outcome = measure_trial(runner, settings, context, secrets_of(record.job))
            if outcome.status is not Status.OK:
                failure = {"status": outcome.status, "reason": outcome.reason, "log": outcome.log}
                break
            purpose = "check" if number else WARM_UP
            runs.append(Run(number=number, settings=settings, purpose=purpose, outcome=outcome))
            if number >= fewest and change(stored, _scores(runs), sign).is_settled(allowed):
                break
    finally:
        runner.close()

    fresh = _scores(runs)
    found = change(stored, fresh, sign) if fresh and not failure else None
    verdict = (
        "failed" if found is None else "regressed" if found.is_regression(allowed) else "holds"
    )
    cpus = len(detect().cpus)
    free = free_cores(runs, cpus)
    return {
        "study": record.name,
        "kind": record.kind,
        "passed": verdict == "holds",
        "verdict": verdict,
        "settings": settings,
        "metric": record.metric,
        "direction": record.direction,
        "tolerance": allowed,
        # Halved, since the sum of two scores may overflow.
        "stored": {"median": 2 * statistics.median(s / 2 for s in stored), "runs": len(stored)},
        "measured": found and {"median": found.fresh, "runs": len(fresh), "samples": fresh},
        "loss": found and found.loss,
        "margin": found and found.margin,
        "failure": failure,
        "changes": _changes(record, config["evidence"], runs, options),
        "warnings": [] if free is None else [load_sentence(free, cpus)],
    }


def _log_folder(place: studies.Place) -> Path:
    """Beside the study, or a temporary one if the study's folder is read-only."""
    folder = place.folder / f"check-{time.strftime('%m%d')}-{secrets.token_hex(3)}"
    try:
        folder.mkdir(parents=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="autotune-check-"))
    return folder


def _scores(runs: Sequence[Run]) -> list[float]:
    outcomes = [run.outcome for run in runs if run.outcome and run.purpose != WARM_UP]
    return [o.value for o in outcomes if o.status is Status.OK and o.value is not None]


def _changes(
    record: studies.Record, evidence: Mapping[str, Any], runs: Sequence[Run], options: RunOptions
) -> list[dict[str, Any]]:
    """What differs between the study's environment and this one."""
    files = evidence.get("programs", {})
    before: dict[str, Any] = record.environment | files
    now: dict[str, Any] = fingerprint() | file_identities(files)
    if options.launcher == "local":
        for key, value in (("topology", detect().describe()), ("cpus", detect().usable)):
            if key in record.hardware:
                before[key], now[key] = record.hardware[key], value
    loads = others_cores(record.runs), others_cores(runs)
    if loads[0] is not None and loads[1] is not None and abs(loads[0] - loads[1]) > BUSY_CORES:
        key = "CPUs used by other processes"
        before[key], now[key] = (f"{load:.1f}" for load in loads)
    return [
        {"what": key, "before": before.get(key), "now": now.get(key)}
        for key in before | now
        if before.get(key) != now.get(key)
    ]
