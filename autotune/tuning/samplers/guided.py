"""The sampler for problems with a prediction: run what is most likely to be the best."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from autotune.trials.outcome import Status
from autotune.tuning.problem import (
    Candidate,
    Direction,
    Proposal,
    Run,
    Settings,
    Stop,
    settings_key,
)
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.feasibility import FeasibilitySurrogate
from autotune.tuning.samplers.surrogate import Array, Similarity, SpeedSurrogate
from autotune.tuning.standings import TIE_TOLERANCE, close_to, run_noise, standings

_WORTH_A_TRIAL = 0.005  # the least chance of winning for which a trial is started
_CUTOFF_MARGIN = 1.15  # a trial this many times worse than the best may be stopped early
_STOPPED_TRIAL_NOISE = 0.05  # its few readings tell less than a whole run's
_AS_GOOD_WITHIN = 0.02
_MOST_CHALLENGERS = 48
_FINALIST_WITHIN = 0.03
_MOST_FINALISTS = 3
_MOST_RUNS_EACH = 3
# Before anything has run, a candidate predicted 10% slower is taken as 1/e as likely to be best.
_PREDICTION_SPREAD = 0.1


class GuidedSampler(Sampler):
    """Starts from the prediction and corrects it with each result.

    Args:
        baseline: Settings to measure first, and to the end. They must be among the candidates.
        observed: Runs from outside the study, such as the one in a user's log. They teach as
            trials do and cost none, but are never the answer. A baseline among them is not run.
        needs_more_memory: Whether the first settings surely need more memory than the second.
        group: Candidates in different groups (global batches, say) do not compete: the best of
            each is sought.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        direction: Direction,
        *,
        seed: int = 0,
        baseline: Settings | None = None,
        observed: Sequence[Run] = (),
        needs_more_memory: Callable[[Settings, Settings], bool] = lambda a, b: False,
        group: Callable[[Settings], Hashable] = lambda settings: None,
    ) -> None:
        self._candidates = candidates
        self._direction: Direction = direction
        is_observed = any(run.settings == baseline for run in observed)
        self._baseline = None if is_observed else baseline
        self._needs_more_memory = needs_more_memory
        self._index = {settings_key(c.settings): i for i, c in enumerate(candidates)}
        self._observed = self._among_candidates(observed)
        self._group = group
        self._groups = [group(candidate.settings) for candidate in candidates]
        self._similarity = Similarity(candidates)
        self._speed = SpeedSurrogate(candidates, self._cost, self._similarity, seed)
        self._ruled_out_by: dict[int, list[int]] = {}

    def propose(self, runs: Sequence[Run], runs_left: int | None) -> Proposal | Stop:
        if self._baseline is not None and not any(run.purpose == "baseline" for run in runs):
            return Proposal(settings=self._baseline, purpose="baseline")
        known = self._among_candidates(runs)
        best = self._best_costs(known)
        chances = self._chances_of_running(known)
        anything_left = chances.max() >= _WORTH_A_TRIAL
        # The chance of a group's first answer counts for more than any improvement in another.
        unanswered = np.array([group not in best for group in self._groups])
        if (chances * unanswered).max() >= _WORTH_A_TRIAL:
            return self._proposal(self._opening(known, chances * unanswered), best)
        if anything_left and (index := self._challenger(known, best, chances)) is not None:
            return self._proposal(index, best)
        return self._repeat(runs) or Stop(
            "nothing left is likely to win" if anything_left else "nothing is left that might run"
        )

    def _among_candidates(self, runs: Sequence[Run]) -> list[tuple[int, Run]]:
        return [(self._index[run.key], run) for run in runs if run.key in self._index]

    def _cost(self, value: float) -> float:
        """The logarithm of the metric, signed so that lower is better."""
        return math.log(max(value, 1e-300)) * (-1 if self._direction == "maximize" else 1)

    def _proposal(self, index: int, best: dict[Hashable, float]) -> Proposal:
        settings = self._candidates[index].settings
        if self._groups[index] not in best:
            return Proposal(settings=settings)
        cost = best[self._groups[index]] + math.log(_CUTOFF_MARGIN)
        cutoff = math.exp(-cost if self._direction == "maximize" else cost)
        return Proposal(settings=settings, cutoff=cutoff)

    def _best_costs(self, known: Sequence[tuple[int, Run]]) -> dict[Hashable, float]:
        ranked = standings([run for _, run in known], self._direction)
        return {self._group(s.settings): self._cost(s.value) for s in reversed(ranked)}

    def _chances_of_running(self, known: Sequence[tuple[int, Run]]) -> Array:
        """Zero for the candidates that have been tried, or that an OOM rules out."""
        surrogate = FeasibilitySurrogate(self._candidates, self._similarity)
        is_open = np.ones(len(self._candidates), dtype=bool)
        is_open[[index for index, _ in known]] = False
        ended = {index: run.outcome for index, run in (*self._observed, *known) if run.outcome}
        for index, outcome in ended.items():
            if outcome.status is Status.OOM:
                surrogate.ran_out_of_memory(index)
                is_open[[index, *self._ruled_out(index)]] = False
            elif outcome.status in (Status.FAILED, Status.HUNG):
                surrogate.failed(index)
            else:
                surrogate.ran(index, outcome.figures.get("memory_share"))
        return surrogate.chances() * is_open

    def _ruled_out(self, index: int) -> list[int]:
        if index not in self._ruled_out_by:
            too_big = self._candidates[index].settings
            self._ruled_out_by[index] = [
                other
                for other, candidate in enumerate(self._candidates)
                if self._needs_more_memory(candidate.settings, too_big)
            ]
        return self._ruled_out_by[index]

    def _opening(self, known: Sequence[tuple[int, Run]], chances: Array) -> int:
        """With nothing to beat yet: the best prediction, then a safer one after each miss."""
        misses = sum(run.outcome is not None and run.outcome.value is None for _, run in known)
        with np.errstate(divide="ignore"):
            scores = np.log(np.where(chances >= _WORTH_A_TRIAL, chances, 0))
        readings = self._readings(known)
        costs = self._speed.given(*readings).likeliest() if readings[0] else self._speed.predicted
        return int((scores * (1 + misses) ** 2 - costs / _PREDICTION_SPREAD).argmax())

    def _challenger(
        self, known: Sequence[tuple[int, Run]], best: dict[Hashable, float], running: Array
    ) -> int | None:
        """Of those that may beat the best so far, the likeliest to be as good as the best of all.

        The likeliest to beat it at all is often its neighbour, and gains next to nothing.
        """
        posterior = self._speed.given(*self._readings(known))
        to_beat = np.array([best.get(group, math.inf) for group in self._groups])
        winning = running * posterior.chance_below(to_beat - TIE_TOLERANCE)
        first = int(winning.argmax())
        if winning[first] < _WORTH_A_TRIAL:
            return None
        winning *= [group == self._groups[first] for group in self._groups]
        among = np.argsort(-winning, kind="stable")[:_MOST_CHALLENGERS]
        among = among[winning[among] >= _WORTH_A_TRIAL]
        costs = posterior.draws(among, running)
        good_enough = costs.min(axis=1, keepdims=True) + _AS_GOOD_WITHIN
        ends_search = (costs <= good_enough) & (good_enough < to_beat[first])
        return int(among[ends_search.sum(axis=0).argmax()])

    def _readings(self, known: Sequence[tuple[int, Run]]) -> tuple[list[int], Array, Array]:
        """Returns the candidates that have been timed, their costs, and any added noise."""
        readings: dict[int, list[float]] = {}
        noise = {}
        for index, run in (*self._observed, *known):
            if run.outcome and run.outcome.value:
                readings.setdefault(index, []).append(self._cost(run.outcome.value))
                noise[index] = _STOPPED_TRIAL_NOISE if run.outcome.status is Status.SLOW else 0.0
        costs = [statistics.median(each) for each in readings.values()]
        return list(readings), np.array(costs), np.array(list(noise.values()))

    def _repeat(self, runs: Sequence[Run]) -> Proposal | None:
        """Another run of a close finalist: the one that has had the fewest."""
        ranked = standings(runs, self._direction)
        noise = run_noise(ranked)
        finalists = [s for s in ranked if close_to(ranked[0], s, noise, _FINALIST_WITHIN)]
        repeatable_exactly = noise == 0 and any(len(s.values) > 1 for s in ranked)
        if len(finalists) < 2 or repeatable_exactly:
            return None
        started = Counter(settings_key(run.settings) for run in runs)
        fewest = min(finalists[:_MOST_FINALISTS], key=lambda s: started[settings_key(s.settings)])
        if started[settings_key(fewest.settings)] >= _MOST_RUNS_EACH:
            return None
        return Proposal(settings=fewest.settings, purpose="repeat")
