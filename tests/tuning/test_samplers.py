"""The contract that the loop relies on, for every sampler. Add a new one to SAMPLERS."""

import importlib
import pkgutil
from dataclasses import replace

import optuna
import pytest

import autotune.tuning
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Run, Stop, settings_key
from autotune.tuning.racing.race import Grid, Race
from autotune.tuning.racing.sampler import RacingSampler
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.confirming import ConfirmingSampler
from autotune.tuning.samplers.coordinate import CoordinateSampler
from autotune.tuning.samplers.guided import GuidedSampler
from autotune.tuning.samplers.suggesting import ForeignSampler
from tests.tuning import toy

KNOBS = {"size": toy.SIZES, "kind": toy.KINDS}
SETTINGS = [candidate.settings for candidate in toy.candidates()]
BASELINE, BEST = {"size": 1, "kind": "c"}, {"size": 8, "kind": "a"}


def larger(one, other):
    return one["kind"] == other["kind"] and one["size"] > other["size"]


def guided():
    return GuidedSampler(toy.candidates(), "maximize", baseline=BASELINE, needs_more_memory=larger)


def confirming():
    return ConfirmingSampler(lambda allowed: guided(), BASELINE, SETTINGS, {}, lambda a, b: False)


def racing(foreign=None):
    return RacingSampler(
        Race(direction="maximize", entrants=Grid(KNOBS), default=BASELINE), 0, foreign
    )


def random():
    return optuna.samplers.RandomSampler(seed=0)


SAMPLERS = {
    "guided": guided,
    "coordinate": lambda: CoordinateSampler(SETTINGS, KNOBS, larger, batch="size", save_memory=()),
    "confirming": confirming,
    "racing": racing,
    "foreign": lambda: ForeignSampler(random(), SETTINGS, BASELINE, larger),
    "racing a foreign one's best": lambda: racing(random()),
}


@pytest.fixture(params=SAMPLERS)
def make(request):
    return SAMPLERS[request.param]


def speed(settings):
    return toy.ok(toy.predicted(settings) * (1 + settings["size"] / 10))


def search(sampler, measure=speed, runs=(), cap=None):
    runs = list(runs)
    while cap is None or len(runs) < cap:
        proposal = sampler.propose(runs, cap and cap - len(runs))
        if isinstance(proposal, Stop):
            assert proposal.reason
            break
        assert proposal.settings in SETTINGS
        assert len(runs) < 250, "it never stops"
        run = Run(number=len(runs), settings=proposal.settings, purpose=proposal.purpose)
        runs.append(replace(run, outcome=measure(proposal.settings)))
    return runs


def test_every_sampler_is_under_this_contract():
    for module in pkgutil.walk_packages(autotune.tuning.__path__, "autotune.tuning."):
        importlib.import_module(module.name)
    ours = (each for each in Sampler.__subclasses__() if each.__module__.startswith("autotune."))

    public = {each for each in ours if not each.__name__.startswith("_")}

    assert public == {type(make()) for make in SAMPLERS.values()}


def test_it_finds_the_best_and_stops_by_itself(make):
    assert BEST in [run.settings for run in search(make())]


def test_the_same_runs_and_seed_give_the_same_search(make):
    assert search(make()) == search(make())


def test_a_new_sampler_goes_on_from_any_run_without_repeating_the_search(make):
    whole = search(make())

    for stop in range(1, len(whole), 3):
        resumed = search(make(), runs=whole[:stop])
        assert BEST in [run.settings for run in resumed]
        assert len(resumed) <= len(whole) + 4


@pytest.mark.parametrize("name", ["guided", "coordinate", "confirming", "racing"])
def test_our_own_samplers_resume_exactly(name):
    whole = search(SAMPLERS[name]())

    assert all(search(SAMPLERS[name](), runs=whole[:stop]) == whole for stop in range(len(whole)))


@pytest.mark.parametrize("cap", [1, 2, 5])
def test_it_uses_even_the_smallest_budget(make, cap):
    assert len(search(make(), cap=cap)) >= min(cap, 2)


@pytest.mark.parametrize("status", [Status.FAILED, Status.OOM, Status.HUNG, Status.REJECTED])
def test_it_stops_when_nothing_runs_and_tries_no_setting_twice(make, status):
    runs = search(make(), lambda settings: Outcome(status=status, reason="it broke"))

    assert runs and len({run.key for run in runs}) == len(runs)


def test_it_finds_the_best_that_runs_among_failures(make):
    def measure(settings):
        return Outcome(status=Status.OOM) if settings["size"] == 8 else speed(settings)

    assert {"size": 4, "kind": "a"} in [run.settings for run in search(make(), measure)]


def test_it_gives_a_second_worker_other_settings_or_has_it_wait(make):
    sampler = make()
    first = sampler.propose([], None)

    second = sampler.propose([Run(number=0, settings=first.settings, purpose=first.purpose)], None)

    assert isinstance(second, Stop) or settings_key(second.settings) != settings_key(first.settings)
