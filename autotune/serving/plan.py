"""Predict every layout of a request, and put them in the order in which we would choose them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.inputs.settings import stated
from autotune.planning.plan import BasePlan, commonest
from autotune.serving.layout import replicas_on
from autotune.serving.planner import Option, Planner, ranked
from autotune.serving.request import Request
from autotune.serving.space import splits
from autotune.settings.serving import Job, Layout

METRIC = "output_tokens_per_second"


@dataclass(frozen=True, kw_only=True)
class Plan(BasePlan[Job, Layout, Option]):
    planner: Planner

    def find(self, settings: Mapping[str, Any]) -> Option:
        """Any layout will do, since the batches that are tried move with the predictions."""
        return self.planner.option(Layout(**stated(Layout, settings)))

    def group(self, option: Option) -> int | None:
        """Returns the concurrency, where the user has set it. Each gets its own answer."""
        return option.layout.concurrency if "concurrency" in self.request.space else None


def make_plan(request: Request) -> Plan:
    planner = Planner(request.job, request.constants, request.profile)
    options, invalid = (
        ([planner.option(layout) for _, layout in request.listed], Counter[str]())
        if request.listed
        else planner.options(request.space)
    )
    if not options:
        raise InvalidInput(f"No layout is valid: {commonest(invalid)}. {_nearest_valid(request)}")
    return Plan(request=request, planner=planner, options=ranked(options), invalid=invalid)


def _nearest_valid(request: Request) -> str:
    job, cluster = request.job, request.job.cluster
    valid = [s for s in splits(job, {}, cluster.gpus)[0] if replicas_on(cluster, s[0] * s[1])]
    tp, pp = (request.space.get(key, [1])[0] for key in ("tp", "pp"))
    near_tp, near_pp = min(valid, key=lambda s: (abs(s[0] - tp) + abs(s[1] - pp), -s[0] * s[1]))
    if (near_tp, near_pp) == (tp, pp):
        return f"There is room for {replicas_on(cluster, tp * pp)} such replicas."
    return f"The nearest valid split is tp {near_tp} with pp {near_pp}."
