"""What released versions promised. A failure here is a break for users: fix the code."""

import json
import shutil
from pathlib import Path

import pytest

import autotune
from autotune.api.best import read_study
from autotune.jobs.training.constants import CONSTANTS
from autotune.specs.hardware.topology import Topology
from tests.compatibility import surface
from tests.compatibility.jobs import JOBS, TRIALS
from tests.compatibility.later_jobs import LATER_JOBS, SERVER_JOBS

STORED = Path(__file__).with_name("format-1")
LATER = Path(__file__).with_name("later-kinds")  # studies of format 1, and a profile of format 2


@pytest.fixture
def stored(monkeypatch):
    shutil.copytree(STORED, "studies")
    # A study resumes only on the CPUs that it was made on, and these stand in for them.
    monkeypatch.setattr(Topology, "describe", lambda self: "2 cores")


def test_public_names_arguments_flags_and_keys_are_the_promised_ones():
    withdrawn = Path(__file__).with_name("withdrawn.txt").read_text().splitlines()
    now, promised = surface.surface(), surface.promised() - set(withdrawn)

    assert sorted(promised - now) == [], "these were promised, and are gone"
    assert sorted(now - promised) == [], "to promise these: python -m tests.compatibility.surface"


@pytest.mark.parametrize("name", JOBS)
def test_stored_study_opens_whole(stored, cli, name):
    records = map(json.loads, (STORED / f"{name}.journal").read_text().splitlines())
    answers = [r["user_attr"]["config"] for r in records if "config" in r.get("user_attr", {})]

    config = autotune.best(name)

    config["evidence"]["storage"] = answers[-1]["evidence"]["storage"]
    assert config == answers[-1]
    assert len(read_study(name).runs) == TRIALS.get(name, 6)
    for command in ("show", "export", "report"):
        assert cli(command, name).exit_code == 0


@pytest.mark.parametrize("name", JOBS)
def test_stored_study_resumes_and_keeps_its_trials(stored, name):
    before = read_study(name).runs

    config = JOBS[name](study=name, **({"trials": TRIALS[name] + 1} if name in TRIALS else {}))

    after = read_study(name).runs
    assert config["evidence"]["study"] == name
    assert after[: len(before)] == before
    assert name not in TRIALS or len(after) == len(before) + 1


def test_stored_profile_keeps_its_effect():
    # It holds the values that its release shipped, so it had none. tests/costs has other profiles.
    assert CONSTANTS.load(STORED / "profile.yaml").values == CONSTANTS.shipped.values


@pytest.mark.parametrize("name", [*LATER_JOBS, "traced", "module"])
def test_stored_study_of_a_later_kind_opens_and_resumes(cli, name):
    shutil.copytree(LATER, "studies")
    before = read_study(name)

    for command in ("show", "export", "report"):
        assert cli(command, name).exit_code == 0
    if name in LATER_JOBS:
        LATER_JOBS[name](study=name)

    assert before.runs
    assert read_study(name).runs[: len(before.runs)] == before.runs


@pytest.mark.parametrize("name", [*SERVER_JOBS, "server", "url"])
def test_stored_study_of_a_server_opens_and_resumes(cli, name):
    shutil.copytree(LATER, "studies")
    before = autotune.best(name)["evidence"]["figures"]

    assert cli("show", name).exit_code == cli("report", name).exit_code == 0
    assert cli("export", name).exit_code == (2 if name == "url" else 0)
    if name in SERVER_JOBS:
        assert SERVER_JOBS[name](study=name)["evidence"]["figures"] == before


def test_stored_study_of_workers_with_a_secret_resumes_with_another(stored):
    shutil.copy(LATER / "workers.journal", "studies")
    before = read_study("workers").runs
    command = ["echo", "--token", "another", "{workers}"]

    config = autotune.threads(
        command=command, workers="1,2", threads=1, study="workers", trials=len(before) + 1
    )

    assert config["command"] == ["echo", "--token", "$TOKEN", "{workers}"]
    assert read_study("workers").runs[:-1] == before


def test_stored_profile_of_format_2_keeps_its_software_and_its_effect():
    row = {"model": "llama-3-8b", "gpu": "a100-80gb", "gpus": 1, "framework": "torch"}
    row |= {"global_batch": 4, "micro_batch": 4, "recompute": "full", "lora_rank": 16}

    found = autotune.estimate(**row, profile=LATER / "profile.yaml")

    usual = autotune.estimate(**row, fused_loss="linear_cross_entropy")
    assert found["fused_loss"] == "linear_cross_entropy"
    assert found["step_seconds"] > 1.15 * usual["step_seconds"]


def test_stored_study_of_an_observed_job_opens_and_resumes_without_running_it_again(cli):
    shutil.copytree(LATER, "studies")
    before = read_study("observed")
    host = {key: before.hardware[key] for key in ("device", "node_cores", "node_memory_gib")}

    for command in ("show", "export", "report"):
        assert cli(command, "observed").exit_code == 0
    config = autotune.search(command="python train.py", study="observed", **host)

    assert read_study("observed").runs == before.runs and len(before.runs) == 10
    assert config["evidence"]["figures"] == before.config["evidence"]["figures"]
