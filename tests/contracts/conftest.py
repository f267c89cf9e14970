"""Tests against the real outside tools, each in the environment that `.ci/contracts` gives it."""

import json
import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.frameworks.loopback import run_on_loopback

pytest.register_assert_rewrite("tests.contracts.training")

from tests.contracts.training import write_tiny_model  # noqa: E402

HERE = Path(__file__).resolve().parent
ENVS = Path(os.environ.get("AUTOTUNE_TEST_ENVS") or HERE.parents[1] / ".venv" / "contracts")
# No tool may report to its makers, or look for a model on the network.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True)
class Tool:
    name: str

    @property
    def python(self):
        return ENVS / self.name / "bin" / "python"

    @property
    def examples(self):
        return ENVS / self.name / "source" / "examples"

    @property
    def env(self):
        """The variables of a shell in which the tool's environment is active."""
        return (
            os.environ
            | OFFLINE
            | {
                "PATH": os.pathsep.join([str(self.python.parent), os.environ["PATH"]]),
                "PYTHONPATH": str(HERE / "stubs" / self.name),
                "OMP_NUM_THREADS": "1",
                "PYTHONDONTWRITEBYTECODE": "",  # or each start compiles the whole tool again
                "CUDA_VISIBLE_DEVICES": "",
            }
        )

    def run(self, *argv, cwd=None, env=None):
        """Runs a command in the tool's environment and returns its stdout. It must succeed."""
        words, variables = [str(word) for word in argv], self.env | (env or {})
        done = subprocess.run(words, cwd=cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{words}:\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
        return done.stdout

    def answer(self, program, question):
        """Runs a script of programs/ that reads one JSON file and writes another."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in.json").write_text(json.dumps(question))
            words = [self.python, HERE / "programs" / program, "in.json", "out.json"]
            variables = self.env | {"HF_HOME": folder}
            run_on_loopback(
                f"cd {shlex.quote(folder)} && {shlex.join(map(str, words))}", **variables
            )
            return json.loads(Path(folder, "out.json").read_text())


@pytest.fixture(scope="session")
def tool(require):
    """Returns a tool by the name of its file in environments/, as in `tool("trl").python`."""

    def installed(name):
        require((ENVS / name / "installed.txt").exists(), f"run: .ci/contracts --install {name}")
        return Tool(name)

    return installed


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))
