import csv
import io
import json
from pathlib import Path

import pytest

import autotune

QUICK = (
    "search",
    "--model",
    "gpt-4b",
    "--gpus",
    8,
    "--gpu",
    "a100-80gb",
    "--framework",
    "deepspeed",
)
TABLE = """model,gpus,gpu,tp,tp_mode,micro_batch,notes
gpt-4b,8,a100-80gb,2,1d,4,ours
gpt-4b,8,a100-80gb,4,3d,4,
gpt-10b,8,a100-40gb,1,1d,16,
"""


def test_answer_fits_one_screen_and_says_what_it_is(cli):
    result = cli("search", "--model", "gpt-4b", "--gpus", 8, "--trials", 0)

    lines = result.stdout.splitlines()
    assert result.exit_code == 0
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 80
    for word in ("predicted", "samples/s", "tokens/s", "TFLOP/s", "MFU", "OOM", "autotune export"):
        assert word in result.stdout


def test_json_is_the_config_and_show_prints_the_answer_again(cli):
    printed = cli(*QUICK, "--study", "s")

    assert cli("show", "s").stdout == printed.stdout
    assert json.loads(cli(*QUICK, "--study", "s", "--json").stdout) == autotune.best("s")
    assert json.loads(cli("show", "--json").stdout)[0]["study"] == "s"


def test_comparison_marks_oom_and_invalid_cells(cli):
    job = ("--model", "gpt-4b", "--gpus", 8, "--gpu", "a100-40gb", "--accumulation", 1)

    lines = cli("search", *job, "--global-batch", "8,128").stdout.splitlines()

    assert ["3d", "tensor,", "tp", "4", "invalid", "invalid"] in map(str.split, lines)
    assert ["data", "parallel", "OOM", "OOM"] in map(str.split, lines)


def test_export_writes_what_the_function_returns(cli):
    cli(*QUICK, "--study", "s")

    result = cli("export", "s", "--output", "run")

    (file,) = Path("run").glob("*.json")
    assert json.loads(file.read_text()) == autotune.export(autotune.best("s"))
    assert str(file) in result.stdout.splitlines()[-1]


def test_export_does_not_overwrite_a_file_that_the_user_changed(cli):
    cli(*QUICK, "--study", "s")
    cli("export", "s", "--output", "run")
    (file,) = Path("run").glob("*.json")
    file.write_text("mine")

    assert cli("export", "s", "--output", "run").exit_code == 2
    assert file.read_text() == "mine"


def test_trials_print_as_csv(cli):
    cli(*QUICK, "--study", "s")

    rows = list(csv.DictReader(io.StringIO(cli("show", "s", "--csv").stdout)))

    assert {row["basis"] for row in rows} == {"predicted"}
    assert {row["status"] for row in rows} == {"ok", "oom"}


def test_estimate_breaks_memory_and_time_down(cli):
    layout = ("estimate", "--model", "llama-3-8b", "--gpus", 8, "--gpu", "h100", "--tp", 2)

    estimate = json.loads(cli(*layout, "--json").stdout)

    assert sum(estimate["memory"].values()) == pytest.approx(estimate["peak_memory_gib"])
    assert sum(estimate["time"].values()) == pytest.approx(estimate["step_seconds"])
    assert (estimate["dp"], estimate["accumulation"]) == (4, 32)
    assert "gradients" in cli(*layout).stdout


def test_table_gets_one_object_a_row_in_order(cli):
    Path("runs.csv").write_text(TABLE)

    result = cli("estimate", "--table", "runs.csv", "--json")

    fits, invalid, too_big = json.loads(result.stdout)
    assert (fits["fits"], invalid["fits"], too_big["fits"]) == (True, False, False)
    assert "3d needs a cube" in invalid["reason"]
    assert too_big["peak_memory_gib"] > 40
    assert "not read: notes" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (("search", "--model", "gpt-4", "--gpus", 8), 2, "Did you mean gpt-4b"),
        (("search", "--model", "gpt-4b", "--gpus", 0), 2, "gpus must be at least 1"),
        ((*QUICK, "--space", "broken.yaml"), 2, "broken.yaml, line"),
        ((*QUICK, "--storage", "broken.yaml/s.journal"), 2, "Cannot write"),
        (("estimate", "--table", "bad.csv"), 2, "bad.csv, line 3: tp must be a whole number"),
        ((*QUICK, "--tp", 2, 4), 2, "'4' belongs to no flag"),
        (("show", "nothing"), 2, "There is no study 'nothing'"),
        (("search", "--model", "gpt3-175b", "--gpus", 1, "--gpu", "t4"), 1, "What would fit"),
    ],
)
def test_failure_is_one_message_and_an_exit_code(cli, arguments, code, message):
    Path("broken.yaml").write_text("tp: [1,\npp 2: :")
    Path("bad.csv").write_text(TABLE.replace("4,3d", "four,3d"))

    result = cli(*arguments)

    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr
