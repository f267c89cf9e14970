"""The racing sampler: warm up, run shuffled rounds of whoever could still win, then confirm."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import median_low

from optuna.samplers import BaseSampler

from autotune.errors import InvalidInput
from autotune.trials.outcome import Status
from autotune.tuning.problem import Proposal, Run, Settings, Stop, settings_key
from autotune.tuning.racing.contest import LEAST_RUNS, group_contests, worth_repeating
from autotune.tuning.racing.explore import Explorer
from autotune.tuning.racing.race import CONFIRM, ROUND, SAMPLE, WARM_UP, Grid, Race
from autotune.tuning.racing.standings import MOST_REPEATS, Standings, disturbed_runs, finite
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.suggesting import Asker, sample_knobs

RUNS_PER_SETTING = 5
LEAST_BUDGET = 36
CONFIRMING_PAIRS = 3
CUTOFF_FACTOR = 2.5  # a run this many times slower than the best setting is ended
CONFIRMING_CUTOFF_FACTOR = 10  # the gain over the default is to be a figure, not a bound
MOST_REFINED = 18  # entrants added to one group
MOST_RACED = 128  # settings of several knobs; twice as many of one
MOST_ALIKE = 20
SAMPLED_BUDGET, SAMPLED_SHARE = 200, 0.75
RECENT_RUNS = 64  # of a sampled grid. They are near its best, and set the cutoff


def before_confirming(runs: Sequence[Run]) -> Sequence[Run]:
    """The runs that pick the winner. Those after them are fresh, and so can judge it."""
    end = len(runs)
    while end and runs[end - 1].purpose == CONFIRM:
        end -= 1
    return runs[:end]


class RacingSampler(Sampler):
    def __init__(self, race: Race, seed: int, foreign: BaseSampler | None = None) -> None:
        """`foreign` is the user's own sampler. It explores the grid, whose best are then raced."""
        if foreign and not isinstance(race.entrants, Grid):
            raise InvalidInput("Every thread setting is raced, so there is no use for a sampler.")
        self.race, self.seed = race, seed
        self._asker = Asker(foreign, race.direction) if foreign else None
        # A space may well hold many settings that all fail alike, beside others that run.
        self.alike_failures_to_stop = min(len(self._listed(None) or ()) or MOST_ALIKE, MOST_ALIKE)
        self._planned: tuple[object, dict[str, Settings]] = (None, {})
        self._explorer = Explorer(race, seed)

    def propose(self, runs: Sequence[Run], runs_left: int | None) -> Proposal | Stop:
        cap = None if runs_left is None else len(runs) + runs_left
        listed = self._listed(cap)
        if warm_up := self._warm_up(runs, cap, listed):
            return warm_up
        if listed is None and (sample := self._sample(runs, cap or SAMPLED_BUDGET)):
            return sample
        raced = before_confirming(runs)
        reserve = self._confirming_runs(runs, cap)
        budget = self._budget(runs, listed) if cap is None else cap - reserve
        if len(runs) < budget and (repeat := self._repeat(runs, raced, listed)):
            return repeat
        if any(run.outcome is None for run in raced):
            return Stop("the last round is still running")
        if confirming := self._confirm(runs, raced):
            return confirming
        return Stop(
            "nothing is left to decide" if len(raced) < budget else "the race used all its runs"
        )

    def _rng(self, *purpose: object) -> random.Random:
        return random.Random(repr((self.seed, *purpose)))

    def _listed(self, cap: int | None) -> Sequence[Settings] | None:
        """The entrants, unless they are too many to give each its runs."""
        grid = self.race.entrants
        if not isinstance(grid, Grid):
            return grid
        if self._asker or grid.listed is None:
            return None
        if cap is not None:
            return grid.listed if len(grid.listed) <= max(cap // 2, min(cap, 12)) else None
        one_knob = sum(len(values) > 1 for values in grid.knobs.values()) == 1
        return grid.listed if len(grid.listed) <= MOST_RACED * (1 + one_knob) else None

    def _budget(self, runs: Sequence[Run], listed: Sequence[Settings] | None) -> int:
        if listed is None:
            return SAMPLED_BUDGET
        keys = {*map(settings_key, listed), *(run.key for run in runs)}
        budget = max(RUNS_PER_SETTING * len(keys), LEAST_BUDGET)
        return budget + min(len(disturbed_runs(runs, self.race.cpus)), budget // 2)

    def _confirming_runs(self, runs: Sequence[Run], cap: int | None) -> int:
        if self.race.default is None or cap is None:
            return 0
        groups = len({self.race.group(run.settings) for run in runs})
        return 2 * min(CONFIRMING_PAIRS * groups, cap // 8)

    def _warm_up(
        self, runs: Sequence[Run], cap: int | None, listed: Sequence[Settings] | None
    ) -> Proposal | None:
        wanted = self.race.warm_ups
        affordable = cap is None or cap >= len(wanted) + max(LEAST_RUNS * len(listed or ()), 8)
        if affordable and len(runs) < len(wanted):
            return Proposal(settings=wanted[len(runs)], purpose=WARM_UP)
        return None

    def _sample(self, runs: Sequence[Run], budget: int) -> Proposal | None:
        found = any(run.outcome and run.outcome.status is Status.OK for run in runs)
        if len(runs) >= (SAMPLED_SHARE * budget if found else budget):
            return None
        if self._asker and isinstance(grid := self.race.entrants, Grid):
            samples = [run for run in runs if run.purpose == SAMPLE]
            raced = any(run.purpose.startswith(ROUND) for run in runs)
            ask = partial(self._asker.ask, samples, *sample_knobs(grid.knobs), grid.allows)
            settings = None if raced else ask()
        else:
            settings = self._explorer.next_sample(runs)
        return None if settings is None else self._proposal(settings, SAMPLE, runs[-RECENT_RUNS:])

    def _repeat(
        self, runs: Sequence[Run], raced: Sequence[Run], listed: Sequence[Settings] | None
    ) -> Proposal | None:
        """The rest of the round under way, or else the first run of the next."""
        rounds = [run.purpose for run in runs if run.purpose.startswith(ROUND)]
        number = len(set(rounds))
        recent = runs[-RECENT_RUNS:] if listed is None else runs
        if rounds:
            start = [run.purpose for run in runs].index(rounds[-1])
            started = {run.key for run in runs[start:]}
            for key, settings in self._round(number, runs[:start], listed).items():
                if key not in started and len(raced) == len(runs):
                    return self._proposal(settings, rounds[-1], recent)
        for settings in self._round(number + 1, raced, listed).values():
            return self._proposal(settings, f"{ROUND} {number + 1}", recent)
        return None

    def _round(
        self, number: int, before: Sequence[Run], listed: Sequence[Settings] | None
    ) -> dict[str, Settings]:
        state = (number, len(listed or ()), [run.outcome and run.number for run in before])
        if self._planned[0] != state:
            entered = self._explorer.finalists(before) if listed is None else listed
            members = self._members(Standings(self.race, before), entered)
            self._rng(ROUND, number).shuffle(members)
            if before and members and members[0] == before[-1].settings:
                members.reverse()  # a setting that ran twice running would meet the same noise
            self._planned = (state, {settings_key(settings): settings for settings in members})
        return self._planned[1]

    def _members(self, standings: Standings, listed: Sequence[Settings]) -> list[Settings]:
        def unproven(settings: Settings) -> bool:
            entrant = standings.of(settings)
            return entrant.raced_runs < LEAST_RUNS and not entrant.failed

        defaults = filter(None, map(self.race.default_for, listed))
        members = list(filter(unproven, [*listed, *defaults]))
        if not members and standings.measured:
            raced = [entrant.settings for entrant in standings.entrants.values() if entrant.raced]
            members += filter(unproven, raced)
            members += self._refinements(standings, listed)
            members += [entrant.settings for entrant in worth_repeating(standings)]
        return list({settings_key(settings): settings for settings in members}.values())

    def _refinements(self, standings: Standings, listed: Sequence[Settings]) -> list[Settings]:
        tried = [entrant.settings for entrant in standings.entrants.values()]
        raced = [entrant.settings for entrant in standings.entrants.values() if not entrant.sampled]
        added = Counter(self.race.group(s) for s in raced if s not in listed)
        found: list[Settings] = []
        for group, contest in group_contests(standings).items():
            plain = [e for e in contest.entrants if not self.race.must_prove(e.settings)]
            leaders = [entrant for entrant in plain if entrant not in contest.slower][:2]
            near = [s for entrant in leaders for s in self.race.refine(entrant.settings, tried)]
            found += [s for s in near if s not in tried][: max(MOST_REFINED - added[group], 0)]
        return found

    def _confirm(self, runs: Sequence[Run], raced: Sequence[Run]) -> Proposal | None:
        standings = Standings(self.race, raced)
        pairs: list[tuple[int, list[Settings]]] = []
        for contest in group_contests(standings).values():
            winner = contest.winner.settings
            default = self.race.default_for(winner)
            if default is None or default == winner or standings.of(default).failed:
                continue
            # A default that was cut off is dear to run, and its loss is not in doubt.
            count = 1 if standings.of(default).stopped else CONFIRMING_PAIRS
            pairs += [(n, [winner, default] if n % 2 else [default, winner]) for n in range(count)]
        schedule = [settings for _, pair in sorted(pairs, key=lambda p: p[0]) for settings in pair]
        disturbed = disturbed_runs(runs, self.race.cpus) & {r.number for r in runs[len(raced) :]}
        for settings in schedule[len(runs) - len(raced) - min(len(disturbed), MOST_REPEATS) :]:
            return self._proposal(settings, CONFIRM, raced)
        return None

    def _proposal(self, settings: Settings, purpose: str, runs: Sequence[Run]) -> Proposal:
        """With a cutoff, once its group has a run. A warm-up's will do: it is if anything slow."""
        race, group = self.race, self.race.group(settings)
        values: dict[str, list[float]] = {}
        for run in runs:
            outcome = run.outcome
            if outcome and outcome.status is Status.OK and race.group(run.settings) == group:
                values.setdefault(run.key, []).append(outcome.value or 0.0)
        cutoff = None
        if values and all(min(own) > 0 for own in values.values()):
            # Each setting's worse middle run, so that one freak run cuts nobody off.
            best = max(median_low(race.sign * value for value in own) for own in values.values())
            factor = CONFIRMING_CUTOFF_FACTOR if purpose == CONFIRM else CUTOFF_FACTOR
            cutoff = finite(race.sign * best / factor**race.sign)
        return Proposal(settings=settings, purpose=purpose, cutoff=cutoff)
