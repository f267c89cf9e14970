"""Races beside other programs. On two idle CPUs 2 threads win, and beside a load they are worst."""

import itertools

import pytest

from autotune.trials.outcome import Outcome, Status
from tests.tuning.racing.simulation import noise, race_of, run_race

IDLE, LOADED = {1: 370, 2: 500, None: 450}, {1: 180, 2: 25, None: 25}


def race_beside(is_loaded, seed=0):
    factors, numbers = noise(seed, 0.03), itertools.count()

    def measure(proposal):
        threads, loaded = proposal.settings["threads"], is_loaded(next(numbers))
        others = (1.4 if threads == 1 else 0.9) if loaded else 0.02
        return Outcome(
            status=Status.OK,
            value=(LOADED if loaded else IDLE)[threads] * next(factors),
            figures={"wall_seconds": 1, "cpu_seconds": 0.6, "others_cpu_seconds": others},
        )

    rules = {"default": {"threads": None}, "must_prove": lambda s: s["threads"] is None}
    return run_race(race_of([1, 2], cpus=2, **rules), measure, seed)


@pytest.mark.parametrize("loaded", [range(5), range(3, 7), range(4, 9), range(8, 11)])
@pytest.mark.parametrize("seed", range(3))
def test_runs_that_a_passing_load_disturbed_are_made_again_and_left_out(loaded, seed):
    result, _ = race_beside(loaded.__contains__, seed)

    assert result.best.winner.settings == {"threads": 2}
    assert result.disturbed and result.disturbed <= set(loaded)
    assert result.best.winner.median == pytest.approx(500, rel=0.08)
    assert result.best.gain.ratio == pytest.approx(500 / 450, rel=0.1)


def test_a_steady_load_costs_no_more_runs_and_gets_its_own_answer():
    result, runs = race_beside(lambda number: True)

    assert (result.best.winner.settings, result.disturbed) == ({"threads": 1}, set())
    assert len(runs) <= len(race_beside(lambda number: False)[1]) + 2


def test_a_load_that_comes_and_stays_is_not_waited_out():
    result, runs = race_beside(lambda number: number >= 4)

    assert (result.best.winner.settings, result.disturbed) == ({"threads": 1}, set())
    assert len(runs) <= 45


def test_one_pair_of_runs_claims_no_more_than_every_run_of_the_default_showed():
    def measure(proposal):
        if proposal.settings["threads"] == 1:
            return 100
        if proposal.purpose == "confirm":
            return 2.5
        return Outcome(status=Status.SLOW, value=proposal.cutoff or 40, reason="cut off")

    gain = run_race(race_of([1], default={"threads": None}), measure)[0].best.gain

    assert (gain.fresh_runs, gain.low, gain.high) == (1, pytest.approx(2.5), None)
