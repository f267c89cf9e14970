import threading
import time

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

import autotune
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Proposal
from autotune.tuning.running import Interrupted, run_options, store_predicted
from autotune.tuning.samplers.guided import GuidedSampler
from autotune.tuning.storage import studies, trial_store
from tests.tuning import toy


def stock_optuna(config, suffix=""):
    evidence = config["evidence"]
    storage = JournalStorage(JournalFileBackend(evidence["storage"]))
    return optuna.load_study(study_name=evidence["study"] + suffix, storage=storage)


class Recorder:
    """Measures by a rule, and keeps the settings that it was given."""

    def __init__(self, rule=lambda settings, call: toy.ok(toy.predicted(settings) + call % 3)):
        self.rule, self.calls = rule, []

    def __call__(self, settings, context):
        self.calls.append(settings)
        return self.rule(settings, len(self.calls))


def test_measurements_and_predictions_are_separate_studies_that_optuna_reads():
    config = toy.search(Recorder(), trials=3)

    measured, predicted = stock_optuna(config), stock_optuna(config, ".predicted")
    assert [t.user_attrs["basis"] for t in measured.trials] == ["measured"] * 3
    assert {t.user_attrs["basis"] for t in predicted.trials} == {"predicted"}
    assert measured.best_params == {"size": config["size"], "kind": config["kind"]}
    assert autotune.best(config["evidence"]["study"]) == config


def test_trials_cap_the_study_and_not_the_call():
    measure = Recorder()

    toy.search(measure, study="s", trials=2)
    toy.search(measure, study="s", trials=2)
    assert len(measure.calls) == 2

    toy.search(measure, study="s", trials=3)
    assert len(measure.calls) == 3


def test_interrupted_trial_is_run_again_and_finished_ones_are_not():
    def interrupted_on_second(settings, call):
        if call == 2:
            raise KeyboardInterrupt
        return toy.ok(100)

    measure = Recorder(interrupted_on_second)
    with pytest.raises(Interrupted) as interrupted:
        toy.search(measure, study="s", trials=3)
    assert interrupted.value.config["size"] == measure.calls[0]["size"]

    config = toy.search(measure, study="s", trials=3)

    first, cut, again, last = measure.calls
    assert again == cut
    assert last not in (first, cut)
    assert config["evidence"]["trials"] == {"ok": 3}


def test_resuming_another_job_is_refused_with_the_difference():
    toy.search(Recorder(), study="s", trials=1, job={"seq_len": 64})

    with pytest.raises(autotune.InvalidInput, match="seq_len was 64 and is now 128"):
        toy.search(Recorder(), study="s", trials=1, job={"seq_len": 128})


def test_difference_inside_a_mapping_is_named_by_its_path():
    toy.search(Recorder(), study="s", trials=1, job={"pins": {"tp": [1], "pp": [1]}})

    with pytest.raises(autotune.InvalidInput, match=r": pins.tp was \[1\] and is now unset\. "):
        toy.search(Recorder(), study="s", trials=1, job={"pins": {"pp": [1]}})


def test_measuring_under_a_predicted_name_moves_the_predictions_aside():
    store_predicted(toy.predictions(), run_options({"study": "s"}))

    config = toy.search(Recorder(), study="s", trials=2)

    assert len(stock_optuna(config).trials) == 2
    assert len(stock_optuna(config, ".predicted").trials) == 12


def test_predicting_under_a_measured_name_keeps_the_measurements():
    measured = toy.search(Recorder(), study="s", trials=2)

    predicted = store_predicted(toy.predictions(), run_options({"study": "s"}))

    assert predicted["evidence"]["study"] == "s.predicted"
    assert autotune.best("s") == measured


def test_oom_is_a_pruned_trial_with_its_reason():
    def oom_first(settings, call):
        return Outcome(status=Status.OOM, reason="out of memory") if call == 1 else toy.ok(1)

    first = stock_optuna(toy.search(Recorder(oom_first), trials=2)).trials[0]

    assert first.state == TrialState.PRUNED
    assert first.user_attrs["reason"] == "out of memory"


@pytest.mark.parametrize(("faults", "trials"), [(1, {"ok": 2}), (2, {"failed": 1, "ok": 1})])
def test_transient_fault_is_retried_once(faults, trials):
    def flaky(settings, call):
        return Outcome(status=Status.TRANSIENT, reason="port") if call <= faults else toy.ok(1)

    measure = Recorder(flaky)
    config = toy.search(measure, trials=2)

    assert measure.calls[0] == measure.calls[1] != measure.calls[2]
    assert config["evidence"]["trials"] == trials


def test_first_trials_failing_alike_stop_the_search_and_are_tried_again_once_mended():
    broken = Recorder(lambda s, call: Outcome(status=Status.FAILED, reason=f"rank {call}: no data"))
    with pytest.raises(autotune.NothingFits, match="rank 1: no data"):
        toy.search(broken, study="s", trials=12)
    assert len(broken.calls) < 6

    mended = Recorder()
    toy.search(mended, study="s", trials=1)

    assert mended.calls == broken.calls[:1]


def test_slow_trial_is_told_to_stop_after_a_few_readings():
    readings = []

    def measure(settings, context):
        speed = 100 if context.cutoff is None else 70
        for count in range(1, 21):
            if context.report(speed):
                readings.append(count)
                return Outcome(status=Status.SLOW, value=speed, reason="cannot win")
        readings.append(20)
        return toy.ok(speed)

    toy.search(measure, trials=2)

    assert readings == [20, 3]


def test_trial_cut_by_the_time_budget_is_not_blamed():
    def waits_out_the_budget(settings, context):
        threading.Event().wait(context.timeout_seconds + 0.01)
        return Outcome(status=Status.HUNG, reason="still loading")

    with pytest.raises(autotune.NothingFits, match=r"time budget.*still loading"):
        toy.search(waits_out_the_budget, study="s", timeout=1)

    config = toy.search(Recorder(), study="s", trials=1)
    assert (config["size"], config["kind"]) == (8, "a")


def test_parallel_workers_overlap_and_never_repeat_each_other():
    together = threading.Barrier(3, timeout=30)

    def meets_the_others(settings, call):
        together.wait()
        return toy.ok(toy.predicted(settings))

    measure = Recorder(meets_the_others)
    toy.search(measure, trials=3, jobs=3)

    assert len({tuple(settings.values()) for settings in measure.calls}) == 3


def test_trial_of_a_silent_tuner_on_another_machine_is_taken_over(monkeypatch):
    monkeypatch.setattr(trial_store, "DEAD_AFTER_SECONDS", 0.1)
    theirs = {"size": 1, "kind": "c"}
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(trial_store.socket, "gethostname", lambda: "another-machine")
        place = studies.place_for(toy.problem(), "s", None)
        other = trial_store.TrialStore(
            place, toy.problem(), GuidedSampler(toy.candidates(), "maximize"), print
        )
        other.claim(lambda runs, owed: Proposal(settings=theirs))
    measure = Recorder()

    config = toy.search(measure, study="s", trials=1)

    assert measure.calls == [theirs]
    assert [t.user_attrs["status"] for t in stock_optuna(config).trials] == ["interrupted", "ok"]


def test_time_in_a_queue_does_not_spend_the_time_budget():
    def measure(settings, context):
        context.queued(3600)
        time.sleep(0.6)
        return toy.ok(1)

    assert toy.search(measure, trials=3, timeout=1)["evidence"]["trials"] == {"ok": 3}
