"""The base of our Optuna samplers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from autotune.trials.outcome import Status
from autotune.tuning.problem import Proposal, Run, Settings, Stop, settings_key


def left_to_try(
    candidates: Sequence[Settings],
    runs: Sequence[Run],
    needs_more_memory: Callable[[Settings, Settings], bool],
) -> list[Settings]:
    """Returns the candidates that have not been started, and that no OOM rules out."""
    started = {run.key for run in runs}
    too_big = [run.settings for run in runs if run.outcome and run.outcome.status is Status.OOM]
    return [
        each
        for each in candidates
        if settings_key(each) not in started
        and not any(needs_more_memory(each, other) for other in too_big)
    ]


class Sampler(BaseSampler):
    """Chooses all the settings of a trial together, since most combinations are not valid.

    The loop calls `propose` under the study's lock, and starts a trial with those parameters.
    """

    # The search stops once this many different settings have failed alike and none has run.
    alike_failures_to_stop = 3

    @abstractmethod
    def propose(self, runs: Sequence[Run], runs_left: int | None) -> Proposal | Stop:
        """The next trial. It must follow from `runs` and the seed alone.

        That is what lets a study resume, and several workers share one. `runs` is in the order of
        starting and includes those still running. `runs_left` is None without a cap.
        """

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise NotImplementedError("A trial starts with all of its parameters.")
