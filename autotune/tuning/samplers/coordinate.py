"""The sampler for layouts with no prediction: change one setting of the best so far at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.trials.outcome import Status
from autotune.tuning.problem import Proposal, Run, Settings, Stop, settings_key
from autotune.tuning.sampler import Sampler, left_to_try
from autotune.tuning.standings import standings, ties

_CUTOFF_MARGIN = 1.15  # a trial this many times slower than the best may be stopped early
_RUNS_OF_A_FINALIST = 2


class CoordinateSampler(Sampler):
    """Tries the nearest layouts first, and goes on in a direction for as long as that gains.

    Args:
        choices: The values of each setting, in the order in which to walk them.
        batch: The setting whose later values need more memory, and are usually faster.
        save_memory: The settings whose later values need less.
    """

    def __init__(
        self,
        layouts: Sequence[Settings],
        choices: Mapping[str, Sequence[Any]],
        needs_more_memory: Callable[[Settings, Settings], bool],
        *,
        batch: str,
        save_memory: Sequence[str],
    ) -> None:
        self._batch, self._save_memory = batch, save_memory
        self._layouts = layouts
        self._order = {
            key: {settings_key({key: value}): place for place, value in enumerate(values)}
            for key, values in choices.items()
        }
        self._needs_more_memory = needs_more_memory

    def propose(self, runs: Sequence[Run], runs_left: int | None) -> Proposal | Stop:
        left = left_to_try(self._layouts, runs, self._needs_more_memory)
        ranked = standings(runs, "maximize")
        if not ranked:
            if not left:
                return Stop("nothing is left that might run")
            any_oom = any(run.outcome and run.outcome.status is Status.OOM for run in runs)
            return Proposal(
                settings=max(left, key=self._memory_saving_rank) if any_oom else left[0]
            )
        best = ranked[0]
        if left:
            chosen = min(left, key=lambda each: self._distance(each, best.settings, runs))
            return Proposal(settings=chosen, cutoff=best.value / _CUTOFF_MARGIN)
        finalists = [best, *rivals] if (rivals := ties(ranked)[:2]) else []
        for each in finalists:
            if sum(run.settings == each.settings for run in runs) < _RUNS_OF_A_FINALIST:
                return Proposal(settings=each.settings, purpose="repeat")
        return Stop("every layout that might run was tried")

    def _places(self, settings: Settings) -> dict[str, int]:
        return {k: order[settings_key({k: settings[k]})] for k, order in self._order.items()}

    def _memory_saving_rank(self, settings: Settings) -> tuple[int, int]:
        places = self._places(settings)
        return -places.get(self._batch, 0), sum(places.get(key, 0) for key in self._save_memory)

    def _distance(self, settings: Settings, best: Settings, runs: Sequence[Run]) -> tuple[int, ...]:
        """A direction in which a trial has lost comes last, and a larger batch breaks a tie."""
        moves = self._moves(settings, best)
        lost = sum(
            len(past := self._moves(run.settings, best)) == 1
            and all(step * moves.get(key, 0) > 0 for key, step in past.items())
            for run in runs
        )
        return lost, len(moves), sum(map(abs, moves.values())), -moves.get(self._batch, 0)

    def _moves(self, settings: Settings, origin: Settings) -> dict[str, int]:
        here, there = self._places(origin), self._places(settings)
        return {key: there[key] - here[key] for key in here if there[key] != here[key]}
