import pytest

from autotune.trials.context import TrialContext


@pytest.fixture
def context(tmp_path):
    return TrialContext(folder=tmp_path / "trial", timeout_seconds=120)
