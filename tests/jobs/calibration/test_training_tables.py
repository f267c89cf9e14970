"""`autotune validate` and `autotune calibrate`, on tables of training runs."""

import json
from importlib import import_module
from pathlib import Path
from statistics import median

import pytest
import yaml

import autotune
from autotune.api.calibration import validate as score_tables
from autotune.costs.constants import unfitted
from autotune.errors import InvalidInput
from autotune.jobs.calibration.runs import read_runs
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.predict import predict
from tests.jobs.calibration.tables import save
from tests.jobs.training.plans import plan

JOB = {"model": "gpt-4b", "gpu": "a100-80gb", "gpus": 16, "framework": "megatron", "zero": 1}
TRUSTED = ("vtrain", "mosaicml", "bigscience-a100", "nvidia-seqsel", "torchtitan")
LAYOUTS = [{"tp": tp, "pp": pp, "micro_batch": 2} for tp in (1, 2, 4) for pp in (1, 2)]


def runs(constants=None, slowdown=1.0, **changes):
    rows = [JOB | layout | changes for layout in LAYOUTS]
    times = [predict(*plan(**row), constants or CONSTANTS.shipped).step_seconds for row in rows]
    return [
        row | {"sweep": "one", "step_seconds": seconds * slowdown}
        for row, seconds in zip(rows, times, strict=True)
    ]


@pytest.fixture
def validate(cli):
    def run(*args):
        result = cli("validate", *args, "--json", "--plot", "none")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_scores_follow_their_definitions(validate):
    tensors = predict(*plan(**JOB | LAYOUTS[0]), CONSTANTS.shipped).tensor_memory_gib
    rows = runs(slowdown=1.25)
    rows[0] |= {"peak_memory_gib": tensors / 1.1, "memory_kind": "allocated"}
    rows += [
        JOB | {"micro_batch": 1, "status": "oom"},  # predicted to fit
        JOB | {"model": "gpt3-175b", "status": "oom"},
        JOB | {"tp": 4, "tp_mode": "3d", "status": "oom"},  # no prediction
    ]

    result = validate(save(rows))

    (table,) = result["tables"]
    assert table["errors"] == pytest.approx({"time": 0.2, "allocated memory": 0.1})
    assert table["missed_oom"] == {"hits": 2, "of": 3}
    assert table["false_oom"] == {"hits": 0, "of": 6}
    assert table["good_picks"] == {"hits": 1, "of": 1}
    assert "3d needs a cube" in result["unpredicted"][0]["why"]


def test_a_pick_that_ran_slowly_is_a_bad_one_and_the_worst_row(validate):
    rows = runs()
    fastest = min(rows, key=lambda row: row["step_seconds"])
    fastest["step_seconds"] *= 3

    result = validate(save(rows))

    assert result["tables"][0]["good_picks"] == {"hits": 0, "of": 1}
    assert result["tables"][0]["in_range"] == {"hits": 5, "of": 6}
    assert result["worst"][0]["where"] == f"runs.csv, line {rows.index(fastest) + 2}"


def test_labels_that_differ_in_letter_case_are_one_table(validate):
    tables = validate(save(runs(source="Lab") + runs(source="LAB")))["tables"]

    assert [(table["table"], table["rows"]) for table in tables] == [("Lab", 12)]


def test_the_report_fits_80_columns_and_the_plot_keeps_labels_as_text(cli):
    result = cli("validate", save(runs(source="<b>lab</b>")))

    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "<b>lab</b>" in result.stdout
    assert "lt;b" in Path("validation.html").read_text()


def test_calibration_finds_a_slow_network_and_predicts_other_runs(cli, validate):
    truth = CONSTANTS.shipped.updated({"network_speed": {"default": 0.05}})
    unseen = save(runs(truth, global_batch=64, model="gpt-10b"), "unseen.csv")

    result = cli("calibrate", save(runs(truth) + runs(truth, global_batch=32)), "--out", "p.yaml")

    assert "network_speed" in result.stdout
    assert validate(unseen)["tables"][0]["errors"]["time"] > 0.25
    assert validate(unseen, "--profile", "p.yaml")["tables"][0]["errors"]["time"] < 0.08


def test_calibration_follows_a_site_that_is_twice_as_slow(cli):
    result = json.loads(cli("calibrate", save(runs(slowdown=2)), "--json").stdout)

    assert result["errors"][0]["before"] == pytest.approx(0.5)
    assert result["errors"][0]["after"] < 0.05


def test_repeating_a_layout_gives_it_no_more_weight(cli):
    rows = runs(slowdown=1.2)
    rows[0]["step_seconds"] *= 1.1

    once, often = (
        json.loads(cli("calibrate", save(each), "--json").stdout)["changes"]
        for each in (rows, rows + 20 * rows[:1])
    )

    assert once == often != []


def held_out(repo, monkeypatch, rows, site, sites=None):
    monkeypatch.syspath_prepend(repo / "benchmarks")
    fit = import_module("shared_fit").SharedFit(read_runs([save(rows)]), sites=sites)
    return fit.constants(without=site).values


def test_a_site_left_out_has_no_weight_in_the_constants_that_score_it(repo, monkeypatch):
    same = runs(source="same") + runs(source="too")

    slow, slower, kept = (
        held_out(repo, monkeypatch, same + runs(source="odd", slowdown=factor), site)
        for factor, site in ((1.2, "odd"), (4, "odd"), (1.2, "too"))
    )

    assert slow == slower != kept


def test_the_tables_of_one_site_are_left_out_together(repo, monkeypatch):
    rows = runs(source="a", slowdown=1.2) + runs(source="b", slowdown=1.2)
    priors = unfitted(CONSTANTS.priors).values

    assert held_out(repo, monkeypatch, rows, "a", {"b": "a"}) == priors
    assert held_out(repo, monkeypatch, rows, "a") != priors


def test_labels_change_no_prediction_and_other_columns_are_named(cli):
    labels = {"name": "Qwen/Qwen3-8B", "year": 2021, "software": "liger", "engine_version": "1"}
    plain, labelled, more = (
        cli("validate", save(runs(slowdown=1.1, **extra)), "--json", "--plot", "none")
        for extra in ({}, labels, {"colour": "red", "peak_memory_gib": 50})
    )

    assert (labelled.stdout, labelled.stderr) == (plain.stdout, "")
    assert "not read: colour." in more.stderr
    assert "Give it a memory_kind" in more.stderr
    assert autotune.estimate(**JOB, **labels) == autotune.estimate(**JOB)


def test_calibration_keeps_the_other_section_of_a_profile_and_no_other_file_is_replaced(cli):
    Path("profile.yaml").write_text("format: 1\nserving: {constants: {kernel_us: 5}}\n")
    Path("notes.yaml").write_text("mine: 1\n")

    cli("calibrate", save(runs(slowdown=1.1)), "--profile", "profile.yaml", "--out", "profile.yaml")
    refused = cli("calibrate", "runs.csv", "--out", "notes.yaml")

    assert set(yaml.safe_load(Path("profile.yaml").read_text())) == {
        "format",
        "serving",
        "training",
    }
    assert refused.exit_code == 2
    assert Path("notes.yaml").read_text() == "mine: 1\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step_seconds": "fast"}, "line 2: step_seconds must be a number"),
        ({"step_seconds": ""}, "line 2: this run has no measurement"),
        ({"status": "crashed"}, "line 2: Unknown status"),
        ({"gpu": "a1000"}, "line 2: Unknown gpu"),
    ],
)
@pytest.mark.parametrize("command", ["validate", "calibrate"])
def test_a_broken_table_gets_its_line_and_exit_2(cli, command, change, message):
    result = cli(command, save([row | change for row in runs()]))

    assert result.exit_code == 2
    assert message.lower() in result.stderr.lower()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tp: 2", "is not a profile"),
        ("format: 3", "Upgrade autotune"),
        ("format: 1\ntraining: [1]", "must hold"),
        ("format: 2\ntraining: {constants: {matmul_sped: 0.5}}", "mean matmul_speed"),
        ("format: 2\ntraining: {constants: {exposed_reduction: 80}}", "at most 1"),
        ("format: 1\ntraining: {constants: {launch_us: {torch: -1}}}", "above 0"),
    ],
)
def test_a_broken_profile_is_refused(text, message):
    Path("profile.yaml").write_text(text)

    with pytest.raises(InvalidInput, match=message):
        CONSTANTS.load("profile.yaml")


@pytest.fixture(scope="module")
def published(shared):
    """These runs were in the fit. benchmarks/training_accuracy.py gives the held-out scores."""
    files = sorted((shared / "measured-runs").glob("**/training/*.csv"))
    return {table["table"]: table for table in score_tables(files, print)["tables"]}


def share(tables, key, but=None):
    counts = [table[key] for name, table in tables.items() if name != but]
    return sum(each["hits"] for each in counts) / sum(each["of"] for each in counts)


def test_the_shipped_constants_keep_their_scores_on_the_published_runs(published):
    def error(quantity):
        return median(t["errors"][quantity] for t in published.values() if quantity in t["errors"])

    assert max(published[name]["errors"]["time"] for name in (*TRUSTED, "dgxc")) <= 0.125
    assert published["simumax"]["errors"]["time"] <= 0.21
    assert error("time") <= 0.125
    assert error("allocated memory") <= 0.05
    assert error("reserved memory") <= 0.1
    assert error("device memory") <= 0.08
    assert share(published, "missed_oom") <= 0.18
    assert share(published, "false_oom", but="mosaicml") <= 0.04
    assert share(published, "good_picks") >= 0.65
    assert 0.8 <= share(published, "in_range") <= 0.9


@pytest.mark.xfail(strict=True, reason="simumax's B200s are 20% slower than timed kernels")
def test_every_trusted_table_is_within_12_percent(published):
    assert max(published[name]["errors"]["time"] for name in (*TRUSTED, "simumax")) <= 0.12


@pytest.mark.xfail(strict=True, reason="several tables do not state their fused loss or gradients")
def test_at_most_3_percent_of_real_runs_are_called_oom(published):
    assert share(published, "false_oom") <= 0.03


@pytest.mark.xfail(strict=True, reason="vtrain's small models are limited by their host")
def test_three_quarters_of_the_picks_are_good(published):
    assert share(published, "good_picks") >= 0.75


@pytest.mark.xfail(strict=True, reason="the table does not state that its loss was not fused")
def test_torchtitans_memory_is_within_10_percent(published):
    assert published["torchtitan"]["errors"]["reserved memory"] <= 0.1
