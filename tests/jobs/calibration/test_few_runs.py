"""What `calibrate` learns from a few runs or a study, and what later predictions make of it."""

import json
from pathlib import Path

import pytest

import autotune
from tests.jobs.calibration.tables import save

JOB = {
    "model": "qwen2.5-7b",
    "gpu": "a100-80gb",
    "gpus": 8,
    "seq_len": 8192,
    "global_batch": 96,
    "framework": "deepspeed",
    "offload": "none",
}
LAYOUTS = [{"zero": 3, "recompute": "full", "micro_batch": size} for size in (1, 2, 3)]
UNSEEN = JOB | {"zero": 2, "recompute": "full", "micro_batch": 4}
LIGER = {"fused_loss": "linear_cross_entropy"}
FORMAT_1 = Path(__file__).parents[2] / "compatibility" / "format-1"


def runs(**hidden):
    estimates = [autotune.estimate(**JOB | layout | hidden) for layout in LAYOUTS]
    return [
        JOB
        | layout
        | {"step_seconds": each["step_seconds"], "memory_kind": "allocated"}
        | {"peak_memory_gib": each["tensor_memory_gib"]}
        for layout, each in zip(LAYOUTS, estimates, strict=True)
    ]


def nearly_full(layout):
    """The row, on GPUs that it is predicted to fit with a tenth to spare."""
    share = autotune.estimate(**JOB | layout, memory_limit=70)["memory_share"]
    return JOB | layout | {"memory_limit": 1.1 * 70 * share}


@pytest.fixture
def calibrate(cli):
    def run(*args):
        result = cli("calibrate", *args, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_three_runs_reveal_a_fused_loss_and_later_answers_use_it(cli):
    truth = autotune.estimate(**UNSEEN | LIGER)
    assert truth["fits"]
    assert not autotune.estimate(**UNSEEN)["fits"]

    printed = cli("calibrate", save(runs(**LIGER))).stdout

    assert ["deepspeed", "fused_loss", "linear_cross_entropy"] in [
        line.split()[:3] for line in printed.splitlines()
    ]
    learned = autotune.estimate(**UNSEEN, profile="profile.yaml")
    assert learned["fused_loss"] == "linear_cross_entropy"
    assert learned["peak_memory_gib"] == pytest.approx(truth["peak_memory_gib"], rel=0.02)
    assert learned["step_seconds"] == pytest.approx(truth["step_seconds"], rel=0.02)
    assert autotune.search(**UNSEEN, profile="profile.yaml")["fused_loss"] == LIGER["fused_loss"]


def test_an_inferred_setting_yields_to_a_named_one_and_keeps_to_its_framework(calibrate):
    profile = calibrate(save(runs(**LIGER)))["profile"]

    assert not autotune.estimate(**UNSEEN, fused_loss="none", profile=profile)["fits"]
    other = UNSEEN | {"framework": "megatron", "zero": 1}
    assert autotune.estimate(**other, profile=profile).get("fused_loss") != LIGER["fused_loss"]


def test_nothing_is_inferred_from_runs_that_match_or_that_state_their_software(calibrate):
    assert calibrate(save(runs()))["inferred"] == []
    stated = [row | {"fused_loss": "none"} for row in runs(**LIGER)]
    assert "fused_loss" not in [each["setting"] for each in calibrate(save(stated))["inferred"]]


def test_runs_that_agree_narrow_the_range_and_runs_that_scatter_do_not(calibrate):
    def width(profile):
        low, high = autotune.estimate(**UNSEEN, profile=profile)["step_seconds_range"]
        return high / low

    scattered = [
        row | {"step_seconds": row["step_seconds"] * factor}
        for row, factor in zip(runs(), (1, 2.5, 0.9), strict=True)
    ]

    assert width(calibrate(save(runs()))["profile"]) < 0.9 * width(None)
    assert width(calibrate(save(scattered))["profile"]) > 0.95 * width(None)


def test_an_oom_is_a_bound_and_its_size_a_stronger_one(calibrate):
    limited = nearly_full(LAYOUTS[1])
    before = autotune.estimate(**limited)
    assert before["fits"]
    size = {"peak_memory_gib": 1.5 * before["tensor_memory_gib"], "memory_kind": "allocated"}

    plain, sized = (
        autotune.estimate(**limited, profile=calibrate(save([limited | more]))["profile"])
        for more in ({"status": "oom"}, {"status": "oom", **size})
    )

    assert not plain["fits"]
    assert plain["tensor_memory_gib"] < size["peak_memory_gib"] < sized["tensor_memory_gib"]


def test_ooms_far_below_the_limit_do_not_rule_out_the_runs_that_are_near_it(cli):
    tight = [nearly_full(layout) for layout in LAYOUTS]
    ooms = [row | {"memory_limit": 1.3 * row["memory_limit"], "status": "oom"} for row in tight[:2]]

    result = cli("calibrate", save(ooms))

    assert autotune.estimate(**tight[2], profile="profile.yaml")["fits"]
    assert "2 run(s) that ran out of memory are still predicted to fit" in result.stderr


def test_an_oom_that_was_predicted_changes_nothing(calibrate):
    oom = JOB | {"zero": 0, "micro_batch": 12, "status": "oom"}
    oom |= {"peak_memory_gib": "OOM", "memory_kind": "allocated"}

    assert calibrate(save([oom]))["changes"] == []


@pytest.mark.parametrize("source", ["slow", "studies/slow.journal"])
def test_a_measured_study_teaches_the_next_search(calibrate, source):
    def measure(config):
        return 1.5 * autotune.estimate(**config)["step_seconds"]

    config = autotune.search(**JOB, layouts=LAYOUTS, measure=measure, trials=3, study="slow")

    profile = calibrate(source)["profile"]

    again = autotune.search(**JOB, layouts=LAYOUTS, profile=profile)["evidence"]["figures"]
    measured = config["evidence"]["figures"]["step_seconds"]
    assert again["step_seconds"] == pytest.approx(measured, rel=0.04)


def test_a_study_in_which_everything_ran_out_of_memory_teaches_too(calibrate):
    def measure(config):
        raise MemoryError

    job = JOB | {"memory_limit": nearly_full(LAYOUTS[0])["memory_limit"]}
    with pytest.raises(autotune.NothingFits):
        autotune.search(**job, layouts=LAYOUTS[:1], measure=measure, study="full", storage="s.log")

    profile = calibrate("full", "--storage", "s.log")["profile"]

    assert not autotune.estimate(**job | LAYOUTS[0], profile=profile)["fits"]


@pytest.mark.parametrize("job", ["search", "inference"])
def test_the_studies_of_the_first_release_can_be_learned_from(calibrate, job):
    Path("old.journal").write_bytes((FORMAT_1 / f"{job}.journal").read_bytes())

    errors = calibrate("old.journal")["errors"][0]

    assert errors["after"] < errors["before"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("search-predicted.journal", "only predictions"),
        ("tune.journal", "predicts nothing"),
        ("nowhere", "nowhere"),
        ("nowhere.csv", "nowhere.csv"),
    ],
)
def test_what_holds_no_measured_layout_is_refused(cli, source, message):
    if (FORMAT_1 / source).exists():
        Path(source).write_bytes((FORMAT_1 / source).read_bytes())

    result = cli("calibrate", source)

    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())
    assert not Path("profile.yaml").exists()
