"""The figures of one layout, from a row of a table or a config."""

from collections.abc import Mapping
from typing import Any

from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.explain import queueing
from autotune.jobs.serving.job import JOB_KEYS, length_warning, resolve_job
from autotune.jobs.serving.layout import layout_from, refusal
from autotune.jobs.serving.local.job import ENGINE, as_benchmarked, implies_llamacpp
from autotune.jobs.serving.planner import Planner
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given
from autotune.specs.settings.serving import Job, Layout

KEYS = (*JOB_KEYS, *declared(Layout), "set")
OUTCOME_KEYS = ("output_tokens_per_second", "ttft_ms", "tpot_ms")


def read_row(values: Mapping[str, Any], detect: bool = False) -> tuple[Job, Layout]:
    """Without `gpus`, there are as many as the layout uses."""
    if implies_llamacpp(values):
        values = as_benchmarked(values)
    chosen = stated(Layout, values)
    used = chosen.get("tp", 1) * chosen.get("pp", 1) * chosen.get("replicas", 1)
    job = resolve_job({"gpus": used} | given(values), detect)
    return job, layout_from(values, job)


def estimate(
    values: Mapping[str, Any], profile: AnyPath | None = None, detect: bool = True
) -> dict[str, Any]:
    job, layout = read_row(values, detect)
    option = Planner(job, CONSTANTS.load(profile), profile, job.request_rate).option(layout)
    refused, fits = refusal(job, layout.sharding), option.prediction.fits
    warnings = [
        length_warning(job),
        "set" in given(values) and "The flags of set are not predicted.",
        "+" in str(values.get("gpu"))
        and job.engine == ENGINE
        and f"The cards differ, and all are taken to be {job.cluster.gpu.name}.",
        refused and f"An engine may refuse this layout: {refused}.",
        fits and option.refusal and f"It misses what was asked: {option.refusal}.",
        fits and not job.request_rate and queueing(option),
    ]
    return {
        **option.config(),
        "basis": "predicted",
        **option.figures(),
        "reason": option.prediction.reason,
        "assumptions": assumptions(job),
        "warnings": [warning for warning in warnings if warning],
    }


def assumptions(job: Job) -> list[str]:
    cluster = job.cluster
    network = f"Nodes of {cluster.gpus_per_node} GPUs, {cluster.inter_node_gbps:g} Gbit/s apart."
    return [*job.model.notes, *cluster.notes, *[network] * (cluster.nodes > 1), *job.notes]
