"""Who runs in the next round."""

from autotune.tuning.racing.contest import Contest, final_contest, group_contests
from autotune.tuning.racing.standings import Entrant, Standings

LEAST_RUNS = 2  # nobody is dropped on one run
LEADER_RUNS = 4
ENOUGH_HOPE = 0.001  # an entrant expected to gain less than this over the leader is not rerun
HOPE_SHARE = 0.2  # nor is one, this round, whose hope is less than this share of the greatest
WIDEST_TIE = 0.17  # a tie that could hide a loss this large is not worth reporting


def worth_repeating(standings: Standings) -> list[Entrant]:
    """The entrants of which another run could change the answer."""
    contests = list(group_contests(standings).values())
    if len(contests) > 1:
        contests.append(final_contest(standings, [contest.winner for contest in contests]))
    return list(dict.fromkeys(entrant for contest in contests for entrant in _open(contest)))


def _open(contest: Contest) -> list[Entrant]:
    standings, leader = contest.standings, contest.leader
    enough = max(ENOUGH_HOPE, HOPE_SHARE * float(contest.hopes.max()))
    cheaper = contest.race.cost(contest.winner.settings)
    rivals = []
    for place, entrant in enumerate(contest.entrants):
        if entrant is leader:
            continue
        stalled = standings.steady_runs(entrant) + entrant.running < LEAST_RUNS
        undecided = entrant not in contest.slower and entrant not in contest.equal
        could_win = contest.hopes[place] >= enough
        vague = contest.most_apart[place] > WIDEST_TIE
        could_equal = (
            contest.race.cost(entrant.settings) < cheaper
            and contest.behind[place] < contest.race.tolerance
            and contest.errors[place] < contest.race.tolerance
        )
        if stalled or (undecided and (could_win or vague or could_equal)):
            rivals.append(entrant)
    if rivals or contest.winner.started - contest.winner.sampled < LEADER_RUNS:
        return [leader if rivals else contest.winner, *rivals]
    return []
