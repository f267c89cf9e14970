"""Whole searches that meet real faults. Nothing may be lost, or left behind."""

import json
import os
import shlex
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

import autotune
from autotune.jobs.planning.method import has_gpus
from autotune.specs.hardware import topology
from tests.trials.support import alive, eventually, listening_addresses
from tests.trials.tuner import HANG, JOB, TRAINER, Tuner, calls, on_call, statuses, stored_trials

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")


def test_ctrl_c_prints_the_best_so_far_and_a_command_that_resumes(cli):
    on_call(3, HANG)
    with Tuner(*JOB[:-2], "--trials", 4, *TRAINER) as tuner:
        calls(at_least=3)
        os.killpg(tuner.pid, signal.SIGINT)
        stdout, stderr = tuner.communicate()

    assert tuner.returncode == 130
    assert "The best so far" in stderr and "1.00 s a step, measured" in stdout
    assert not alive(calls()[2][0])

    resumed = cli(*shlex.split(stderr[stderr.index("autotune search") :])[1:])

    layouts = [layout for _, layout in calls()]
    assert resumed.exit_code == 0
    assert (len(layouts), len(set(layouts)), layouts[3]) == (5, 4, layouts[2])


def test_built_in_ranks_listen_on_loopback_and_do_not_survive_kill_9():
    long_trial = ["--pp", 1, "--tp", 1, "--zero", 0, "--trials", 1, "--steps", 10_000]
    with Tuner(*JOB, *long_trial) as tuner:
        log = Path("studies/s/trial-000/output.log")
        eventually(lambda: log.exists() and '"step"' in log.read_text())
        family = psutil.Process(tuner.pid).children(recursive=True)
        assert listening_addresses([psutil.Process(tuner.pid), *family]) == {"127.0.0.1"}
        tuner.kill()

    assert len(family) == 4  # the guardian, the warm parent and two ranks
    eventually(lambda: not any(alive(process.pid) for process in family))


def test_users_torchrun_listens_on_loopback_and_its_ranks_do_not_survive_kill_9(cli):
    on_call("every", f"if Path('hang').exists(): {HANG}")
    Path("hang").touch()
    python_at = TRAINER.index(sys.executable)
    torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone"]
    arguments = [*JOB, "--trials", 1, *TRAINER[:python_at], *torchrun, *TRAINER[python_at + 2 :]]
    with Tuner(*arguments) as tuner:
        ranks = [int(pid) for pid, _ in calls(at_least=2)]
        assert [os.getsid(pid) for pid in ranks] == ranks
        assert listening_addresses(psutil.Process(tuner.pid).children(True)) == {"127.0.0.1"}
        tuner.kill()

    eventually(lambda: not any(map(alive, ranks)))
    Path("hang").unlink()
    resumed = cli(*arguments)

    first, second = stored_trials()
    assert resumed.exit_code == 0
    assert (first["status"], second["status"]) == ("interrupted", "ok")
    assert first["settings"] == second["settings"]


def test_built_in_trials_overrule_a_prediction_with_a_real_oom():
    layouts = [{"micro_batch": size, "dp": 2, "zero": 0, "recompute": "none"} for size in (64, 2)]
    job = {"model": "stories260K", "gpus": 2, "device": "cpu", "seq_len": 128, "global_batch": 128}

    config = autotune.search(
        **job,
        framework="torch",
        layouts=layouts,
        baseline=layouts[0],
        memory_limit=0.1,
        trials=2,
        steps=1,
        warmup=1,
        study="s",
    )

    oom, fits = stored_trials()
    assert (config["micro_batch"], config["evidence"]["basis"]) == (2, "measured")
    assert (oom["status"], fits["status"]) == ("oom", "ok")
    assert "allocate" in Path(oom["log"]).read_text()
    assert fits["figures"]["world_size"] == 2
    assert 0 < fits["figures"]["peak_memory_gib"] < 0.1


def test_each_fault_is_one_trials_outcome_and_the_search_goes_on(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        on_call(1, "for _ in range(1100): os.write(1, (b'x' * 1023 + b'\\n') * 1024)")
        on_call(2, f"import socket; socket.create_server({taken.getsockname()})")
        on_call(4, "os.kill(os.getpid(), 9)")
        on_call(5, "raise ValueError('no such kernel')")
        result = cli(*JOB, "--trials", 4, "--json", *TRAINER)

    gigabyte, retried, killed, failed = stored_trials()
    assert json.loads(result.stdout)["evidence"]["trials"] == {"ok": 2, "failed": 2}
    assert Path(gigabyte["log"]).stat().st_size < 3 << 20
    assert retried["status"] == "ok" and calls()[1][1] == calls()[2][1]
    assert killed["reason"].startswith("was killed by SIGKILL")
    assert failed["reason"] == "ValueError: no such kernel"
    assert "Traceback" in Path(failed["log"]).read_text()


def test_hang_is_ended_by_the_time_out(cli):
    on_call("every", f"print('loading'); {HANG}")

    result = cli(*JOB, "--trials", 1, "--trial-timeout", 1, *TRAINER)

    assert (result.exit_code, statuses()) == (1, ["hung"])
    assert "still running after 1 s" in result.stderr
    assert not any(alive(pid) for pid, _ in calls())


def test_search_whose_first_trials_fail_alike_stops_and_shows_the_error(cli):
    on_call("every", "import no_such_module")

    result = cli(*JOB, "--trials", 8, *TRAINER)

    assert (result.exit_code, len(calls())) == (1, 3)
    assert "No module named 'no_such_module'" in result.stderr


@pytest.mark.parametrize("name", [False, 1.5, ["s"]])
def test_a_study_name_that_is_not_text_is_refused(name):
    with pytest.raises(autotune.InvalidInput, match="study must be text"):
        autotune.search(model="stories260K", gpus=1, device="cpu", study=name)


def test_resuming_on_other_hardware_is_refused_with_the_difference(cli):
    cli(*JOB, "--trials", 1, *TRAINER)

    result = cli(*JOB, "--gpus", 4, "--trials", 2, *TRAINER)

    assert result.exit_code == 2
    assert "gpus was 2 and is now 4" in " ".join(result.stderr.split())


def test_jobs_run_side_by_side_on_separate_cores(cli):
    if len(topology.detect().performance_cores) < 2 or topology.detect().usable < 2:
        pytest.skip("needs two cores")
    on_call(
        "every", "print(*os.sched_getaffinity(0)); Path(f'in-{call}').touch(); wait_for('in-2')"
    )

    result = cli(*JOB, "--gpus", 1, "--threads", 1, "--jobs", 2, "--trials", 2, *TRAINER)

    first, second = (Path(t["log"]).read_text().splitlines()[0].split() for t in stored_trials())
    assert result.exit_code == 0
    assert first and second and not set(first) & set(second)


def test_command_that_finds_its_gpus_elsewhere_is_not_held_to_this_machines_cores(cli):
    if has_gpus():
        pytest.skip("needs a machine without GPUs")
    on_call("every", "Path(f'in-{call}').touch(); wait_for('in-4')")
    job = ["search", "--model", "stories110M", "--gpus", 2, "--gpu", "a100-80gb", "--study", "s"]

    cli(*job, "--jobs", 4, "--trials", 4, "--trial-timeout", 60, *TRAINER)

    assert statuses() == ["ok"] * 4
