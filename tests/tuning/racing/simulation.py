"""Races on made-up curves, under the noise that an idle machine shows."""

import math
import random

from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Run, Stop
from autotune.tuning.racing.race import Race
from autotune.tuning.racing.result import result_of
from autotune.tuning.racing.sampler import RacingSampler


def noise(seed, deviation=0.085, correlation=0.55):
    rng = random.Random(seed)
    level = rng.gauss(0, deviation)
    while True:
        yield math.exp(level)
        level = correlation * level + rng.gauss(0, deviation * math.sqrt(1 - correlation**2))


def race_of(counts, **rules):
    entrants = [{"threads": count} for count in counts]
    defaults = {"direction": "maximize", "cost": lambda settings: settings["threads"] or 0}
    return Race(entrants=entrants, warm_ups=entrants[:1], **defaults | rules)


def run_race(race, measure, seed=0, cap=None, runs=()):
    """`measure` takes a proposal, and returns a value or an outcome."""
    sampler, runs = RacingSampler(race, seed), list(runs)
    while cap is None or len(runs) < cap:
        proposal = sampler.propose(runs, None if cap is None else cap - len(runs))
        if isinstance(proposal, Stop):
            break
        outcome = measure(proposal)
        if not isinstance(outcome, Outcome):
            outcome = Outcome(status=Status.OK, value=outcome)
        runs.append(
            Run(
                number=len(runs),
                settings=proposal.settings,
                purpose=proposal.purpose,
                outcome=outcome,
            )
        )
    return result_of(race, runs), runs


def replay(curve, seed=0, deviation=0.085, cap=None, **rules):
    factors = noise(seed, deviation)
    race = race_of([count for count in curve if count is not None], **rules)
    return run_race(race, lambda p: curve[p.settings["threads"]] * next(factors), seed, cap)


def verdicts(result):
    return {standing.settings["threads"]: standing.verdict for standing in result.standings}
