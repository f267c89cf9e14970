"""Our default answer for each of NVIDIA's recipes for experts, beside the recipe's own layout.

    python benchmarks/expert_recipes.py megatron-moe-recipes.csv

Both times are our predictions, with the recipe's job and its balanced routing.
"""

import csv
import sys
import tempfile

import autotune

JOB = """
    model gpu gpus gpus_per_node seq_len global_batch precision optimizer mtp_layers fp8_recipe
    routing family layers hidden heads kv_heads head_dim ffn_hidden vocab tied_embeddings experts
    experts_per_token
"""
SHOWN = ("tp", "pp", "virtual_stages", "ep", "micro_batch", "recompute", "cuda_graphs")


def split(config):
    return " ".join(f"{config[key]!s:>3.4}" for key in SHOWN)


def main(path):
    print(f"ours, then NVIDIA's: {' '.join(SHOWN)}; our time over theirs")
    with open(path) as file, tempfile.TemporaryDirectory() as folder:
        for row in csv.DictReader(file):
            row = {key: value for key, value in row.items() if value}
            theirs = autotune.estimate(**row)
            job = {key: row[key] for key in JOB.split() if key in row}
            ours = autotune.search(**job, storage=f"{folder}/studies.log")
            ratio = ours["evidence"]["figures"]["step_seconds"] / theirs["step_seconds"]
            name = f"{row['name'].split('/')[-1]} on {row['gpus']} {row['gpu']}, {row['precision']}"
            doubt = "" if theirs["fits"] else f" (theirs {theirs['reason']})"
            splits = f"{ours['framework']:9}{split(ours)} | {split(theirs)}"
            print(f"{name:44} {splits} | {ratio:.2f}{doubt}")


if __name__ == "__main__":
    main(sys.argv[1])
