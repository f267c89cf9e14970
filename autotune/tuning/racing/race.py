"""What is raced, and by which rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.specs.settings.criteria import TOLERANCE
from autotune.tuning.problem import Direction, Settings
from autotune.tuning.racing.grid import Grid

WARM_UP, SAMPLE, ROUND, CONFIRM = "warm-up", "sample", "round", "confirm"  # a run's purposes


@dataclass(frozen=True, kw_only=True)
class Race:
    direction: Direction
    entrants: Sequence[Settings] | Grid  # a grid too large to race is sampled first
    default: Settings | None = None  # the winner is confirmed against it, on fresh runs
    default_may_win: bool = True  # not where the user has narrowed the settings to others
    # Run first and not counted: one for each thing that has to be loaded, such as a build.
    warm_ups: Sequence[Settings] = ()
    # A setting for each of whose values a winner is wanted, such as the batch size.
    by: str | None = None
    # Where the groups' metrics cannot be compared, the value of `by` whose winner is the answer.
    headline: str | None = None
    # Settings shown to be this close are equal, and the cheapest of them wins.
    tolerance: float = TOLERANCE
    cost: Callable[[Settings], float] = lambda settings: 0
    # Settings that are a bother to apply, and so win only when shown to be better.
    must_prove: Callable[[Settings], bool] = lambda settings: False
    # Further entrants near a leader, given those that have been tried.
    refine: Callable[[Settings, Sequence[Settings]], Sequence[Settings]] = lambda leader, tried: ()

    @property
    def sign(self) -> int:
        return 1 if self.direction == "maximize" else -1

    def group(self, settings: Settings) -> str:
        return "" if self.by is None else str(settings[self.by])

    def is_default(self, settings: Settings) -> bool:
        return settings == self.default_for(settings)

    def default_for(self, settings: Settings) -> Settings | None:
        """The default of the group that `settings` is in."""
        if self.default is None or self.by is None:
            return self.default
        return self.default | {self.by: settings[self.by]}
