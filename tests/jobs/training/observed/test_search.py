"""The search of an observed job, on a stand-in for the observer's reports."""

import json
import os
import sys
from pathlib import Path

import optuna
import pytest

import autotune
from autotune.api.best import read_study

COMMAND = [sys.executable, "-S", str(Path(__file__).with_name("scripted_job.py"))]
LLAMA = {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 512}
LLAMA |= {"num_attention_heads": 4, "intermediate_size": 512}


def search(job=None, words=(), **settings):
    Path("job.json").write_text(json.dumps(job or {}))
    return autotune.search(command=[*COMMAND, *words], **{"study": "job"} | settings)


def runs():
    return [json.loads(line) for line in Path("runs.jsonl").read_text().splitlines()]


def ends(config):
    return [(each["status"], each["why"]) for each in config["evidence"]["alternatives"]]


@pytest.mark.parametrize("job", [{}, {"hf_config": LLAMA}], ids=["rules of thumb", "formulas"])
def test_best_setting_is_found_and_confirmed_in_turns_against_the_job_as_it_stands(job):
    config = search({"job": job})

    assert (config["micro_batch"], config["accumulation"], config["recompute"]) == (2, 4, "none")
    baseline, figures = config["evidence"]["baseline"], config["evidence"]["figures"]
    assert baseline["gain"] == pytest.approx(0.68 * 1.3 / 0.48) and not baseline["kept"]
    assert figures["tokens_per_second"] == pytest.approx(200 / 0.48)
    assert figures["padding_share"] == pytest.approx(1 - 200 / 320)
    best = {"micro_batch": 2, "accumulation": 4, "recompute": "none"}
    assert [run["settings"] for run in (runs()[0], *runs()[-4:])] == [{}, {}, best, {}, best]
    assert config["evidence"]["ran"] == "command" and ("layers" in config) == bool(job)


def test_answer_report_and_export_name_the_arguments_to_change(cli):
    search(micro_batch=2, recompute="none")

    shown, exported = cli("show", "job").stdout, cli("export", "job", "--to", "baseline").stdout
    assert cli("report", "job", "-o", "job.html").exit_code == 0

    page = Path("job.html").read_text().partition("<body")[2].partition("<script")[0]
    assert "1.84x as fast as your job" in shown and "--group-by-length true" in shown
    assert page.index("s a step before") < page.index("padding") < page.index("data wait")
    for text in (shown, exported):
        assert "In train.py:7, give TrainingArguments:" in text
        assert "per_device_train_batch_size=2," in text
        assert "activation_checkpointing=False," in text


def test_job_that_pads_to_a_fixed_length_expects_nothing_of_a_smaller_micro_batch():
    config = search({"width": 128, "job": {"hf_config": LLAMA}}, trials=4)

    assert runs()[1]["settings"] == {"recompute": "none"}
    assert "every sample is padded to 128" in config["evidence"]["observed"]["advice"][0]


def test_flags_are_given_back_in_the_command():
    flags = [
        "--per_device_train_batch_size",
        "8",
        "--gradient_checkpointing",
        "--output_dir",
        "out",
    ]
    job = {"takes_flags": True, "checkpointing_argument": "gradient_checkpointing"}
    config = search({"job": job}, flags, micro_batch=2, recompute="none")

    (line,) = autotune.export(config, "baseline").values()

    assert "--per_device_train_batch_size 2" in line and "--gradient_accumulation_steps 4" in line
    assert (
        "--gradient_checkpointing " not in line.replace("_checkpointing false", "")
        and "--output_dir out" in line
    )


def test_one_lucky_run_does_not_replace_the_baseline(cli):
    config = search({"seconds": "0.5 if number == 2 else 1.0"})

    assert config["evidence"]["baseline"]["kept"] and config["micro_batch"] == 8
    assert "Keep what you have" in cli("show", "job").stdout
    assert autotune.export(config, "baseline") == {}


def test_gain_that_was_not_confirmed_waits_for_more_trials_of_the_same_study(cli):
    pins = {"micro_batch": 2, "recompute": "none"}
    assert search(trials=2, **pins)["evidence"]["baseline"]["kept"]

    config = search(trials=6, **pins)

    assert config["micro_batch"] == 2 and len(runs()) == 6
    assert read_study("job").runs[0].settings["micro_batch"] == 8
    assert cli("check", "job").exit_code == 0
    assert runs()[-1]["settings"]["micro_batch"] == 2 and runs()[-1]["window"] == [2, 8]


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"loss": "5.0 * accumulation"}, "its loss at step 1 is 20, and the baseline's 5"),
        ({"checksum": "micro_batch"}, "its step 1 holds other samples than the baseline's"),
        ({"fixed": ["micro_batch"]}, "the job set micro_batch to 8 by itself"),
    ],
)
def test_trial_that_changes_the_training_is_rejected_with_the_reason(job, reason):
    config = search(job, micro_batch=2, recompute="none")

    assert ends(config) == [("rejected", reason)] and config["evidence"]["baseline"]["kept"]


def test_after_one_rejected_micro_batch_no_other_is_tried_and_the_rest_still_is():
    config = search({"loss": "5.0 * accumulation"})

    assert (config["micro_batch"], config["recompute"]) == (8, "none")
    assert config["evidence"]["trials"]["rejected"] == 1


def test_baseline_that_runs_out_of_memory_leads_to_a_smaller_micro_batch():
    config = search({"oom": "micro_batch > 2 or recompute == 'none'"}, trials=8)

    assert (config["micro_batch"], config["recompute"]) == (2, "full")
    assert config["evidence"]["baseline"]["status"] == "oom"
    assert {"recompute": "none"} not in [run["settings"] for run in runs()]


def test_setting_that_would_die_on_the_longest_batch_is_not_the_answer():
    memory = "dict(resting_memory_gib=2, tensor_memory_gib=3 if recompute == 'full' else 6)"
    job = {"gpu_memory_gib": 10, "lengths": [20, 320], "all_seen": True}

    config = search({"job": job, "memory": memory}, micro_batch=8)

    assert ends(config) == [("oom", "its longest batch would need about 16.2 GiB of 10")]


def test_knobs_reach_a_placeholder_an_argument_and_a_variable():
    seconds = "1 - 0.2 * (arguments['optim'] == 'sgd') - 0.2 * (environ.get('FAST') == '1')"
    knobs = {"optim": ["sgd"], "FAST": [1], "mode": ["a", "b"]}

    config = search(
        {"seconds": seconds},
        ["--mode={mode}"],
        set=knobs,
        micro_batch=8,
        recompute="full",
        trials=14,
    )

    assert (config["optim"], config["FAST"]) == ("sgd", 1)
    assert {run["argv"][0] for run in runs()} == {"--mode=a", "--mode=b"}
    changes = autotune.export(config, "baseline")["changes.txt"]
    assert "optim='sgd'," in changes and "FAST=1" in changes and "FAST" not in os.environ


def test_grouping_by_length_is_tried_only_when_listed_and_carries_a_warning():
    config = search(group_by_length=True, micro_batch=8, recompute="full")

    assert config["group_by_length"] is True
    assert "changes what each step learns from" in config["evidence"]["warnings"][0]


@pytest.mark.parametrize(
    ("job", "settings", "message"),
    [
        ({}, {"set": "colour=1,2"}, "colour is no argument of TrainingArguments"),
        ({}, {"tp": 2}, "cannot set tp in this job"),
        ({}, {"micro_batch": 3}, "global batch of 8"),
        ({"has_batch_norm": True}, {"micro_batch": 2}, "BatchNorm"),
    ],
)
def test_setting_that_the_job_cannot_take_is_refused(job, settings, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        search({"job": job}, **settings)


def test_optuna_sampler_explores_and_the_confirmation_still_follows():
    config = search(sampler=optuna.samplers.RandomSampler(0), trials=6)

    assert [run.purpose for run in read_study("job").runs][-2:] == ["confirm", "confirm"]
    assert config["evidence"]["baseline"]["gain"] > 1


def test_command_that_fails_as_it_stands_shows_its_error_and_is_run_again_on_resuming():
    with pytest.raises(autotune.NothingFits, match=r"did not run as it stands.*\n.*ZeroDivision"):
        search({"oom": "1 / 0"})

    assert search(trials=1)["evidence"]["trials"] == {"ok": 1}


def test_job_that_is_never_observed_is_timed_by_its_log_and_the_answer_says_so():
    steps = "for step in 1 2 3 4 5 6 7 8 9; do echo took 0.5; done"

    config = autotune.search(command=["sh", "-c", steps], metric_regex=r"took ([\d.]+)")

    assert config["evidence"]["figures"]["step_seconds"] == 0.5
    assert "The observer never reported" in config["evidence"]["warnings"][0]
