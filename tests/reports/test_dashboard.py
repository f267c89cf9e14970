import json
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil
import pytest

import autotune
from autotune.tuning.storage.journal import open_storage


@pytest.fixture(scope="module")
def dashboard(storage):
    command = [sys.executable, "-m", "autotune", "dashboard", "--storage", storage, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        address = next(word for word in server.stdout.readline().split() if "://" in word)
        yield server, address
        server.terminate()


def open_study(page, dashboard, storage, study, view=""):
    number = open_storage(storage, create=False).optuna.get_study_id_from_name(study)
    origin = f"http://{urlsplit(dashboard[1]).netloc}/"
    page.route(lambda url: not url.startswith(origin), lambda route: route.abort())
    page.goto(f"{dashboard[1]}/studies/{number}{view}")


def test_dashboard_listens_on_loopback_alone(dashboard):
    sockets = psutil.Process(dashboard[0].pid).net_connections()

    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("study", "parameter"),
    [
        ("predicted", "micro_batch"),
        ("measured", "micro_batch"),
        ("inference", "max_batch"),
        ("threads", "threads"),
        ("tune", "size"),
    ],
)
def test_history_importance_and_parallel_coordinates_show_the_real_settings(
    page, dashboard, storage, study, parameter
):
    open_study(page, dashboard, storage, study)
    page.locator("#plot-history .point").first.wait_for()
    page.locator("#graph-hyperparameter-importances .ytick", has_text=parameter).first.wait_for()
    page.screenshot(path="history.png")

    open_study(page, dashboard, storage, study, "/smartSelection")
    axes = page.locator("#plot-parallel-coordinate .axis-title")
    axes.first.wait_for()
    page.screenshot(path="parallel.png")

    assert parameter in axes.all_text_contents()


def send(dashboard, method, path, body):
    address = f"http://{urlsplit(dashboard[1]).netloc}/api/{path}"
    headers = {"Content-Type": "application/json"}
    return urlopen(Request(address, json.dumps(body).encode(), headers, method=method))


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "studies/0/rename", {"study_name": "other"}),
        ("DELETE", "studies/0", {}),
        ("POST", "studies", {"study_name": "new", "directions": ["minimize"]}),
        ("POST", "trials/0/tell", {"state": "Complete", "values": [1]}),
        ("POST", "trials/0/user-attrs", {"user_attrs": {"settings": None}}),
        ("POST", "studies/0/preference", {"candidates": [0, 1], "clicked": 0}),
    ],
)
def test_no_action_of_the_dashboard_changes_a_study(dashboard, storage, method, path, body):
    before = Path(storage).read_bytes()

    with pytest.raises(HTTPError) as refusal:
        send(dashboard, method, path, body)

    assert refusal.value.code == 403 and "changes nothing" in json.load(refusal.value)["reason"]
    assert Path(storage).read_bytes() == before


def test_a_note_is_kept_and_leaves_the_answer_alone(dashboard, storage):
    number = open_storage(storage, create=False).optuna.get_study_id_from_name("tune")
    before = autotune.best("tune", storage)

    send(dashboard, "PUT", f"studies/{number}/note", {"version": 1, "body": "Ran on battery."})

    assert "Ran on battery." in Path(storage).read_text()
    assert autotune.best("tune", storage) == before


def test_pruned_trial_shows_its_reason(page, dashboard, storage):
    study = open_storage(storage, create=False).optuna
    trials = study.get_all_trials(study.get_study_id_from_name("predicted"))

    open_study(page, dashboard, storage, "predicted", f"/trials?numbers={trials[-1].number}")

    page.get_by_text("predicted OOM: it needs").first.wait_for()
    assert "Pruned" in page.locator("body").inner_text()


def test_the_dashboards_best_trial_is_the_answer_and_its_rows_are_short(dashboard, storage):
    number = open_storage(storage, create=False).optuna.get_study_id_from_name("predicted")
    with urlopen(f"http://{urlsplit(dashboard[1]).netloc}/api/studies/{number}") as response:
        study = json.load(response)
    config = autotune.best("predicted", storage)

    (best,) = study["best_trials"]
    assert best["values"] == [config["evidence"]["figures"]["samples_per_second"]]
    assert any(trial["constraints"] == [1] for trial in study["trials"])
    assert "accumulation" not in {each["name"] for each in study["union_search_space"]}
    assert max(len(each["value"]) for t in study["trials"] for each in t["user_attrs"]) <= 200
