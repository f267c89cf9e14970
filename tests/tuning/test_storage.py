from dataclasses import replace
from pathlib import Path

import optuna
import pytest

import autotune
from autotune.tuning.running import run_options, store_predicted
from autotune.tuning.storage import studies
from autotune.tuning.storage.address import without_password
from autotune.tuning.storage.journal import open_storage
from tests.tuning import toy


def store(**options):
    return store_predicted(toy.predictions(), run_options(options))


@pytest.mark.parametrize("storage", ["elsewhere/all.log", "sqlite:///elsewhere/all.db"])
def test_study_is_read_back_from_a_file_or_a_database(storage):
    config = toy.search(lambda s, context: toy.ok(s["size"]), study="s", storage=storage, trials=2)

    assert autotune.best("s", storage) == config
    assert not Path("studies").exists()


def test_journal_file_stands_for_the_one_study_in_it():
    store(study="s")
    Path("studies/s.journal").rename("moved.journal")

    assert autotune.best("moved.journal")["evidence"]["storage"].endswith("moved.journal")


def test_unnamed_studies_get_fresh_names():
    assert store()["evidence"]["study"] != store()["evidence"]["study"]


def test_misspelt_study_is_answered_with_the_nearest():
    store(study="monday-run")

    with pytest.raises(autotune.InvalidInput, match="Did you mean monday-run"):
        autotune.best("mondy-run")


def test_file_that_is_no_journal_is_refused_and_left_whole():
    Path("notes.txt").write_text("my notes")

    with pytest.raises(autotune.InvalidInput, match="not an Optuna journal"):
        store(storage="notes.txt")
    assert Path("notes.txt").read_text() == "my notes"


def test_folder_that_cannot_be_made_is_bad_input():
    Path("studies").write_text("")

    with pytest.raises(autotune.InvalidInput, match="Cannot write"):
        store()


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "x.predicted", "x" * 200])
def test_study_name_cannot_be_a_path(name):
    with pytest.raises(autotune.InvalidInput, match="cannot name a study"):
        store(study=name)


def test_line_torn_by_a_crash_loses_nothing_before_it():
    toy.search(lambda s, context: toy.ok(s["size"]), study="s", trials=1)
    with Path("studies/s.journal").open("a") as journal:
        journal.write('{"op_code":4,"worker_')

    config = toy.search(lambda s, context: toy.ok(s["size"]), study="s", trials=2)

    assert config["evidence"]["trials"] == {"ok": 2}


def test_study_from_a_later_release_is_refused():
    store(study="s")
    studies.find("s", None).load().set_user_attr("format_version", studies.FORMAT_VERSION + 1)

    with pytest.raises(autotune.InvalidInput, match="Upgrade autotune"):
        autotune.best("s")


def test_study_holds_no_variable_that_it_was_not_meant_to(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    store(study="s")

    journal = Path("studies/s.journal").read_text()
    assert "hf_secret" not in journal
    assert '"OMP_NUM_THREADS":"7"' in journal


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:s3:c/r@t@db:5432/runs", "postgresql://me@db:5432/runs"),
        ("postgresql://db/runs?password=s3cret", "postgresql://db/runs"),
        ("postgresql://db/runs?password=s3cret&user=me", "postgresql://db/runs?user=me"),
        ("postgresql://me@db:5432/runs", "postgresql://me@db:5432/runs"),
    ],
)
def test_password_is_dropped_from_an_address(url, shown):
    assert without_password(url) == shown


def test_database_holds_predictions_just_as_a_journal_does():
    def stored(address):
        options = run_options({"study": "s", "storage": address})
        some = replace(toy.predictions(), candidates=toy.candidates()[:5])
        store_predicted(some, options)
        toy.search(lambda settings, context: toy.ok(1), study="s", storage=address, trials=1)
        study = optuna.load_study(
            study_name="s.predicted", storage=open_storage(address, create=False).optuna
        )
        return [
            (t.number, t.state, t.value, t.params, t.distributions, t.user_attrs, t.system_attrs)
            for t in study.trials
        ]

    in_database = stored("sqlite:///all.db")

    assert in_database == stored("all.journal")
    assert len(in_database) == len(toy.candidates())
