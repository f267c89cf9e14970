from pathlib import Path
from textwrap import dedent

import pytest

from autotune.frameworks.baseline.merge import with_baseline


@pytest.fixture
def save():
    """Writes a file in the working folder, byte for byte, and returns its name."""

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(dedent(text).lstrip("\n").encode())
        return name

    return write


@pytest.fixture
def read():
    """Returns the job and the present layout that a search takes from a baseline, as one dict."""

    def settings(*baseline, kind="search", **flags):
        values = with_baseline({"baseline": list(baseline), **flags}, kind, detect=False)
        record = values.get("baseline_files", {})
        told = " ".join([*record.get("read", ()), *record.get("warnings", ())])
        return values | values.get("baseline", {}) | {"told": told}

    return settings
