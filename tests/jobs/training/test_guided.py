"""The measured search, with functions that stand for clusters unlike the predicted one."""

import random
import sys
from pathlib import Path

import pytest

import autotune
from autotune.jobs.training.layout import needs_more_memory
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Layout
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Alternative, Candidate, Run
from autotune.tuning.samplers.guided import GuidedSampler
from tests.specs.hardware import fake_nvml

JOB = {
    "model": "gpt-10b",
    "gpus": 32,
    "gpu": "a100-80gb",
    "framework": "megatron",
    "offload": "none",
}


class Cluster:
    def __init__(self, seconds):
        self.seconds, self.calls = seconds, []

    def __call__(self, config):
        self.calls.append(config)
        return self.seconds(config)


def predicted(config, **changes):
    estimate = autotune.estimate(**config | changes)
    if not estimate["fits"]:
        raise MemoryError
    return estimate["step_seconds"]


def layout(config):
    return {key: config[key] for key in declared(Layout)}


def test_python_launches_nothing_unless_asked(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA A100-SXM4-80GB", 2, 80)
    never = Cluster(predicted)

    assert autotune.search(model="gpt2", tp=1, pp=1)["evidence"]["basis"] == "predicted"
    assert autotune.search(**JOB, measure=never, trials=0)["evidence"]["basis"] == "predicted"
    assert never.calls == []


def test_busy_gpus_are_left_alone(monkeypatch, cli):
    fake_nvml.install(monkeypatch, "NVIDIA A100-SXM4-80GB", 2, 80, used_gib=30)

    unasked, asked = (cli("search", "--model", "gpt2", *more) for more in ([], ["--trials", 2]))

    assert unasked.exit_code == 0
    assert "other programs are using 2 of the 2 GPUs" in " ".join(unasked.stdout.split())
    assert asked.exit_code == 2


@pytest.fixture(scope="module")
def on_a_slow_network(tmp_path_factory):
    """Returns the step of the predicted and of the measured answer, over the true best's."""
    job = JOB | {"storage": tmp_path_factory.mktemp("network") / "studies.journal"}
    truth = autotune.search(**job, inter_node_gbps=50)["evidence"]["figures"]["step_seconds"]
    cluster = Cluster(lambda config: predicted(config, inter_node_gbps=50))
    measured = autotune.search(**job, measure=cluster, trials=8)
    assert measured["evidence"]["basis"] == "measured"
    steps = cluster.seconds(autotune.search(**job)), measured["evidence"]["figures"]["step_seconds"]
    return [each / truth for each in steps]


def test_search_overrules_a_model_that_is_wrong_about_the_network(on_a_slow_network):
    unmeasured, measured = on_a_slow_network

    assert unmeasured > 1.2
    assert measured < unmeasured / 4


@pytest.mark.xfail(strict=True, reason="it stays among deep pipelines, and ends 5.9% from the best")
def test_eight_trials_on_a_slow_network_end_within_5_percent_of_the_best(on_a_slow_network):
    assert on_a_slow_network[1] < 1.05


def test_search_stops_when_nothing_left_is_likely_to_win():
    cluster = Cluster(predicted)

    config = autotune.search(**JOB, measure=cluster, trials=100)

    assert len(cluster.calls) < 40
    assert config["evidence"]["stopped"] == "nothing left is likely to win"


def test_prediction_that_is_far_off_as_a_whole_is_not_trusted_on_the_order():
    job = {"model": "gpt-4b", "gpus": 8, "gpu": "a100-80gb", "framework": "megatron"}
    layouts = [{"tp": tp} for tp in (1, 2, 4, 8)]

    config = autotune.search(
        **job, layouts=layouts, measure=lambda c: 0.5 if c["tp"] == 8 else 0.9, trials=4
    )

    assert config["tp"] == 8
    assert "beyond these GPUs" in " ".join(config["evidence"]["warnings"])


def test_trials_that_contradict_the_predicted_order_keep_the_search_going():
    job = {"model": "gpt-4b", "gpus": 8, "gpu": "a100-80gb", "framework": "megatron"}
    splits = ((1, 1), (2, 1), (4, 1), (8, 1), (2, 4), (4, 2))
    layouts = [{"tp": tp, "pp": pp} for tp, pp in splits]
    seconds = {1: 12, 2: 9, 4: 6, 8: 5}

    config = autotune.search(**job, layouts=layouts, measure=lambda c: seconds[c["tp"]], trials=6)

    assert config["tp"] == 8


def test_oom_rules_out_what_needs_more_and_the_search_finds_what_fits():
    cluster = Cluster(lambda config: predicted(config, memory_limit=28))

    config = autotune.search(**JOB, measure=cluster, trials=10)

    too_big = []
    for call in cluster.calls:
        assert not any(needs_more_memory(call, earlier) for earlier in too_big)
        if not autotune.estimate(**call | {"memory_limit": 28})["fits"]:
            too_big.append(call)
    assert too_big
    assert config["evidence"]["trials"]["oom"] == len(too_big)
    assert layout(config) not in map(layout, too_big)


def choices(speeds, shares, other):
    """Candidates that are all unlike. `other` gives some a speed and a share with a fused loss."""

    def fused(speed, share):
        return Alternative(odds=0.5, value=speed, memory_share=share)

    return [
        Candidate(
            settings={"name": name},
            value=speed,
            memory_share=share,
            alternatives={("loss", "fused"): fused(*other[name])} if name in other else {},
        )
        for name, speed, share in zip("abcd", speeds, shares, strict=False)
    ]


def ran(candidate, status=Status.OK, value=None, **figures):
    outcome = Outcome(status=status, value=value, figures=figures)
    return Run(number=0, settings=candidate.settings, outcome=outcome)


def test_a_speed_that_points_to_other_software_leads_to_what_that_software_favours():
    def next_after(other):
        found = choices([10, 10, 9.9, 9], [0.5] * 4, other)
        runs = [ran(found[0], value=10), ran(found[1], value=13)]
        return GuidedSampler(found, "maximize").propose(runs, 1).settings["name"]

    assert next_after({}) == "c"
    assert next_after({"b": (13, 0.5), "d": (15, 0.5)}) == "d"


def test_a_memory_reading_that_points_to_other_software_opens_what_it_makes_fit():
    def next_after(other):
        found = choices([10, 10.3, 14], [0.9, 0.5, 2.0], other)
        runs = [ran(found[0], value=10, memory_share=0.6)]
        return GuidedSampler(found, "maximize").propose(runs, 1).settings["name"]

    assert next_after({}) == "b"
    assert next_after({"a": (10, 0.6), "c": (14, 0.6)}) == "c"


def test_a_run_from_outside_the_study_teaches_and_is_not_run_again():
    found = choices([12, 11, 10], [0.8, 0.95, 0.4], {})
    baseline = found[0].settings

    def first(*observed):
        sampler = GuidedSampler(found, "maximize", baseline=baseline, observed=observed)
        return sampler.propose([], 3).settings["name"]

    assert first() == "a"
    assert first(ran(found[0], Status.OOM)) == "c"


def test_close_finalists_are_repeated_and_tied():
    noise = random.Random(0)
    cluster = Cluster(lambda config: {1: 1.0, 2: 1.0, 4: 1.5}[config["tp"]] * noise.gauss(1, 0.003))
    layouts = [{"tp": tp, "pp": 4, "zero": 1} for tp in (1, 2, 4)]

    config = autotune.search(**JOB, layouts=layouts, measure=cluster, trials=20)

    tried = [call["tp"] for call in cluster.calls]
    assert (tried.count(1), tried.count(2), tried.count(4)) == (3, 3, 1)
    assert {config["tp"], *(tie["tp"] for tie in config["evidence"]["ties"])} == {1, 2}


def test_baseline_is_measured_first_and_the_gain_reported():
    cluster = Cluster(lambda config: 6.0 if config["tp"] == 16 else 2.0)

    config = autotune.search(**JOB, measure=cluster, trials=3, baseline={"tp": 16})

    assert cluster.calls[0]["tp"] == 16
    assert config["evidence"]["baseline"]["gain"] == pytest.approx(3)
    assert config["evidence"]["baseline"]["basis"] == "measured"


def test_measured_figures_hold_no_prediction():
    evidence = autotune.search(**JOB, measure=lambda config: 4.0, trials=1)["evidence"]

    assert evidence["figures"]["samples_per_second"] == 32
    assert evidence["figures"]["peak_memory_gib"] is None
    assert evidence["predicted"]["peak_memory_gib"] > 0


def test_each_batch_of_a_list_is_measured():
    config = autotune.search(**JOB, global_batch=[32, 128], measure=predicted, trials=3)

    by_batch = config["evidence"]["by_batch"].values()
    assert [best["evidence"]["basis"] for best in by_batch] == ["measured", "measured"]


def test_function_that_always_fails_is_not_called_for_the_whole_budget():
    def broken(config):
        raise FileNotFoundError("no data at /data")

    cluster = Cluster(broken)
    with pytest.raises(autotune.NothingFits, match="no data at /data"):
        autotune.search(**JOB, measure=cluster, trials=20)
    assert len(cluster.calls) <= 4


@pytest.mark.skipif(sys.platform != "linux", reason="trials with ranks need Linux")
def test_only_settings_that_reach_the_command_are_searched():
    Path("train.py").write_text(
        "import sys\nfor step in range(12): print('took', 1 / int(sys.argv[1]))\n"
    )

    config = autotune.search(
        model="gpt2",
        gpus=2,
        gpu="h100",
        global_batch=8,
        command=[sys.executable, "train.py", "{micro_batch}"],
        metric_regex=r"took ([\d.]+)",
    )

    assert config["evidence"]["layouts"]["valid"] == 3
    assert (config["micro_batch"], config["dp"], config["zero"]) == (4, 2, 0)
    assert "no placeholder for these" in " ".join(config["evidence"]["assumptions"])
