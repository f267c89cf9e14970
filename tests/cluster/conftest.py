"""These tests use the services of `.ci/services`, and never a cluster or database of yours."""

import os
import subprocess

import pytest

from autotune.trials.context import TrialContext
from tests.trials.support import eventually


class Slurm:
    def __call__(self, *argv):
        return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()

    def jobs(self, state="pending,running,completing"):
        return self("squeue", "--noheader", "--format=%i", f"--states={state}").split()


@pytest.fixture
def slurm(require):
    require("AUTOTUNE_TEST_SLURM" in os.environ, "no test Slurm: run pytest under .ci/services")
    slurm = Slurm()
    yield slurm
    if jobs := slurm.jobs():
        slurm("scancel", *jobs)
        eventually(lambda: not slurm.jobs())


@pytest.fixture
def postgresql(require, request):
    """The URL of a new, empty database."""
    server = os.environ.get("AUTOTUNE_TEST_POSTGRESQL")
    require(server, "no test PostgreSQL: run pytest under .ci/services")
    import psycopg

    name = f"test_{os.urandom(6).hex()}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server.rpartition('/')[0]}/{name}"


@pytest.fixture
def context(tmp_path):
    return TrialContext(folder=tmp_path / "trial", timeout_seconds=120)
