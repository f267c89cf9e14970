import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

FAKE = Path(__file__).with_name("fake_engine.py")


@pytest.fixture
def logged(tmp_path, monkeypatch):
    """Returns the stand-in servers' log entries that have a key: `line` or `prompt`."""
    path = tmp_path / "fake.jsonl"
    path.touch()
    monkeypatch.setenv("FAKE_LOG", str(path))
    return lambda key: [e for e in map(json.loads, path.read_text().splitlines()) if key in e]


@pytest.fixture
def engines(tmp_path, monkeypatch, logged):
    """Puts the stand-in on PATH under the name of each engine."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("vllm", "sglang", "trtllm-serve"):
        (folder / name).write_text(f"#!{sys.executable} -S\n{FAKE.read_text()}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def serve(logged):
    """Starts a stand-in server with these flags, and returns its address."""
    started = []

    def start(*flags):
        line = [sys.executable, "-S", FAKE, *map(str, flags)]
        started.append(subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
        return f"http://127.0.0.1:{int(started[-1].stdout.readline())}"

    yield start
    for server in started:
        server.kill()
        server.communicate()
