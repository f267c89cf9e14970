"""Mistyped addresses, damaged files and unwritable places, as a user meets them."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import optuna
import pytest

import autotune

STORAGES = ["kept/all.journal", "sqlite:///kept/all.db"]
AUTOTUNE = [sys.executable, "-m", "autotune"]
TUNE = ["tune", "space.yaml", "--study", "s", "--trials", "4"]
SEARCH = ["search", "--model", "gpt-4b", "--gpus", "8", "--gpu", "a100-80gb", "--tp", "8"]
INFERENCE = ["inference", "--model", "llama-2-7b", "--gpus", "1", "--gpu", "a100-80gb"]
THREADS = ["threads", "--threads", "1", "--trials", "2"]


@pytest.fixture(autouse=True)
def space(own_folder):
    text = "command: [echo, 'rate {n} {dish}']\nknobs: {n: [1, 2], dish: [crème]}\n"
    text += "metric: 'rate (\\d+) crème'\ndirection: maximize\n"
    Path("space.yaml").write_text(text, encoding="utf-8")


def tune(**options):
    return autotune.tune("space.yaml", **{"study": "s", "trials": 4, **options})


def run(*argv, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(argv, encoding="utf-8", timeout=120, **options)


@pytest.mark.parametrize(
    "address",
    [
        "postgresql:/me:s3cret@127.0.0.1:1/db",
        "postgresql//me:s3cret@127.0.0.1:1/db",
        "postgresql:me:s3cret/db",
        "postgresql:\\\\me:s3cret@127.0.0.1:1\\db",
        "postgresql:///me:s3cret@127.0.0.1:1/db",
        "postgresql://me:s3cret/db",
        "postgresql://me:s3cret#127.0.0.1:1/db",
        "postgresql://me;s3cret@127.0.0.1:1/db",
        "postgresql://me@s3cret@127.0.0.1:1/db",
        "postgresql://me:a@s3cret@127.0.0.1:1/db",
        "postgresql://127.0.0.1:1/db&password=s3cret",
        "postgresql://127.0.0.1:1/db?password=a@s3cret",
        "postgresql://127.0.0.1:1/db?user=me;password=s3cret",
        " postgresql://me:s3cret@127.0.0.1:1/db",
        "jdbc:postgresql://127.0.0.1:1/db?password=s3cret",
        "postgersql://me:s3cret@127.0.0.1:1/db",
        "sqlite://me:s3cret@127.0.0.1:1/db",
        "sqlite:///me:s3cret@127.0.0.1:1/db",
        "me:s3cret@127.0.0.1:1/db",
        "/me:s3cret@127.0.0.1:1/db",
        "127.0.0.1:1:db:me:s3cret",
        "user=me password=s3cret",
        "user=me pasword=s3cret/1",
        "Server=127.0.0.1,1;Uid=me;Pwd=s3cret",
    ],
)
def test_mistyped_address_is_refused_without_its_password(address, cli, monkeypatch):
    monkeypatch.setattr("sqlalchemy.Engine.connect", lambda _: pytest.fail("it would connect"))
    results = [
        cli(*TUNE, "--storage", address),
        cli("show", f"--storage={address}"),
        cli("tune", "space.yaml", "--storage", *address.split(" ")),
    ]
    with pytest.raises(autotune.InvalidInput) as refusal:
        tune(storage=address)

    assert [result.exit_code for result in results] == [2, 2, 2]
    assert "s3cret" not in "".join(result.output for result in results) + str(refusal.value)
    assert os.listdir() == ["space.yaml"]


@pytest.mark.parametrize("command", [["show"], TUNE, [*TUNE, "--study"]])
def test_address_in_the_wrong_place_is_not_repeated(command, cli):
    with pytest.raises(autotune.InvalidInput, match=r"^(?!.*s3cret).*belongs in --storage"):
        autotune.best("postgresql://me:s3cret@127.0.0.1:1/db")
    result = cli(*command, "postgresql://me:s3cret@127.0.0.1:1/db")

    assert result.exit_code == 2
    assert "--storage" in result.stderr
    assert "s3cret" not in result.output


@pytest.mark.parametrize("path", ["at 10:30.log", "me@lab/lr=1.log", "./a:b@c", "sqlite.journal"])
def test_unusual_file_name_is_still_a_file(path):
    config = tune(storage=path)

    assert autotune.best("s", config["evidence"]["storage"]) == config


@pytest.mark.parametrize("wrong", [0, 1.5, b"s", ["s"], "s\0"])
def test_study_or_storage_of_the_wrong_type_is_bad_input(wrong):
    tune()

    for call in (autotune.best, lambda v: autotune.best("s", v), lambda v: tune(storage=v)):
        with pytest.raises(autotune.InvalidInput, match="must be"):
            call(wrong)


@pytest.mark.parametrize("storage", STORAGES)
def test_disk_that_fills_ends_the_search_with_a_message_and_it_resumes(storage):
    tune(storage=storage, trials=2)
    size = max(path.stat().st_size for path in Path("kept").glob("all.*"))

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100, size + 100))

    code = f"""import autotune
try: autotune.tune(lambda s: s["n"], {{"n": range(50)}}, study="more", storage={storage!r})
except autotune.InvalidInput as error: print(error)"""
    result = run(sys.executable, "-B", "-c", code, preexec_fn=limit)

    assert "resumes" in result.stdout, result.stderr
    assert tune(storage=storage)["n"] == 2


@pytest.mark.parametrize("storage", STORAGES)
def test_study_in_a_read_only_folder_is_shown_and_checked(storage, require):
    tune(storage=storage)
    as_user = []
    if os.geteuid() == 0:  # root obeys permissions only without this capability
        require(shutil.which("setpriv"), "setpriv is not installed")
        as_user = ["setpriv", "--bounding-set=-dac_override"]
    subprocess.run(["chmod", "-R", "a-w", "kept"], check=True)

    shown, checked, resumed = (
        run(*as_user, *AUTOTUNE, *command, "--storage", storage, "--json")
        for command in (["show", "s"], ["check", "s"], TUNE)
    )

    assert json.loads(shown.stdout)["n"] == 2
    assert json.loads(checked.stdout)["passed"]
    assert resumed.returncode == 2
    assert "Permission denied" in resumed.stderr


def test_accented_label_is_run_and_printed_under_an_ascii_locale():
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}

    result = run(*AUTOTUNE, *TUNE, "--study", "été", env=env)

    assert "crème" in result.stdout, result.stderr
    assert autotune.best("été")["n"] == 2


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize("closed", ["reader", "descriptor"])
def test_closed_stream_does_not_end_a_search(stream, closed):
    reader, writer = os.pipe()
    os.close(reader)
    close = (lambda: os.close(1 if stream == "stdout" else 2)) if closed == "descriptor" else None

    result = run(*AUTOTUNE, *TUNE, preexec_fn=close, **{stream: writer})
    os.close(writer)

    assert result.returncode == 0
    assert autotune.best("s")["n"] == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_answer_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:
        result = run(*AUTOTUNE, *TUNE, stdout=full)

    assert result.returncode == 2
    assert result.stderr.endswith("Error: Cannot use stdout: No space left on device.\n")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'{"op_code":0', b"\0\0"),
        (b'{"op_code":2', b"\xff\xfe"),
        (b'{"op_code":2', b'{"op_code":99'),
        (b'"study_id"', b'"study_di"'),
        (b'"hardware"', b'"hardwear"'),
        (b'"format_version":1', b'"format_version":"x"'),
    ],
)
def test_damaged_journal_is_named_and_the_others_are_listed(old, new, cli, caplog):
    tune()
    tune(study="bad")
    journal = Path("studies/bad.journal")
    journal.write_bytes(journal.read_bytes().replace(old, new))
    Path("studies/gone.journal").symlink_to("nowhere")

    result = cli("show", "--json")

    assert [entry["study"] for entry in json.loads(result.stdout)] == ["s"]
    assert "bad" in caplog.text
    assert cli("show", "bad").exit_code == 2


def test_nothing_is_written_after_a_damaged_last_line():
    tune(trials=2)
    journal = Path("studies/s.journal")
    journal.write_bytes(damaged := journal.read_bytes() + b"oops\n")

    with pytest.raises(autotune.InvalidInput, match="damaged"):
        tune()
    assert journal.read_bytes() == damaged


def test_study_of_one_job_is_refused_by_every_other(cli):
    jobs = {"tune": TUNE, "search": SEARCH, "inference": INFERENCE, "threads": THREADS}

    def start(job, study):
        return cli(*jobs[job], "--study", study, *(["--", "true"] if job == "threads" else []))

    for maker in jobs:
        assert start(maker, maker).exit_code == 0
        before = Path(f"studies/{maker}.journal").read_bytes()
        for other in jobs.keys() - {maker}:
            assert f"made by `autotune {maker}`" in start(other, maker).stderr
        assert Path(f"studies/{maker}.journal").read_bytes() == before


def test_interrupted_move_of_predictions_is_completed(monkeypatch, cli):
    job = {"model": "gpt-4b", "gpus": 8, "gpu": "a100-80gb", "tp": 8, "study": "s"}
    autotune.search(**job)
    predicted = cli("show", "s", "--csv").stdout

    def interrupted(study, trials):
        study.add_trial(trials[0])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optuna.Study, "add_trials", interrupted)
        autotune.search(**job, measure=lambda config: 1.0, trials=1)
    autotune.search(**job, measure=lambda config: 1.0, trials=1)

    assert cli("show", "s.predicted", "--csv").stdout.startswith(predicted)


def test_report_replaces_only_a_web_page(cli):
    tune(storage="study.html")
    Path("notes.html").write_text("my notes")
    before = Path("study.html").read_bytes()

    outputs = ["study.html", "notes.html", "new.html", "new.html"]
    codes = [cli("report", "study.html", "-o", output).exit_code for output in outputs]

    assert codes == [2, 2, 0, 0]
    assert Path("study.html").read_bytes() == before
    assert Path("notes.html").read_text() == "my notes"
