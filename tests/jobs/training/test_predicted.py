import json
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

import autotune
from autotune.tuning.storage.journal import open_storage

JOB = {"model": "gpt-4b", "gpus": 8, "gpu": "a100-80gb"}
SMALL = JOB | {"framework": "megatron"}


def load_study(config):
    storage = open_storage(config["evidence"]["storage"], create=False).optuna
    return optuna.load_study(study_name=config["evidence"]["study"], storage=storage)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return autotune.search(**JOB, storage=tmp_path_factory.mktemp("studies") / "all.journal")


def test_config_is_flat_plain_and_keeps_the_batch_and_the_gpus(config):
    assert json.loads(json.dumps(config)) == config
    assert [key for key, value in config.items() if isinstance(value, dict)] == ["evidence"]
    assert config["dp"] * config["tp"] * config["pp"] * config["cp"] == 8
    assert config["dp"] * config["micro_batch"] * config["accumulation"] == 128
    assert config["evidence"]["basis"] == "predicted"


def test_estimate_of_the_answer_gives_its_figures(config):
    estimate = autotune.estimate(**config)

    assert estimate["fits"]
    assert estimate["step_seconds"] == config["evidence"]["figures"]["step_seconds"]


def test_best_of_each_framework_is_shown_and_the_unmaintained_are_marked(config):
    shown = {
        (e["settings"]["framework"], e["unmaintained"]) for e in config["evidence"]["alternatives"]
    }

    assert shown | {(config["framework"], False)} == {
        ("deepspeed", False),
        ("torch", False),
        ("megatron", False),
        ("megatron-deepspeed", True),
        ("colossalai", False),
        ("colossalai", True),
        ("patrickstar", True),
    }


def test_study_holds_the_best_layouts_and_some_ooms_with_their_reasons(config):
    study = load_study(config)
    pruned = study.get_trials(states=[TrialState.PRUNED])

    assert 200 <= len(study.trials) <= 500
    assert pruned and all("GiB" in trial.user_attrs["reason"] for trial in pruned)
    assert {key: config[key] for key in study.best_params} == study.best_params
    assert {"framework", "tp", "pp", "micro_batch", "zero"} <= set(study.best_params)


def test_same_search_again_under_its_name_adds_no_trials():
    first = autotune.search(**SMALL, tp=2, study="s")
    count = len(load_study(first).trials)

    assert autotune.search(**SMALL, tp=2, study="s") == first == autotune.best("s")
    assert len(load_study(first).trials) == count
    with pytest.raises(autotune.InvalidInput, match=r"gpus was 8 and is now 16"):
        autotune.search(**SMALL | {"gpus": 16}, tp=2, study="s")


def test_settings_can_be_pinned_or_narrowed():
    config = autotune.search(**SMALL, tp=[2, 4], pp="2", recompute="full")

    assert (config["pp"], config["recompute"]) == (2, "full")
    assert {trial.params["tp"] for trial in load_study(config).trials} == {2, 4}


def test_space_file_narrows_the_search():
    Path("space.yaml").write_text("framework: [deepspeed]\nzero: [3]\ntp: [1]\n")

    config = autotune.search(**JOB, space="space.yaml")

    assert {(t.params["framework"], t.params["zero"]) for t in load_study(config).trials} == {
        ("deepspeed", 3)
    }


@pytest.mark.parametrize(
    ("pins", "chosen"),
    [
        ({"framework": "patrickstar"}, {"framework": "patrickstar"}),
        ({"tp_mode": "3d"}, {"framework": "colossalai", "tp": 8}),
    ],
)
def test_unmaintained_layout_is_the_answer_when_asked_for(pins, chosen):
    config = autotune.search(**JOB, **pins)

    assert chosen.items() <= config.items()
    assert any("unmaintained" in warning for warning in config["evidence"]["warnings"])


def test_unmaintained_layout_is_not_the_answer_even_where_it_is_fastest():
    config = autotune.search(**JOB, global_batch=8, offload="full")

    dormant = next(e for e in config["evidence"]["alternatives"] if e["unmaintained"])
    assert dormant["figures"]["step_seconds"] < config["evidence"]["figures"]["step_seconds"]
    assert config["framework"] != "patrickstar"


def test_hugging_face_model_gets_a_framework_that_runs_it_unported(shared):
    job = {"model": shared / "hf-configs/llama-3.1-8b.json", "gpus": 8, "gpu": "a100-40gb"}

    assert autotune.search(**job)["framework"] in ("deepspeed", "torch")
    ported = autotune.search(**job, framework="megatron")
    assert "The model has to be ported to Megatron" in " ".join(ported["evidence"]["warnings"])


def test_list_of_batches_gives_the_best_for_each_and_the_best_overall():
    config = autotune.search(**JOB | {"gpu": "a100-40gb"}, global_batch=[8, 128], accumulation=1)

    by_batch = config["evidence"]["by_batch"]
    speeds = {
        b["global_batch"]: b["evidence"]["figures"]["samples_per_second"] for b in by_batch.values()
    }
    assert list(by_batch) == ["8", "128"]
    assert config["global_batch"] == max(speeds, key=speeds.get)
    cells = {row["strategy"]: row["cells"]["8"] for row in config["evidence"]["comparison"]}
    assert cells["3d tensor, tp 4"] == {
        "status": "invalid",
        "reason": "3d needs a cube; 4 is not one",
    }
    assert cells["data parallel"]["status"] == "oom"


def test_tight_layout_loses_to_a_safe_one_that_is_nearly_as_fast():
    job = {**JOB, "model": "gpt-10b", "framework": "torch", "micro_batch": 16, "recompute": "full"}
    layouts = [{"zero": 2}, {"zero": 3}]
    fast, lean = (autotune.estimate(**job, **layout) for layout in layouts)
    assert 1 < lean["step_seconds"] / fast["step_seconds"] < 1.05
    barely_enough = fast["memory_share"] * 80 / 0.98

    assert autotune.search(**job, layouts=layouts)["zero"] == 2
    assert autotune.search(**job, layouts=layouts, memory_limit=barely_enough)["zero"] == 3


def test_listed_layouts_are_taken_as_given():
    config = autotune.search(**JOB | {"gpus": 24}, layouts=[{"tp": 12, "pp": 2}, {"tp": 5}])

    assert (config["tp"], config["pp"]) == (12, 2)
    assert "layouts[1]" in " ".join(config["evidence"]["assumptions"])


def test_baseline_is_predicted_beside_the_winner():
    config = autotune.search(**SMALL, baseline="tp=8, micro-batch=1")

    baseline = config["evidence"]["baseline"]
    own = autotune.estimate(**SMALL, tp=8, micro_batch=1)["step_seconds"]
    assert baseline["basis"] == "predicted"
    assert baseline["gain"] == pytest.approx(own / config["evidence"]["figures"]["step_seconds"])


@pytest.mark.parametrize(("baseline", "framework"), [("tp=2", "torch"), ("zero=1", "deepspeed")])
def test_baseline_without_a_framework_gets_one_that_runs_it(baseline, framework):
    config = autotune.search(**JOB, pp=1, offload="none", baseline=baseline)

    assert config["evidence"]["baseline"]["settings"]["framework"] == framework


def test_sequence_past_a_real_models_position_table_is_refused(shared):
    with pytest.raises(autotune.InvalidInput, match="Use seq_len 1024"):
        autotune.search(model=shared / "hf-configs/gpt2-large.json", gpus=1, seq_len=8192)


def test_when_nothing_fits_the_fewest_gpus_that_would_are_named():
    job = {"model": "llama-2-70b", "gpu": "a100-80gb", "framework": "megatron", "offload": "none"}
    with pytest.raises(autotune.NothingFits) as error:
        autotune.search(**job, gpus=4)

    fewest = int(str(error.value).split("--gpus ")[1].split()[0])
    assert autotune.search(**job, gpus=fewest)["evidence"]["figures"]["fits"]
    with pytest.raises(autotune.NothingFits):
        autotune.search(**job, gpus=fewest - 8)


def test_when_nothing_fits_offload_and_cheaper_training_are_offered():
    with pytest.raises(autotune.NothingFits) as error:
        autotune.search(model="llama-3-8b", gpus=1, gpu="rtx-4090", offload="none")

    assert "which offloads" in str(error.value)
    assert "QLoRA (--lora-rank 16 --weight-bits 4) on 1 GPU" in str(error.value)


def test_when_activations_are_what_does_not_fit_a_shorter_sequence_is_offered():
    with pytest.raises(autotune.NothingFits, match="a shorter sequence: --seq-len"):
        autotune.search(model="gpt2", gpus=1, gpu="t4", seq_len=2**17, framework="torch")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tp": 4, "tp_mode": "3d"}, "3d needs a cube; 4 is not one. The nearest valid tp is 8"),
        ({"tp": 4, "pp": 4}, "No layout is valid on 8 GPUs with tp 4 and pp 4"),
        ({"framework": "deepspeed", "pp": 2, "zero": 3}, "no ZeRO-3 in a pipeline"),
        ({"micro_bacth": 2}, "Did you mean micro_batch"),
        ({"global_batch": list(range(1, 100))}, "1 to 8 values"),
        ({"tp": []}, "no values"),
        ({"layouts": []}, "must be a list of 1 to"),
        ({"layouts": [{"tp": 3}]}, r"layouts\[0\].*does not divide"),
        ({"baseline": "tp=3"}, "baseline: .*does not divide"),
        ({"trials": -1}, "at least 0"),
    ],
)
def test_bad_input_gets_one_clear_message_and_leaves_no_study(changes, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.search(**JOB | changes)
    assert not Path("studies").exists()


def test_prediction_imports_nothing_heavy():
    script = (
        "import sys, autotune; autotune.search(model='gpt2', gpus=2, gpu='h100', tp=1);"
        "print(*{'torch', 'scipy', 'plotly', 'huggingface_hub', 'sqlalchemy'} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_gpus_that_do_not_fill_their_nodes_are_planned_as_they_are_launched():
    config = autotune.search(model="gpt2", gpus=12, gpu="a100-80gb", framework="deepspeed")

    assert config["gpus_per_node"] == 6
    assert "6 GPUs of each node are used" in " ".join(config["evidence"]["assumptions"])
