import csv
import json
from pathlib import Path

import pytest

import autotune
from autotune.jobs.calibration.kernels import read_timings

MATMULS = "gpu,dtype,m,n,k,microseconds\nh100,bf16,4096,4096,4096,190\nh100,fp8,16,8192,8192,31\n"
# The targets for shapes left out, which benchmarks/kernel_accuracy.py scores. Here the shipped fit
# is held to them on its own rows, so that a formula cannot drift from its constants.
TARGETS = {"matmul": 0.1, "attention": 0.12, "decode attention": 0.12, "experts": 0.2}
TARGETS["collectives from 1 MiB"] = 0.2


def validated(cli, *args):
    result = cli("validate", *args, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["kernels"]


@pytest.mark.parametrize("table", ["matmul", "attention", "experts", "collectives"])
def test_the_shipped_constants_explain_the_published_kernels(cli, shared, table):
    scores = validated(cli, shared / "measured-runs/recent/kernels" / f"{table}.csv")["scores"]

    missed = [e["gpu"] for e in scores if e["error"] > TARGETS.get(e["operation"], 1)]

    assert len(scores) > 6
    assert missed == (["l40s-48gb"] if table == "collectives" else [])  # a host with slow PCIe


def test_a_table_as_a_spreadsheet_saves_it_scores_the_same(cli):
    Path("clean.csv").write_text(MATMULS)
    messy = "My kernels\n\n" + MATMULS.upper().replace(",", ";").replace("\n", "\r\n;;;;;\r\n")
    Path("messy.csv").write_text(messy, encoding="utf-8-sig")

    assert validated(cli, "messy.csv")["scores"] == validated(cli, "clean.csv")["scores"]
    assert "Kernels: median errors" in cli("validate", "clean.csv").stdout


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (MATMULS.replace("fp8", "fp7"), "line 3: Unknown dtype 'fp7'"),
        (MATMULS.replace(",190", ",0"), "line 2: microseconds must be"),
        (MATMULS.replace("16,8192", ",8192"), "m is missing"),
        ("gpu,m,microseconds\nh100,4,5\n", "does not say which"),
        ("gpu,operation,ranks,nodes,bytes,microseconds\nh100,send,2,2,8,9\n", "inter_node_gbps"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(cli, table, message):
    Path("bad.csv").write_text(table)

    result = cli("validate", "bad.csv")

    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("queries", "causal", "window", "keys"),
    [
        (1000, "true", 0, 500),
        (1000, "false", 0, 1000),
        (1000, "true", 100, 95),
        (200, "true", 0, 900),
    ],
)
def test_a_mask_and_a_window_limit_the_keys_that_a_query_sees(queries, causal, window, keys):
    header = "gpu,phase,q_tokens,kv_tokens,heads,head_dim,causal,window,microseconds\n"
    Path("a.csv").write_text(header + f"h100,prefill,{queries},1000,8,128,{causal},{window},50\n")

    assert read_timings(["a.csv"])[0][0].work.keys == keys


def test_slow_matmuls_slow_that_gpus_training_and_serving_and_no_others(cli):
    with Path("slow.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["gpu", "timing", "m", "n", "k", "microseconds"])
        for m, n in [(4096, 4096), (8192, 4096), (8192, 14336), (16384, 8192)]:
            writer.writerow(["h100", "sustained", m, n, 4096, 2 * m * n * 4096 / 330e6])

    result = json.loads(cli("calibrate", "slow.csv", "--out", "p.yaml", "--json").stdout)

    def slowdown(figure, **job):
        slow, usual = (
            autotune.estimate(model="llama-2-7b", **job, profile=each)[figure]
            for each in ("p.yaml", None)
        )
        return slow / usual

    trained = {"gpus": 8, "zero": 3, "micro_batch": 1, "global_batch": 64, "seq_len": 4096}
    served = {"input_tokens": 4000, "output_tokens": 2, "max_batch": 1}
    assert result["errors"][0]["after"] < 0.03 < 0.4 < result["errors"][0]["before"]
    assert 1.4 < slowdown("step_seconds", gpu="h100", **trained) < 2.1
    assert 1.3 < slowdown("ttft_ms", gpu="h100", **served) < 2.1
    assert slowdown("step_seconds", gpu="h200", **trained) == 1


def test_a_fit_to_half_of_a_slow_hosts_collectives_predicts_the_other_half(cli, shared):
    header, *lines = (shared / "measured-runs/recent/kernels/collectives.csv").read_text().split()
    own = [line for line in lines if "l40s-48gb,nccl" in line]
    for half in (0, 1):
        Path(f"{half}.csv").write_text("\n".join([header, *own[half::2]]))

    cli("calibrate", "0.csv", "--out", "p.yaml")

    before, after = (validated(cli, "1.csv", *more) for more in ([], ["--profile", "p.yaml"]))
    assert after["scores"][0]["error"] < 0.1 < 0.5 < before["scores"][0]["error"]
