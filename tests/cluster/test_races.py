"""`threads`, `tune` and `check` through Slurm."""

from pathlib import Path

import autotune

SPEED = r"speed (\S+)"


def test_threads_are_raced_in_slurm_jobs_and_checked_there_too(slurm, cli):
    program = ["sh", "-c", 'echo "$SLURM_JOB_ID" >>jobs; echo speed $0', "{threads}"]

    config = autotune.threads(
        command=program,
        threads=1,
        metric=SPEED,
        direction="maximize",
        launcher="slurm",
        trials=2,
        jobs=2,
        study="remote",
    )
    result = cli("check", "remote", "--trials", 1)

    assert (config["threads"], result.exit_code) == (1, 0)
    assert len(set(Path("jobs").read_text().split())) == 4


def test_tune_runs_its_setup_and_its_trials_as_slurm_jobs(slurm):
    config = autotune.tune(
        ["sh", "-c", 'test -s "$0/job" && echo speed $1', "{folder}", "{n}"],
        space={"n": [1, 2]},
        setup=["sh", "-c", 'printf %s "$SLURM_JOB_ID" >"$0/job"', "{folder}"],
        metric=SPEED,
        direction="maximize",
        launcher="slurm",
        trials=2,
        jobs=2,
    )

    assert (config["n"], config["evidence"]["trials"]) == (2, {"ok": 2})
