"""Let another sampler explore, and then confirm its best against the baseline.

The best of several noisy runs is flattered by its luck, and a machine drifts. So the gain that
counts is that of fresh runs of the two, which take turns.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.trials.outcome import Status
from autotune.tuning.problem import Proposal, Run, Settings, Stop
from autotune.tuning.sampler import Sampler
from autotune.tuning.standings import Standing, run_noise, standings

CONFIRM = "confirm"
LEAST_GAIN = 1.02  # a smaller one is not worth changing a job for
_CONFIDENCE = 0.95
_USUAL_RUNS, _MOST_RUNS = 4, 8  # of a confirmation, half of them the baseline's


@dataclass(frozen=True)
class Confirmation:
    """The runs by which the best of the other settings is judged against the baseline."""

    baseline: Standing
    challenger: Standing
    fresh_runs: int
    broke: bool  # the challenger ran once, and then did not

    @property
    def gain(self) -> float:
        return self.challenger.value / self.baseline.value

    @property
    def is_shown(self) -> bool:
        """Whether the gain is worth having, and beyond the noise by a one-sided t-test."""
        from scipy.special import stdtrit

        if self.broke or not self.fresh_runs or self.gain < LEAST_GAIN:
            return False
        before, after = len(self.baseline.values), len(self.challenger.values)
        if before + after < 3:
            return False
        error = run_noise([self.baseline, self.challenger]) * math.sqrt(1 / before + 1 / after)
        return bool(math.log(self.gain) > stdtrit(before + after - 2, _CONFIDENCE) * error)


def confirmation(runs: Sequence[Run], baseline: Settings) -> Confirmation | None:
    """Returns None if the baseline did not run, or nothing else was faster. Higher is better."""
    explored = [run for run in runs if run.purpose != CONFIRM]
    ranked = standings(explored, "maximize")
    first = next((each for each in ranked if each.settings == baseline), None)
    if first is None or ranked[0].value < LEAST_GAIN * first.value:
        return None
    fresh = [run for run in runs if run.number > explored[-1].number]

    def standing(settings: Settings) -> Standing:
        """The earlier runs count only while there are too few fresh ones to show the noise."""
        own = standings([run for run in fresh if run.settings == settings], "maximize")
        if own and len(own[0].values) >= _USUAL_RUNS // 2:
            return own[0]
        return standings([run for run in runs if run.settings == settings], "maximize")[0]

    ends = (run.outcome for run in fresh if run.settings != baseline)
    broke = any(end and end.status is not Status.OK for end in ends)
    return Confirmation(standing(baseline), standing(ranked[0].settings), len(fresh), broke)


class ConfirmingSampler(Sampler):
    """Keeps the last runs of the budget for the confirmation.

    Args:
        explorer_of: Returns the sampler that chooses among the given candidates.
        listed: The values that the user asked for. Each gets a trial, if the budget allows.
        shares_the_fault: Whether the second settings would be rejected, as the first were.
    """

    def __init__(
        self,
        explorer_of: Callable[[Sequence[Settings]], Sampler],
        baseline: Settings,
        candidates: Sequence[Settings],
        listed: Mapping[str, Sequence[Any]],
        shares_the_fault: Callable[[Settings, Settings], bool],
    ) -> None:
        self._explorer_of = explorer_of
        self._shares_the_fault = shares_the_fault
        self._baseline = baseline
        self._candidates = candidates
        self._listed = listed

    def propose(self, runs: Sequence[Run], runs_left: int | None) -> Proposal | Stop:
        explored = [run for run in runs if run.purpose != CONFIRM]
        left = math.inf if runs_left is None else runs_left
        total = len(runs) + left
        kept_back = _USUAL_RUNS if total >= 10 else min(2, max(0, total - 2))
        is_confirming = bool(runs) and runs[-1].purpose == CONFIRM
        found = confirmation(runs, self._baseline)
        choice: Proposal | Stop = Stop("the runs that are left were kept for the confirmation")
        # While nothing has beaten the baseline, one more run of it is kept to judge a late find.
        room = left - (kept_back if found or is_confirming else min(kept_back, 1))
        if room > 0 and not (is_confirming and room <= _MOST_RUNS - _USUAL_RUNS):
            choice = self._explore(explored, room)
        if isinstance(choice, Proposal) or any(run.outcome is None for run in runs):
            return choice
        if found is None:
            return choice if room > 0 else Stop("nothing that was tried beat the baseline")
        done = found.fresh_runs
        is_settled = found.is_shown or found.gain < LEAST_GAIN or done >= _MOST_RUNS
        if found.broke or (done % 2 == 0 and done >= _USUAL_RUNS and is_settled):
            return Stop("the best was compared with the baseline afresh")
        settings = found.challenger.settings if done % 2 else self._baseline
        return Proposal(settings=settings, purpose=CONFIRM)

    def _explore(self, runs: Sequence[Run], room: float) -> Proposal | Stop:
        best = [*(each.settings for each in standings(runs, "maximize")), self._baseline][0]
        ends = ((run.settings, run.outcome and run.outcome.status) for run in runs)
        rejected = [settings for settings, status in ends if status is Status.REJECTED]
        allowed = [
            each
            for each in self._candidates
            if each == self._baseline or not any(self._shares_the_fault(r, each) for r in rejected)
        ]
        untried = [
            best | {key: value}
            for key, values in self._listed.items()
            for value in values
            if all(run.settings.get(key) != value for run in runs)
            and best | {key: value} in allowed
        ]
        if len(untried) < room:
            left = None if room == math.inf else int(room)
            choice = self._explorer_of(allowed).propose(runs, left)
            if isinstance(choice, Proposal) and choice.purpose != "repeat":
                return choice
        return Proposal(settings=untried[0]) if untried else Stop("nothing left is likely to win")
