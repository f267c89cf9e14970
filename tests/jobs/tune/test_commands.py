"""`autotune tune` and `autotune check`, on shell scripts that print a made-up speed."""

import json
import os
from pathlib import Path

import pytest

import autotune

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the programs are shell scripts")
SPEED = "metric: {name: speed, regex: 'speed (\\S+)'}\ndirection: maximize\n"


def space(text, program):
    Path("program.sh").write_text(program + "\n")
    Path("space.yaml").write_text(text)
    return "space.yaml"


def lines(name):
    return Path(name).read_text().splitlines()


def test_knobs_are_placeholders_variables_and_flags(cli):
    file = space(
        """
        command: sh program.sh {size}
        knobs:
          size: [1, 2]
          threads: {values: [1, 3], env: POOL}
          fast: {values: [false, true], flag: --fast}
        constraints: [size * threads < 6]
        default: {size: 1}
        metric: {name: speed, json: result.speed, stream: stderr}
        direction: maximize
        """,
        'echo "{\\"result\\": {\\"speed\\": $(($1 * POOL * $#))}}" >&2',
    )

    result = cli("tune", file)

    assert "Best: size=1 threads=3 fast=true, at 6.00 speed" in result.stdout
    assert "Gain over the default: 6.00x" in result.stdout
    assert "Run      POOL=3 sh program.sh 1 --fast\n" in result.stdout


def test_value_is_one_argument_and_stays_as_it_was_typed():
    awkward = ["two words", "$(touch made); 'q' \"d\" *", "{value}", "", "[bold]"]
    listed = ", ".join([*map(json.dumps, awkward), "3.10", "off", "010", "1e3"])
    file = space(
        f"command: sh program.sh {{value}}\nknobs:\n  value: [{listed}]\n{SPEED}",
        'printf "%s:%s\\n" $# "$1" >>seen; echo speed 1',
    )

    autotune.tune(file, trials=9)

    assert set(lines("seen")) == {f"1:{value}" for value in [*awkward, "3.10", "off", "010", "1e3"]}
    assert not Path("made").exists()


def test_setup_runs_once_for_each_build_and_named_values_give_several_words():
    file = space(
        f"""
setup: [sh, program.sh, {{folder}}, {{build}}]
command: [cat, "{{folder}}/built"]
knobs:
  build: {{values: {{plain: [-O1], tuned: [-O3, -march=native]}}}}
{SPEED}""",
        'echo $# >>builds; echo speed $# >"$1/built"',
    )

    assert autotune.tune(file)["build"] == "tuned"
    assert sorted(lines("builds")) == ["2", "3"]


def test_builds_that_overwrite_each_other_are_made_again_at_each_change():
    file = space(
        f"setup: sh program.sh {{build}}\ncommand: cat built\nknobs: {{build: [1, 5, 3]}}\n{SPEED}",
        "echo speed $1 >built",
    )

    evidence = autotune.tune(file, jobs=2)["evidence"]

    assert [(point["low"], point["high"]) for point in evidence["curve"]] == [
        (pytest.approx(speed), pytest.approx(speed)) for speed in (1, 5, 3)
    ]
    assert evidence["launch"] == ["sh program.sh 5", "cat built"]


def test_failed_setup_is_named():
    file = space(
        "setup: sh program.sh\ncommand: echo {n}\nknobs: {n: [1]}", "echo no compiler; exit 2"
    )

    with pytest.raises(autotune.NothingFits, match=r"(?s)setup: exited with code 2.*no compiler"):
        autotune.tune(file)


def test_changed_output_is_rejected_and_the_metrics_line_is_not_output():
    file = space(
        f"command: sh program.sh {{n}}\nknobs: {{n: [1, 2, 3]}}\nguard: output\n{SPEED}",
        "echo answer $(($1 / 3)); echo speed $1",
    )

    config = autotune.tune(file)

    assert config["n"] == 2
    assert config["evidence"]["warnings"][-1] == "n=3, rejected: its output changed"


def test_result_file_is_read_only_if_this_run_wrote_it():
    Path("perf").write_text("Bleu\tThroughput(samples/s)\n27.4\t99\n")
    file = space(
        """
        command: sh program.sh {batch}
        knobs: {batch: [64, 128, 256, 512]}
        metric: {column: Throughput(samples/s), file: perf}
        direction: maximize
        guard: {column: Bleu, file: perf, tolerance: 1%, expected: 27.4}
        """,
        "case $1 in 64) r='27.4\t4';; 128) r='27.3\t7';; 256) r='20\t9';; *) exit;; esac\n"
        'echo "$r" >>perf',
    )

    curve = autotune.tune(file)["evidence"]["curve"]

    assert [point["verdict"] for point in curve] == ["slower", "best", "rejected", "failed"]
    assert curve[3]["reason"] == "the program did not write perf"


def test_set_narrows_a_knob_and_a_command_replaces_the_files(cli):
    file = space(f"command: 'false'\nknobs: {{n: [1, 2, 3]}}\n{SPEED}", "")

    result = cli("tune", file, "--set", "n=2,7", "--json", "--", "echo", "speed", "{n}")

    assert [point["median"] for point in json.loads(result.stdout)["evidence"]["curve"]] == [2, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command: echo {n}\nknob: {n: [1]}", "Give the knobs"),
        ("command: echo {n}\nknobs: {n: [1]}\nmetrik: wall", "Did you mean metric?"),
        ("command: echo\nknobs: {n: [1]}", "never reaches the command"),
        ("command: echo {m}\nknobs: {n: [1]}", "unknown placeholder"),
        ("command: echo {n} | cat\nknobs: {n: [1]}", "not run by a shell"),
        ("command: echo {n}\nknobs: {n: [1]}\nmetric: {regex: '(.*)'}", "Give a direction"),
        ("command: echo {n}\nknobs: {n: [1]}\nconstraints: [n > two]", "two is no knob"),
        ("command: echo {n}\nknobs: {n: [1]\n", "not valid YAML"),
        ("", "must hold"),
    ],
)
def test_faulty_space_is_refused_with_its_cause(cli, text, message):
    result = cli("tune", space(text, ""))

    assert result.exit_code == 2
    assert "space.yaml" in result.stderr
    assert message in result.stderr


@pytest.fixture
def tuned():
    file = space(
        f"command: sh program.sh {{n}}\nknobs: {{n: [1, 2]}}\nguard: output\n{SPEED}",
        "echo answer; echo speed $(($1 * 50))",
    )
    return autotune.tune(file, study="nightly")


def test_check_passes_within_the_tolerance_from_any_folder(cli, tuned, monkeypatch):
    Path("program.sh").write_text("echo answer; echo speed 95")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    assert cli("check", tuned["evidence"]["storage"]).exit_code == 0
    assert cli("check", tuned["evidence"]["storage"], "--tolerance", "2%").exit_code == 1


def test_check_fails_on_a_regression_and_lists_what_changed(cli, tuned, monkeypatch):
    Path("program.sh").write_text("echo answer; echo speed 70")
    monkeypatch.setenv("OMP_PLACES", "sockets")

    result = cli("check", "nightly")
    report = json.loads(cli("check", "nightly", "--json").stdout)

    assert result.exit_code == 1
    assert "30.0% worse" in result.stdout
    assert {Path(each["what"]).name for each in report["changes"]} >= {"OMP_PLACES", "program.sh"}
    assert autotune.best("nightly") == tuned


def test_check_holds_the_guard_to_its_stored_value(cli, tuned):
    Path("program.sh").write_text("echo wrong answer; echo speed 500")

    result = cli("check", "nightly")

    assert result.exit_code == 1
    assert "its output changed" in result.stdout


def test_check_serves_threads_and_refuses_a_function(cli):
    autotune.threads(command=["echo", "{threads}"], metric="(.+)", direction="maximize", study="t")
    autotune.tune(lambda settings: 1, space={"n": [1]}, study="f")

    assert "t holds" in cli("check", "t").stdout
    assert cli("check", "f").exit_code == 2


def test_check_serves_a_measured_search_and_refuses_a_predicted_one(cli):
    job = {"model": "gpt-4b", "gpus": 8, "gpu": "a100-80gb", "tp": 1, "pp": 1, "micro_batch": 1}
    Path("steps.sh").write_text("yes took 1.0 | head")
    autotune.search(**job, study="planned")
    autotune.search(
        **job, command=["sh", "steps.sh"], metric_regex=r"took (\S+)", trials=1, study="timed"
    )
    Path("steps.sh").write_text("yes took 2.0 | head")

    assert "50.0% worse" in cli("check", "timed").stdout
    assert "holds predictions" in cli("check", "planned").stderr
