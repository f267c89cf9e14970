"""Read what an inference search was asked."""

from collections.abc import Mapping
from typing import Any

from autotune.inputs.settings import stated
from autotune.planning import request as any_job
from autotune.serving.constants import CONSTANTS
from autotune.serving.job import JOB_KEYS, resolve_job
from autotune.serving.layout import layout_from
from autotune.serving.space import load_space
from autotune.settings.job import Profile, Scope
from autotune.settings.serving import Job, Layout

Request = any_job.Request[Job, Layout]

_READER = any_job.Reader(job_keys=JOB_KEYS, layout=Layout, layout_from=layout_from)


def read_request(values: Mapping[str, Any], detect: bool = True) -> Request:
    jobs, profile = (resolve_job(values, detect),), stated(Profile, values).get("profile")
    space = load_space(stated(Scope, values).get("space"), values)
    listed, notes = (
        _READER.listed(values["layouts"], lambda _: jobs, space)
        if "layouts" in values
        else (None, ())
    )
    return Request(
        values={key: values[key] for key in JOB_KEYS if key in values},
        jobs=jobs,
        pins=space,  # which holds only what the user has narrowed
        space=space,
        listed=listed,
        notes=notes,
        constants=CONSTANTS.load(profile),
        profile=profile,
    )
