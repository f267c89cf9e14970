"""The weights and the KV pool of vLLM, as predicted and as its start-up logs state them.

The baseline takes the pool to be 0.9 of what the predicted weights leave of the GPU.

    python benchmarks/serving_memory.py TABLE.csv

The table has a row for each start, with the settings of `autotune.estimate`, `weights_gib` and
`kv_pool_gib`. docs/accuracy.md names its source. Rows without a model's shape are skipped.
"""

import csv
import statistics
import sys

import autotune

NOT_SETTINGS = ("name", "engine_version", "kv_tokens")


def errors(row):
    settings = {k: v for k, v in row.items() if k not in NOT_SETTINGS and not k.endswith("_gib")}
    found = autotune.estimate(**settings, input_tokens=512, output_tokens=128, max_batch=1024)
    weights, pool = found["memory"]["weights"], float(row["kv_pool_gib"])
    return {
        "weights, %": 100 * abs(weights / float(row["weights_gib"]) - 1),
        "pool, GiB": abs(found["kv_pool_gib"] - pool),
        "pool of the baseline, GiB": abs(0.9 * (found["memory_limit_gib"] - weights) - pool),
    }


if __name__ == "__main__":
    with open(sys.argv[1], newline="") as file:
        starts = [(row, errors(row)) for row in csv.DictReader(file) if row["layers"]]
    print(f"{len(starts)} starts{'median':>26}{'worst':>8}")
    for name in starts[0][1]:
        row, worst = max(starts, key=lambda start: start[1][name])
        median = statistics.median(each[name] for _, each in starts)
        print(f"{name:27}{median:8.2f}{worst[name]:8.2f}  {row['name']}, {row['engine_version']}")
