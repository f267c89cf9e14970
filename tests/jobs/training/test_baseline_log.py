from pathlib import Path

import pytest

import autotune

JOB = {"model": "llama-3-8b", "gpus": 8, "gpu": "h100", "global_batch": 32, "framework": "megatron"}
JOB |= {"pp": 1, "cp": 1, "tp": [1, 2]}
PRESENT = {"tp": 2, "sequence_parallel": True, "zero": 1, "micro_batch": 1}
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB. GPU 0 has a total "
    "capacity of 79.10 GiB of which 1.00 GiB is free. Of the allocated memory 75.00 GiB is "
    "allocated by PyTorch, and 1.00 GiB is reserved by PyTorch but unallocated."
)


def log_of(seconds):
    line = "iteration {}/ 20 | elapsed time per iteration (ms): {:.1f} | global batch size: 32 |\n"
    Path("train.log").write_text("".join(line.format(n, 1e3 * seconds) for n in range(1, 9)))
    return "train.log"


def test_a_log_is_the_baselines_measurement_and_corrects_the_predictions():
    plain = autotune.search(**JOB, baseline=PRESENT)["evidence"]
    seconds = 1.3 * plain["baseline"]["figures"]["step_seconds"]

    taught = autotune.search(**JOB, baseline=PRESENT, baseline_log=log_of(seconds))["evidence"]

    assert (taught["basis"], taught["baseline"]["basis"]) == ("predicted", "measured")
    assert taught["baseline"]["figures"]["step_seconds"] == pytest.approx(seconds, rel=1e-3)
    assert taught["figures"]["step_seconds"] > 1.1 * plain["figures"]["step_seconds"]


def test_a_logged_baseline_costs_no_trial():
    calls = []

    def measure(config):
        calls.append(config)
        return autotune.estimate(**config)["step_seconds"]

    slow = PRESENT | {"recompute": "full"}
    found = autotune.search(**JOB, baseline=slow, baseline_log=log_of(9), measure=measure, trials=2)

    assert [call for call in calls if slow.items() <= call.items()] == []
    assert found["evidence"]["baseline"]["figures"]["step_seconds"] == 9


def test_a_layout_whose_log_shows_an_oom_is_not_the_answer():
    best = autotune.search(**JOB)
    present = {key: best[key] for key in (*PRESENT, "recompute")}
    Path("train.log").write_text(OOM)

    found = autotune.search(**JOB, baseline=present, baseline_log="train.log")

    assert not present.items() <= found.items()
    assert found["evidence"]["baseline"]["status"] == "oom"


def test_a_log_without_its_settings_is_refused():
    with pytest.raises(autotune.InvalidInput, match="Add --baseline"):
        autotune.search(**JOB, baseline_log=log_of(1))


def test_a_tight_layout_that_the_user_runs_already_is_not_given_up_for_a_slower_one():
    job = JOB | {"tp": 2, "recompute": ["none", "full"], "recompute_layers": "all"}
    best = autotune.search(**job)
    present = {key: best[key] for key in (*PRESENT, "recompute")}
    limit = (
        1.001 * best["evidence"]["figures"]["memory_share"] * best["evidence"]["memory_limit_gib"]
    )

    unasked = autotune.search(**job, memory_limit=limit)
    kept = autotune.search(**job, memory_limit=limit, baseline=present)

    assert not present.items() <= unasked.items()
    assert present.items() <= kept.items()
    assert kept["evidence"]["baseline"]["gain"] == 1


def test_a_log_of_another_gpu_or_of_an_impossible_speed_is_refused():
    Path("small.log").write_text(OOM.replace("79.10", "39.39"))

    with pytest.raises(autotune.InvalidInput, match="its GPU has 39 GiB"):
        autotune.search(**JOB, baseline=PRESENT, baseline_log="small.log")
    with pytest.raises(autotune.InvalidInput, match="beyond these GPUs"):
        autotune.search(**JOB, baseline=PRESENT, baseline_log=log_of(0.01))


def test_an_oom_that_the_predictions_cannot_explain_is_a_warning():
    Path("train.log").write_text(OOM)
    job, frugal = JOB | {"model": "qwen3-0.6b"}, PRESENT | {"recompute": "full"}

    evidence = autotune.search(**job, baseline=frugal, baseline_log="train.log")["evidence"]

    assert "cannot explain" in evidence["warnings"][0]
    assert not any("corrected" in each for each in evidence["assumptions"])


def test_a_resumed_runs_progress_bar_is_read_by_its_clock():
    bar = " 50%|#####     | {}/1000 [{:02}:{:02}<00:09,  2.70it/s]\n"
    Path("train.log").write_text(
        "".join(bar.format(500 + n, *divmod(20 * n, 60)) for n in range(7))
    )

    evidence = autotune.search(**JOB, baseline=PRESENT, baseline_log="train.log")["evidence"]

    assert evidence["baseline"]["figures"]["step_seconds"] == 20
