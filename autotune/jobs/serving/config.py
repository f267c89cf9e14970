"""Rebuild a serving job and its layout from a config, for the exports and the workloads."""

from collections.abc import Mapping
from typing import Any

from autotune.jobs.planning import request as any_job
from autotune.specs.settings.serving import Job, Layout


def read_config(config: Mapping[str, Any]) -> tuple[Job, Layout]:
    return any_job.read_config(config, Job, Layout, "inference")
