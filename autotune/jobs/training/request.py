"""Read what a training search was asked."""

import json
from collections.abc import Mapping
from itertools import product
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning import request as any_job
from autotune.jobs.planning.identity import digest, job_identity, without_later_defaults
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.job import JOB_KEYS, resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.space import WORDS, load_space, space_digest
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import several
from autotune.specs.settings.job import Profile, Scope
from autotune.specs.settings.training import Job, Layout

Request = any_job.Request[Job, Layout]

PLAN_KEYS = (*JOB_KEYS, *declared(Layout, Scope, Profile))
MAX_JOBS = 8
_COMPARED = ("global_batch", "optimizer", "weight_bits", "mtp_layers")
_READER = any_job.Reader(job_keys=JOB_KEYS, layout=Layout, layout_from=layout_from)
_FOLLOW_FROM_GPUS = ("dp", "accumulation", "threads")


def read_request(values: Mapping[str, Any], detect: bool = True) -> Request:
    job_values = {key: values[key] for key in JOB_KEYS if key in values}
    pins = {
        k: any_job.pinned(each, values[k], WORDS.get(k, ()))
        for k, each in declared(Layout).items()
        if k in values
    }
    lists = {key: _listed(key, values[key]) for key in _COMPARED if key in values}
    varied = [dict(zip(lists, each, strict=True)) for each in product(*lists.values())]
    if len(varied) > MAX_JOBS:
        raise InvalidInput(f"{' x '.join(lists)} may give {MAX_JOBS} jobs, not {len(varied)}.")
    jobs = tuple(resolve_job(job_values | each, detect) for each in varied)
    variants = {"{}": jobs}

    def jobs_for(changes: Mapping[str, Any]) -> tuple[Job, ...]:
        """A listed layout may also change the job: its attention, say."""
        if repr(changes) not in variants:
            batches = ({"global_batch": job.global_batch} for job in jobs)
            each = (
                job_values | b | own | dict(changes) for b, own in zip(batches, varied, strict=True)
            )
            variants[repr(changes)] = tuple(resolve_job(v, jobs[0].cluster.detected) for v in each)
        return variants[repr(changes)]

    listed, notes = (
        _READER.listed(values["layouts"], jobs_for, pins) if "layouts" in values else (None, ())
    )
    profile, baseline = stated(Profile, values).get("profile"), values.get("baseline")
    return Request(
        values=job_values | {k: v for k, v in varied[0].items() if k != "global_batch"},
        jobs=jobs,
        pins=pins,
        space=load_space(stated(Scope, values).get("space")),
        listed=listed,
        notes=notes,
        baseline=None if baseline is None else _READER.baseline(baseline, _FOLLOW_FROM_GPUS),
        baseline_files=values.get("baseline_files"),
        constants=CONSTANTS.load(profile),
        profile=profile,
    )


def baseline_layout(request: Request) -> Layout | None:
    """Without a framework it takes the first that runs it: a pinned one, or native torch."""
    if request.baseline is None:
        return None
    job, names = request.job, request.pins.get("framework") or ["torch", None]
    try:
        choices = [layout_from({"framework": name, **request.baseline}, job) for name in names]
    except InvalidInput as error:
        raise InvalidInput(f"baseline: {error}") from None
    return next((each for each in choices if not refusal(job, each)), choices[-1])


def identity(request: Request) -> dict[str, Any]:
    """Returns what must be the same for a study to resume."""
    listed = [
        json.dumps(without_later_defaults(job.config | layout.settings(), Job, Layout))
        for job, layout in request.listed or ()
    ]
    job = job_identity(request, CONSTANTS.section)
    job.pop("target", None)  # it narrows the layouts, and changes no measurement
    if request.job.workload:  # the file may have changed under its name
        job |= {key: request.job.config[key] for key in ("sample_lengths", "longest_sample")}
    return job | {
        "global_batch": sorted({job.global_batch for job in request.jobs}),
        **{
            k: each
            for k in _COMPARED[1:]
            if len(each := sorted({j.config[k] for j in request.jobs})) > 1
        },
        "pins": {key: request.pins[key] for key in sorted(request.pins)},
        "space": space_digest(request.space),
        "layouts": digest(sorted(listed)) if listed else None,
        "baseline": request.baseline,
        "baseline_log": request.logged and digest([request.logged.status, request.logged.value]),
    }


def _listed(key: str, value: Any) -> list[Any]:
    found = sorted(set(map(declared(Job)[key].parse, several(value))))
    if not 1 <= len(found) <= MAX_JOBS:
        raise InvalidInput(f"{key} takes 1 to {MAX_JOBS} values, not {len(found)}.")
    return found
