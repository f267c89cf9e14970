"""Take the log of the user's present run as a measurement of the baseline."""

from dataclasses import replace

from autotune.baselines.log import logged_outcome
from autotune.errors import InvalidInput
from autotune.inputs.values import AnyPath
from autotune.settings.training import Trials
from autotune.training.learning import learn
from autotune.training.predict import throughput
from autotune.training.request import Request, baseline_layout
from autotune.trials.outcome import Status

_MAKE_ANOTHER_JOB = {"gpu", "gpus", "seq_len", "global_batch", "precision"}


def with_log(request: Request, log: AnyPath, trials: Trials) -> Request:
    """Returns the request with the logged outcome, and with constants that have learned from it."""
    job, layout = request.job, baseline_layout(request)
    if changed := _MAKE_ANOTHER_JOB & {*(request.baseline_files or {}).get("overridden", ())}:
        note = f"The log is not used, since its run had another {', '.join(sorted(changed))}."
        return replace(request, notes=(*request.notes, note))
    if layout is None:
        raise InvalidInput("baseline_log needs the settings of that run. Add --baseline.")
    outcome = logged_outcome(log, job, trials)
    figures = dict(outcome.figures)
    if outcome.status is Status.OOM and {"allocated_gib", "requested_gib"} <= figures.keys():
        figures["tensor_memory_gib"] = figures["allocated_gib"] + figures["requested_gib"]
    if outcome.value:
        figures |= {"step_seconds": outcome.value, **throughput(job, outcome.value)}
    outcome = replace(outcome, figures=figures, value=figures.get("samples_per_second"))
    learned = learn([(job, layout, outcome)], request.constants)
    found = [f"{e.setting} {str(e.value).lower()} ({e.chance:.0%} sure)" for e in learned.inferred]
    note = "The predictions are corrected by your log"
    note += f", which points to {', '.join(found)}." if found else "."
    notes = (*request.notes, note, *figures.get("warnings", ()))
    return replace(request, logged=outcome, constants=learned.constants, notes=notes)
