"""Trials of servers: stand-ins with known delays, and a real llama-server."""

import json
import os
import shlex
import shutil
from pathlib import Path

import psutil
import pytest

import autotune
from tests.gguf_files import write_gguf
from tests.specs.hardware import fake_nvml

RATE = "output_tokens_per_second"
SHORT = {"input_tokens": 8, "output_tokens": 6}  # a request takes the stand-in 90 ms
SHORT_FLAGS = ["--input-tokens", 8, "--output-tokens", 6]
# On CPU ranks, so that no GPU is looked for.
FAKED = SHORT | {"model": "gpt2", "gpus": 2, "device": "cpu", "replicas": 1, "concurrency": 2}
FAKED["layouts"] = [{"tp": 2}, {"tp": 1}]
OOM_TEXTS = {
    "vllm": "ValueError: No available memory for the cache blocks.",
    "sglang": "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
    "trtllm": "RuntimeError: Executor creation failed due to insufficient GPU memory.",
}


@pytest.fixture
def two_gpus(monkeypatch):
    """A job on a stand-in for NVML, since TensorRT-LLM refuses CPU ranks."""
    fake_nvml.install(monkeypatch, "NVIDIA A100-SXM4-40GB", 2, 40)
    return FAKED | {"tp": 2, "device": "cuda"}


def flat(text):
    return " ".join(text.split())


@pytest.mark.parametrize("engine", OOM_TEXTS)
def test_a_trial_starts_the_line_that_is_printed_and_stops_it(engines, logged, two_gpus, engine):
    config = autotune.inference(**two_gpus, engine=engine, trials=1)

    evidence, (start,) = config["evidence"], logged("line")
    assert evidence["ran"] == "server"
    assert evidence["figures"]["tpot_ms"] == pytest.approx(5, rel=0.4)
    *ours, host, address, port, _ = [Path(word).name for word in start["line"]]
    assert ours == [Path(word).name for word in shlex.split(evidence["launch"][0])[1:]]
    assert (host, address, port) == ("--host", "127.0.0.1", "--port")
    commands = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if str(engines) in command]


@pytest.mark.parametrize(("engine", "text"), OOM_TEXTS.items())
def test_an_engines_own_oom_message_is_recognised(engines, two_gpus, monkeypatch, engine, text):
    monkeypatch.setenv("FAKE_FAULT", text)

    with pytest.raises(autotune.NothingFits, match=r"\(oom\)"):
        autotune.inference(**two_gpus, engine=engine, trials=1)


WORKER = "(Worker_TP4 pid=446) ERROR 04-22 00:27:44 [multiproc_executor.py:857] "
VLLM_LOG = f"""{WORKER}Traceback (most recent call last):
{WORKER}  File "worker.py", line 1, in load
{WORKER}    retry_on("CUDA out of memory")
{WORKER}CAUSE
(APIServer pid=1) Traceback (most recent call last):
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
"""
NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error: unhandled system error\nLast error:\n"


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        ("RuntimeError: CUDA driver error: out of memory", r"\(oom\): RuntimeError"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", r"\(oom\)"),
        ("RuntimeError: Triton Error [HIP]:  Code: 2, Messsage: out of memory", r"\(oom\)"),
        (
            "ValueError: The model's max seq len (29000) is larger than the maximum number of "
            "tokens that can be stored in KV cache (16384).",
            r"\(oom\)",
        ),
        ("KeyError: 'qkv_proj'", r"\(failed\): KeyError: 'qkv_proj'"),
        *(
            (
                f"{NCCL_ERROR}Call to {call} failed with error Cannot allocate memory",
                r"\(failed\): the limit on locked memory",
            )
            for call in ("ibv_reg_mr", "ibv_reg_mr_iova2", "ibv_create_cq")
        ),
    ],
)
def test_the_root_cause_is_found_behind_vllms_prefixes(engines, monkeypatch, cause, expected):
    monkeypatch.setenv("FAKE_FAULT", VLLM_LOG.replace("CAUSE", cause))

    with pytest.raises(autotune.NothingFits, match=expected):
        autotune.inference(**FAKED | {"tp": 2}, engine="vllm", trials=1)


def test_a_gpu_in_use_is_retried_and_not_taken_for_an_oom(engines, monkeypatch):
    busy = "ValueError: Free memory on startup is less than desired GPU memory utilization"
    monkeypatch.setenv("FAKE_FAULT", busy)

    with pytest.raises(autotune.NothingFits, match=r"\(failed\): twice: another process"):
        autotune.inference(**FAKED | {"tp": 2}, engine="vllm", trials=1)


def test_a_server_that_runs_out_of_memory_under_load_is_an_oom(engines):
    with pytest.raises(autotune.NothingFits, match=r"\(oom\)"):
        autotune.inference(**FAKED, engine="vllm", set={"fault": "crash"}, trials=1)


def test_a_server_that_drops_requests_gives_no_figure(engines):
    with pytest.raises(autotune.NothingFits, match=r"\(failed\): \d+ of \d+ requests failed"):
        autotune.inference(**FAKED, engine="vllm", set={"fault": "drop"}, trials=1)


def test_a_named_engine_that_is_not_installed_is_not_replaced(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(autotune.InvalidInput, match=r"vllm is not on PATH.*--benchmark builtin"):
        autotune.inference(**FAKED, engine="vllm", trials=1)


def test_a_limit_that_the_server_breaks_is_never_called_held(engines, monkeypatch):
    monkeypatch.setenv("FAKE_TPOT_MS", "101")
    job = SHORT | {"model": "gpt2", "gpus": 1, "device": "cpu", "output_tokens": 2}

    with pytest.raises(autotune.NothingFits, match=r"takes 10\d.\d ms, over the limit of 60"):
        autotune.inference(**job, engine="vllm", request_rate=30, max_tpot_ms=60, trials=1)


def test_a_rate_gets_the_fleet_that_was_measured_to_hold_it(engines, logged, monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA A100-SXM4-40GB", 4, 40)
    job = SHORT | {"model": "gpt2", "gpus": 4, "tp": 1, "pp": 1, "max_batch": 4}  # 44 a second each

    config = autotune.inference(**job, request_rate=60, max_ttft_ms=400, trials=1)

    load, figures = config["evidence"]["load"], config["evidence"]["figures"]
    assert (config["replicas"], config["gpus"], load["held"]) == (2, 2, True)
    assert load["capacity_requests_per_second"] == pytest.approx(2 * 44, rel=0.2)
    (own,) = [each for each in config["evidence"]["loads"] if each["request_rate"] == 30]
    assert (figures["ttft_ms"], figures["tpot_ms"]) == (own["ttft_ms"], own["tpot_ms"])
    assert "--data-parallel-size 2 " in config["evidence"]["launch"][0]
    assert len(logged("line")) == 1


def test_the_loads_of_one_setting_share_a_start(engines, logged):
    job = SHORT | {"model": "gpt2", "gpus": 1, "device": "cpu", "engine": "vllm", "max_batch": 4}

    config = autotune.inference(**job, max_batched_tokens=2048, concurrency=[1, 4], trials=2)

    best = {n: each["evidence"] for n, each in config["evidence"]["by_batch"].items()}
    assert [each["basis"] for each in best.values()] == ["measured", "measured"]
    assert best["4"]["figures"][RATE] == pytest.approx(4 * best["1"]["figures"][RATE], rel=0.2)
    assert len(logged("line")) == 1


def test_replicas_on_a_cpu_run_together_on_their_own_cores(engines, logged, require):
    require(
        psutil.cpu_count(logical=False) > 1 and hasattr(os, "sched_getaffinity"), "needs 2 cores"
    )
    job = SHORT | {"model": "gpt2", "gpus": 2, "device": "cpu", "engine": "vllm", "tp": 1, "pp": 1}

    config = autotune.inference(**job, replicas=2, max_batch=1, concurrency=2, trials=1)

    first, second = (set(each["cpus"]) for each in logged("line"))
    assert first and second and not first & second
    assert config["evidence"]["figures"][RATE] == pytest.approx(2 * 6 / 0.09, rel=0.2)


def test_any_flag_is_searched_beside_the_layout_and_exported(engines, cli):
    draft = '{"method": "ngram", "num_speculative_tokens": 3}'
    job = ["--model", "gpt2", "--gpus", 1, "--device", "cpu", "--engine", "vllm", *SHORT_FLAGS]
    knobs = ["--set", f"speculative-config=,{draft}", "--set", "max-num-batched-tokens=4096"]

    cli("inference", *job, "--concurrency", 2, *knobs, "--trials", 2, "--study", "s")

    config = autotune.best("s")
    assert (config["set"], config["max_batched_tokens"]) == ({"speculative-config": draft}, 4096)
    assert autotune.export(config)["speculative-config"] == draft
    assert shlex.split(config["evidence"]["launch"][0])[-2:] == ["--speculative-config", draft]
    assert autotune.estimate(**config)["fits"]


def test_a_users_line_comes_back_with_its_layout_tuned_and_nothing_else(engines, logged, two_gpus):
    line = "vllm serve gpt2 --port 9 --max-num-seqs=1 --api-key sesame-street-42 --enforce-eager"

    config = autotune.inference(**SHORT, command=line, concurrency=4, trials=2, study="s")

    batch = f"--max-num-seqs {config['max_batch']}"
    tuned = line.replace("--max-num-seqs=1", batch).replace("sesame-street-42", "$API_KEY")
    assert " ".join(autotune.export(config)) == tuned
    assert config["evidence"]["baseline"]["gain"] == pytest.approx(4, rel=0.2)
    assert "--max-num-seqs=1" in logged("line")[0]["line"]
    assert not [
        f for f in Path("studies").rglob("*") if f.is_file() and b"sesame" in f.read_bytes()
    ]


def test_a_line_that_cannot_be_planned_is_refused_as_a_baseline_but_can_be_tuned(engines, cli):
    line = ["vllm", "serve", "my/own", "--speculative-config", "{}", "--ttft-ms", "40"]
    planned = ["--model", "gpt2", "--baseline", shlex.join(line)]

    refused = cli("inference", *planned)
    knob = ["--set", "ttft-ms=40,400", "--concurrency", 8, "--trials", 2, "--study", "s"]
    shown = cli("inference", *SHORT_FLAGS, *knob, "--", *line)

    assert refused.exit_code == 2 and "speculative decoding" in refused.stderr
    assert "Keep what you have" in flat(shown.stdout)
    assert autotune.export(autotune.best("s"), "baseline") == line
    assert cli("report", "s").exit_code == 0


def test_a_running_server_gets_its_latencies_and_its_capacity(serve, cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame-street-42")
    url = serve("--max-num-seqs", 4, "--api-key", "sesame-street-42") + "/v1/"

    shown = cli("inference", "--url", url, *SHORT_FLAGS, "--request-rate", 25, "--json")

    load = json.loads(shown.stdout)["evidence"]["load"]
    assert (shown.exit_code, load["held"]) == (0, True)
    assert load["capacity_requests_per_second"] == pytest.approx(44, rel=0.2)
    assert load["at_this_rate"]["figures"]["tpot_ms"] == pytest.approx(10, rel=0.2)
    assert not [
        f for f in Path("studies").rglob("*") if f.is_file() and b"sesame" in f.read_bytes()
    ]


def test_a_running_server_that_misses_its_limit_exits_with_1(serve, cli):
    limit = ["--request-rate", 30, "--max-tpot-ms", 5]

    shown = cli("inference", "--url", serve(), *SHORT_FLAGS, *limit)

    assert shown.exit_code == 1
    assert "30.0 requests/s are NOT held" in flat(shown.stdout)
    assert "over the limit of 5 ms" in flat(shown.stdout)


def test_a_wrong_key_is_named_as_the_cause_and_never_shown(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")

    with pytest.raises(autotune.NothingFits, match=r"HTTP 401.*Bearer \*\*\*"):
        autotune.inference(url=serve("--api-key", "right"), **SHORT)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"tp": 2}, "leave out tp"),
        ({"set": {"block-size": [16]}}, "leave out set"),
        ({"trials": 0}, "trials cannot be 0"),
        ({"request_rate": 1, "concurrency": 1}, "either"),
    ],
)
def test_url_refuses_what_it_cannot_do_and_sends_nothing(serve, logged, more, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.inference(url=serve(), **more)

    assert not logged("prompt")


def test_a_real_llama_server_is_tuned(require, monkeypatch):
    bench = os.environ.get("LLAMA_BENCH") or shutil.which("llama-bench")
    require(bench, "needs llama-server beside llama-bench, on PATH or in LLAMA_BENCH")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(bench).parent}")
    job = {"input_tokens": 16, "output_tokens": 16, "device": "cpu", "threads": 1, "concurrency": 8}

    config = autotune.inference(
        write_gguf("tiny.gguf", tokenizer=True), **job, max_batch=[1, 8], trials=2
    )

    evidence = config["evidence"]
    assert (evidence["ran"], evidence["trials"]) == ("server", {"ok": 2})
    assert f"--parallel {config['max_batch']}" in evidence["launch"][0]
    rival = evidence["alternatives"][0]
    assert {config["max_batch"], rival["settings"]["max_batch"]} == {1, 8}
    assert rival["basis"] == evidence["basis"] == "measured"
    assert evidence["figures"]["errors"] == 0 and evidence["figures"]["requests"] >= 32
