"""What a race showed: its winner, ties, intervals and gain. And whether later runs are worse."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from scipy.special import stdtrit

from autotune.tuning.problem import Run, Settings
from autotune.tuning.racing.contest import Contest, final_contest, group_contests
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.sampler import before_confirming
from autotune.tuning.racing.standings import Entrant, Standings, entrants_of, finite, median

INTERVAL_CONFIDENCE = 0.975  # on each side
MEDIAN_SPREAD = math.sqrt(math.pi / 2)  # a median's standard error over a mean's
POOLED_WEIGHT = 3  # in runs: how much all settings' noise counts beside one setting's own
# Runs made one after another share their noise, so each counts for less: (1 + r) / (1 - r) at the
# lag-1 correlation of 0.55 that an idle machine shows. No interleaving can help across two days.
CONSECUTIVE_RUNS_AS_ONE = 3.4


class Verdict(StrEnum):
    BEST = "best"
    TIE = "tie"
    SLOWER = "slower"
    CUT_OFF = "cut off"
    BASELINE = "baseline"  # a default that is there only to be compared with
    SAMPLED = "sampled"  # run once, and not good enough for a place in the race


@dataclass(frozen=True, kw_only=True)
class SettingResult:
    settings: Settings
    verdict: str  # a Verdict, or the status of a failure. It is against the group's winner
    runs: int
    median: float | None = None
    low: float | None = None  # the median's 95% interval; None without a repeat
    high: float | None = None
    equal: bool = False  # shown to be within the tolerance of the best
    most_apart: float | None = None  # the share by which it could differ from the best
    failures: int = 0
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Gain:
    """How many times as good as the default the winner is."""

    ratio: float
    low: float | None
    high: float | None  # None also where the default was cut off, or one pair of runs was compared
    fresh_runs: int  # of each; 0 where the race's own runs had to serve
    medians: list[float]  # of the winner and of the default, in the runs that were compared


@dataclass(frozen=True, kw_only=True)
class GroupResult:
    winner: SettingResult
    standings: list[SettingResult]  # the winner among them
    gain: Gain | None
    overturned: bool  # fresh runs showed the race's own pick to be slower


@dataclass(frozen=True, kw_only=True)
class RaceResult:
    groups: dict[str, GroupResult]
    best: GroupResult
    tied_groups: list[GroupResult]  # whose winners could not be told apart from the best one's
    standings: list[SettingResult]
    noise: float | None  # standard deviation of one run, as a share
    disturbed: set[int]  # the numbers of the runs that met a passing load


def result_of(race: Race, runs: Sequence[Run]) -> RaceResult | None:
    """None if no setting has a run that counts."""
    standings = Standings(race, runs)
    if not standings.groups:
        return None
    raced = before_confirming(runs)
    picks = {name: c.winner for name, c in group_contests(Standings(race, raced)).items()}
    fresh = entrants_of(runs[len(raced) :], standings.disturbed)
    groups, winners = {}, {}
    every = {
        e: _unplaced(standings, e) for e in standings.entrants.values() if e.started or e.failed
    }
    for name, contest in group_contests(standings).items():
        pick = standings.of(picks[name].settings) if name in picks else contest.winner
        overturned = pick in contest.slower or pick not in contest.entrants
        winners[name] = winner = contest.winner if overturned else pick
        every |= {entrant: _placed(contest, entrant, winner) for entrant in contest.entrants}
        groups[name] = GroupResult(
            winner=every[winner],
            standings=[s for s in every.values() if race.group(s.settings) == name],
            gain=_gain(standings, winner, list(fresh.values())),
            overturned=overturned,
        )
    final = final_contest(standings, list(winners.values()))
    tied = [e for e in final.entrants if e is not final.winner and e not in final.slower]
    return RaceResult(
        groups=groups,
        best=groups[race.group(final.winner.settings)],
        tied_groups=[groups[race.group(entrant.settings)] for entrant in tied],
        standings=list(every.values()),
        noise=standings.estimates.noise if standings.estimates.freedom else None,
        disturbed=standings.disturbed,
    )


def _placed(contest: Contest, entrant: Entrant, winner: Entrant) -> SettingResult:
    slower = Verdict.SLOWER if entrant in contest.slower else Verdict.TIE
    bound = float(contest.most_apart[contest.entrants.index(entrant)])
    low, high = _interval(contest.standings, entrant)
    return SettingResult(
        settings=entrant.settings,
        verdict=Verdict.BEST if entrant is winner else slower,
        runs=len(entrant.values),
        median=median(entrant.values),
        low=low,
        high=high,
        equal=entrant in contest.equal,
        most_apart=-math.expm1(-max(bound, 0)) if math.isfinite(bound) else None,
        failures=len(entrant.failures),
        reason=entrant.failures[0].reason if entrant.failures else "",
    )


def _unplaced(standings: Standings, entrant: Entrant) -> SettingResult:
    """For a setting that is in no contest."""
    settings, runs = entrant.settings, entrant.started or 1  # it may have failed its warm-up
    if entrant.failed:
        failure = entrant.failures[-1]
        return SettingResult(
            settings=settings,
            verdict=failure.status.value,
            runs=runs,
            failures=len(entrant.failures),
            reason=failure.reason,
        )
    if entrant.measured:
        low, high = _interval(standings, entrant) if entrant.raced else (None, None)
        return SettingResult(
            settings=settings,
            verdict=Verdict.BASELINE if entrant.raced else Verdict.SAMPLED,
            runs=runs,
            median=median(entrant.values),
            low=low,
            high=high,
        )
    return SettingResult(
        settings=settings, verdict=Verdict.CUT_OFF, runs=runs, reason=entrant.stopped
    )


def _deviation(standings: Standings, scores: Sequence[float]) -> float:
    """One setting's noise. Its own few runs say little, so all settings' noise counts too."""
    squares = statistics.pvariance(scores) * len(scores)
    pooled = standings.estimates.noise**2 * POOLED_WEIGHT
    return math.sqrt((squares + pooled) / (len(scores) - 1 + POOLED_WEIGHT))


def _interval(standings: Standings, entrant: Entrant) -> tuple[float | None, float | None]:
    if not standings.estimates.freedom:
        return None, None
    scores, middle = standings.scores(entrant), median(entrant.values)
    error = MEDIAN_SPREAD * _deviation(standings, scores) / math.sqrt(len(scores))
    half = standings.margin(INTERVAL_CONFIDENCE) * error
    if standings.logarithmic:
        factor = math.exp(min(half, 50))
        return middle / factor, finite(middle * factor)
    return finite(middle - half * standings.unit), finite(middle + half * standings.unit)


def _gain(standings: Standings, winner: Entrant, fresh: Sequence[Entrant]) -> Gain | None:
    """From the fresh runs alone where there are any: the race's own flatter its winner."""
    settings = standings.race.default_for(winner.settings)
    if settings is None or settings == winner.settings or not standings.logarithmic:
        return None
    pair = [e for s in (winner.settings, settings) for e in fresh if e.settings == s and e.values]
    confirmed = len(pair) == 2
    ours, default = pair if confirmed else (winner, standings.of(settings))
    if not default.values or default.failed or min(default.values) <= 0:
        return None
    own, theirs = standings.scores(ours), standings.scores(default)
    lead = min(median(own) - median(theirs), 600)  # its exponential must be a float
    low = high = None
    if standings.estimates.freedom:
        errors = (_deviation(standings, s) / math.sqrt(len(s)) for s in (own, theirs))
        half = min(standings.margin(INTERVAL_CONFIDENCE) * math.hypot(*errors), 50)
        low, high = math.exp(lead - half), math.exp(lead + half)
        if default.cut_off or min(len(own), len(theirs)) < 2:
            # The default's own spread is unknown, and one that is far behind varies the most. So
            # no more is claimed than the gain over its best run of all.
            best = max(standings.scores(standings.of(settings)))
            low, high = min(low, math.exp(min(median(own) - best, lead))), None
    count = min(len(own), len(theirs)) if confirmed else 0
    medians = [median(ours.values), median(default.values)]
    return Gain(ratio=math.exp(lead), low=low, high=high, fresh_runs=count, medians=medians)


@dataclass(frozen=True, kw_only=True)
class Change:
    stored: float  # the medians
    fresh: float
    loss: float  # as a share of the stored one; negative for a gain
    margin: float | None  # half the width of the loss's 95% interval; None without a repeat

    def is_regression(self, tolerance: float) -> bool:
        """The loss is over the tolerance, and over half of it at the least."""
        if self.margin is None:
            return False
        return self.loss > tolerance and self.loss - self.margin > tolerance / 2

    def is_settled(self, tolerance: float) -> bool:
        """Whether more runs are unlikely to change the verdict."""
        if self.margin is None:
            return False
        return self.loss - self.margin > tolerance or self.loss + self.margin / 2 < tolerance


def change(stored: Sequence[float], fresh: Sequence[float], sign: int) -> Change:
    """`sign` is 1 where more is better, and else -1."""
    before, now = median(stored), median(fresh)
    unit = abs(before) or abs(now) or 1.0
    freedom = len(stored) + len(fresh) - 2
    margin = None
    if freedom:
        squares = sum(_squares([finite(v / unit) for v in values]) for values in (stored, fresh))
        runs = 1 / len(stored) + min(CONSECUTIVE_RUNS_AS_ONE / len(fresh), 1)
        margin = finite(
            float(stdtrit(freedom, INTERVAL_CONFIDENCE)) * math.sqrt(squares / freedom * runs)
        )
    loss = finite(sign * (before / unit - now / unit))
    return Change(stored=before, fresh=now, loss=loss, margin=margin)


def _squares(values: Sequence[float]) -> float:
    """The sum of squared deviations, with a stall counted as no more than a wide one."""
    middle = median(values)
    distances = [abs(value - middle) for value in values]
    limit = 4.5 * median(distances) if len(values) > 3 else math.inf
    return sum(min(distance, limit, 1e100) ** 2 for distance in distances)
