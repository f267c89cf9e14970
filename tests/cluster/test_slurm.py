import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from autotune.trials.classify import failure
from autotune.trials.command import Command, Resources
from autotune.trials.launcher import launcher_for
from autotune.trials.outcome import Status
from tests.trials.support import alive, eventually, python
from tests.trials.tuner import HANG, JOB, TRAINER, Tuner, calls, on_call, statuses, stored_trials

TWO_NODES = Resources(ranks=2, ranks_per_node=1)
ON_SLURM = ["--launcher", "slurm", "--json"]
ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(os.environ["SLURMD_NODENAME"], "took", total.item(), "s", flush=True)
dist.barrier()
"""

pytestmark = pytest.mark.usefixtures("scripts_on_path")


def test_search_runs_the_built_in_workload_on_two_nodes(slurm, cli):
    result = cli(*JOB, "--gpus-per-node", 1, "--trials", 1, "--steps", 2, *ON_SLURM)

    [trial] = stored_trials()
    assert json.loads(result.stdout)["evidence"]["basis"] == "measured"
    assert trial["figures"]["world_size"] == 2
    assert Path(trial["log"]).with_name("output.node1.log").exists()
    assert slurm.jobs() == []


def test_plain_torchrun_finds_its_rendezvous_and_the_export_runs_for_real(slurm, cli):
    Path("train.py").write_text(ALL_REDUCE)
    command = [
        "--metric-regex",
        r"took (\S+) s",
        "--",
        "torchrun",
        "train.py",
        "{deepspeed_config}",
    ]
    site = ["--partition", "urgent", "--slurm-options", "--comment 'two words'"]
    job = [*JOB, "--gpus-per-node", 1, "--framework", "deepspeed"]

    searched = cli(*job, "--trials", 1, *ON_SLURM, *site, *command)
    cli("export", "s", "--to", "slurm", "--output", "real run")
    job = slurm("sbatch", "--parsable", "real run/job.sbatch")
    eventually(lambda: not slurm.jobs())

    assert searched.exit_code == 0, searched.stderr
    assert stored_trials()[0]["samples"] == [2.0]  # the sum over both ranks
    record = slurm("scontrol", "show", "job", job)
    assert all(part in record for part in ("=COMPLETED", "Partition=urgent", "Comment=two words"))
    output = Path(f"stories260K-{job}.out").read_text()
    assert "n1 took 2.0 s" in output and "n2 took 2.0 s" in output


def test_options_and_gpus_reach_the_job_and_arguments_stay_whole(slurm, context):
    launcher = launcher_for("slurm", "urgent", "physics", "7", "--comment=hello")
    script = 'scontrol show job "$SLURM_JOB_ID"; echo "GPUs $CUDA_VISIBLE_DEVICES, $0."'
    command = Command(["sh", "-c", script, "a 'b' $c"])

    finished = launcher.run_command(command, context, Resources(ranks=2, device="cuda", threads=64))

    expected = ["Partition=urgent", "Account=physics", "TimeLimit=00:07:00", "Comment=hello"]
    expected += ["NumCPUs=4", "GPUs 0,1, a 'b' $c."]
    assert [part for part in expected if part not in finished.output] == []


def test_time_in_the_queue_counts_against_no_time_out(slurm, context):
    queued = []
    brief = replace(context, timeout_seconds=1.5, queued=queued.append)

    finished = launcher_for("slurm", slurm_options="--begin=now+3").run_command(
        Command(["true"]), brief
    )

    assert finished.ok and finished.wall_seconds < sum(queued)


def test_real_error_of_one_node_is_found_while_the_other_waits(slurm, context):
    code = "import os, time\nif os.environ['SLURM_NODEID'] == '1': raise MemoryError\n" + HANG

    outcome = failure(launcher_for("slurm").run_command(python(code), context, TWO_NODES))

    assert (outcome.status, Path(outcome.log).name) == (Status.OOM, "output.node1.log")
    assert slurm.jobs() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [({"partition": "none"}, "invalid partition"), ({"time_limit": "2:00:00"}, "never start")],
)
def test_job_that_slurm_will_not_run_fails_with_its_reason(slurm, context, options, message):
    outcome = failure(launcher_for("slurm", **options).run_command(Command(["true"]), context))

    assert outcome.status is Status.FAILED and message in outcome.reason
    assert slurm.jobs() == []


def node_fails(slurm):
    slurm("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    # A node that registers meanwhile is back by itself, and Slurm then refuses to resume it.
    with contextlib.suppress(subprocess.CalledProcessError):
        slurm("scontrol", "update", "nodename=n2", "state=resume")
    assert not slurm("sinfo", "--noheader", "--states=down", "--format=%N")


def urgent_job_arrives(slurm):
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")


@pytest.mark.parametrize(
    ("event", "reason"), [(node_fails, "failed"), (urgent_job_arrives, "pre-")]
)
def test_lost_job_is_transient_and_so_retried(slurm, context, event, reason):
    command = python("import time; print('up'); " + HANG)
    nodes_up = []

    def strike(line, stream):
        nodes_up.append(line)
        if len(nodes_up) == 2:
            event(slurm)

    outcome = failure(launcher_for("slurm").run_command(command, context, TWO_NODES, strike))

    assert outcome.status is Status.TRANSIENT and reason in outcome.reason


def test_ctrl_c_cancels_our_queued_and_running_jobs_and_no_other(slurm):
    on_call("every", HANG)
    other = slurm("sbatch", "--parsable", "--exclusive", "--wrap=sleep 600")
    with Tuner(*JOB, "--jobs", 3, "--slurm-options=--exclusive", *ON_SLURM, *TRAINER) as tuner:
        [(pid, _)] = calls(at_least=1)
        eventually(lambda: len(slurm.jobs("pending")) == 2)
        os.killpg(tuner.pid, signal.SIGINT)
        tuner.communicate()

    assert (tuner.returncode, slurm.jobs("pending,running")) == (130, [other])
    assert statuses() == ["interrupted"] * 3
    eventually(lambda: not alive(pid))


def test_resuming_cancels_the_job_that_a_crashed_machine_left_running(slurm, cli):
    on_call(1, HANG)
    arguments = [*JOB, "--trials", 1, *ON_SLURM, *TRAINER]
    with Tuner(*arguments) as tuner:
        [(pid, layout)] = calls(at_least=1)
        tuner.send_signal(signal.SIGSTOP)
        for child in psutil.Process(tuner.pid).children():  # the guardian would cancel the job
            child.kill()
    assert alive(pid)

    resumed = cli(*arguments)

    assert (resumed.exit_code, statuses(), calls()[1][1]) == (0, ["interrupted", "ok"], layout)
    eventually(lambda: not slurm.jobs() and not alive(pid))


def test_inside_an_allocation_trials_are_steps_of_it(slurm):
    on_call("every", "print('ran in', os.environ['SLURM_JOB_ID'], os.environ['SLURM_STEP_ID'])")
    search = [*JOB, "--gpus-per-node", "1", "--trials", "2", *ON_SLURM, *TRAINER]
    salloc = ["salloc", "--nodes=2", "--exclusive", sys.executable, "-m", "autotune", *search]

    done = subprocess.run(salloc, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    assert done.returncode == 0, done.stderr
    places = [Path(trial["log"]).read_text().split()[2:4] for trial in stored_trials()]
    assert [step for _, step in places] == ["0", "1"] and places[0][0] == places[1][0]
    assert len(calls()) == 4


def test_threads_tune_and_inference_run_their_trials_as_jobs(slurm, cli):
    program = ["--", "sh", "-c", 'echo "$SLURM_JOB_ID" >> jobs.txt; echo "rate 5"']
    Path("space.yaml").write_text("knobs: {size: {values: [1, 2], env: SIZE}}")
    serving = ["--model", "stories260K", "--gpus", 2, "--gpus-per-node", 1, "--device", "cpu"]
    serving += ["--input-tokens", 4, "--output-tokens", 4, "--concurrency", 2, "--tp", 2]

    results = [
        cli("threads", "--trials", 2, "--jobs", 2, *ON_SLURM, *program),
        cli("tune", "space.yaml", "--trials", 2, "--jobs", 2, *ON_SLURM, *program),
        cli("inference", *serving, "--trials", 1, *ON_SLURM),
    ]

    assert [result.exit_code for result in results] == [0] * 3, [r.stderr for r in results]
    assert {json.loads(result.stdout)["evidence"]["basis"] for result in results} == {"measured"}
    assert len(set(Path("jobs.txt").read_text().split())) == 4
    assert list(Path("studies").glob("*/trial-000/output.node1.log"))


def test_observed_job_is_tuned_in_slurm_jobs(slurm, cli, repo):
    job = repo / "tests/jobs/training/observed/scripted_job.py"
    how = ["--gpus", 1, "--device", "cpu", "--micro-batch", 2, "--recompute", "none", "--trials", 4]

    result = cli("search", *how, *ON_SLURM, "--", sys.executable, job)

    assert json.loads(result.stdout)["evidence"]["baseline"]["gain"] > 1.5
    assert slurm.jobs() == []
