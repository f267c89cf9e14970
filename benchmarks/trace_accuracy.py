"""Trace published runs of transformers, and score the traces' memory beside the formulas'.

A trace takes seconds, so this takes a seeded sample: `--each` rows of every stratum, which is a
source, a kind of reading, a ZeRO stage, a kind of weights and a loss. `--each 0` takes them all.
A row that cannot be traced is scored by the formulas, as the product would answer it.

The trace's tensor memory has no fitted constant, though the choice to leave SwiGLU unfused was made
after looking at other rows of these tables. The published runs had older libraries:

- FSDP1 held each frozen layer's input and its gradient to the end of the backward pass, and FSDP2
  does not. Traces of LoRA under FSDP are up to 35% below those rows.
- transformers 5 keeps experts in tensors that bitsandbytes does not quantise. QLoRA on Mixtral now
  needs nearly three times the memory that was published.
- Full training in pure bf16 is 10% below the rows, as the formulas are. The likely cause is a copy
  of the weights, which torch's unfused AdamW holds and our fused one does not.

QLoRA on Llama 3 8B with a fused cross-entropy, and SantaCoder on one GPU, are unexplained.

    python benchmarks/trace_accuracy.py [FOLDER] [--each 1] [--seed 0] [--most-layers N]
"""

import argparse
import csv
import random
from collections import defaultdict
from pathlib import Path
from statistics import median

from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.jobs.training.option import Option
from autotune.jobs.training.predict import predict
from autotune.jobs.training.traced import traced_by
from autotune.jobs.training.tracing.process import Tracer
from autotune.jobs.training.tracing.record import NoTrace
from autotune.specs.inputs.values import given

FOLDER = Path(__file__).resolve().parents[2] / "shared/measured-runs/recent/training"
STRATUM = ("source", "memory_kind", "zero", "offload", "weight_bits", "fused_loss")


def sample(folder, each, seed, most_layers):
    strata = defaultdict(list)
    for table in sorted(folder.glob("*.csv")):
        for row in csv.DictReader(table.read_text().splitlines()):
            is_read = row.get("implementation") == "transformers" and row.get("peak_memory_gib")
            if is_read and int(row["layers"]) <= most_layers:
                strata[tuple(row.get(key) or "-" for key in STRATUM)].append(given(row))
    draw = random.Random(seed)
    print(f"{sum(map(len, strata.values()))} rows in {len(strata)} strata")
    for stratum, rows in strata.items():
        yield from ((stratum, row) for row in draw.sample(rows, min(each or len(rows), len(rows))))


def errors_of(prediction, row):
    """Returns those of its memory and its time. Reserved memory leaves out the GPU's context."""
    peak = prediction.peak_memory_gib
    memory = {
        "allocated": prediction.tensor_memory_gib,
        "reserved": peak - prediction.memory["context"],
        "device": peak,
    }[row["memory_kind"]]
    time = prediction.step_seconds / float(row.get("step_seconds", "nan"))
    return memory / float(row["peak_memory_gib"]) - 1, time - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    parser.add_argument("--each", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-layers", type=int, default=1000)
    asked, constants, scores = parser.parse_args(), CONSTANTS.load(None), defaultdict(list)
    with Tracer() as tracer:
        for stratum, row in sample(asked.folder, asked.each, asked.seed, asked.most_layers):
            job = resolve_job(row, detect=False)
            layout = layout_from(row, job)
            option = Option(job, layout, predict(job, layout, constants))
            traced = traced_by(tracer, constants, option)
            missed = isinstance(traced, NoTrace)
            pair = [
                errors_of(each.prediction, row) for each in (option if missed else traced, option)
            ]
            scores[row["memory_kind"]].append((missed, *pair))
            print(
                f"{' '.join(stratum):68} {row['name'].rpartition('/')[2]:18.18} "
                f"{row['peak_memory_gib']:>5.5} GiB: trace {pair[0][0]:+6.1%}, "
                f"formulas {pair[1][0]:+6.1%}; time {pair[0][1]:+4.0%}, {pair[1][1]:+4.0%}",
                f"not traced: {traced.reason}" if missed else "",
                flush=True,
            )
    print("\nmedian errors  rows  traced   memory: trace  formulas   time: trace  formulas")
    for kind, rows in scores.items():
        cells = [median(abs(row[by][what]) for row in rows) for what in (0, 1) for by in (1, 2)]
        traced = sum(not row[0] for row in rows)
        print(
            f"{kind:13}{len(rows):6}{traced:8}" + "{:16.1%}{:10.1%}{:14.1%}{:10.1%}".format(*cells)
        )


if __name__ == "__main__":
    main()
