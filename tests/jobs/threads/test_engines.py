"""Each engine, for real, on the smallest model and in few runs."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import optuna
import psutil
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

import autotune
from autotune.jobs.threads import engines
from autotune.jobs.threads.job import resolve_job
from autotune.jobs.threads.llama import read_header, write_checkpoint, write_tokenizer
from autotune.jobs.threads.search import ENGINES
from autotune.specs.hardware.host import Host
from autotune.specs.models.resolve import resolve_model


def measured(config):
    return [point["settings"] for point in config["evidence"]["curve"] if point["median"]]


@pytest.fixture
def compiler(require):
    require(
        sys.platform == "linux" and shutil.which("cc") and shutil.which("make"), "needs cc and make"
    )


def test_built_in_decoder_names_its_engine_and_leaves_no_process(cli):
    result = cli(
        *("threads", "--model", "stories260K", "--tokens", 8, "--threads", "1,2", "--batch", "1,8"),
        *("--wait-policy", "default", "--bind", "default", "--trials", 16, "--study", "tiny"),
    )

    config = autotune.best("tiny")
    assert "stories260K on the torch engine" in result.stdout
    assert f"torch.set_num_threads({config['threads']})" in result.stdout
    assert set(config["evidence"]["by_batch"]) == {"1", "8"}
    assert not [
        c for c in psutil.Process().children(recursive=True) if "thread_timing" in str(c.cmdline())
    ]


def test_transformers_engine_runs_a_hub_models_generate(require):
    require(find_spec("transformers"), "needs transformers")

    config = autotune.threads(
        "google-t5/t5-small", engine="transformers", tokens=2, threads=1, trials=2
    )

    assert (config["engine"], config["threads"]) == ("transformers", 1)
    assert config["evidence"]["figures"]["tokens_per_second"] > 0


def test_an_encoder_is_timed_on_its_forward_pass_and_never_on_generating(require):
    require(find_spec("transformers"), "needs transformers")
    encoder = "sentence-transformers/all-MiniLM-L6-v2"

    config = autotune.threads(encoder, engine="transformers", tokens=8, threads=1, trials=2)

    assert config["evidence"]["figures"]["samples_per_second"] > 0
    with pytest.raises(autotune.InvalidInput, match="--engine transformers"):
        autotune.threads(encoder)


def test_a_model_with_mixed_layers_is_not_timed_as_a_plain_decoder(require):
    require(find_spec("transformers"), "needs transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "vocab_size": 128}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    Path("mixed.json").write_text(json.dumps({"model_type": "gemma3_text"} | sizes | kinds))

    config = autotune.threads("mixed.json", tokens=2, threads=1, trials=2)

    assert "transformers' `generate`" in " ".join(config["evidence"]["assumptions"])
    with pytest.raises(autotune.InvalidInput, match="not a plain decoder"):
        autotune.threads("mixed.json", engine="llama2c", binary=sys.executable)


def test_every_trial_has_a_thread_count_for_the_dashboard():
    config = autotune.threads(command=[sys.executable, "-S", "-c", ""], threads=1, trials=3)

    evidence = config["evidence"]
    storage = JournalStorage(JournalFileBackend(evidence["storage"]))
    trials = optuna.load_study(study_name=evidence["study"], storage=storage).trials
    assert any(point["settings"]["threads"] is None for point in evidence["curve"])
    assert all(trial.params["threads"] >= 1 for trial in trials)


def test_llama_bench_is_driven_for_prompt_and_generation(require):
    bench = os.environ.get("LLAMA_BENCH") or shutil.which("llama-bench")
    require(bench and find_spec("gguf"), "needs gguf, and llama-bench on PATH or in LLAMA_BENCH")

    config = autotune.threads(
        "stories260K", engine="llama.cpp", binary=bench, tokens=4, threads=1, trials=8
    )

    assert {settings["phase"] for settings in measured(config)} == {"generation", "prompt"}
    assert config["evidence"]["winner"]["phase"] == "generation"
    assert config["evidence"]["launch"][0].endswith("--threads 1 --threads-batch 1")
    assert not list(Path("studies").rglob("*.gguf"))


def test_llama2c_example_races_the_builds_and_the_serial_one_on_one_thread(
    repo, compiler, scripts_on_path
):
    flags = [
        "--model",
        "stories260K",
        "--tokens",
        "32",
        "--threads",
        "1,2",
        "--trials",
        "9",
        "--json",
    ]

    done = subprocess.run(
        [repo / "examples/llama2c/tune.sh", *flags],
        stdout=subprocess.PIPE,
        check=True,
    )

    curve = json.loads(done.stdout)["evidence"]["curve"]
    assert [(Path(p["settings"]["binary"]).name, p["settings"]["threads"]) for p in curve] == [
        ("runfast", 1),
        ("runomp", 1),
        ("runomp", 2),
        ("runomp", None),
    ]
    assert all(point["verdict"] != "failed" for point in curve)


def test_shipped_llama2c_space_builds_each_variant_once(repo, compiler):
    for name in ("run.c", "Makefile"):
        shutil.copy(repo / "examples/llama2c" / name, name)
    shape = resolve_model({"model": "stories260K", "tied_embeddings": False}).shape
    write_checkpoint(Path("tiny.bin"), shape, 128)
    write_tokenizer(Path("tokenizer.bin"), shape.vocab)

    config = autotune.tune(
        "llama2c", narrow={"checkpoint": "tiny.bin", "threads": 1, "build": "run,runomp"}, trials=6
    )

    assert [settings["build"] for settings in measured(config)] == ["run", "runomp"]
    assert len(list(Path("studies").rglob("setup/run"))) == 2


def test_random_checkpoint_has_the_size_of_the_real_one():
    model = resolve_model({"model": "stories260K"})

    write_checkpoint(Path("model.bin"), model.shape, model.max_seq_len)

    assert Path("model.bin").stat().st_size == 1_056_540
    assert read_header(Path("model.bin")) == (model.shape, 512)


def test_file_that_is_no_checkpoint_is_refused():
    Path("model.bin").write_text("<html>Not found</html>")

    with pytest.raises(autotune.InvalidInput, match=r"not a llama2\.c checkpoint"):
        autotune.threads("model.bin", engine="llama2c", binary="./run")


def test_model_too_large_for_the_machine_keeps_the_layers_that_fit_and_says_so(monkeypatch):
    monkeypatch.setattr(engines, "this_host", lambda: Host(cores=2, memory_gib=16))

    engine = ENGINES["torch"](resolve_job({"model": "llama-2-7b"}), Path())

    assert engine.request({"threads": 1})["model"]["shape"]["layers"] == 4
    assert "4 of its 32 layers" in engine.warnings[0]
