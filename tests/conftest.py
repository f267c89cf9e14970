import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

REPO = Path(__file__).resolve().parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `-n 2 --dist loadgroup` a folder stays on one worker, with its services and ranks."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Studies are written under the working folder, so each test gets its own."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def repo():
    return REPO


@pytest.fixture(scope="session")
def shared():
    folder = REPO.parent / "shared"
    if not (folder / "measured-runs").is_dir():
        pytest.skip("the published runs and configs are not in ../shared")
    return folder


@pytest.fixture(scope="session")
def require():
    """Skips a test whose program or service is absent. CI installs them all, so there it fails."""

    def check(condition, reason):
        if not condition:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)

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
