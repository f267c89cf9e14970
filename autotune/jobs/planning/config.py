"""Rebuild a job and its layout from a config, without the files that they were read from."""

from collections.abc import Mapping
from dataclasses import MISSING
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning.request import JobT, LayoutT
from autotune.specs.hardware.resolve import cluster_of_config
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given
from autotune.specs.models.resolve import model_of_config
from autotune.specs.models.shape import Shape


def read_config(
    config: Mapping[str, Any], job: type[JobT], layout: type[LayoutT], command: str
) -> tuple[JobT, LayoutT]:
    required = [k for k, each in declared(layout, job, Shape).items() if each.default is MISSING]
    if missing := [key for key in (*required, "gpus") if key not in given(config)]:
        raise InvalidInput(
            f"This is not a config from `{command}`: it has no {', '.join(missing[:4])}."
        )
    model, cluster = model_of_config(config), cluster_of_config(config)
    return job(model=model, cluster=cluster, **stated(job, config)), layout(
        **stated(layout, config)
    )
