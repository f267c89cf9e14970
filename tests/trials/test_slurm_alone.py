"""What can be checked of the Slurm launcher and export without a cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
from autotune.trials.classify import failure
from autotune.trials.command import Command, Resources
from autotune.trials.launcher import launcher_for
from autotune.trials.outcome import Status
from autotune.trials.slurm.client import job_options
from autotune.trials.slurm.relay import Task
from autotune.trials.slurm.reports import Reports

STEP = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-05T10:00:00 DUE TO {} ***"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
needs_bash = pytest.mark.skipif(sys.platform != "linux", reason="runs a batch script")


# A real time limit takes over a minute, and a real OOM kill needs Slurm to own the cgroups.
@pytest.mark.parametrize(
    ("state", "output", "status"),
    [
        ("TIMEOUT", "", Status.HUNG),
        ("", STEP.format("TIME LIMIT"), Status.HUNG),
        ("OUT_OF_MEMORY", "", Status.OOM),
        ("FAILED", OOM_KILL, Status.OOM),
        ("FORGOTTEN", STEP.format("PREEMPTION"), Status.TRANSIENT),
        ("CANCELLED", "", Status.TRANSIENT),
        ("FAILED", "execve(): python: No such file or directory", Status.FAILED),
    ],
)
def test_slurms_own_verdict_decides_between_an_outcome_and_a_retry(state, output, status):
    task = Task(
        resources=Resources(), folder=".", timeout_seconds=9, master_port=1, command=Command(["x"])
    )

    assert failure(Reports(task, 1, None, None).result(state, output, Path("log"))).status is status


@pytest.mark.parametrize(
    ("time_limit", "extra", "message"),
    [
        ("10 min", None, "must be minutes"),
        (None, "qos=high", "such as --qos=high"),
        (None, "--comment 'open", "cannot be split"),
        (None, "--qos=high -N2", "sets each trial's -N itself"),
        (None, ["--output=log"], "sets each trial's --output itself"),
    ],
)
def test_bad_job_options_are_refused(time_limit, extra, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        job_options(None, None, time_limit, extra)


def test_machine_without_slurm_is_told_so(monkeypatch):
    monkeypatch.setenv("PATH", "")

    with pytest.raises(autotune.InvalidInput, match="needs sbatch"):
        launcher_for("slurm")


def run_script(config, program, **env):
    """Runs the exported script with stand-ins that print their arguments."""
    Path("job.sbatch").write_text(autotune.export(config, "slurm"))
    stand_ins = {
        "scontrol": "echo NodeAddr=first; echo Command=/files/job.sbatch",
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        program: 'echo "$CUDA_VISIBLE_DEVICES $*"',
    }
    for name, body in stand_ins.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    env |= {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    env |= {"SLURM_JOB_NODELIST": "n[1-2]"}
    return subprocess.check_output(["bash", "job.sbatch"], env=env, text=True).splitlines()


def serving(**settings):
    job = {"model": "llama-2-7b", "gpu": "a100-40gb", "input_tokens": 26, "output_tokens": 100}
    return autotune.inference(**job, **settings)


@needs_bash
def test_export_gives_each_server_its_own_share_of_the_jobs_gpus():
    config = serving(engine="trtllm", gpus=4, tp=2, pp=1)

    servers = sorted(run_script(config, "trtllm-serve", CUDA_VISIBLE_DEVICES="4,5,6,7"))

    assert [(line.split()[0], line.split()[-1]) for line in servers] == [
        ("4,5", "8000"),
        ("6,7", "8001"),
    ]


@needs_bash
def test_export_tells_each_node_of_a_replica_its_rank():
    config = serving(engine="vllm", gpus=32, tp=8, pp=2)

    [line] = run_script(config, "vllm", SLURM_NODEID="1")

    assert line.endswith("--node-rank 1 --master-addr first --headless")
    assert {"#SBATCH --nodes=2", "#SBATCH --array=1-2"} < set(
        autotune.export(config, "slurm").splitlines()
    )


def test_users_text_stays_text_in_the_script():
    config = autotune.search(model="gpt-4b", gpus=16, gpu="a100-40gb", framework="deepspeed", tp=1)
    config["model"] = "a\nrm -r b"
    config["evidence"]["slurm_options"] = ["--comment", "c\nrm -r d"]

    lines = autotune.export(config, "slurm").splitlines()

    assert {"#SBATCH --job-name=a-rm-r-b", "#SBATCH --comment 'c rm -r d'"} < set(lines)
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=8"} < set(lines)
