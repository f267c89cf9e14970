"""`autotune search` as a process of its own, for tests that interrupt it or run several."""

import json
import subprocess
import sys
from pathlib import Path

import optuna

from autotune.tuning.storage.journal import open_storage
from tests.trials.support import eventually

JOB = [
    *("search", "--model", "stories260K", "--gpus", "2", "--device", "cpu", "--seq-len", "16"),
    *("--global-batch", "16", "--framework", "torch", "--study", "s"),
]
TRAINER = [
    *("--metric-regex", r"took ([\d.]+) s", "--", sys.executable, "-S"),
    str(Path(__file__).with_name("trainer.py")),
    *("{tp}", "{pp}", "{micro_batch}", "{zero}", "{recompute}"),
]
HANG = "time.sleep(600)"


class Tuner(subprocess.Popen):
    def __init__(self, *arguments):
        argv = [sys.executable, "-m", "autotune", *map(str, arguments)]
        pipe = subprocess.PIPE
        super().__init__(argv, stdout=pipe, stderr=pipe, text=True, start_new_session=True)

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)

    def answer(self):
        stdout, self.errors = self.communicate(timeout=200)
        assert self.returncode == 0, self.errors
        return json.loads(stdout)


def on_call(number, code):
    Path(f"on-{number}.py").write_text(code)


def calls(at_least=0):
    """The process id and the layout of each call of the trainer."""

    def lines():
        path = Path("calls.txt")
        return path.read_text().splitlines() if path.exists() else []

    eventually(lambda: len(lines()) >= at_least)
    return [tuple(line.split(" ", 1)) for line in lines()]


def stored_trials(storage="studies/s.journal", study="s"):
    opened = open_storage(storage, create=False).optuna
    return [
        trial.user_attrs for trial in optuna.load_study(study_name=study, storage=opened).trials
    ]


def statuses(storage="studies/s.journal"):
    return [trial.get("status") for trial in stored_trials(storage)]
