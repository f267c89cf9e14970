"""Compare the clusters and sequence lengths of a training job."""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm

from autotune.errors import InvalidInput
from autotune.jobs.planning.clusters import Comparison, Values
from autotune.jobs.planning.fewest import usual_sizes
from autotune.jobs.training.advice import software_that_fits
from autotune.jobs.training.answer import predictions_of
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.plan import Plan, make_plan
from autotune.jobs.training.request import read_request
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.values import several
from autotune.specs.settings.budget import Budget
from autotune.tuning.running import Predictions


class TrainingComparison(Comparison):
    speed = "tokens_per_second"

    def plan(self, values: Values) -> Plan:
        return make_plan(read_request(values, detect=False), best_only=True)

    def predictions(self, plan: Plan) -> Predictions:
        return predictions_of(make_plan(plan.request))

    def remedy(self, plan: Plan) -> str | None:
        return next((change.flag for change in software_that_fits(plan.request, False)), None)

    def sizes(self, cluster: Cluster) -> Sequence[int]:
        return usual_sizes(cluster)


def comparison_of(values: Values, budget: Budget, places: Sequence[Values]) -> Comparison:
    """Every cell trains with the same global batch, or they would not learn the same."""
    notes = []
    if "global_batch" not in values:
        usual = resolve_job({**values, **places[0], "gpus": 1}, detect=False).global_batch
        shared = lcm(*(place.get("gpus", 1) for place in places))
        values = {**values, "global_batch": -(-usual // shared) * shared}
        notes.append(f"Global batch {values['global_batch']} sequences (--global-batch).")
    elif len(several(values["global_batch"])) > 1:
        raise InvalidInput("Clusters and lengths are compared at one global batch. Give just one.")
    return TrainingComparison(values, replace(budget, objective=budget.objective or "speed"), notes)
