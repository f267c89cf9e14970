import csv
import statistics
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby, islice

import pytest

from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Run, Stop
from autotune.tuning.racing.race import Grid, Race
from autotune.tuning.racing.result import change
from autotune.tuning.racing.sampler import RacingSampler
from tests.tuning.racing.simulation import noise, race_of, replay, run_race, verdicts

PEAKED = {1: 40, 2: 70, 4: 100, 8: 88, 16: 55}


def winner(result):
    return result.best.winner.settings["threads"]


def test_published_curves_are_won_within_five_percent_in_five_runs_a_setting(shared):
    curves = defaultdict(dict)
    with (shared / "measured-runs/thread-curves.csv").open() as file:
        for row in csv.DictReader(file):
            curves[row["curve"]][int(row["threads"])] = float(row["throughput"])
    good = []
    for curve in (curve for curve in curves.values() if len(curve) >= 10):
        for seed in range(8 if len(curve) < 20 else 2):
            result, runs = replay(curve, seed)
            good.append(curve[winner(result)] >= 0.95 * max(curve.values()))
            assert len(runs) <= 5 * len(curve)

    assert statistics.fmean(good) >= 0.97


def test_identical_settings_tie_and_one_a_fifth_slower_does_not():
    same = [verdicts(replay(dict.fromkeys((1, 2, 3, 4), 100), seed)[0]) for seed in range(50)]
    slow = [verdicts(replay({1: 100, 2: 100, 3: 100, 4: 80}, seed)[0]) for seed in range(20)]

    assert statistics.fmean("slower" not in each.values() for each in same) >= 0.9
    assert statistics.fmean(each[4] == "slower" for each in slow) >= 0.9


def test_rounds_are_shuffled_and_run_each_setting_once():
    _, runs = replay(dict.fromkeys(range(1, 7), 100))

    rounds = [[r.settings["threads"] for r in own] for _, own in groupby(runs, lambda r: r.purpose)]
    assert runs[0].purpose == "warm-up"
    assert sorted(rounds[1]) == sorted(rounds[2]) == [1, 2, 3, 4, 5, 6]
    assert rounds[1] != rounds[2]
    assert all(len(set(members)) == len(members) for members in rounds)


def test_warm_up_does_not_count():
    result, _ = run_race(race_of([1, 2]), lambda p: 1 if p.purpose == "warm-up" else 100)

    assert result.best.winner.low == pytest.approx(100)


def test_clear_losers_get_two_runs_and_the_leaders_the_rest():
    _, runs = replay(PEAKED | {8: 97})

    counts = Counter(run.settings["threads"] for run in runs[1:])
    assert counts[1] == counts[16] == 2
    assert min(counts[4], counts[8]) >= 4


@pytest.mark.parametrize(("eight", "expected"), [(101, 2), (104, 8)])
def test_fewest_threads_win_only_among_settings_shown_to_be_equal(eight, expected):
    result, _ = replay({1: 60, 2: 100, 4: 100.5, 8: eight}, deviation=0.002)

    assert winner(result) == expected


def test_one_stall_does_not_cost_the_best_setting_its_win():
    factors, stalls = noise(0, 0.02), iter([0.2])

    def measure(proposal):
        count = proposal.settings["threads"]
        return PEAKED[count] * next(factors) * (next(stalls, 1) if count == 4 else 1)

    assert winner(run_race(race_of(PEAKED), measure)[0]) == 4


def test_run_far_behind_the_best_is_given_a_cutoff_and_reported_as_cut_off():
    def measure(proposal):
        seconds = {1: 1.0, 2: 0.5, 4: 30.0}[proposal.settings["threads"]]
        if proposal.cutoff and seconds > proposal.cutoff:
            return Outcome(status=Status.SLOW, value=proposal.cutoff, reason="cut off")
        return seconds

    result, runs = run_race(race_of([1, 2, 4], direction="minimize"), measure)

    assert verdicts(result) == {1: "slower", 2: "best", 4: "cut off"}
    assert [run.outcome.value for run in runs if run.settings["threads"] == 4][-1] == 1.25


def test_gain_over_the_default_comes_from_fresh_runs_alone():
    def measure(proposal):
        fresh = proposal.purpose == "confirm"
        return {1: 50, 2: 120 if fresh else 130, None: 100}[proposal.settings["threads"]]

    result, runs = run_race(race_of([1, 2], default={"threads": None}), measure)

    assert [run.purpose for run in runs[-6:]] == ["confirm"] * 6
    assert (result.best.gain.ratio, result.best.gain.fresh_runs) == (pytest.approx(1.2), 3)


@pytest.mark.parametrize(("default", "expected"), [(101, 2), (130, None)])
def test_setting_that_must_prove_itself_wins_only_by_a_clear_margin(default, expected):
    rules = {"default": {"threads": None}, "must_prove": lambda s: s["threads"] is None}

    result, _ = replay({1: 50, 2: 100, None: default}, deviation=0.02, **rules)

    assert winner(result) == expected


def test_default_outside_narrowed_settings_is_compared_with_but_cannot_win():
    rules = {"default": {"threads": None}, "default_may_win": False}

    result, _ = replay({1: 50, 2: 100, None: 200}, deviation=0.01, **rules)

    assert verdicts(result) == {1: "slower", 2: "best", None: "baseline"}
    assert result.best.gain.ratio == pytest.approx(0.5, rel=0.05)


def test_refinement_finds_a_peak_between_the_first_counts():
    curve = {count: 100 - abs(count - 6) * 8 for count in range(1, 9)}

    def beside(leader, tried):
        return [
            {"threads": n} for n in (leader["threads"] - 1, leader["threads"] + 1) if n in curve
        ]

    race = race_of([1, 2, 4, 8], refine=beside)

    assert winner(run_race(race, lambda p: curve[p.settings["threads"]])[0]) == 6


def test_failed_setting_is_not_run_again_and_a_rare_crash_is_forgiven():
    crashes = iter([False, False, True])

    def measure(proposal):
        count = proposal.settings["threads"]
        if count == 8 or (count == 4 and next(crashes, False)):
            return Outcome(status=Status.FAILED, reason="crashed")
        return PEAKED[count]

    result, runs = run_race(race_of(PEAKED), measure)

    assert (winner(result), result.best.winner.failures) == (4, 1)
    assert [run.settings["threads"] for run in runs].count(8) == 1


@pytest.mark.parametrize("cap", [1, 2, 5, 7, 11, 14])
def test_any_cap_gives_an_answer(cap):
    result, runs = replay(PEAKED | {None: 70}, deviation=0.01, cap=cap, default={"threads": None})

    assert len(runs) <= cap
    assert winner(result) == 4 or cap < 6


def test_race_resumed_at_any_point_goes_on_as_it_would_have():
    race = race_of(PEAKED, default={"threads": 16})
    _, runs = replay(PEAKED, default={"threads": 16})

    for stop, run in enumerate(runs):
        proposal = RacingSampler(race, 0).propose(runs[:stop], None)
        assert (proposal.settings, proposal.purpose) == (run.settings, run.purpose)
    assert isinstance(RacingSampler(race, 0).propose(runs, None), Stop)


def test_workers_are_kept_busy_while_runs_are_in_flight():
    sampler, factors, runs = RacingSampler(race_of([1, 2, 3, 4]), 0), noise(1), []
    for number in range(24):
        if number >= 4:
            finished = Outcome(status=Status.OK, value=next(factors))
            runs[number - 4] = replace(runs[number - 4], outcome=finished)
        proposal = sampler.propose(runs, None)
        assert not isinstance(proposal, Stop)
        runs.append(Run(number=number, settings=proposal.settings, purpose=proposal.purpose))


def test_metric_that_crosses_zero_is_raced_too():
    result, _ = replay({1: 3.0, 2: 0.0, 3: -2.0, 4: -1.0}, deviation=0.01, direction="minimize")

    assert verdicts(result) == {1: "slower", 2: "slower", 3: "best", 4: "slower"}


def test_each_batch_gets_its_own_winner_and_one_of_them_is_the_best():
    table = {(1, 32): 50, (4, 32): 40, (1, 1024): 100, (4, 1024): 220}
    race = Race(
        direction="maximize", entrants=Grid({"threads": [1, 4], "batch": [32, 1024]}), by="batch"
    )

    result, _ = run_race(race, lambda p: table[p.settings["threads"], p.settings["batch"]])

    assert result.groups["32"].winner.settings == {"threads": 1, "batch": 32}
    assert result.best.winner.settings == {"threads": 4, "batch": 1024}


def test_large_grid_is_sampled_within_its_constraints_and_its_leaders_are_raced():
    knobs = {name: range(30) for name in "xyz"}
    race = Race(direction="minimize", entrants=Grid(knobs, lambda s: s["x"] <= s["y"]))
    factors = noise(0, 0.02)

    def distance(settings):
        return sum(
            abs(settings[name] - best) for name, best in zip("xyz", (7, 20, 11), strict=True)
        )

    result, runs = run_race(race, lambda p: (10 + distance(p.settings)) * next(factors), cap=90)

    assert all(run.settings["x"] <= run.settings["y"] for run in runs)
    assert distance(result.best.winner.settings) <= 3
    assert result.best.winner.runs >= 4


def test_intervals_hold_the_true_median_about_nineteen_times_in_twenty():
    standings = [s for seed in range(25) for s in replay(PEAKED, seed)[0].standings]

    held = [s.low <= PEAKED[s.settings["threads"]] <= s.high for s in standings]
    assert statistics.fmean(held) >= 0.88


@pytest.mark.parametrize(("now", "least", "most"), [(100, 0, 0.02), (70, 0.98, 1)])
def test_regression_is_told_from_noise(now, least, most):
    def regressed(seed):
        stored = [100 * factor for factor in islice(noise(seed), 0, 30, 3)]
        fresh = [now * factor for factor in islice(noise(-seed - 1), 20)]
        return change(stored, fresh, sign=1).is_regression(0.1)

    assert least <= statistics.fmean(map(regressed, range(200))) <= most


def test_setting_that_fails_its_warm_up_is_still_reported():
    def measure(proposal):
        count = proposal.settings["threads"]
        return Outcome(status=Status.FAILED, reason="crashed") if count == 1 else PEAKED[count]

    assert verdicts(run_race(race_of(PEAKED), measure)[0])[1] == "failed"


def test_fewest_threads_mostly_win_where_nothing_differs_at_all():
    winners = [winner(replay(dict.fromkeys((1, 2, 4), 100), seed, 0.03)[0]) for seed in range(20)]

    assert winners.count(1) >= 18
