"""Read what a training search was asked, in our words or in those of other programs."""

import json
from collections.abc import Mapping
from itertools import product
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning import request as any_job
from autotune.jobs.planning.request import digest, job_identity, without_later_defaults
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.job import JOB_KEYS, resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.space import DEFAULT, WORDS, load_space, space_digest
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import fold, several
from autotune.specs.settings.job import Profile, Scope
from autotune.specs.settings.training import Job, Layout

_TRAINER: dict[str, Any] = {"framework": ["torch", "deepspeed"], "implementation": "transformers"}
_FRAMEWORKS: dict[str, dict[str, Any]] = {
    "fsdp": {"framework": "torch", "zero": 3},
    "fsdp2": {"framework": "torch", "zero": 3},
    "ddp": {"framework": "torch", "zero": 0},
    "pytorch": {"framework": "torch"},
    "torchtitan": {"framework": "torch", "implementation": "native", "target": "torchtitan"},
    **dict.fromkeys(("transformers", "hf", "trainer"), _TRAINER | {"target": "transformers"}),
    "accelerate": _TRAINER | {"target": "accelerate"},
    "trl": _TRAINER | {"target": "trl", "fused_loss": "chunked"},
    "megatron-lm": {"framework": "megatron"},
    "megatron-core": {"framework": "megatron"},
    "megatron-bridge": {"framework": "megatron"},
    "nemo": {"framework": "megatron"},
    "colossal-ai": {"framework": "colossalai"},
}
_ATTENTION: dict[str, dict[str, Any]] = {
    **{name: {"attention_kernel": name} for name in ("sdpa", "fa2", "fa3", "fa4")},
    **{f"flash-attention-{n}": {"attention_kernel": f"fa{n}"} for n in (2, 3, 4)},
}
_ONLY_REWRITTEN = ("axolotl", "llama-factory")

Request = any_job.Request[Job, Layout]

PLAN_KEYS = (*JOB_KEYS, *declared(Layout, Scope, Profile))
MAX_JOBS = 8
_COMPARED = ("global_batch", "optimizer", "weight_bits", "mtp_layers")
_READER = any_job.Reader(job_keys=JOB_KEYS, layout=Layout, layout_from=layout_from)
_FOLLOW_FROM_GPUS = ("dp", "accumulation", "threads")


def in_our_words(values: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that the user gave outright wins over one that a name implies."""
    found = dict(values)
    if isinstance(name := values.get("attention"), str) and fold(name) in _ATTENTION:
        found = _ATTENTION[fold(name)] | found | {"attention": "flash"}
    names = [fold(each) for each in several(values.get("framework")) if isinstance(each, str)]
    if tool := next((each for each in names if each in _ONLY_REWRITTEN), None):
        raise InvalidInput(
            f"To plan for {tool}, give its YAML as --baseline in place of --framework, and export "
            "the answer to baseline."
        )
    meant = [_FRAMEWORKS.get(each, {"framework": each}) for each in names]
    if len(meant) == 1 and names[0] in _FRAMEWORKS:
        return meant[0] | found | {"framework": meant[0]["framework"]}
    if _FRAMEWORKS.keys() & names:
        named = (name for each in meant for name in several(each["framework"]))
        found["framework"] = list(dict.fromkeys(named))
    return found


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


def job_with(request: Request, changes: Mapping[str, Any]) -> Job | None:
    """Returns the job with these settings and the defaults that follow, if it is valid."""
    job = request.job
    values = {**request.values, "global_batch": job.global_batch, **changes}
    try:
        return resolve_job(values, job.cluster.detected)
    except InvalidInput:
        return None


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
        # A pin to the default is what studies meant before they could say so.
        "pins": {key: pin for key, pin in sorted(request.pins.items()) if pin != [DEFAULT]},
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
