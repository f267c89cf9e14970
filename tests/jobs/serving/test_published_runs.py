import csv
import json
import statistics

import pytest

import autotune

NOT_INPUTS = ("source", "sweep", "status", "output_tokens_per_second", "ttft_ms", "tpot_ms")


@pytest.fixture
def folder(shared):
    return shared / "measured-runs" / "inference"


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def predicted(row, **more):
    if (row.get("source"), row["engine"]) == ("argonne", "vllm"):  # a release of 2024
        more["async_scheduling"] = False
    return autotune.estimate(**{k: v for k, v in row.items() if k not in NOT_INPUTS}, **more)


def error(row, **more):
    ratio = predicted(row, **more)["output_tokens_per_second"] / float(row[NOT_INPUTS[3]])
    return abs(ratio - 1)


@pytest.mark.parametrize(
    ("table", "most"),
    [
        ("aiconfigurator", 0.1),
        ("argonne", 0.15),
        ("fastertransformer", 0.15),
        ("trtllm-docs", 0.15),
        ("../recent/inference/aiconfigurator-qwen", 0.1),
        ("../recent/inference/inferencex", 0.12),
        ("../recent/inference/trtllm-overview", 0.12),
        ("../recent/inference/llama-cpp", 0.2),
    ],
)
def test_the_shipped_constants_fit_each_table_and_call_no_real_run_oom(folder, table, most):
    ran = [row for row in rows_of(folder / f"{table}.csv") if row["status"] == "ok"]

    found = [(predicted(row), float(row[NOT_INPUTS[3]])) for row in ran[:: 1 + len(ran) // 150]]

    assert statistics.median(abs(each[NOT_INPUTS[3]] / real - 1) for each, real in found) <= most
    assert all(each["fits"] for each, _ in found)


def test_the_published_ooms_are_foreseen(folder):
    lost = [row for row in rows_of(folder / "fastertransformer.csv") if row["status"] == "oom"]

    assert sum(predicted(row)["fits"] for row in lost) <= 1 < len(lost)


@pytest.mark.parametrize(("batch", "winner"), [("1", "32"), ("256", "8")])
def test_a_pipeline_across_nodes_wins_at_the_large_batch_only_as_it_was_measured(
    folder, batch, winner
):
    rivals = [
        row
        for row in rows_of(folder / "fastertransformer.csv")
        if (row["layers"], row["input_tokens"], row["max_batch"]) == ("105", "128", batch)
        and row["status"] == "ok"
    ]

    assert max(rivals, key=lambda row: float(row["output_tokens_per_second"]))["tp"] == winner
    assert max(rivals, key=lambda row: predicted(row)["output_tokens_per_second"])["tp"] == winner


def test_calibrating_on_a_slower_engine_corrects_estimates_and_validation(cli, tmp_path):
    job = {"model": "llama-3-8b", "gpu": "h100", "engine": "other", "output_tokens": 200}
    rows = [
        job | {"input_tokens": 100, "tp": tp, "max_batch": batch}
        for tp in (1, 2, 4)
        for batch in (1, 8, 32)
    ]
    for row in rows:  # an engine that spends 3 ms more on every step
        seconds = autotune.estimate(**row)["request_seconds"] + 0.003 * 200
        row["output_tokens_per_second"] = row["max_batch"] * 200 / seconds
    with (tmp_path / "runs.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)

    assert cli("calibrate", "runs.csv", "--out", "profile.yaml").exit_code == 0

    assert statistics.median(map(error, rows)) > 0.4
    assert statistics.median(error(row, profile="profile.yaml") for row in rows) < 0.1
    assert cli("validate", "runs.csv", "--profile", "profile.yaml", "--plot", "none").exit_code == 0
    table = json.loads(cli("estimate", "--table", "runs.csv", "--json").stdout)
    assert [each["max_batch"] for each in table] == [row["max_batch"] for row in rows]
