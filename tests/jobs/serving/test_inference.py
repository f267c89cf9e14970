import json
import subprocess
from itertools import pairwise

import pytest

import autotune

REPORT = {
    "model": "llama-2-7b",
    "gpus": 4,
    "gpu": "a100-40gb",
    "input_tokens": 26,
    "output_tokens": 1000,
}
CHAT = {"model": "llama-3-8b", "gpus": 4, "gpu": "h100", "input_tokens": 1000, "output_tokens": 200}
RATE = "output_tokens_per_second"


def split_of(config):
    return config["tp"], config["pp"], config["replicas"]


def flags(job):
    return [word for key, value in job.items() for word in (f"--{key.replace('_', '-')}", value)]


def test_the_report_is_answered_with_tp_and_told_why_a_pipeline_did_not_help():
    config = autotune.inference(**REPORT, concurrency=16, pp=[1, 2, 4])

    evidence = config["evidence"]
    assert (*split_of(config), config["max_batch"], evidence["basis"]) == (4, 1, 1, 32, "predicted")
    table = {split_of(row["settings"])[:2]: row["figures"] for row in evidence["splits"]}
    assert set(table) == {(1, 1), (2, 1), (4, 1), (1, 2), (1, 4), (2, 2)}
    why = " ".join(evidence["why"])
    assert "one after another" in why
    assert f"reading them takes {table[1, 4]['time']['weights']:.1f} ms" in why
    assert f"{table[1, 4][RATE] / table[1, 1][RATE]:.2f}x" in why
    assert "with 64 in flight, pp 4" in why


def test_unasked_about_pp_the_answer_only_sets_the_winner_against_the_runner_up():
    evidence = autotune.inference(**REPORT, concurrency=16)["evidence"]

    assert len(evidence["why"]) == 2
    assert "The runner-up is 2 replicas of tp 2" in evidence["why"][1]
    assert "one after another" in " ".join(evidence["lesson"])


def test_the_lesson_names_a_pipeline_of_split_layers_in_full():
    job = CHAT | {"model": "llama-3-70b", "gpu": "a100-40gb", "gpus": 8, "concurrency": 16}

    lesson = " ".join(autotune.inference(**job)["evidence"]["lesson"])

    assert "At tp 4 x pp 2, reading them" in lesson


@pytest.mark.parametrize("baseline", ["tp=2,pp=2", {"tp": 2, "pp": 2, "max_batch": 64}])
def test_a_baseline_gets_the_same_load_and_its_gain_is_told(baseline, cli):
    evidence = autotune.inference(**REPORT, concurrency=16, baseline=baseline, study="s")[
        "evidence"
    ]

    alone = autotune.estimate(**REPORT, tp=2, pp=2, max_batch=16)[RATE]
    assert evidence["baseline"]["figures"][RATE] == pytest.approx(alone)
    assert evidence["baseline"]["gain"] == pytest.approx(evidence["figures"][RATE] / alone)
    assert f"The best is predicted to be {evidence['baseline']['gain']:.2f}x" in " ".join(
        cli("show", "s").stdout.split()
    )


def test_a_baseline_that_breaks_a_limit_has_no_gain_and_one_that_can_run_is_measured_first():
    job = REPORT | {"concurrency": 16, "baseline": "pp=4"}
    seen = []

    slow = autotune.inference(**job, max_tpot_ms=10)["evidence"]["baseline"]
    measured = autotune.inference(
        **job, measure=lambda c: seen.append(c["pp"]) or c["tp"], trials=2
    )

    assert (slow["gain"], slow["status"]) == (None, "rejected")
    assert (seen[0], measured["evidence"]["baseline"]["gain"]) == (4, measured["tp"])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "job",
    [
        CHAT | {"tp": 2, "pp": 1, "max_model_len": 4096, "gpu_memory_utilization": 0.8},
        {"model": "deepseek-v3", "gpu": "h200", "gpus": 8, "ep": 8, "attention_dp": 8},
    ],
)
def test_our_own_launch_line_reads_back_as_the_layout_that_made_it(job, engine):
    config = autotune.inference(**job, engine=engine)

    same = {
        key: job[key] for key in ("model", "gpu", "input_tokens", "output_tokens") if key in job
    }
    again = autotune.inference(**same, baseline=config["evidence"]["launch"][0])

    baseline = again["evidence"]["baseline"]
    assert baseline["settings"].items() <= config.items()
    assert baseline["figures"][RATE] == pytest.approx(config["evidence"]["figures"][RATE], rel=0.01)


@pytest.mark.parametrize(
    "job",
    [
        {"model": "deepseek-v3", "gpu": "h200", "gpus": 16},
        {"model": "qwen2.5-72b", "gpu": "h100", "gpus": 2, "engine": "trtllm"},
        CHAT | {"gpus": 16, "request_rate": 90, "max_ttft_ms": 500, "percentile": 99},
    ],
)
def test_the_plain_answer_fits_one_screen(job, cli):
    lines = cli("inference", *flags(job), "--trials", 0).stdout.splitlines()

    assert 20 < sum(max(1, -(-len(line) // 80)) for line in lines) <= 40


def test_the_config_is_stored_and_can_be_estimated_again():
    config = autotune.inference(**REPORT, concurrency=16, study="report")

    assert autotune.best("report") == config
    assert autotune.estimate(**config)[RATE] == config["evidence"]["figures"][RATE]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        pytest.param(CHAT | {"concurrency": 1}, (4, 1, 1), id="one sequence: tp"),
        pytest.param(CHAT | {"concurrency": 512}, (1, 1, 4), id="a large batch: replicas"),
        pytest.param(CHAT | {"gpu": "l40s", "concurrency": 128}, (1, 1, 4), id="PCIe: replicas"),
        pytest.param(
            CHAT | {"model": "llama-3.1-405b", "gpus": 16, "concurrency": 128},
            (8, 2, 1),
            id="two nodes: a stage on each",
        ),
    ],
)
def test_the_winner_is_not_always_the_largest_tp(job, expected):
    assert split_of(autotune.inference(**job)) == expected


def test_over_pcie_a_loaded_pipeline_beats_tensor_parallelism():
    # As on the 8 x L4 of substratus.ai, where tp 2 x pp 4 beat tp 4 x pp 2.
    job = {"model": "llama-3.1-70b", "gpus": 8, "gpu": "l4", "precision": "fp8", "replicas": 1}

    config = autotune.inference(**job, input_tokens=256, output_tokens=200)

    table = {split_of(row["settings"])[:2]: row["figures"] for row in config["evidence"]["splits"]}
    assert table[2, 4][RATE] > table[4, 2][RATE] > table[8, 1][RATE]
    assert config["pp"] > 1


def test_pins_narrow_the_winner_but_not_the_one_replica_table():
    config = autotune.inference(**REPORT, tp=[1, 2], pp="2", max_batch=8)

    assert (config["pp"], config["max_batch"]) == (2, 8)
    assert config["concurrency"] == 8 * config["replicas"]
    assert len(config["evidence"]["splits"]) == 6


def test_a_space_file_narrows_and_a_flag_overrides_it(tmp_path):
    (tmp_path / "space.yaml").write_text("tp: [1, 2]\nreplicas: 1\nmax_batch: 4\n")

    config = autotune.inference(**REPORT, space="space.yaml", pp=1, max_batch=6)

    assert (*split_of(config), config["max_batch"]) == (2, 1, 1, 6)


@pytest.mark.parametrize(("limit", "most"), [("tpot_ms", 15), ("ttft_ms", 250)])
def test_a_latency_limit_gives_the_largest_batch_that_keeps_it(limit, most):
    config = autotune.inference(**CHAT, **{f"max_{limit}": most})

    one_more = config | {"max_batch": config["max_batch"] + 1, "concurrency": None}
    assert config["evidence"]["figures"][limit] <= most < autotune.estimate(**one_more)[limit]


def test_a_searched_batch_stops_at_what_the_kv_cache_holds():
    config = autotune.inference(**REPORT | {"gpus": 1})

    assert config["max_batch"] == config["evidence"]["figures"]["kv_capacity"] < 64


def test_the_frontier_trades_latency_for_throughput_and_nothing_lies_beyond_it():
    evidence = autotune.inference(**CHAT)["evidence"]

    points = [(row["figures"]["tpot_ms"], row["figures"][RATE]) for row in evidence["frontier"]]
    assert len(points) > 10
    assert all(a[0] <= b[0] and a[1] < b[1] for a, b in pairwise(points))
    assert points[-1][1] == evidence["figures"][RATE]


@pytest.mark.parametrize("pinned", [{"max_tpot_ms": 15}, {"concurrency": 400}])
@pytest.mark.parametrize(("rate", "held"), [(30, True), (130, False)])
def test_a_request_rate_is_held_or_not_and_the_fewest_gpus_just_hold_it(rate, held, pinned):
    def load_on(gpus):
        job = CHAT | pinned | {"gpus": gpus, "request_rate": rate}
        return autotune.inference(**job)["evidence"]["load"]

    load = load_on(4)

    assert load["held"] is held
    assert (load["fewest_gpus"] <= 4) is held
    assert load_on(load["fewest_gpus"])["held"]
    assert not load_on(load["fewest_gpus"] - 1)["held"]


def test_several_concurrencies_each_get_their_best():
    by_batch = autotune.inference(**CHAT, concurrency="1,512")["evidence"]["by_batch"]

    assert {count: best["tp"] for count, best in by_batch.items()} == {"1": 4, "512": 1}


def test_a_concurrency_that_cannot_keep_the_limit_is_named():
    evidence = autotune.inference(**CHAT, concurrency=[4, 4000], max_ttft_ms=200)["evidence"]

    assert list(evidence["by_batch"]) == ["4"]
    assert "Concurrency 4000 has no predicted layout" in evidence["warnings"][-1]


def test_a_replica_is_never_laid_across_two_nodes_that_it_would_fit_in():
    config = autotune.inference(**CHAT | {"gpus": 12}, gpus_per_node=6, tp=4, pp=1)

    assert config["replicas"] == 2
    assert "4 of the 12 GPUs idle" in " ".join(config["evidence"]["warnings"])


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"model": "llama-3.1-405b"}, "weights alone take 189 GiB.*would take 16 GPUs"),
        ({"max_tpot_ms": 0.5}, "over the limit of 0.5 ms"),
    ],
)
def test_no_answer_names_the_nearest_miss(job, message):
    with pytest.raises(autotune.NothingFits, match=message):
        autotune.inference(**CHAT | job)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"tp": 3}, "32 heads do not split.*nearest valid split is tp 4"),
        ({"tp": 2, "pp": 1, "replicas": 3}, "room for 2 such replicas"),
        ({"concurency": 3}, "Did you mean concurrency"),
        ({"max_tpot_ms": -1}, "above 0"),
        ({"max_batch": range(1, 1000)}, "the limit is 500"),
        ({"layouts": [{"tp": 2}]}, r"layouts\[0\]: Say how many"),
        ({"trials": 2}, "Cannot run trials"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(wrong, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.inference(**CHAT | wrong)


def test_the_command_prints_the_table_the_reason_and_the_launch_line(cli):
    arguments = [*flags(REPORT), "--concurrency", 16, "--trials", 0, "--study", "s"]

    shown = cli("inference", *arguments)

    assert shown.exit_code == 0
    text = " ".join(shown.stdout.split())
    for part in ("Best tp 4", "predicted", "The best layouts", "The runner-up"):
        assert part in text
    assert "vllm serve meta-llama/Llama-2-7b-hf --tensor-parallel-size 4" in text
    wide = [line for line in shown.stdout.splitlines() if len(line) > 80]
    assert all(line.startswith("Launch") for line in wide)
    assert cli("show", "s").stdout == shown.stdout
    assert json.loads(cli("inference", *arguments, "--json").stdout) == autotune.best("s")


def test_the_command_says_whether_a_load_is_held(cli):
    shown = cli("inference", *flags(CHAT), "--request-rate", 900, "--trials", 0)

    assert "900 requests/s are NOT held" in shown.stdout
    assert "fewest GPUs" in " ".join(shown.stdout.split())


def test_the_estimate_command_breaks_a_serving_layout_down(cli):
    shown = cli("estimate", *flags(REPORT), "--tp", 4, "--max-batch", 16)

    assert shown.exit_code == 0
    assert all(part in shown.stdout for part in ("reading weights", "all-reduces", "KV cache"))


def test_the_example_answers_the_tensorrt_llm_report(repo, scripts_on_path):
    script = repo / "examples/trtllm_pipeline/tune.sh"

    printed = subprocess.check_output([script, "--trials", "0"])

    assert b"trtllm-serve meta-llama/Llama-2-7b-hf --tp_size 4 --pp_size 1" in printed


def test_request_past_the_models_limit_gets_a_warning():
    job = {"model": "llama-2-7b", "gpus": 1, "concurrency": 1}
    job |= {"input_tokens": 4000, "output_tokens": 200}

    for warnings in (
        autotune.inference(**job)["evidence"]["warnings"],
        autotune.estimate(**job)["warnings"],
    ):
        assert "4,200 tokens are past the model's own limit of 4,096" in " ".join(warnings)


def test_request_past_learned_positions_is_refused(tmp_path):
    config = '{"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 99}'
    (tmp_path / "config.json").write_text(config)

    with pytest.raises(autotune.InvalidInput, match="has learned 1024 positions"):
        autotune.inference(model=tmp_path, gpus=1, input_tokens=1000, output_tokens=25)
