import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.trials.support import alive, eventually
from tests.trials.tuner import HANG, JOB, TRAINER, Tuner, calls, on_call, statuses, stored_trials


@pytest.fixture(params=["journal", "postgresql"])
def storage(request):
    return "shared.journal" if request.param == "journal" else request.getfixturevalue("postgresql")


@contextmanager
def outage():
    subprocess.run([os.environ["AUTOTUNE_TEST_PG_CTL"], "stop", "--mode=immediate"], check=True)
    try:
        yield
    finally:
        subprocess.run([os.environ["AUTOTUNE_TEST_PG_CTL"], "start"], check=True)


def search(storage, trials):
    return [*JOB, "--storage", storage, "--trials", trials, "--json", *TRAINER]


def test_two_workers_share_the_cap_and_take_over_the_trial_of_one_that_is_killed(storage):
    on_call(1, "Path('doomed').write_text(str(os.getppid())); " + HANG)
    on_call(4, "wait_for('killed')")
    with Tuner(*search(storage, 5)) as first, Tuner(*search(storage, 5)) as second:
        calls(at_least=4)
        doomed, survivor = sorted([first, second], key=lambda t: str(t.pid) != doomed_pid())
        doomed.kill()
        Path("killed").touch()
        config = survivor.answer()

    layouts = [layout for _, layout in calls()]
    assert config["evidence"]["trials"] == {"ok": 5}
    assert sorted(statuses(storage)) == ["interrupted"] + ["ok"] * 5
    assert (len(layouts), len(set(layouts)), layouts.count(layouts[0])) == (6, 5, 2)
    eventually(lambda: not alive(calls()[0][0]))


def doomed_pid():
    return Path("doomed").read_text()


def test_measurement_that_ends_during_an_outage_is_stored_when_it_is_over(postgresql):
    on_call(2, "wait_for('down')")
    with Tuner(*search(postgresql, 3)) as tuner:
        calls(at_least=2)
        with outage():
            Path("down").touch()
            next(line for line in tuner.stderr if "Waiting for postgresql://" in line)
        tuner.answer()

    assert (statuses(postgresql), len(calls())) == (["ok"] * 3, 3)


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_measurement_outlives_both_the_database_and_its_tuner(postgresql, cli, end):
    on_call(1, "wait_for('down')")
    with Tuner(*search(postgresql, 1)) as tuner:
        calls(at_least=1)
        with outage():
            Path("down").touch()
            next(line for line in tuner.stderr if "Waiting for" in line)
            tuner.send_signal(end)
            last_words = tuner.stderr.read()

    assert urlsplit(postgresql).password not in last_words and "Traceback" not in last_words
    assert cli(*search(postgresql, 1)).exit_code == 0
    assert (statuses(postgresql), len(calls())) == (["ok"], 1)


def test_password_reaches_no_output_file_or_stored_attribute(postgresql, cli):
    password = urlsplit(postgresql).password
    wrong = postgresql.replace(password, "not-the-" + password)
    where = ["--storage", postgresql]

    results = [
        cli(*search(postgresql, 1)),
        cli("show", "s", *where),
        cli("show", "s", *where, "--json"),
        cli("export", "s", *where, "--to", "slurm"),
        cli("report", "s", *where),
        cli("show", "misspelt", *where),
        cli(*search(wrong, 1)),
    ]

    texts = [result.stdout + result.stderr for result in results]
    assert [result.exit_code for result in results] == [0, 0, 0, 0, 0, 2, 2], texts
    assert "password authentication failed" in " ".join(texts[-1].split())
    texts += [path.read_text() for path in Path().rglob("*") if path.is_file()]
    assert not any(password in text for text in [*texts, str(stored_trials(postgresql))])
