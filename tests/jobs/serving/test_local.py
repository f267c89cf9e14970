"""llama.cpp on one's own machine: placements, their buffers, and `llama-server` lines."""

import csv
import json
import os
import re
import shlex
import statistics
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import autotune
from autotune.jobs.serving.local import job as local_job
from autotune.specs.hardware import apple
from tests.gguf_files import llama_program, write_gguf
from tests.specs.hardware import fake_nvml

DESKTOP = {"model": "qwen3-30b-a3b", "precision": "Q4_K_M", "gpu": "rtx-3060", "gpus": 1}


def placed(config):
    return config["gpu_layers"], config["cpu_moe_layers"]


def rewritten(line, **job):
    Path("serve.sh").write_text(line + "\n")
    config = autotune.inference(**job, baseline="serve.sh")
    return config, shlex.split(autotune.export(config, "baseline")["serve.sh"])


def test_experts_go_to_ram_before_any_layer_does_and_no_more_than_have_to():
    config = autotune.inference(**DESKTOP)
    figures = config["evidence"]["figures"]

    fewer = autotune.estimate(**config | {"cpu_moe_layers": config["cpu_moe_layers"] - 3})

    assert (config["engine"], config["gpu_layers"], config["concurrency"]) == ("llamacpp", 49, 1)
    assert 0.5 <= figures["memory_limit_gib"] - figures["peak_memory_gib"] < 0.9
    assert not fewer["fits"]
    assert autotune.estimate(**config)["tpot_ms"] == pytest.approx(figures["tpot_ms"])


def test_a_dense_model_leaves_whole_layers_in_ram_and_more_of_them_for_a_longer_context():
    job = DESKTOP | {"model": "qwen3-32b"}

    short, long = (autotune.inference(**job, max_model_len=n) for n in (4096, 32768))

    assert 0 < long["gpu_layers"] < short["gpu_layers"] < 65
    assert long["cpu_moe_layers"] == 0
    assert re.search(
        r"1\.\d+x with a q3_k_m file; 1\.\d+x with a context of 4,096",
        " ".join(long["evidence"]["why"]),
    )


def test_a_model_that_fits_stays_on_one_card_and_gets_the_context_that_is_free():
    config = autotune.inference(**DESKTOP | {"model": "qwen3-8b", "gpu": "rtx-4090", "gpus": 2})

    assert (config["pp"], *placed(config), config["max_model_len"]) == (1, 37, 0, 40960)
    assert "--ctx-size 40960" in config["evidence"]["launch"][0]
    assert autotune.export(config)["ctx-size"] == 40960


def test_long_prompts_get_a_larger_micro_batch():
    short, long = (autotune.inference(**DESKTOP, input_tokens=n) for n in (100, 8000))

    assert short["max_batched_tokens"] <= 512 < 2048 <= long["max_batched_tokens"]
    assert long["cpu_moe_layers"] > short["cpu_moe_layers"]


def test_faster_ram_speeds_up_only_what_is_in_ram():
    def tpot(**more):
        return autotune.estimate(**DESKTOP | {"gpu": "rtx-4090"}, **more)["tpot_ms"]

    assert tpot(ram_gb_per_second=40) == tpot(ram_gb_per_second=80)
    assert tpot(cpu_moe_layers=48, ram="DDR5-5000 x1") == tpot(
        cpu_moe_layers=99, ram_gb_per_second=40
    )
    assert tpot(cpu_moe_layers=48, ram="DDR5-5000 x1") > 1.4 * tpot(
        cpu_moe_layers=48, ram="DDR5-5000"
    )


def test_what_vllm_cannot_hold_is_sent_to_llama_cpp_which_evens_out_the_cards():
    job = {"model": "gpt-oss-120b", "gpu": "rtx-4090", "gpus": 2}
    with pytest.raises(autotune.NothingFits, match="--engine llamacpp --precision mxfp4"):
        autotune.inference(**job)

    config = autotune.inference(**job, engine="llamacpp")

    first, second = map(int, autotune.export(config)["tensor-split"].split(","))
    assert first + second == config["gpu_layers"] == 37
    assert first - second == pytest.approx(config["cpu_moe_layers"], abs=2)
    with pytest.raises(autotune.InvalidInput, match="keeps weights in RAM"):
        autotune.export(config, "vllm")


def test_too_little_ram_is_answered_with_what_would_fit():
    job = DESKTOP | {"model": "llama-3.3-70b", "node_memory_gib": 24}
    with pytest.raises(autotune.NothingFits, match="q2_k file") as refusal:
        autotune.inference(**job)

    enough = int(re.search(r"with (\d+) GiB of RAM", str(refusal.value))[1])

    assert autotune.inference(**job | {"node_memory_gib": enough})["gpu_layers"] > 0


def test_an_apple_chip_gives_its_gpu_a_share_of_the_ram_and_only_serves():
    job = {"model": "qwen3-32b", "precision": "q4_k_m", "gpu": "Apple M4 Pro"}

    small, large = (autotune.inference(**job, node_memory_gib=gib) for gib in (24, 48))

    assert [c["evidence"]["figures"]["memory_limit_gib"] for c in (small, large)] == [16, 36]
    assert small["gpu_layers"] < large["gpu_layers"] == 65
    assert autotune.export(small)["n-gpu-layers"] == small["gpu_layers"]
    with pytest.raises(autotune.InvalidInput, match="only for serving"):
        autotune.search(model="gpt2", gpu="m4-pro", gpus=1)


def test_the_card_that_is_detected_is_used_and_the_ram_is_measured(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA GeForce RTX 4070 Ti SUPER", 1, 16, nvlink=False)

    config = autotune.inference("qwen3-14b", precision="q4_k_m", study="own")

    assert (config["gpu"], config["gpu_layers"]) == ("rtx-4070-ti-super", 41)
    assert "RAM was read at" in " ".join(config["evidence"]["assumptions"])
    monkeypatch.setattr(local_job, "measure_ram_gb_per_second", lambda: 12.3)
    assert autotune.inference("qwen3-14b", precision="q4_k_m", study="own")["gpu_layers"] == 41


def test_on_a_mac_its_own_chip_is_planned_for_and_may_be_measured(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", "")
    for module in (apple, local_job):
        monkeypatch.setattr(module, "this_chip", lambda: "Apple M2 Pro")
    job = {"model": "qwen3-0.6b", "precision": "q8_0"}

    assert autotune.inference(**job)["gpu"] == "m2-pro-19-core"
    with pytest.raises(autotune.InvalidInput, match="llama-server is not on PATH"):
        autotune.inference(**job, trials=1)


def test_without_a_gpu_the_threads_are_searched():
    job = DESKTOP | {"gpu": None, "gpus": 0, "node_cores": 16, "node_memory_gib": 64}

    config = autotune.inference(**job, measure=lambda c: 20 - abs(c["threads"] - 12), trials=12)

    assert (config["device"], config["gpu_layers"], config["threads"]) == ("cpu", 0, 12)
    assert autotune.export(config)["threads"] == 12


def test_a_command_is_credited_only_with_a_placement_that_it_was_told():
    told = ["echo", "12 tokens/s", "{max_batch}", "{cpu_moe_layers}", "{max_batched_tokens}"]
    run = DESKTOP | {"metric_regex": r"(\d+) tokens/s", "trials": 2, "gpu_layers": 99}

    assert autotune.inference(**run, command=told)["evidence"]["basis"] == "measured"
    with pytest.raises(autotune.InvalidInput, match="can be measured"):
        autotune.inference(**run, command=told[:3])


def test_a_batch_script_asks_for_the_ram_and_the_cores_that_the_experts_take():
    job = {"model": "gpt-oss-120b", "engine": "llamacpp", "gpu": "rtx-4090", "gpus": 1}

    script = str(autotune.export(autotune.inference(**job, node_cores=16), "slurm"))

    assert "--cpus-per-task=16" in script
    assert int(re.search(r"--mem=(\d+)M", script)[1]) > 59 * 1024


def test_a_study_of_a_file_is_exported_once_the_file_is_gone():
    pytest.importorskip("gguf")
    config = autotune.inference(write_gguf("model.gguf"), gpu="rtx-3060", gpus=1, study="own")
    os.remove("model.gguf")

    assert autotune.export(autotune.best("own")) == autotune.export(config)
    assert config["evidence"]["launch"][0].startswith("llama-server --model model.gguf")


@pytest.mark.parametrize("experts", ["-ncmoe 48", "-cmoe", "-ot '.ffn_.*_exps.=CPU'"])
def test_a_line_with_short_flags_is_read_and_changed_only_in_its_placement(experts):
    line = f"llama-server -m MODEL.gguf -ngl 99 {experts} -c 16384 -ctk q8_0 -ctv q8_0 --jinja"

    config, words = rewritten(line, **DESKTOP)

    baseline = config["evidence"]["baseline"]
    assert placed(baseline["settings"]) == (49, 48)
    assert baseline["gain"] > 1.2
    assert " ".join(words).count("-c 16384 -ctk q8_0 -ctv q8_0 --jinja") == 1
    assert not {"-cmoe", "-ot"} & set(words)
    again = rewritten(shlex.join(words), **DESKTOP)[0]["evidence"]["baseline"]["settings"]
    assert again == {key: config[key] for key in again}


def test_a_line_that_leaves_the_placement_to_fit_is_taken_as_fit_would_place_it():
    config, _ = rewritten("llama-server -m MODEL.gguf -c 8192 -np 2", **DESKTOP)

    baseline = config["evidence"]["baseline"]
    assert (
        1 <= baseline["figures"]["memory_limit_gib"] - baseline["figures"]["peak_memory_gib"] < 1.4
    )
    assert config["concurrency"] == config["max_batch"] == 2


def test_a_line_for_two_cards_gains_a_split_and_keeps_the_whole_context():
    job = {"model": "gpt-oss-120b", "gpu": "rtx-4090", "gpus": 2}

    config, words = rewritten("llama-server -m MODEL.gguf -ngl 99 -ncmoe 36 -c 0", **job)

    assert words[words.index("--tensor-split") + 1] == autotune.export(config)["tensor-split"]
    assert (words[words.index("-c") + 1], words[words.index("-ngl") + 1]) == ("131072", "99")


@pytest.mark.parametrize(
    "flag", ["-ot 'blk\\.[0-9]\\.ffn.*=CPU'", "-md draft.gguf", "--mmproj v.gguf"]
)
def test_a_line_that_takes_memory_which_is_not_counted_is_refused(flag):
    with pytest.raises(autotune.InvalidInput, match="does not predict"):
        rewritten(f"llama-server -m MODEL.gguf -ngl 99 {flag}", **DESKTOP)


@pytest.mark.skipif(os.name == "nt", reason="it is a POSIX script")
def test_the_example_moves_experts_onto_the_card(repo, scripts_on_path):
    subprocess.run([repo / "examples/llama_server/tune.sh"], check=True, capture_output=True)

    assert 15 < int(re.search(r"--n-cpu-moe (\d+)", Path("tuned/serve.sh").read_text())[1]) < 40


def logged_buffers(server, line):
    """Returns the MiB of each kind of buffer, from a server that is stopped once it has them."""
    # Repacking copies some of the mapped weights, and the log would count them twice.
    argv = [server, *shlex.split(line)[1:], "-lv", "4", "--no-repack", "--host", "./server.sock"]
    sizes = Counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for text in run.stdout:
            if found := re.search(r"(\w+) buffer size =\s+([\d.]+) MiB", text):
                sizes[found[1].lower()] += float(found[2])
            if "compute" in sizes:
                break
        run.kill()
    return sizes


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ({"vocab": 32000}, {"max_model_len": 2000}),
        ({"vocab": 32000, "tied": True}, {"max_batch": 4, "max_batched_tokens": 1024}),
        ({"ffn": 4096}, {"max_model_len": 32768, "kv_precision": "q8_0"}),
        ({"architecture": "qwen3moe", "experts": 16, "used": 4}, {"max_model_len": 1280}),
        ({"architecture": "gemma3", "layers": 6, "window": 512, "vocab": 65536}, {"max_batch": 2}),
    ],
)
def test_the_buffers_are_within_3_percent_of_a_real_servers_log(require, file, settings):
    server = llama_program("llama-server", require)
    model = write_gguf("model.gguf", **file)
    config = autotune.inference(model, gpus=0, ram_gb_per_second=50, threads=1, **settings)
    evidence = config["evidence"]

    logged = logged_buffers(server, evidence["launch"][0])

    assert evidence["figures"]["host_buffers_mib"] == pytest.approx(logged, rel=0.03, abs=0.006)


def test_the_published_runs_are_rows_of_estimate_and_of_validate(shared, cli):
    table = shared / "measured-runs/recent/local/llama-cpp-offload.csv"
    with table.open() as file:
        rows = [r for r in csv.DictReader(file) if r["status"] == "ok"]
    key = "output_tokens_per_second"

    errors = [abs(autotune.estimate(**r)[key] / float(r[key]) - 1) for r in rows if r[key]]
    scored = json.loads(cli("validate", table, "--json").stdout)

    assert statistics.median(errors) < 0.1
    assert sum(each["rows"] for each in scored["tables"]) == 144  # two are marked as suspect
    assert not scored["unpredicted"]
