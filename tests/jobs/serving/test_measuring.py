import json
import os
import sys
from pathlib import Path

import psutil
import pytest

import autotune
from autotune.frameworks.engines.benchmark import PRINTED, read_printed
from tests.specs.hardware import fake_nvml

RATE = "output_tokens_per_second"
REPORT = {
    "model": "llama-2-7b",
    "gpus": 4,
    "gpu": "a100-40gb",
    "input_tokens": 26,
    "output_tokens": 1000,
    "concurrency": 16,
}
TINY = {"model": "stories260K", "gpus": 2, "device": "cpu", "input_tokens": 8, "output_tokens": 6}
# On CPU ranks, so that no GPU is looked for.
FAKED = TINY | {"model": "gpt2", "layouts": [{"tp": 2}, {"tp": 1}], "replicas": 1, "concurrency": 2}
OOM_TEXTS = {
    "vllm": "ValueError: No available memory for the cache blocks.",
    "sglang": "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
    "trtllm": "RuntimeError: Executor creation failed due to insufficient GPU memory.",
}


def statuses(config):
    return [entry["status"] for entry in config["evidence"]["alternatives"]]


@pytest.fixture
def engines(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    source = Path(__file__).with_name("fake_engine.py").read_text()
    for name in ("vllm", "sglang", "trtllm-bench", "python"):
        (folder / name).write_text(f"#!{sys.executable} -S\n{source}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def two_gpus(monkeypatch):
    """A job on a stand-in for NVML, since TensorRT-LLM refuses CPU ranks."""
    fake_nvml.install(monkeypatch, "NVIDIA A100-SXM4-40GB", 2, 40)
    return FAKED | {"tp": 2, "device": "cuda"}


def test_measurements_overrule_the_prediction():
    def with_broken_links(config):
        return autotune.estimate(**config)[RATE] / config["tp"] ** 2

    config = autotune.inference(**REPORT, measure=with_broken_links, trials=5)

    evidence = config["evidence"]
    assert (config["tp"], config["replicas"], evidence["basis"]) == (1, 4, "measured")
    assert evidence["figures"][RATE] == pytest.approx(evidence["predicted"][RATE])
    assert "time" not in evidence["figures"]
    assert {row["basis"] for row in evidence["splits"]} == {"predicted"}


def test_a_study_resumes_without_repeating_a_trial_and_refuses_another_job():
    calls = []

    def measure(config):
        calls.append((config["tp"], config["pp"]))
        return 100.0 * config["pp"]

    autotune.inference(**REPORT, measure=measure, trials=2, study="s")
    autotune.inference(**REPORT, measure=measure, trials=3, study="s")

    assert len(set(calls)) == len(calls) == 3
    with pytest.raises(autotune.InvalidInput, match="output_tokens"):
        autotune.inference(**REPORT | {"output_tokens": 9}, measure=measure, study="s")


def test_an_oom_rules_out_every_larger_batch_of_that_split():
    batches = []

    def measure(config):
        batches.append(config["max_batch"])
        if config["max_batch"] > 24:
            raise MemoryError
        return 10.0 * config["max_batch"]

    job = REPORT | {"gpus": 1, "concurrency": None}
    config = autotune.inference(**job, measure=measure, trials=6)

    assert config["max_batch"] == 24
    too_large = [batch for batch in batches if batch > 24]
    assert too_large == sorted(set(too_large), reverse=True)


def test_a_measured_latency_over_the_limit_cannot_win():
    def measure(config):
        return {RATE: 100.0 * config["tp"], "tpot_ms": 99 if config["tp"] == 4 else 5}

    config = autotune.inference(**REPORT, measure=measure, max_tpot_ms=30, trials=4)

    assert config["tp"] == 2
    assert "rejected" in statuses(config)


def test_a_limit_that_no_trial_reported_on_is_said_to_be_predicted_only():
    config = autotune.inference(**REPORT, measure=lambda config: 1.0, max_tpot_ms=30, trials=1)

    assert "prediction only" in " ".join(config["evidence"]["warnings"])


def test_the_load_is_judged_by_the_measured_capacity():
    config = autotune.inference(**REPORT, measure=lambda config: 500.0, request_rate=1, trials=1)

    load = config["evidence"]["load"]
    assert (load["held"], load["capacity_requests_per_second"]) == (False, 0.5)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "Throughput: 2.1 requests/s, 2154.6 total tokens/s, 2100.00 output tokens/s",
            {RATE: 2100},
        ),
        ("Output token throughput (tok/s):         812.50    ", {RATE: 812.5}),
        ("Peak output token throughput (tok/s):    999.00", {}),
        ("Total token throughput (tok/s):          4000.00", {}),
        ("Total Output Throughput (tokens/sec):    1,234.5", {RATE: 1234.5}),
        ("Per GPU Output Throughput (tps/gpu):     300.1", {}),
        ("Mean TPOT (ms):                          9.75", {"tpot_ms": 9.75}),
        ('{"output_tokens_per_second": 1e3, "ttft_ms": 7}', {RATE: 1000, "ttft_ms": 7}),
    ],
)
def test_only_generated_tokens_are_read_from_a_commands_output(line, expected):
    assert read_printed(line, PRINTED) == expected


def test_a_command_without_replicas_runs_one_and_is_scaled_up():
    program = "import sys; print('speed', 10 * int(sys.argv[2]), 'tok/s')"
    command = [sys.executable, "-c", program, "{tp}", "{concurrency}"]

    config = autotune.inference(
        **REPORT, tp=2, command=command, metric_regex=r"speed (\S+)", trials=1
    )

    assert (config["pp"], config["replicas"]) == (1, 2)
    assert config["evidence"]["figures"][RATE] == 2 * 10 * 8
    assert "One replica was measured" in " ".join(config["evidence"]["warnings"])


def test_a_command_gets_the_exported_file_and_can_be_checked_again(cli):
    program = "import sys; print('output_tokens_per_second:', open(sys.argv[1]).read().split()[1])"
    command = [sys.executable, "-c", program, "{vllm_config}"]

    config = autotune.inference(**REPORT, command=command, trials=1, study="s")

    assert config["evidence"]["figures"][RATE] == config["tp"] == 4
    assert json.loads(cli("check", "s", "--json").stdout)["verdict"] == "holds"


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"command": "bench --tp {pt}"}, "unknown placeholder"),
        ({"command": "bench {tp}", "concurrency": None}, "not told the batch"),
        ({"command": "bench", "metric_regex": "tok/s"}, "needs a group"),
        ({"command": "bench", "tp": [2, 4]}, "needs {tp} and {pp}"),
        ({"command": "bench", "measure": print}, "only one of"),
        ({"benchmark": "engine", "engine": "llamacpp"}, "no benchmark of llama.cpp"),
    ],
)
def test_a_way_of_measuring_that_cannot_work_is_refused_before_any_trial(how, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.inference(**REPORT | how)


@pytest.mark.parametrize("engine", OOM_TEXTS)
def test_an_installed_engine_is_measured_by_its_own_benchmark(engines, two_gpus, engine):
    config = autotune.inference(**two_gpus, engine=engine, trials=1)

    figures = config["evidence"]["figures"]
    assert (figures[RATE], figures["ttft_ms"], figures["tpot_ms"]) == (200, 50, 5)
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


def test_a_command_gets_its_gpus_as_indices_in_the_order_of_the_bus(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA A100-SXM4-40GB", 4, 40)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-33aa,GPU-11aa")
    program = 'echo "$CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES" >seen; echo "$0: 1"'

    autotune.inference(
        **REPORT | {"gpus": 2}, tp=2, pp=1, command=["sh", "-c", program, RATE], trials=1
    )

    assert Path("seen").read_text() == "PCI_BUS_ID 3,1\n"


def test_a_gpu_in_use_is_retried_and_not_taken_for_an_oom(engines, monkeypatch):
    busy = "ValueError: Free memory on startup is less than desired GPU memory utilization"
    monkeypatch.setenv("FAKE_FAULT", busy)

    with pytest.raises(autotune.NothingFits, match=r"\(failed\): twice: another process"):
        autotune.inference(**FAKED | {"tp": 2}, engine="vllm", trials=1)


def test_a_benchmark_that_lost_requests_gives_no_figure(engines, monkeypatch):
    monkeypatch.setenv("FAKE_DROPPED", "1")

    with pytest.raises(autotune.NothingFits, match="only 5 of 6 requests completed"):
        autotune.inference(**FAKED, engine="vllm", trials=1)


def test_the_built_in_decoder_is_measured_on_real_ranks(cli):
    flags = [word for key, value in TINY.items() for word in (f"--{key.replace('_', '-')}", value)]
    more = ["--engine", "vllm", "--benchmark", "builtin", "--concurrency", 4, "--trials", 3]

    shown = cli("inference", *flags, *more, "--study", "s")

    evidence = autotune.best("s")["evidence"]
    figures = evidence["figures"]
    assert evidence["basis"] == "measured"
    assert set(evidence["trials"]) <= {"ok", "slow"}
    assert figures["ttft_ms"] > 0 and figures["tpot_ms"] > 0 and figures["peak_memory_gib"] < 0.5
    text = " ".join(shown.stdout.split())
    assert "with the built-in decoder" in text and "stood in for vLLM" in text


def test_a_real_lack_of_memory_in_the_decoder_is_an_oom():
    # It keeps its cache in fp32, so it needs four times what an fp8 cache is predicted to.
    job = TINY | {"gpus": 1, "output_tokens": 500, "memory_limit": "64MiB", "kv_precision": "fp8"}

    with pytest.raises(autotune.NothingFits, match=r"\(oom\)"):
        autotune.inference(**job, max_batch=200, trials=1)
