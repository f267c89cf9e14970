import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

REPO = Path(__file__).resolve().parent.parent

collect_ignore = ["contracts"]  # they need other environments, and `.ci/contracts` runs them
SPLIT_BY_FILE = ("contracts", "training", "frameworks")  # too long for one worker

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """A shell's background job ignores SIGINT, and so would every program that a test starts."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup` a folder stays on one worker, with its services and ranks."""
    for item in items:
        folder = item.path.parent.name
        group = item.path.stem if folder in SPLIT_BY_FILE else folder
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Studies are written under the working folder, so each test gets its own."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def repo():
    return REPO


@pytest.fixture(scope="session")
def shared(require):
    folder = REPO.parent / "shared"
    present = (folder / "measured-runs").is_dir()
    require(present, "the published runs and configs are not in ../shared")
    return folder


@pytest.fixture(scope="session")
def require():
    """Skips a test whose data, program or service is absent. CI has them all, so there it fails."""

    def check(condition, reason):
        if not condition:
            in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
            (pytest.fail if in_ci else pytest.skip)(reason)

    return check


@pytest.fixture
def scripts_on_path(monkeypatch):
    """`autotune` and `torchrun` are found by name, even if this environment is not activated."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def cli(monkeypatch):
    """Runs the command line in this process, 80 columns wide and piped."""
    from typer.testing import CliRunner

    from autotune.cli.app import app

    monkeypatch.setenv("COLUMNS", "80")
    return lambda *args: CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
