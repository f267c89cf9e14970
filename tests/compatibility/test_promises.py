"""What released versions promised. A failure here is a break for users: fix the code."""

import json
import shutil
from pathlib import Path

import pytest

import autotune
from autotune.api.best import read_study
from autotune.hardware.topology import Topology
from autotune.training.constants import CONSTANTS
from tests.compatibility import surface
from tests.compatibility.jobs import JOBS, TRIALS

STORED = Path(__file__).with_name("format-1")


@pytest.fixture
def stored(monkeypatch):
    shutil.copytree(STORED, "studies")
    # A study resumes only on the CPUs that it was made on, and these stand in for them.
    monkeypatch.setattr(Topology, "describe", lambda self: "2 cores")


def test_public_names_arguments_flags_and_keys_are_the_promised_ones():
    now, promised = surface.surface(), surface.promised()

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
