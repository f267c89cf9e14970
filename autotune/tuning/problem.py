"""What a job hands to the search loop, and what the loop remembers of each trial."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autotune.specs.settings.criteria import Direction as Direction
from autotune.trials.context import Slot, TrialContext
from autotune.trials.outcome import Outcome

Settings = dict[str, Any]  # one value for each dimension, JSON-ready
WHAT_IF_FACTORS = (1 / 16, 1 / 4, 4)


def settings_key(settings: Mapping[str, Any]) -> str:
    """Equal for equal settings, also after a trip through the study's storage."""
    return json.dumps(settings, sort_keys=True)


@dataclass(frozen=True, kw_only=True)
class Problem:
    kind: str  # the command: search, inference, threads or tune
    name: str  # the stem of an unnamed study's name, such as the model's
    job: dict[str, Any]  # JSON-ready. A study resumes only with an equal one
    hardware: dict[str, Any] = field(default_factory=dict)  # likewise
    # The digest of each file that its trials load. A study does not resume once one has changed.
    files: Mapping[str, str] = field(default_factory=dict)
    # The dotted keys of `job` that only narrow the search, and that a later release may change.
    derived: Sequence[str] = ()
    metric: str
    basis: str = "measured"  # of its trials, or "projected" where a part of each is predicted
    direction: Direction
    dimensions: Mapping[str, Sequence[Any]]  # every value that each setting can take
    # The parameter that a trial gets for a setting which it leaves at None, for the plots.
    when_unset: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Runner:
    """The way to measure a problem's settings."""

    measure: Callable[[Settings, TrialContext], Outcome]
    # Up to that many shares of the machine whose trials cannot disturb each other.
    slots: Callable[[int], Sequence[Slot]] = lambda jobs: [Slot()]
    # Ends work that a dead tuner left running, given the handle that its trial remembered.
    cancel: Callable[[str], None] = lambda handle: None
    close: Callable[[], None] = lambda: None


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """What a candidate would do if something that the prediction assumed were otherwise."""

    odds: float  # against the assumption, before any trial
    value: float
    memory_share: float


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """Settings with their prediction."""

    settings: Settings
    value: float  # the predicted metric
    memory_share: float = 0.0  # predicted memory over the limit: above 1 does not fit
    # How the predicted time divides between causes (compute, links, ...). The shares sum to 1.
    time_shares: Mapping[str, float] = field(default_factory=dict)
    # For a rate that may be misstated (the network's), the metric at each of WHAT_IF_FACTORS. A
    # share cannot show what a slower link would cost while its time hides behind other work.
    what_ifs: Mapping[str, Sequence[float]] = field(default_factory=dict)
    # By assumption and its other value, as in ("fused_loss", "none"). One holds for all candidates.
    alternatives: Mapping[tuple[str, str], Alternative] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)  # JSON-ready, stored with the trial
    reason: str = ""  # why it cannot run, where it is predicted not to
    objection: str = ""  # why it may not be the answer, though it is predicted to run


@dataclass(frozen=True, kw_only=True)
class Run:
    """One measured trial. Interrupted trials are never handed out as runs."""

    number: int
    settings: Settings
    purpose: str = ""  # as its proposal gave it
    outcome: Outcome | None = None  # None while another worker is running it

    @cached_property
    def key(self) -> str:
        return settings_key(self.settings)


@dataclass(frozen=True, kw_only=True)
class Proposal:
    settings: Settings
    purpose: str = ""  # such as "baseline", "warm-up", "repeat" or "confirm"
    cutoff: float | None = None  # see TrialContext.cutoff


@dataclass(frozen=True)
class Stop:
    """Nothing is worth starting. While other trials run, the loop waits and then asks again."""

    reason: str
