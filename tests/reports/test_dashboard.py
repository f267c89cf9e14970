import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen
from wsgiref.util import setup_testing_defaults

import optuna
import psutil
import pytest

import autotune
from autotune.api.best import read_study
from autotune.api.dashboard import open_dashboard
from autotune.reports.dashboard import as_shown
from autotune.tuning.storage.journal import open_storage
from tests.jobs.training.observed.test_search import COMMAND as OBSERVED_JOB

STORED = sorted((Path(__file__).parents[1] / "compatibility").glob("*/*.journal"))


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
        ("predicted", "offload"),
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


def get(server, path):
    setup_testing_defaults(request := {"PATH_INFO": f"/api/{path}"})
    replies = server.get_app()(request, lambda *_: None)
    return json.loads(b"".join(replies))


def shown(study, storage=None, path=""):
    """Returns what the dashboard's page is given for a study, with no browser."""
    server, address = open_dashboard(study, storage, 0)
    with server:
        return get(server, f"studies/{address.rpartition('/')[2]}{path}")


def words(trial):
    return {each["key"]: each["value"] for each in trial["user_attrs"]}


@pytest.mark.parametrize("journal", STORED, ids=lambda path: path.stem)
def test_the_best_trial_of_every_kind_of_study_is_the_answer(journal):
    record = read_study(shutil.copy(journal, "study.journal"))
    figures = record.config["evidence"]["figures"]

    (best,) = shown("study.journal")["best_trials"]

    settings = record.runs[best["number"]].settings
    winner = record.config | record.config["evidence"].get("winner", {})
    winner |= {f"--{name}": value for name, value in (winner.get("set") or {}).items()}
    assert {key: winner.get(key) for key in settings} == settings
    assert figures.get("runs", 1) > 1 or best["values"] == [pytest.approx(figures[record.metric])]
    assert words(best)["status"] == "ok"


def test_a_lucky_run_is_not_the_best_trial():
    scores = {1: itertools.chain([10, 99], itertools.repeat(10)), 2: itertools.repeat(20)}
    config = autotune.tune(
        lambda s: next(scores[s["x"]]), {"x": [1, 2]}, direction="maximize", trials=30, study="s"
    )

    study = shown("s")

    assert config["x"] == 2 and [99] in [trial.get("values") for trial in study["trials"]]
    assert study["best_trials"][0]["values"] == [20]


def test_an_observed_job_has_its_answer_and_the_importance_of_what_was_stopped():
    Path("job.json").write_text("{}")
    config = autotune.search(command=OBSERVED_JOB, study="s")

    (best,) = shown("s")["best_trials"]
    (shares,) = shown("s", path="/param_importances")["param_importances"]

    assert read_study("s").runs[best["number"]].settings.items() <= config.items()
    assert {"micro_batch", "recompute"} <= {each["name"] for each in shares}


def test_a_late_cluster_is_not_the_best_trial_and_says_why():
    job = {"model": "gpt2", "gpu": "h100", "gpus": [1, 4], "tp": 1, "pp": 1, "train_tokens": "1T"}
    job |= {"framework": "torch", "objective": "cost", "micro_batch": 8, "global_batch": 64}
    days = autotune.search(**job)["evidence"]["figures"]["train_days"]
    config = autotune.search(**job, deadline=days / 2, study="s")

    study = shown("s")

    assert study["best_trials"][0]["values"] == [config["evidence"]["figures"]["cost"]]
    cheapest = min(study["trials"], key=lambda trial: trial["values"])
    assert "misses the deadline" in words(cheapest)["reason"]


def test_a_baseline_that_is_known_from_its_log_is_the_best_trial():
    job = {"model": "gpt2", "gpus": 1, "gpu": "h100", "global_batch": 8, "framework": "megatron"}
    Path("log").write_text(" iteration 9/ 99 | elapsed time per iteration (ms): 1000.0 |\n" * 9)
    Path("run.sh").write_text(
        "torchrun --nproc-per-node 1 pretrain_gpt.py --micro-batch-size 2 --global-batch-size 8 "
        "--seq-length 1024 --bf16\n"
    )
    autotune.search(
        **job, baseline="run.sh", baseline_log="log", trials=2, measure=lambda _: 2.0, study="s"
    )

    (best,) = shown("s")["best_trials"]

    assert best["values"] == [8.0] and "no trial" in words(best)["reason"]


def test_importances_agree_with_the_data(storage):
    def speed(settings):
        return 20 * settings["threads"] + 6 * settings["bind"]

    space = {"threads": [1, 2, 4], "bind": [False, True], "idle": [1, 2]}
    autotune.tune(speed, space, direction="maximize", study="s")

    (tuned,) = shown("s", path="/param_importances")["param_importances"]
    (planned,) = shown("predicted", storage, "/param_importances")["param_importances"]

    shares = {each["name"]: each["importance"] for each in tuned}
    assert shares == pytest.approx({"threads": 60 / 66, "bind": 6 / 66})
    assert "offload" in [each["name"] for each in planned[:3]]


def test_every_layout_that_is_not_recommended_says_why(storage):
    trials = [words(trial) for trial in shown("predicted", storage)["trials"]]

    reasons = {each["reason"] for each in trials if each["status"] == "not recommended"}

    assert len(reasons) > 1 and all(reasons)


def test_a_pruned_trial_has_the_value_of_the_report():
    study = optuna.create_study(study_name="s")
    study.set_user_attr("format_version", 1)
    trial = study.ask()
    trial.report(5.0, 0)
    for key, value in {"settings": {}, "value": 7.0, "status": "slow"}.items():
        trial.set_user_attr(key, value)
    study.tell(trial, state=optuna.trial.TrialState.PRUNED)

    assert as_shown(study._storage).get_all_trials(0)[0].values == [7.0]
