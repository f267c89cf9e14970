"""Compare the clusters that could serve a model."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.errors import InvalidInput
from autotune.jobs.planning.clusters import Comparison, Values
from autotune.jobs.serving.answer import predicted_answer
from autotune.jobs.serving.plan import Plan, make_plan
from autotune.jobs.serving.problem import problem_for
from autotune.jobs.serving.request import read_request
from autotune.specs.hardware.cluster import MAX_GPUS, Cluster
from autotune.specs.settings.budget import Budget
from autotune.tuning.running import Predictions


class ServingComparison(Comparison):
    speed = "output_tokens_per_second"

    def plan(self, values: Values) -> Plan:
        return make_plan(read_request(values, detect=False))

    def predictions(self, plan: Plan) -> Predictions:  # type: ignore[override]
        return Predictions(problem_for(plan), (), predicted_answer(plan))

    def sizes(self, cluster: Cluster) -> Sequence[int]:
        return range(1, MAX_GPUS + 1)


def comparison_of(values: Values, budget: Budget) -> Comparison:
    """Without `gpus`, each kind of GPU gets the fewest that hold the request rate."""
    if "gpus" not in values and "request_rate" not in values:
        raise InvalidInput(
            "Say how many GPUs to compare, as in --gpus 4,8, or give --request-rate."
        )
    objective = budget.objective or ("cost" if "request_rate" in values else "speed")
    return ServingComparison(values, replace(budget, objective=objective))
