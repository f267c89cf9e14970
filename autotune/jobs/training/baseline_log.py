"""Take the log of the user's present run as a measurement of the baseline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.log import logged_outcome
from autotune.jobs.training.learning import learn, with_learned
from autotune.jobs.training.lengths import sequences_per_sample
from autotune.jobs.training.option import Option, predicting, with_memory_times, with_time_times
from autotune.jobs.training.plan import Plan
from autotune.jobs.training.predict import predict, throughput
from autotune.jobs.training.request import Request, baseline_layout
from autotune.specs.inputs.values import AnyPath
from autotune.specs.settings.training import Job, Layout, Trials
from autotune.trials.outcome import Status

_MAKE_ANOTHER_JOB = {"gpu", "gpus", "seq_len", "global_batch", "precision", "lora_rank"}
_MAKE_ANOTHER_JOB |= {"weight_bits", "optimizer"}
_UNEXPLAINED_BELOW = 0.8  # of the GPU
_SHORTEST_SAMPLES = 128  # tokens. A log that is too fast even for those is of another job
UNEXPLAINED = "outside the layout"  # the part of a step that only a log shows


def logged_lengths(job: Job, log: AnyPath, trials: Trials) -> list[int] | None:
    """Returns the samples' mean length, where the log's count of tokens is news to the job."""
    if job.sample_lengths or job.packing:
        return None
    tokens = logged_outcome(log, job, trials).figures.get("tokens_per_sample", 0)
    length = round(tokens / sequences_per_sample(job))
    return [length] if 0 < length < job.seq_len else None


def changed_since_log(request: Request) -> set[str]:
    """Returns the settings that were changed from the files of the logged run."""
    return _MAKE_ANOTHER_JOB & {*(request.baseline_files or {}).get("overridden", ())}


def with_log(request: Request, log: AnyPath, trials: Trials) -> Request:
    """Returns the request with the logged outcome, and with constants that have learned from it."""
    job, layout = request.job, baseline_layout(request)
    if changed := changed_since_log(request):
        note = f"The log is not used, since its run differs in {', '.join(sorted(changed))}."
        return replace(request, notes=(*request.notes, note))
    if layout is None:
        raise InvalidInput("baseline_log needs the settings of that run. Add --baseline.")
    outcome = logged_outcome(log, job, trials)
    figures = dict(outcome.figures)
    if outcome.status is Status.OOM and {"allocated_gib", "requested_gib"} <= figures.keys():
        figures["tensor_memory_gib"] = figures["allocated_gib"] + figures["requested_gib"]
    if outcome.value:
        figures |= {"step_seconds": outcome.value, **throughput(job, outcome.value)}
    _check_against_the_gpu(job, figures)
    outcome = replace(outcome, figures=figures, value=figures.get("samples_per_second"))
    if why := _why_unlike_the_prediction(job, layout, request, figures.get("step_seconds")):
        notes = (*request.notes, *figures.get("warnings", ()))
        return replace(request, logged=outcome, notes=notes, warnings=(*request.warnings, why))
    learned = learn([(job, layout, outcome)], request.constants)
    found = [f"{e.setting} {str(e.value).lower()} ({e.chance:.0%} sure)" for e in learned.inferred]
    note = "The predictions are corrected by your log"
    note += f", which points to {', '.join(found)}." if found else "."
    after = predict(job, with_learned(job, layout, learned.constants), learned.constants)
    if outcome.status is Status.OOM and after.memory_share < _UNEXPLAINED_BELOW:
        note = (
            f"Your log shows an OOM that the predictions cannot explain: they give that run "
            f"{after.peak_memory_gib:.1f} GiB. Until you find what else holds memory, do not "
            "trust that any layout here fits."
        )
        return replace(request, logged=outcome, warnings=(*request.warnings, note))
    notes = (*request.notes, note, *figures.get("warnings", ()))
    return replace(request, logged=outcome, constants=learned.constants, notes=notes)


def _why_unlike_the_prediction(
    job: Job, layout: Layout, request: Request, seconds: float | None
) -> str | None:
    """A time outside the likely range has a cause that no constant of the formulas stands for."""
    expected = predict(job, with_learned(job, layout, request.constants), request.constants)
    fastest, slowest = expected.step_seconds_range
    if seconds is None or fastest <= seconds <= slowest:
        return None
    against = f"{seconds:.3g} s a step, against {expected.step_seconds:.3g} s predicted"
    if seconds < fastest and job.sample_lengths:
        return f"Your log shows {against}, so other layouts may be predicted too slow."
    if seconds < fastest:
        return (
            f"Your log shows {against}. Its samples are probably shorter than {job.seq_len:,} "
            "tokens, so other layouts are predicted too slow. --workload FILE gives the lengths."
        )
    return (
        f"Your log shows {against}. No layout explains the rest, so it is counted in all of them. "
        "Look for it in data loading, logging or a slow link."
    )


def anchored_to_log(plan: Plan) -> Plan:
    """Gives the baseline its logged time, and every layout the time that no layout explains."""
    baseline, logged = plan.baseline, plan.request.logged
    if not (baseline and logged and logged.value):
        return plan
    own, seconds = baseline.prediction, baseline.job.global_batch / logged.value
    extra = max(0.0, seconds - own.step_seconds) / baseline.job.global_batch
    now = {option: with_unexplained(option, extra) for option in (*plan.options, baseline)}
    ran = with_time_times(now[baseline].prediction, min(1.0, seconds / own.step_seconds))
    ran = replace(ran, fits=True, tight=False, reason=None, memory_share=min(1, own.memory_share))
    if not own.fits:  # it did run, so it holds no more than its GPU has
        share = min(1.0, baseline.job.cluster.gpu.memory_gib / own.peak_memory_gib)
        ran = with_memory_times(ran, share)
    now[baseline] = predicting(baseline, ran)
    return replace(
        plan,
        options=sorted((now[o] for o in plan.options), key=lambda o: not o.prediction.fits),
        baseline=now[baseline],
        dropped=frozenset(now[option] for option in plan.dropped - {baseline}),
    )


def with_unexplained(option: Option, seconds_a_sample: float) -> Option:
    if not seconds_a_sample:
        return option
    prediction, extra = option.prediction, seconds_a_sample * option.job.global_batch
    low, high = prediction.step_seconds_range
    slower = replace(
        prediction,
        step_seconds=prediction.step_seconds + extra,
        step_seconds_range=(low + extra, high + extra),
        time=prediction.time | {UNEXPLAINED: extra},
    )
    return predicting(option, slower)


def _check_against_the_gpu(job: Job, figures: Mapping[str, Any]) -> None:
    gpu = job.cluster.gpu
    if job.on_cpu:
        return
    capacity = figures.get("capacity_gib", gpu.memory_gib)
    if not job.cluster.memory_limit and abs(capacity / gpu.memory_gib - 1) > 0.15:
        raise InvalidInput(
            f"baseline_log: its GPU has {capacity:.0f} GiB, and {gpu.name} has "
            f"{gpu.memory_gib:.0f}. Name the right one with --gpu."
        )
    if figures.get("mfu", 0) > max(4, job.seq_len / _SHORTEST_SAMPLES):
        raise InvalidInput(
            f"baseline_log: {figures['step_seconds']:.3g} s a step is beyond these GPUs. Check "
            "that it is the log of this job, and that it covers more than a few steps."
        )
