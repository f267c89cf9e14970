"""Rebuild a training job and its layout from a config, for the exports and the workload."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning import request as any_job
from autotune.specs.settings.training import Job, Layout

_REMEDY = "Search again with the settings that you want pinned."


def read_config(config: Mapping[str, Any]) -> tuple[Job, Layout]:
    """Refuses a config that lacks a setting, or was edited until it no longer adds up."""
    job, layout = any_job.read_config(config, Job, Layout, "search")
    dp, pp, gpus, layers = layout.dp, layout.pp, job.cluster.gpus, job.architecture.layers
    if dp * layout.tp * pp * layout.cp != gpus:
        raise InvalidInput(
            f"dp {dp} x tp {layout.tp} x pp {pp} x cp {layout.cp} is not the config's {gpus} GPUs. "
            + _REMEDY
        )
    if len(split := layout.rank_layers(layers)) != pp or sum(split) != layers:
        raise InvalidInput(f"stage_layers does not put {layers} layers on {pp} stage(s).")
    if dp * layout.micro_batch * layout.accumulation != job.global_batch:
        raise InvalidInput(
            f"dp {dp} x micro_batch {layout.micro_batch} x accumulation {layout.accumulation} "
            f"is not the config's global batch, {job.global_batch}. {_REMEDY}"
        )
    return job, layout
