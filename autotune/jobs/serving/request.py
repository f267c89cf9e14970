"""Read what an inference search was asked."""

from collections.abc import Mapping
from typing import Any

from autotune.jobs.planning import request as any_job
from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.job import JOB_KEYS, resolve_job
from autotune.jobs.serving.layout import layout_from
from autotune.jobs.serving.space import load_space
from autotune.specs.inputs.settings import stated
from autotune.specs.inputs.values import integer
from autotune.specs.settings.job import Profile, Scope
from autotune.specs.settings.serving import Job, Layout

Request = any_job.Request[Job, Layout]

_READER = any_job.Reader(job_keys=JOB_KEYS, layout=Layout, layout_from=layout_from)
_FOLLOW_FROM_GPUS = ("replicas", "concurrency")


def read_request(values: Mapping[str, Any], detect: bool = True) -> Request:
    jobs, profile = (resolve_job(values, detect),), stated(Profile, values).get("profile")
    space = load_space(stated(Scope, values).get("space"), values)
    listed, notes = (
        _READER.listed(values["layouts"], lambda _: jobs, space)
        if "layouts" in values
        else (None, ())
    )
    baseline = values.get("baseline")
    return Request(
        values={key: values[key] for key in JOB_KEYS if key in values},
        jobs=jobs,
        pins=space,  # which holds only what the user has narrowed
        space=space,
        listed=listed,
        notes=notes,
        baseline=None if baseline is None else _baseline(baseline, jobs[0]),
        baseline_files=values.get("baseline_files"),
        constants=CONSTANTS.load(profile),
        profile=profile,
    )


def _baseline(value: Any, job: Job) -> dict[str, Any]:
    if isinstance(value, Mapping):
        value = for_model(value, job)
    return _READER.baseline(value, _FOLLOW_FROM_GPUS)


def for_model(settings: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """Settles the flags of a `vllm serve` line whose meaning depends on the model.

    `data_parallel` is replicas of a dense model, but copies of attention where there are experts.
    `ep` may be `all`.
    """
    found, has_experts = dict(settings), job.architecture.experts > 1
    whole_experts = found.get("ep") == "all" and found.pop("ep")
    if "data_parallel" in found:
        count = integer("data_parallel", found.pop("data_parallel"))
        found["replicas"] = 1 if has_experts else count
        if has_experts:
            each_copy = {"tp": 1} | stated(Layout, found)
            found |= {
                key: each_copy[key] * count for key in ("tp", "max_batch") if key in each_copy
            }
            found["attention_dp"] = count
    if whole_experts and has_experts:
        found["ep"] = found.get("tp", 1)
    return found
