"""`autotune threads -- PROGRAM`, on shell scripts that print a made-up speed."""

import json
import os
from pathlib import Path

import psutil
import pytest

import autotune
from autotune.jobs.timing import runs as load

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the programs are shell scripts")
SPEED = {"metric": r"speed (\S+)", "direction": "maximize"}


def script(text):
    Path("program").write_text(f"#!/bin/sh\n{text}\n")
    Path("program").chmod(0o755)
    return ["./program"]


def test_named_variable_is_tuned_and_the_answer_reads_well(cli):
    script(
        'case ${MATMUL_NUM_THREADS:-0} in 2) s=220;; 3|0) s=110;; *) s=80;; esac; echo "speed $s"'
    )

    result = cli(
        *("threads", "--env", "MATMUL_NUM_THREADS", "--threads", "1-3", "--study", "mm"),
        *("--metric", SPEED["metric"], "--direction", "maximize", "--", "./program"),
    )

    assert result.exit_code == 0
    assert "Best: 2 threads, at 220" in result.stdout
    assert "Gain over the default: 2.00x" in result.stdout
    assert "Run      MATMUL_NUM_THREADS=2 ./program\n" in result.stdout
    assert "\N{FULL BLOCK}" * 20 in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert cli("show", "mm").stdout.startswith(result.stdout)


def test_usual_variables_are_set_together_and_the_default_is_untouched(monkeypatch):
    for name in ("OMP", "MKL", "OPENBLAS"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    program = script(
        'echo "$OMP_NUM_THREADS/$MKL_NUM_THREADS/$OPENBLAS_NUM_THREADS" >>seen; echo speed 5'
    )

    config = autotune.threads(command=program, **SPEED)

    assert {"//", "1/1/1"} <= set(Path("seen").read_text().split())
    assert config["threads"] == 1


def test_equal_speeds_are_called_no_difference():
    config = autotune.threads(command=script("echo speed 5"), threads=[1, 2, 4], **SPEED)

    assert config["threads"] == 1
    assert config["evidence"]["no_difference"]
    assert config["evidence"]["ties"] == [{"threads": 2}, {"threads": 4}]
    assert "Threads make no difference here" in config["evidence"]["why"][0]


def test_each_batch_gets_its_own_threads(cli):
    program = script("[ $2 = 32 ] && echo speed $((100 - 9 * $1)) || echo speed $((100 * $1))")

    config = autotune.threads(
        command=[*program, "{threads}", "{batch}"],
        threads="1,4",
        batch="32,1024",
        study="b",
        **SPEED,
    )

    assert (config["batch"], config["threads"]) == (1024, 4)
    assert {batch: best["threads"] for batch, best in config["evidence"]["by_batch"].items()} == {
        "32": 1,
        "1024": 4,
    }
    assert "batch 32: 1 thread" in cli("show", "b").stdout


def test_instances_run_at_once_and_their_rates_add_up():
    # Instance 0 ends only once instance 1 has begun.
    program = script(
        "[ $1 = 1 ] && touch began || until rm began; do sleep 0.01; done; echo speed 7"
    )

    config = autotune.threads(
        command=[*program, "{instance}"], threads=1, instances=2, trials=4, **SPEED
    )

    assert config["evidence"]["figures"]["metric"] == 14
    assert len(config["evidence"]["launch"]) == 2


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="binding needs Linux")
def test_wait_policy_and_binding_reach_the_program_and_the_line_to_paste():
    program = script(
        "cpus=$(env -u OMP_NUM_THREADS nproc)\n"
        '[ "$OMP_WAIT_POLICY/$cpus" = PASSIVE/1 ] && echo speed 9 || echo speed 5'
    )

    config = autotune.threads(
        command=program, env="N", threads=1, wait_policy="active,passive", bind="cores", **SPEED
    )

    assert config["evidence"]["figures"]["metric"] == 9
    assert config["evidence"]["launch"][0].startswith("N=1 OMP_WAIT_POLICY=PASSIVE taskset -c ")


def test_far_slower_run_is_cut_off_with_its_children():
    program = script('[ "$N" = 999 ] && { sleep 300 & echo $! >>pids; echo stuck; wait; }; true')

    config = autotune.threads(command=program, env="N", threads=[1, 999], trials=9)

    (point,) = (p for p in config["evidence"]["curve"] if p["settings"]["threads"] == 999)
    assert config["threads"] == 1
    assert point["verdict"] == "cut off"
    assert not any(
        psutil.pid_exists(int(pid)) and psutil.Process(int(pid)).status() != "zombie"
        for pid in Path("pids").read_text().split()
    )


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        (None, [], ["'./program' was not found"]),
        ("echo warming; echo boom >&2; exit 3", [], ["exited with code 3", "boom"]),
        ("echo about to die; kill -SEGV $$", [], ["SIGSEGV", "about to die"]),
        (
            "echo all done",
            ["--metric", r"speed (\d+)", "--direction", "maximize"],
            ["never appeared", "all done"],
        ),
        (
            "echo waiting; sleep 300",
            ["--trial-timeout", 0.3],
            ["still running after 0.3 s", "waiting"],
        ),
    ],
    ids=["missing", "exit", "crash", "no metric", "hang"],
)
def test_program_that_never_works_is_named_with_its_last_lines(cli, text, flags, expected):
    if text:
        script(text)

    result = cli("threads", "--threads", "1,2", *flags, "--", "./program")

    assert result.exit_code == 1
    assert all(part in result.stderr for part in expected)


def test_other_processes_cpu_time_is_a_warning(monkeypatch, cli):
    monkeypatch.setattr(load.LoadWatch, "others_seconds", lambda self, own: 1e3)

    config = autotune.threads(command=["sleep", "0.13"], threads=1, trials=4)

    assert config["evidence"]["warnings"][0].startswith("Other processes used")
    assert config["evidence"]["free_cores"] == 0
    assert "with 0 CPUs free" in cli("show", config["evidence"]["study"]).stdout


def test_load_watch_takes_our_own_time_from_the_systems(monkeypatch):
    busy = iter([10.0, 13.0])
    monkeypatch.setattr(load.LoadWatch, "_busy_seconds", lambda self: next(busy))

    assert load.LoadWatch().others_seconds(1.0) == pytest.approx(2.0, abs=0.1)


def test_json_is_the_config_and_a_finished_study_resumes_without_a_run(cli):
    script("echo run >>runs; echo speed $1")
    arguments = (
        "threads",
        "--study",
        "s",
        "--json",
        "--threads",
        "1,2",
        "--metric",
        SPEED["metric"],
    )
    arguments += ("--direction", "maximize", "--", "./program", "{threads}")

    first = json.loads(cli(*arguments).stdout)
    runs = Path("runs").read_text()
    again = json.loads(cli(*arguments).stdout)

    assert first == again == autotune.best("s")
    assert Path("runs").read_text() == runs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "lama2c"], "Did you mean llama2c?"),
        (["--engine", "llama2c"], "--binary ./runfast"),
        (["--engine", "llama2c", "--binary", "run", "--model", "gpt-4b"], "dense Llama shapes"),
        (["--engine", "transformers", "--model", "stories15M"], "loads real weights"),
        (["--threads", "0"], "at least 1"),
        (["--threads", "1-4000"], "at most 256"),
        (["--trials", "0"], "always measures"),
        (["--model", "stories15M", "--", "./program"], "does not apply"),
        (["--env", "N=4", "--", "./program"], "not the name of a variable"),
        (["--batch", "1,2", "--", "./program"], "go together"),
        (["--", "./program", "{thread}"], "Did you mean {threads}?"),
        (
            ["--metric", "(", "--direction", "maximize", "--", "./program"],
            "not a regular expression",
        ),
        (["--metric", "(.*)", "--", "./program"], "--direction"),
    ],
)
def test_bad_input_is_refused_before_any_study_is_made(cli, arguments, message):
    result = cli("threads", *arguments)

    assert result.exit_code == 2
    assert message in result.stderr
    assert not Path("studies").exists()
