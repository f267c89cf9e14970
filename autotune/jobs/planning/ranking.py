"""Options ranked by prediction or by measurement, and the evidence that every such answer has."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from autotune.jobs.planning.plan import BasePlan, OptionT, best_of_each
from autotune.tuning.problem import Run
from autotune.tuning.standings import TIE_TOLERANCE, Standing, close_to, run_noise, standings, ties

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
        if self.measured is None:
            return "predicted"
        return "projected" if self.measured.get("projected") else "measured"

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
        evidence = {"basis": self.basis, "figures": self.figures, "winner": self.option.chosen()}
        return self.option.config() | {"evidence": evidence}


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
            **self._predicted(entry),
            "settings": self.plan.settings(entry.option),
            "basis": entry.basis,
            "status": entry.status,
            "figures": entry.figures,
            "why": entry.failure[1] if entry.failure else why,
        }

    def _predicted(self, entry: Entry[OptionT]) -> dict[str, Any]:
        """Returns the prediction to set beside a measurement."""
        has_both = entry.measured is not None and self.plan.has_predictions
        return {"predicted": entry.option.figures()} if has_both else {}

    def best_by(self, group: Callable[[OptionT], Hashable]) -> dict[Any, Entry[OptionT]]:
        """Returns the best of each group. One that no trial has tried goes by prediction."""
        tried = {group(entry.option) for entry in (*self.entries, *self.failed)}
        untried = [Entry(o) for o in self.plan.options if o.can_win and group(o) not in tried]
        best = best_of_each([*self.entries, *untried], lambda entry: group(entry.option))
        return {group(entry.option): entry for entry in best}

    def baseline(self, describe: Callable[[Entry[OptionT]], Config]) -> Config:
        """Returns the evidence of the baseline under its key, or nothing where there is none."""
        if (entry := self._baseline_entry()) is None:
            return {}
        described, kept = describe(entry), entry.option is self.winner.option
        gain = self.winner.value / entry.value if described["status"] == "ok" else None
        if kept:
            described["why"], gain = "no other layout was shown to be faster", 1.0
        return {"baseline": described | {"gain": gain, "kept": kept}}

    def _baseline_entry(self) -> Entry[OptionT] | None:
        """Its own trial counts first, then the user's log, and then its prediction."""
        option, logged = self.plan.baseline, self.plan.request.logged
        if option is None:
            return None
        was_measured = self.winner.measured is not None
        tried = (each for each in (*self.entries, *self.failed) if each.option is option)
        if was_measured and (entry := next(tried, None)):
            return entry
        if logged and logged.value:
            return Entry(option, logged.figures, logged.value)
        if logged:
            return Entry(option, logged.figures, failure=(logged.status.value, logged.reason))
        return None if was_measured else Entry(option)

    def config(self, *, warnings: Sequence[str], **evidence: Any) -> Config:
        """Returns the answer: the winner's config, with this job's own evidence and the usual."""
        winner = self.winner
        usual: dict[str, Any] = {
            "figures": winner.figures,
            "winner": winner.option.chosen(),
            "ties": [self.plan.settings(option) for option in self.tied[:_MOST_TIES]],
            "warnings": [*self.plan.request.warnings, *warnings, *self.warnings],
        }
        usual |= self._predicted(winner)
        usual["memory_limit_gib"] = winner.option.job.cluster.gpu.memory_gib
        usual |= winner.option.job.model.evidence()
        if self.plan.tracing:
            usual["tracing"] = self.plan.tracing
        if files := self.plan.request.baseline_files:
            usual["baseline_files"] = files
            usual["warnings"] += files["warnings"]
        return winner.option.config() | {"evidence": usual | evidence}


def by_prediction(plan: BasePlan[Any, Any, OptionT]) -> Ranking[OptionT] | None:
    if (winner := plan.winner()) is None:
        return None
    able = [winner, *(o for o in plan.options if o.can_win and o is not winner)]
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
    entries = [Entry(o, figures_of(o, s), s.value) for o, s in zip(options, ranked, strict=True)]
    tied, best = [plan.option(standing.settings) for standing in ties(ranked)], ranked[0]
    baseline, logged = plan.baseline, plan.request.logged
    if baseline and baseline in tied:
        best = ranked[options.index(baseline)]
    elif baseline and baseline not in last and logged and logged.value:
        standing = Standing(plan.trial_settings(baseline), (logged,))
        if logged.value >= best.value or close_to(best, standing, run_noise(ranked), TIE_TOLERANCE):
            entries.append(Entry(baseline, figures_of(baseline, standing), logged.value))
            tied, best = (tied if logged.value < best.value else []), standing
    if best is not ranked[0]:  # no gain over the baseline was shown, so it stays
        entries.sort(key=lambda entry: entry.option is not baseline)
        level = [options[0]] if ranked[0].value >= best.value else []
        tied = [*level, *(option for option in tied if option is not baseline)]
    warnings = best.outcomes[-1].figures.get("warnings", [])
    return Ranking(plan=plan, entries=entries, tied=tied, failed=failed, warnings=warnings)
