"""Describe many estimates, of training or of serving, as one table."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.jobs.serving.layout import describe_with_batch
from autotune.jobs.training.words import describe_layout
from autotune.reports.description import Description, Row, Section, Table
from autotune.reports.words import figure


def describe_estimates(estimates: Sequence[Mapping[str, Any]]) -> Description:
    rows = [Row((str(number), *_cells(each))) for number, each in enumerate(estimates, start=1)]
    table = Table(("row", "layout", "predicted", "GiB", "speed"), rows, left=(1,))
    return Description("", [Section([table])])


def _cells(estimate: Mapping[str, Any]) -> tuple[str, str, str, str]:
    if estimate["peak_memory_gib"] is None:
        return estimate["reason"], "invalid", "", ""
    if "engine" in estimate:
        layout = describe_with_batch(estimate)
        speed = f"{figure(estimate['output_tokens_per_second'])} tok/s"
    else:
        layout, speed = describe_layout(estimate), f"{figure(estimate['step_seconds'])} s"
    fit = "OOM" if not estimate["fits"] else "tight" if estimate.get("tight") else "fits"
    return layout, fit, figure(estimate["peak_memory_gib"]), speed
