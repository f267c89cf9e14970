"""The figures of one layout, from a row of a table or a config."""

from collections.abc import Mapping
from typing import Any

from autotune.hardware.constants import Constants
from autotune.inputs.files import AnyPath
from autotune.inputs.values import given
from autotune.serving.confidence import likely_range, unvalidated
from autotune.serving.constants import load_constants
from autotune.serving.explain import queueing
from autotune.serving.job import JOB_KEYS, Job, broken_limit, job_config, resolve_job
from autotune.serving.layout import LAYOUT_KEYS, Layout, layout_from, settings_in, violation
from autotune.serving.planning import Option
from autotune.serving.predict import predict
from autotune.serving.rates import rates_for

ROW_KEYS = (*JOB_KEYS, *LAYOUT_KEYS)
OUTCOME_KEYS = ("output_tokens_per_second", "ttft_ms", "tpot_ms")


def read_row(values: Mapping[str, Any], detect: bool = False) -> tuple[Job, Layout]:
    """Without `gpus`, there are as many as the layout uses."""
    chosen = settings_in(values)
    used = chosen.get("tp", 1) * chosen.get("pp", 1) * chosen.get("replicas", 1)
    job = resolve_job({"gpus": used} | given(values), detect)
    return job, layout_from(values, job)


def estimate_row(
    values: Mapping[str, Any], profile: AnyPath | None = None, detect: bool = False
) -> dict[str, Any]:
    constants = load_constants(profile)
    job, layout = read_row(values, detect)
    option = Option(job, layout, predict(job, layout, rates_for(job, constants)))
    refused = violation(job, layout.tp, layout.pp)
    slow = option.prediction.fits and broken_limit(job, option.prediction.latencies)
    warnings = [
        job.length_warning,
        refused and f"An engine may refuse this layout: {refused}.",
        slow and f"It breaks a latency limit: {slow}.",
        option.prediction.fits and queueing(option),
    ]
    return {
        **job_config(job),
        **layout.settings(),
        "basis": "predicted",
        **trusted_figures(option, constants),
        "reason": option.prediction.reason,
        "assumptions": assumptions(job),
        "warnings": [warning for warning in warnings if warning],
    }


def trusted_figures(option: Option, constants: Constants) -> dict[str, Any]:
    """The predicted figures, with how far they can be trusted."""
    doubts = unvalidated(option.job, option.layout, constants)
    return option.figures() | {
        "output_tokens_per_second_range": list(likely_range(option.throughput, len(doubts))),
        "unvalidated": doubts,
    }


def assumptions(job: Job) -> list[str]:
    cluster = job.cluster
    network = f"Nodes of {cluster.gpus_per_node} GPUs, {cluster.inter_node_gbps:g} Gbit/s apart."
    return [*job.model.notes, *cluster.notes, *[network] * (cluster.nodes > 1), *job.notes]
