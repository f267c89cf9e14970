"""The baseline stays unless a gain is shown, and an answer says what ran."""

import json
from pathlib import Path

import optuna
import pytest

import autotune
from autotune.jobs.training.method import BuiltIn
from autotune.trials.outcome import Outcome, Status

JOB = {"model": "llama-3.2-1b", "gpus": 8, "gpu": "h100", "global_batch": 64, "seq_len": 1024}
JOB |= {"framework": "torch", "tp": 1, "pp": 1, "cp": 1, "offload": "none"}
SLOW = {"micro_batch": 1, "zero": 0, "recompute": "full"}
CHOSEN = ("micro_batch", "zero", "recompute")
SCRIPT = """torchrun --nproc_per_node 8 train.py --model_name_or_path {model} --bf16 \\
  --max_length 1024 --per_device_train_batch_size 8 --gradient_accumulation_steps 1
"""
SERVING = {"model": "llama-2-7b", "gpus": 2, "gpu": "a100-80gb", "concurrency": 16}


def layout(config):
    return {key: config[key] for key in CHOSEN}


def log_of(seconds):
    Path("train.log").write_text(f"took {seconds}\n" * 9)
    return {"baseline_log": "train.log", "metric_regex": r"took (\S+)"}


def predicted_seconds(settings):
    return autotune.estimate(**JOB, **settings)["step_seconds"]


def test_a_baseline_that_is_predicted_a_little_slower_is_kept():
    best = autotune.search(**JOB)
    fastest = best["evidence"]["figures"]["step_seconds"]
    rivals = [{"micro_batch": n, "zero": z, "recompute": "none"} for n in (4, 8) for z in (0, 2, 3)]
    near = next(each for each in rivals if 1.005 < predicted_seconds(each) / fastest < 1.05)

    config = autotune.search(**JOB, baseline=near)

    baseline = config["evidence"]["baseline"]
    assert layout(config) == layout(baseline["settings"]) == near
    assert (baseline["kept"], baseline["gain"]) == (True, 1)
    assert layout(best) in [layout(each["settings"]) for each in config["evidence"]["alternatives"]]


def test_a_baseline_that_clearly_loses_or_that_a_pin_rules_out_is_not_kept():
    best = layout(autotune.search(**JOB))

    slow = autotune.search(**JOB, baseline=SLOW)["evidence"]["baseline"]
    pinned = autotune.search(**JOB, baseline=best, micro_batch=2)

    assert not slow["kept"] and slow["gain"] > 1.3
    assert pinned["micro_batch"] == 2 and not pinned["evidence"]["baseline"]["kept"]


@pytest.mark.parametrize(("others", "kept"), [(0.995, True), (1.2, True), (0.9, False)])
def test_a_measured_baseline_is_kept_unless_it_loses_by_more_than_the_noise(others, kept):
    def measure(config):
        return 1.0 if layout(config) == SLOW else others

    config = autotune.search(**JOB, baseline=SLOW, measure=measure, trials=3)

    assert (layout(config) == SLOW) is config["evidence"]["baseline"]["kept"] is kept
    assert config["evidence"]["baseline"]["gain"] == pytest.approx(1 if kept else 1 / others)
    assert config["evidence"]["ran"] == "function"


def test_a_logged_baseline_that_beats_every_trial_is_kept(cli):
    Path("train.log").write_text(
        "".join(
            f"iteration {n}/ 20 | elapsed time per iteration (ms): 500 |\n" for n in range(1, 9)
        )
    )

    config = autotune.search(
        **JOB, baseline=SLOW, baseline_log="train.log", measure=lambda c: 0.6, trials=2, study="s"
    )

    assert layout(config) == SLOW
    assert config["evidence"]["figures"]["step_seconds"] == pytest.approx(0.5)
    assert "Keep what you have" in " ".join(cli("show", "s").stdout.split())


def test_time_that_no_layout_explains_is_no_gain():
    plain = autotune.search(**JOB, baseline=SLOW)["evidence"]
    before, after = (e["figures"]["step_seconds"] for e in (plain["baseline"], plain))

    evidence = autotune.search(**JOB, baseline=SLOW, **log_of(6 * before))["evidence"]

    assert evidence["baseline"]["gain"] == pytest.approx(6 * before / (5 * before + after))
    assert "data loading" in " ".join(evidence["warnings"])
    assert all(each["gain"] < 1.2 for each in evidence["faster_software"])


def test_a_log_faster_than_every_prediction_keeps_the_baseline():
    config = autotune.search(**JOB, baseline=SLOW, **log_of(predicted_seconds(SLOW) / 12))

    assert layout(config) == SLOW and config["evidence"]["baseline"]["kept"]
    assert "samples are probably shorter" in " ".join(config["evidence"]["warnings"])


def test_a_kept_script_is_handed_back_as_it_is(cli):
    script = SCRIPT.format(model="llama-3.2-1b")
    Path("train.sh").write_text(script)
    seconds = predicted_seconds({"micro_batch": 8, "zero": 0}) / 2

    config = autotune.search(baseline="train.sh", gpu="h100", study="s", **log_of(seconds))

    assert config["evidence"]["baseline"]["kept"]
    assert autotune.export(config, "baseline") == {"train.sh": script}
    assert "autotune export" not in cli("show", "s").stdout


def test_a_server_is_not_changed_for_a_tie():
    def measure(config):
        return 1000 if config["tp"] == 1 else 1004

    present = {"tp": 1, "pp": 1, "max_batch": 16}
    config = autotune.inference(**SERVING, baseline=present, measure=measure, trials=3)

    assert present.items() <= config.items()
    assert config["evidence"]["baseline"]["kept"] and config["evidence"]["ran"] == "function"
    assert config["evidence"]["ties"]


def test_what_was_read_is_printed_when_nothing_fits(cli):
    Path("train.sh").write_text(SCRIPT.format(model="llama-3-70b"))

    result = cli("search", "--baseline", "train.sh", "--gpu", "a100-40gb", "--offload", "none")

    assert result.exit_code == 1
    assert "From train.sh" in " ".join(result.stderr.split())


def test_of_layouts_within_a_percent_the_roomier_one_is_the_answer():
    job = JOB | {"model": "llama-3-8b", "gpu": "h200", "global_batch": 512, "seq_len": 4096}
    both = [{"micro_batch": size, "zero": 2, "recompute": "full"} for size in (16, 32)]
    small, large = (autotune.estimate(**job, **each) for each in both)
    assert 1 < small["step_seconds"] / large["step_seconds"] < 1.01
    assert large["fits"] and not large["tight"]

    assert autotune.search(**job, layouts=both)["micro_batch"] == 16


def test_our_own_trials_are_called_a_stand_in_and_name_what_they_could_not_try(cli, monkeypatch):
    def as_predicted(self, option, launcher, context):
        return Outcome(status=Status.OK, value=option.prediction.step_seconds)

    monkeypatch.setattr(BuiltIn, "why_no_gpus", lambda *arguments: None)
    monkeypatch.setattr(BuiltIn, "time_step", as_predicted)
    job = {"model": "gpt-10b", "gpus": 32, "gpu": "a100-40gb", "inter_node_gbps": 50, "tp": [1, 4]}
    job |= {"framework": ["torch", "megatron"], "pp": [1, 4], "cp": 1, "offload": "none"}
    present = {"framework": "torch", "zero": 3, "recompute": "full"}

    config = autotune.search(**job, baseline=present, trials=2, trace=False, study="s")

    printed = " ".join(cli("show", "s").stdout.split())
    assert (config["framework"], config["evidence"]["ran"]) == ("torch", "builtin")
    assert config["evidence"]["untried"]["settings"]["framework"] == "megatron"
    assert config["evidence"]["untried"]["gain"] > 1.05
    assert "measured on a stand-in" in printed and "{megatron_args}" in printed


def test_the_short_table_leaves_out_what_is_unmaintained_and_names_the_program(cli):
    job = ("search", "--model", "gpt-4b", "--gpus", 8, "--gpu", "a100-40gb", "--global-batch", 8)

    printed = cli(*job, "--study", "s").stdout
    evidence = autotune.best("s")["evidence"]

    assert any(each["unmaintained"] for each in evidence["alternatives"])
    assert "patrickstar" not in printed and "megatron-ds" not in printed
    assert evidence["program"] in " ".join(printed.split())
    assert "patrickstar" in cli(*job, "--framework", "patrickstar").stdout


def test_a_grid_over_some_settings_leaves_the_others_to_the_predictions():
    seen = []

    def measure(config):
        seen.append(config["micro_batch"])
        return 1.0

    grid = optuna.samplers.GridSampler({"micro_batch": [1, 2, 4]})
    autotune.search(**JOB, measure=measure, sampler=grid, trials=5)

    assert sorted(seen) == [1, 2, 4]


@pytest.mark.parametrize(("name", "source"), [("command", "observed"), ("module", "module")])
def test_an_answer_that_stored_no_source_exports_as_one_that_does(name, source):
    journal = Path(__file__).parents[2] / "compatibility" / "later-kinds" / f"{name}.journal"
    records = (json.loads(line).get("user_attr", {}) for line in journal.read_text().splitlines())
    *_, stored = (each["config"] for each in records if "config" in each)
    named = stored | {"evidence": stored["evidence"] | {"source": source}}

    assert "source" not in stored["evidence"]
    assert autotune.export(stored) == autotune.export(named)


def test_lora_on_a_preset_names_the_trainer_that_its_export_launches():
    layout = {"framework": "torch", "zero": 3, "recompute": "full"}

    config = autotune.search(model="llama-3-8b", gpus=2, gpu="h100", lora_rank=8, layouts=[layout])

    assert config["evidence"]["program"] == "the transformers Trainer"
    assert autotune.export(config) == autotune.export(config, "transformers")
