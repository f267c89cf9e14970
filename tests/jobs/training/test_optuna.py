import optuna
import pytest
from optuna import samplers

import autotune

JOB = {"model": "gpt-4b", "gpus": 8, "gpu": "a100-40gb", "global_batch": 32, "pp": [1, 2]}
SAMPLERS = [
    samplers.RandomSampler,
    samplers.TPESampler,
    samplers.QMCSampler,
    samplers.NSGAIISampler,
]

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


class Counting(samplers.RandomSampler):
    asked = told = 0

    def sample_independent(self, *arguments):
        self.asked += 1
        return super().sample_independent(*arguments)

    def after_trial(self, *arguments):
        self.told += 1


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_suggestion_fits_and_is_what_the_trial_records(sampler):
    def objective(trial):
        config = autotune.suggest(trial, **JOB)
        found = autotune.estimate(**config)
        assert found["fits"]
        assert not found["warnings"]
        assert {"tp", "pp", "micro_batch", "zero"} <= trial.params.keys()
        assert trial.params.items() <= config.items()
        return found["step_seconds"]

    study = optuna.create_study(sampler=sampler(seed=0))
    study.optimize(objective, n_trials=20)

    assert len({trial.value for trial in study.trials}) > 5
    assert objective(study.best_trial) == study.best_value


def test_an_enqueued_layout_that_cannot_run_is_pruned():
    study = optuna.create_study()
    study.enqueue_trial({"tp": 8, "pp": 2})

    study.optimize(lambda trial: autotune.suggest(trial, **JOB)["tp"], n_trials=1)

    assert study.trials[0].state is optuna.trial.TrialState.PRUNED


def test_the_users_sampler_drives_a_search_which_resumes_and_repeats_nothing():
    seen, sampler = [], Counting(seed=0)

    def measure(config):
        seen.append(str(config))
        return autotune.estimate(**config)["step_seconds"]

    autotune.search(**JOB, measure=measure, sampler=sampler, trials=4, study="s")
    config = autotune.search(**JOB, measure=measure, sampler=Counting(seed=0), trials=7, study="s")

    assert sampler.asked > 4
    assert sampler.told >= 3
    assert len(set(seen)) == len(seen) == 7
    assert config["evidence"]["basis"] == "measured"


@pytest.mark.parametrize(
    "sampler",
    [
        samplers.TPESampler(seed=0),
        samplers.BruteForceSampler(seed=0),
        samplers.GridSampler({"x": [1, 2, 4, 8], "mode": ["a", "b"]}, seed=0),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_the_users_sampler_drives_tune_within_its_constraints(sampler):
    def score(settings):
        assert settings != {"x": 8, "mode": "b"}
        return settings["x"] + 0.5 * (settings["mode"] == "b")

    config = autotune.tune(
        score,
        {"x": [1, 2, 4, 8], "mode": ["a", "b"]},
        constraints=["x < 8 or mode == 'a'"],
        direction="maximize",
        sampler=sampler,
        trials=30,
    )

    assert (config["x"], config["mode"]) == (8, "a")


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
def test_a_storage_object_holds_the_study(kind):
    storages = optuna.storages
    storage = (
        storages.InMemoryStorage() if kind == "memory" else storages.RDBStorage("sqlite:///s.db")
    )

    config = autotune.tune(
        lambda settings: settings["x"],
        {"x": [1, 2]},
        direction="maximize",
        storage=storage,
        study="s",
    )

    assert optuna.load_study(study_name="s", storage=storage).best_params == {"x": 2}
    assert autotune.best("s", storage) == config


def test_suggestions_keep_to_one_framework_and_to_layouts_that_could_win():
    best, seen = autotune.search(**JOB), []
    study = optuna.create_study(sampler=samplers.RandomSampler(seed=0))

    study.optimize(lambda trial: seen.append(autotune.suggest(trial, **JOB)) or 0, n_trials=20)

    assert {config["framework"] for config in seen} == {best["framework"]}
    slowest = max(config["evidence"]["figures"]["step_seconds"] for config in seen)
    assert slowest <= 1.25 * best["evidence"]["figures"]["step_seconds"]
