"""Who leads after some runs, who has lost, and who is worth another run."""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from scipy.special import fdtrc, ndtr

from autotune.tuning.racing.standings import Entrant, Floats, Standings

# One-sided, for one pair. The leader is the luckiest of several and the runs are looked at after
# every round, so it takes this much for four equal settings to be parted in one race of 25.
SLOWER_CONFIDENCE = 0.995
BOUND_CONFIDENCE = 0.95
ANY_DIFFERENCE_LEVEL = 0.03
LEAST_RUNS = 2  # nobody is dropped on one run
LEADER_RUNS = 4
# An entrant is not run again if its expected improvement is below the first of these, nor in this
# round if it is below that share of the greatest.
LEAST_IMPROVEMENT, IMPROVEMENT_SHARE = 0.001, 0.2
WIDEST_TIE = 0.17  # a tie that could hide a loss this large is not worth reporting


class Contest:
    """Some measured entrants, each compared with the one that leads them."""

    def __init__(self, standings: Standings, entrants: Sequence[Entrant]) -> None:
        self.standings, self.race = standings, standings.race
        self.entrants = sorted(entrants, key=standings.level, reverse=True)
        self.leader = self._leader()
        self.behind, self.errors = self._against(self.leader)

    def _against(self, other: Entrant) -> tuple[Floats, Floats]:
        estimates, places = self.standings.estimates, self.standings.places(self.entrants)
        (place,) = self.standings.places([other])
        behind = estimates.levels[place] - estimates.levels[places]
        return behind, estimates.errors_against(place)[places]

    def _leader(self) -> Entrant:
        plain = next((e for e in self.entrants if not self.race.must_prove(e.settings)), None)
        if plain is None:
            return self.entrants[0]
        behind, errors = self._against(plain)
        needed = np.maximum(self.standings.margin(SLOWER_CONFIDENCE) * errors, self.race.tolerance)
        return next(iter(self._those(-behind > needed)), plain)

    def _those(self, mask: Iterable[bool]) -> list[Entrant]:
        return list(itertools.compress(self.entrants, mask))

    @cached_property
    def most_apart(self) -> Floats:
        """How far from the leader each could really be."""
        bounds = np.abs(self.behind) + self.standings.margin(BOUND_CONFIDENCE) * self.errors
        return np.where([entrant is self.leader for entrant in self.entrants], 0.0, bounds)

    @cached_property
    def equal(self) -> list[Entrant]:
        """The leader and those shown to be within the tolerance of it."""
        return self._those(self.most_apart <= self.race.tolerance)

    @cached_property
    def slower(self) -> list[Entrant]:
        """Those shown to be behind the leader, and not shown to be equal to it."""
        if not self._any_difference:
            return []
        shown = self.behind > self.standings.margin(SLOWER_CONFIDENCE) * self.errors
        return self._those(shown & (self.most_apart > self.race.tolerance))

    @cached_property
    def _any_difference(self) -> bool:
        """An F test of all against all, without which some of many equals would look slower."""
        estimates, places = self.standings.estimates, self.standings.places(self.entrants)
        if len(places) < 2 or not estimates.freedom:
            return False
        contrasts = np.eye(len(estimates.levels))[places[1:]]
        contrasts[:, places[0]] = -1
        gaps = contrasts @ estimates.levels
        ratio = gaps @ np.linalg.solve(contrasts @ estimates.covariance @ contrasts.T, gaps)
        chance = fdtrc(len(gaps), estimates.freedom, ratio / len(gaps))
        return bool(chance < ANY_DIFFERENCE_LEVEL)

    @cached_property
    def winner(self) -> Entrant:
        """The cheapest of the equal ones. Where nothing differs at all, the leader is only the
        luckiest, so it is enough to be near it.
        """

        def preference(entrant: Entrant) -> tuple[bool, float]:
            return self.race.must_prove(entrant.settings), self.race.cost(entrant.settings)

        near = self._those(self.behind <= 2 * self.race.tolerance)
        return min(self.equal if self._any_difference else near, key=preference)

    @cached_property
    def expected_improvement(self) -> Floats:
        """What each is expected to gain over the leader, counting a loss as nothing."""
        proving = np.array([self.race.must_prove(entrant.settings) for entrant in self.entrants])
        errors = self.errors * min(self.standings.margin(0.9) / 1.2816, 3)  # Student's wider tails
        z = -(self.behind + proving * 2 * self.race.tolerance) / errors
        return errors * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))


def group_contests(standings: Standings) -> dict[str, Contest]:
    return {name: Contest(standings, group) for name, group in standings.groups.items()}


def final_contest(standings: Standings, winners: Sequence[Entrant]) -> Contest:
    """Between the winners of the groups."""
    race = standings.race
    headline = [entrant for entrant in winners if race.group(entrant.settings) == race.headline]
    return Contest(standings, headline or winners)


def worth_repeating(standings: Standings) -> list[Entrant]:
    """The entrants of which another run could change the answer."""
    contests = list(group_contests(standings).values())
    if len(contests) > 1:
        contests.append(final_contest(standings, [contest.winner for contest in contests]))
    return list(
        dict.fromkeys(entrant for contest in contests for entrant in _undecided_entrants(contest))
    )


def _undecided_entrants(contest: Contest) -> list[Entrant]:
    standings, leader = contest.standings, contest.leader
    enough = max(LEAST_IMPROVEMENT, IMPROVEMENT_SHARE * float(contest.expected_improvement.max()))
    cheaper = contest.race.cost(contest.winner.settings)
    rivals = []
    for place, entrant in enumerate(contest.entrants):
        if entrant is leader:
            continue
        stalled = standings.steady_runs(entrant) + entrant.running < LEAST_RUNS
        undecided = entrant not in contest.slower and entrant not in contest.equal
        could_win = contest.expected_improvement[place] >= enough
        vague = contest.most_apart[place] > WIDEST_TIE
        could_equal = (
            contest.race.cost(entrant.settings) < cheaper
            and contest.behind[place] < contest.race.tolerance
            and contest.errors[place] < contest.race.tolerance
        )
        if stalled or (undecided and (could_win or vague or could_equal)):
            rivals.append(entrant)
    if rivals or contest.winner.raced_runs < LEADER_RUNS:
        return [leader if rivals else contest.winner, *rivals]
    return []
