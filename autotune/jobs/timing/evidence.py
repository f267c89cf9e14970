"""The evidence of a race: its figures, its curve, and the sentences that explain them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from autotune.errors import NothingFits
from autotune.reports.words import figure
from autotune.trials.outcome import Status
from autotune.tuning.problem import Run, Settings
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.result import GroupResult, RaceResult, SettingResult, Verdict, result_of
from autotune.tuning.racing.standings import finite

BUSY_CORES, BUSY_SHARE = 0.15, 0.05  # others' load that is worth a warning: both must be passed
LEAST_WATCHED_SECONDS = 0.5  # the system counts CPU time too coarsely for less
WIDEST_NO_DIFFERENCE = 0.2  # a race that cannot rule this much out has shown no such thing
MOST_ALTERNATIVES = 5


@dataclass(frozen=True, kw_only=True)
class Wording:
    """What the sentences need to know of the job."""

    race: Race
    metric: str
    name: Callable[[Settings], str]  # short, for a sentence
    knobs: str  # what was varied, as the subject of "make no difference"
    order: Callable[[SettingResult], Any]  # sorts the curve
    default_competes: bool = True  # False where it is no setting of its own, and so no tie


def finished_race(race: Race, runs: Sequence[Run]) -> RaceResult:
    result = result_of(race, runs)
    if result is None:
        reasons = [run.outcome.reason for run in runs if run.outcome and run.outcome.reason]
        cause = f": {reasons[-1]}" if reasons else " after the warm-up. Allow more runs or time."
        raise NothingFits(f"No setting was measured{cause}")
    return result


def race_evidence(wording: Wording, result: RaceResult, runs: Sequence[Run]) -> dict[str, Any]:
    race, best = wording.race, result.best
    evidence = group_evidence(wording, best)
    evidence["ties"] += [group.winner.settings for group in result.tied_groups]
    losers = [
        s for s in best.standings if s.verdict in (Verdict.TIE, Verdict.SLOWER, Verdict.SAMPLED)
    ]
    losers.sort(key=lambda standing: -race.sign * (standing.median or 0))
    usual = [run for run in runs if run.number not in result.disturbed]
    free = free_cores(usual, race.cpus)
    repeated = (
        f"A passing load disturbed {len(result.disturbed)} of the runs. Each was left out if its "
        "setting had a quiet run."
    )
    return evidence | {
        "assumptions": [repeated] if result.disturbed else [],
        "metric": wording.metric,
        "direction": race.direction,
        "by": race.by,
        "tolerance": race.tolerance,
        "noise": result.noise,
        "others_cores": others_cores(usual),
        "free_cores": free,
        "disturbed_runs": len(result.disturbed),
        "curve": [
            _point(race, standing) for standing in sorted(result.standings, key=wording.order)
        ],
        "alternatives": [
            {
                "settings": standing.settings,
                "basis": "measured",
                "figures": _figures(wording, standing),
                "why": _why_not(race, standing, best.winner),
            }
            for standing in losers[:MOST_ALTERNATIVES]
        ],
        "warnings": [
            *_load_warnings(free, race.cpus),
            *_reading_warnings(runs),
            *_warnings(wording, result),
        ],
    }


def group_evidence(wording: Wording, group: GroupResult) -> dict[str, Any]:
    rivals = [
        standing
        for standing in sorted(group.standings, key=wording.order)
        if standing is not group.winner
        and (wording.default_competes or not wording.race.is_default(standing.settings))
    ]
    ties = [standing for standing in rivals if standing.verdict == Verdict.TIE]
    spread = _spread_if_all_tie(wording.race, group.winner, rivals)
    return {
        "figures": _figures(wording, group.winner),
        "ties": [standing.settings for standing in ties],
        "no_difference": spread is not None,
        "gain_over_default": None if group.gain is None else asdict(group.gain),
        "why": [*_on_ties(wording, group, ties, spread), *_on_gain(wording, group)],
    }


def _spread_if_all_tie(
    race: Race, winner: SettingResult, rivals: Sequence[SettingResult]
) -> float | None:
    """The most by which the settings could differ, if that is little and none is known to.

    Those that must prove themselves are left out: a bad wait policy says nothing about threads.
    """
    rivals = [
        s for s in rivals if race.must_prove(winner.settings) or not race.must_prove(s.settings)
    ]
    if not rivals or any(standing.verdict != Verdict.TIE for standing in rivals):
        return None
    spread = _spread([winner, *rivals])
    return spread if spread is not None and spread <= WIDEST_NO_DIFFERENCE else None


def _spread(standings: Sequence[SettingResult]) -> float | None:
    bounds = [standing.most_apart for standing in standings if standing.most_apart is not None]
    return max(bounds) if len(bounds) == len(standings) else None


def _figures(wording: Wording, standing: SettingResult) -> dict[str, Any]:
    interval = None if standing.low is None else [standing.low, standing.high]
    return {
        wording.metric: standing.median,
        f"{wording.metric}_range": interval,
        "runs": standing.runs,
    }


def _point(race: Race, standing: SettingResult) -> dict[str, Any]:
    keys = ("settings", "median", "low", "high", "runs", "verdict", "reason")
    return {key: getattr(standing, key) for key in keys} | {
        "default": race.is_default(standing.settings)
    }


def _percent(share: float) -> str:
    return f"{share:.0%}" if abs(share) >= 0.01 else f"{share:.1%}"


def _why_not(race: Race, standing: SettingResult, winner: SettingResult) -> str:
    if standing.verdict == Verdict.TIE:
        if standing.equal:
            return f"equal to the best within {_percent(race.tolerance)}"
        return "could not be told apart from the best"
    assert standing.median is not None and winner.median is not None
    gap = finite(abs(standing.median - winner.median))
    by = _percent(gap / abs(winner.median)) if gap < 100 * abs(winner.median) else f"{gap:.3g}"
    if standing.verdict == Verdict.SAMPLED and race.sign * (standing.median - winner.median) >= 0:
        return "did as well in its one run, but was not raced"
    return f"worse by {by}" + (" in its one run" if standing.verdict == Verdict.SAMPLED else "")


def _on_ties(
    wording: Wording, group: GroupResult, ties: Sequence[SettingResult], all_within: float | None
) -> list[str]:
    race, winner = wording.race, group.winner
    if not ties:
        beaten = any(s.verdict in (Verdict.SLOWER, Verdict.CUT_OFF) for s in group.standings)
        raced = " raced" if any(s.verdict == Verdict.SAMPLED for s in group.standings) else ""
        if any(standing.verdict == Verdict.TIE for standing in group.standings):
            return ["Only the default ties with it."]
        return [f"No other{raced} setting ties with it."] if beaten else []
    spread = _spread([winner, *ties]) if all_within is None else all_within
    if spread is None:
        return ["No setting was repeated, so none can be told apart. Allow more runs."]
    within = _percent(max(spread, race.tolerance))
    if all_within is None:
        # The table marks the default as a tie too, though it is no setting to choose.
        named = [*ties, *(s for s in group.standings if s.verdict == Verdict.TIE and s not in ties)]
        names = "; ".join(wording.name(standing.settings) for standing in named[:3])
        more = f" and {len(named) - 3} more" if len(named) > 3 else ""
        sentences = [f"Tied with it, within {within}: {names}{more}."]
        if spread > WIDEST_NO_DIFFERENCE:
            sentences.append("More runs would narrow that.")
    else:
        sentences = [
            f"{wording.knobs} make no difference here: all are within {within} of the best."
        ]
    costs = [race.cost(s.settings) for s in ties if not race.must_prove(s.settings)]
    if costs and race.cost(winner.settings) < min(costs):
        sentences.append("Of the tied settings, it has the fewest threads.")
    elif any(race.sign * ((s.median or 0) - (winner.median or 0)) > 0 for s in ties):
        sentences.append("A tie has the better median, but by no more than noise and drift.")
    return sentences


def _on_gain(wording: Wording, group: GroupResult) -> list[str]:
    default = next((s for s in group.standings if wording.race.is_default(s.settings)), None)
    gain = group.gain
    if default is group.winner:
        return ["Nothing beats the default."]
    if gain is None:
        failed = default is not None and default.failures
        return [f"The default does not run ({default.verdict})."] if default and failed else []
    runs = f"{gain.fresh_runs} fresh run{'s' * (gain.fresh_runs > 1)} of each"
    medians = " against ".join(map(figure, gain.medians))
    basis = "not confirmed on fresh runs"
    if gain.fresh_runs:
        basis = f"on {runs} ({medians}; the table's medians are of all runs)"
    if gain.low is None or (gain.high is None and gain.low <= 1):
        return [f"Too few runs to show a gain over the default ({medians})."]
    if gain.high is None:
        return [f"At least {gain.low:.2f}x the default, {basis}."]
    ratio = f"{gain.ratio:.2f}x ({gain.low:.2f} to {gain.high:.2f})"
    if gain.high < 1:
        return [f"The default does better: this is {ratio} of it, {basis}."]
    if gain.low <= 1 + wording.race.tolerance / 2:
        return [f"No clear gain over the default: {ratio}, {basis}."]
    return [f"Gain over the default: {ratio}, {basis}."]


def others_cores(runs: Sequence[Run]) -> float | None:
    """How many cores' worth other processes used, on average, while these ran."""
    watched = [
        r.outcome.figures for r in runs if r.outcome and "others_cpu_seconds" in r.outcome.figures
    ]
    seconds = sum(figures["wall_seconds"] for figures in watched)
    if seconds < LEAST_WATCHED_SECONDS:
        return None
    return max(sum(figures["others_cpu_seconds"] for figures in watched) / seconds, 0.0)


def free_cores(runs: Sequence[Run], cpus: int) -> float | None:
    """Returns the CPUs that other processes left, or None if they took too little to matter."""
    cores = others_cores(runs)
    if cores is None or cores < max(BUSY_CORES, BUSY_SHARE * cpus):
        return None
    return round(max(cpus - cores, 0.0), 1)


def load_sentence(free: float, cpus: int) -> str:
    return f"Other processes used {cpus - free:.1f} of {cpus} CPUs during the runs."


def _load_warnings(free: float | None, cpus: int) -> list[str]:
    if free is None:
        return []
    return [
        f"{load_sentence(free, cpus)} So this is the answer for {free:g} free CPUs. An idle "
        "machine may favour another setting: search again there."
    ]


def _reading_warnings(runs: Sequence[Run]) -> list[str]:
    read = [run.outcome.figures for run in runs if run.outcome and run.outcome.status is Status.OK]
    warnings = []
    if len(units := {str(figures.get("metric_unit", "nothing")) for figures in read}) > 1:
        warnings.append(
            f"The metric is followed by {' or '.join(sorted(units)[:4])} in different runs. Units "
            "are not converted, so if these are units, the winner may be wrong."
        )
    if any("metric_on_both_streams" in figures for figures in read):
        warnings.append(
            "The metric is on both stdout and stderr, and the last to arrive was taken. A program "
            "that buffers stdout delivers it late: if so, name the `stream` or narrow the pattern."
        )
    return warnings


def _warnings(wording: Wording, result: RaceResult) -> list[str]:
    warnings = []
    for group in result.groups.values():
        name, winner = wording.name(group.winner.settings), group.winner
        if group.overturned:
            warnings.append(f"The race's first pick lost on fresh runs, so the answer is {name}.")
        if winner.failures:
            warnings.append(f"{name} failed {winner.failures} of its runs: {winner.reason}")
    failed = [s for s in result.standings if s.failures and s.median is None]
    counts = Counter(standing.verdict for standing in failed)
    for verdict, count in counts.items():
        first = next(standing for standing in failed if standing.verdict == verdict)
        others = f" (and {count - 1} more)" if count > 1 else ""
        warnings.append(f"{wording.name(first.settings)}{others}, {verdict}: {first.reason}")
    return warnings
