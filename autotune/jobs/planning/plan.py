"""The layouts of a request with their predictions, in the order in which we would choose them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from autotune.costs.profile import profile_config
from autotune.jobs.planning.request import JobT, LayoutT, Request, without_later_defaults
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.settings import stated
from autotune.tuning.problem import Settings

_REASONS_TOLD = 3
# Predictions cannot tell two layouts apart by less, so a smaller gain changes nothing.
PREDICTED_GAIN_NEEDED = 1.05


class Prediction(Protocol):
    @property
    def fits(self) -> bool: ...

    @property
    def memory_share(self) -> float: ...


PredictionT = TypeVar("PredictionT", bound=Prediction)


@dataclass(frozen=True, slots=True, eq=False)
class BaseOption(ABC, Generic[JobT, LayoutT, PredictionT]):
    """A layout with its prediction."""

    job: JobT
    layout: LayoutT
    prediction: PredictionT
    refusal: str | None = None  # why it is shown but may not be the answer
    profile: AnyPath | None = None  # that it was predicted with

    @property
    @abstractmethod
    def value(self) -> float:
        """The predicted speed, which a search maximises."""

    @abstractmethod
    def figures(self) -> dict[str, Any]: ...

    @property
    def can_win(self) -> bool:
        return self.prediction.fits and not self.refusal

    def config(self) -> dict[str, Any]:
        return self.job.config | self.layout.settings() | profile_config(self.profile)

    def chosen(self) -> dict[str, Any]:
        """Returns the layout as its config has it, by which `estimate` tells what was edited."""
        config = self.config()
        return {key: config[key] for key in self.layout.settings() if config.get(key) is not None}


OptionT = TypeVar("OptionT", bound=BaseOption[Any, Any, Any])


@dataclass(frozen=True, kw_only=True)
class BasePlan(Generic[JobT, LayoutT, OptionT]):
    has_predictions: ClassVar[bool] = True
    request: Request[JobT, LayoutT]
    options: Sequence[OptionT]  # those that fit, best first, and then the rest, smallest first
    invalid: Counter[str] = field(default_factory=Counter)  # how often each reason ruled one out
    # Valid layouts that needed no prediction, as "oom" or "slower" than one that fits.
    unpredicted: Counter[str] = field(default_factory=Counter)
    varied_job_keys: tuple[str, ...] = ()  # the job's settings in which options differ
    baseline: OptionT | None = None
    baseline_is_valid: bool = True
    dropped: frozenset[OptionT] = frozenset()  # traces show that no trial needs to run these
    tracing: Mapping[str, Any] | None = None  # what they did, for the answer's evidence

    @property
    def job(self) -> JobT:
        return self.request.job

    def winner(self) -> OptionT | None:
        """Returns the answer by prediction, which is the baseline unless another clearly gains."""
        best = next((option for option in self.options if option.can_win), None)
        baseline = self.baseline
        if baseline is None or not self._may_keep(baseline):
            return best
        return best if best and best.value > PREDICTED_GAIN_NEEDED * baseline.value else baseline

    def objection(self, option: OptionT, winner: OptionT | None) -> str:
        """Says why a layout may not be the answer, or was passed over for a slower winner."""
        if option.refusal or (winner and option.value <= winner.value):
            return option.refusal or ""
        if winner is self.baseline and option.can_win:
            return "it gains too little over your baseline for a prediction to be sure"
        if getattr(option.prediction, "tight", False):
            return "it is tight: too near the memory limit for what it gains"
        return "it gains too little for its offload, special settings or set-up"

    def _may_keep(self, baseline: OptionT) -> bool:
        """Whether it runs, and the user has not asked for something else."""
        request, own = self.request, baseline.config()
        if not (baseline.can_win and self.baseline_is_valid):
            return False
        if request.listed:
            return (baseline.job, baseline.layout) in request.listed
        # The other pins say what the user's files can hold, and they do hold the baseline.
        asked = request.baseline_files["asked"] if request.baseline_files else request.pins
        return all(
            own.get(key) is None or _frozen(own[key]) in values
            for key, values in request.pins.items()
            if key in asked
        )

    def settings(self, option: OptionT) -> Settings:
        """Returns what tells this option from the others."""
        return option.layout.settings() | {k: option.job.config[k] for k in self.varied_job_keys}

    def trial_settings(self, option: OptionT) -> Settings:
        """Returns the same as a study stores it."""
        return without_later_defaults(self.settings(option), type(option.layout))

    def find(self, settings: Mapping[str, Any]) -> OptionT | None:
        kind = type(self.options[0].layout)
        for option in self._by_layout.get(kind(**stated(kind, settings)), ()):
            if all(option.job.config[key] == settings.get(key) for key in self.varied_job_keys):
                return option
        return None

    def option(self, settings: Mapping[str, Any]) -> OptionT:
        option = self.find(settings)
        assert option is not None
        return option

    @cached_property
    def _by_layout(self) -> dict[LayoutT, list[OptionT]]:
        found: dict[LayoutT, list[OptionT]] = {}
        for option in (*self.options, *filter(None, [self.baseline])):
            found.setdefault(option.layout, []).append(option)
        return found


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


_Item = TypeVar("_Item")


def best_of_each(ranked: Iterable[_Item], kind: Callable[[_Item], Hashable]) -> list[_Item]:
    """Returns the first of each kind, in their order."""
    firsts: dict[Hashable, _Item] = {}
    for each in ranked:
        firsts.setdefault(kind(each), each)
    return list(firsts.values())


def commonest(reasons: Counter[str]) -> str:
    return "; ".join(reason for reason, _ in reasons.most_common(_REASONS_TOLD))
