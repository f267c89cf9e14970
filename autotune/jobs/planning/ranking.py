"""Options ranked by prediction or by measurement, and the evidence that every such answer has."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from autotune.jobs.planning.plan import BasePlan, OptionT, best_of_each
from autotune.trials.outcome import Status
from autotune.tuning.problem import Run
from autotune.tuning.standings import TIE_TOLERANCE, Standing, standings, ties

Config = dict[str, Any]

_MOST_TIES = 10


@dataclass(frozen=True)
class Entry(Generic[OptionT]):
    """An option, with what trials found if any ran it."""

    option: OptionT
    measured: Mapping[str, Any] | None = None  # only what was measured, or follows by counting
    measured_value: float | None = None
    failure: tuple[str, str] | None = None  # the status of its last trial, and the reason

    @property
    def basis(self) -> str:
        return "predicted" if self.measured is None else "measured"

    @property
    def value(self) -> float:
        return self.measured_value or self.option.value

    @property
    def figures(self) -> Mapping[str, Any]:
        return self.option.figures() if self.measured is None else self.measured

    @property
    def status(self) -> str:
        if self.failure:
            return self.failure[0]
        return "ok" if self.measured is not None or self.option.prediction.fits else "oom"

    def brief(self) -> Config:
        return self.option.config() | {"evidence": {"basis": self.basis, "figures": self.figures}}


@dataclass(frozen=True, kw_only=True)
class Ranking(Generic[OptionT]):
    plan: BasePlan[Any, Any, OptionT]
    entries: Sequence[Entry[OptionT]]  # those that could be the answer, best first
    tied: Sequence[OptionT]
    failed: Sequence[Entry[OptionT]] = ()
    warnings: Sequence[str] = ()  # of the winner's last trial

    @property
    def winner(self) -> Entry[OptionT]:
        return self.entries[0]

    def described(self, entry: Entry[OptionT], why: str) -> dict[str, Any]:
        measured = entry.measured is not None
        if measured and entry.option in self.tied:
            why = "tied with the best: the trials could not tell them apart"
        return {
            **({"predicted": entry.option.figures()} if measured else {}),
            "settings": self.plan.settings(entry.option),
            "basis": entry.basis,
            "status": entry.status,
            "figures": entry.figures,
            "why": entry.failure[1] if entry.failure else why,
        }

    def best_by(self, group: Callable[[OptionT], Hashable]) -> dict[Any, Entry[OptionT]]:
        """Returns the best of each group. One that no trial has tried goes by prediction."""
        tried = {group(entry.option) for entry in (*self.entries, *self.failed)}
        untried = [Entry(o) for o in self.plan.options if o.can_win and group(o) not in tried]
        best = best_of_each([*self.entries, *untried], lambda entry: group(entry.option))
        return {group(entry.option): entry for entry in best}

    def baseline(self) -> Entry[OptionT] | None:
        """Returns its entry from the user's log, or else on the winner's basis, if it has one."""
        option = self.plan.baseline
        if option and (logged := self.plan.request.logged) and logged.value:
            return Entry(option, logged.figures, logged.value)
        if option and logged and logged.status is Status.OOM:
            return Entry(option, logged.figures, failure=(logged.status.value, logged.reason))
        if option is None or self.winner.measured is None:
            return None if option is None else Entry(option)
        same = self.plan.find(self.plan.settings(option))
        return next((each for each in (*self.entries, *self.failed) if each.option is same), None)

    def gain_over(self, entry: Entry[OptionT]) -> float | None:
        return self.winner.value / entry.value if entry.status == "ok" else None

    def config(self, *, warnings: Sequence[str], **evidence: Any) -> Config:
        """Returns the answer: the winner's config, with this job's own evidence and the usual."""
        winner = self.winner
        usual: dict[str, Any] = {
            "figures": winner.figures,
            "ties": [self.plan.settings(option) for option in self.tied[:_MOST_TIES]],
            "warnings": [*self.plan.request.warnings, *warnings, *self.warnings],
        }
        if winner.measured is not None:
            usual["predicted"] = winner.option.figures()
        usual["memory_limit_gib"] = winner.option.job.cluster.gpu.memory_gib
        usual |= winner.option.job.model.evidence()
        if self.plan.tracing:
            usual["tracing"] = self.plan.tracing
        if files := self.plan.request.baseline_files:
            usual["baseline_files"] = files
            usual["warnings"] += files["warnings"]
        return winner.option.config() | {"evidence": usual | evidence}


def by_prediction(plan: BasePlan[Any, Any, OptionT]) -> Ranking[OptionT] | None:
    able = [option for option in plan.options if option.can_win]
    if not able:
        return None
    tied = [o for o in able[1:] if abs(math.log(o.value / able[0].value)) <= TIE_TOLERANCE]
    return Ranking(plan=plan, entries=[Entry(option) for option in able], tied=tied)


def by_measurement(
    plan: BasePlan[Any, Any, OptionT],
    runs: Sequence[Run],
    metric: str,
    figures_of: Callable[[OptionT, Standing], Mapping[str, Any]],
) -> Ranking[OptionT]:
    runs = [run for run in runs if plan.find(run.settings)]
    ranked = standings(runs, "maximize")
    options = [plan.option(standing.settings) for standing in ranked]
    last = {plan.option(run.settings): run.outcome for run in runs if run.outcome}
    failed = [
        Entry(
            option,
            outcome.figures | ({metric: outcome.value} if outcome.value else {}),
            failure=(outcome.status.value, outcome.reason.partition("\n")[0]),
        )
        for option, outcome in last.items()
        if option not in options
    ]
    return Ranking(
        plan=plan,
        entries=[Entry(o, figures_of(o, s), s.value) for o, s in zip(options, ranked, strict=True)],
        tied=[plan.option(standing.settings) for standing in ties(ranked)],
        failed=failed,
        warnings=ranked[0].outcomes[-1].figures.get("warnings", []),
    )
