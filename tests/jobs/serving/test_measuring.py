import json
import sys
from pathlib import Path

import pytest

import autotune
from autotune.jobs.serving.method import PRINTED, read_printed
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


def statuses(config):
    return [entry["status"] for entry in config["evidence"]["alternatives"]]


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


def test_a_server_that_is_slower_than_predicted_gets_a_batch_that_keeps_its_limit():
    def half_as_fast(config):
        found = autotune.estimate(**config)
        return {RATE: found[RATE] / 2, "tpot_ms": 2 * found["tpot_ms"]}

    job = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1, "max_tpot_ms": 40}
    config = autotune.inference(**job, measure=half_as_fast, trials=3)

    assert 30 < config["evidence"]["figures"]["tpot_ms"] <= 40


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
        ({"command": "bench", "set": {"block-size": [16, 32]}}, "an engine's flags"),
        ({"set": {"block-size": [16, 32]}, "trials": 0}, "trials have to choose"),
        ({"set": {"api-key": "sesame-street-42"}}, "is a secret"),
        ({"set": {"host": "elsewhere"}}, "listens on loopback"),
    ],
)
def test_a_way_of_measuring_that_cannot_work_is_refused_before_any_trial(how, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.inference(**REPORT | how)


def test_a_command_gets_its_gpus_as_indices_in_the_order_of_the_bus(monkeypatch):
    fake_nvml.install(monkeypatch, "NVIDIA A100-SXM4-40GB", 4, 40)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-33aa,GPU-11aa")
    program = 'echo "$CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES" >seen; echo "$0: 1"'

    autotune.inference(
        **REPORT | {"gpus": 2}, tp=2, pp=1, command=["sh", "-c", program, RATE], trials=1
    )

    assert Path("seen").read_text() == "PCI_BUS_ID 3,1\n"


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
