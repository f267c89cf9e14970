"""`autotune threads` beside hyperfine, on one OpenMP program with 1 to 4 threads.

The program is the llama2.c stand-in of examples/llama2c, generating 32 tokens of stories15M's
shape. The target is the same winner in at most half the wall time, start-up included. Then
`autotune threads --model stories15M` is timed, whose target is 30 s. Use an idle machine.

    python benchmarks/beside_hyperfine.py [--repeats 3]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from autotune.jobs.threads.llama import write_checkpoint, write_tokenizer
from autotune.specs.models.resolve import resolve_model

SOURCE = Path(__file__).resolve().parent.parent / "examples/llama2c/run.c"
PROGRAM = ["./runomp", "model.bin", "-n", "32"]


def timed(argv):
    started = time.perf_counter()
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def hyperfine():
    command = " ".join(["OMP_NUM_THREADS={t}", *PROGRAM])
    scan = ["-w", "1", "-P", "t", "1", "4", "--export-json", "hyperfine.json"]
    seconds, _ = timed(["hyperfine", *scan, command])
    results = json.loads(Path("hyperfine.json").read_text())["results"]
    best = min(results, key=lambda result: result["mean"])
    return seconds, int(best["parameters"]["t"]), sum(len(each["times"]) + 1 for each in results)


def autotune_threads(*arguments):
    seconds, output = timed([sys.executable, "-m", "autotune", "threads", "--json", *arguments])
    config = json.loads(output)
    for warning in config["evidence"]["warnings"]:
        print(warning, file=sys.stderr)
    return seconds, config["threads"], sum(config["evidence"]["trials"].values())


def main(repeats):
    model = resolve_model({"model": "stories15M"})
    write_checkpoint(Path("model.bin"), model.shape, model.max_seq_len)
    write_tokenizer(Path("tokenizer.bin"), model.shape.vocab)
    timed(["cc", "-Ofast", "-fopenmp", "-march=native", "-o", "runomp", SOURCE, "-lm"])
    line = "{:.1f} s, winner {}, {} runs".format
    for seed in map(str, range(repeats)):
        theirs = hyperfine()
        ours = autotune_threads("--seed", seed, "--threads", "1-4", "--", *PROGRAM)
        share = ours[0] / theirs[0]
        print(
            f"hyperfine {line(*theirs)}; autotune {line(*ours)}: {share:.0%} of the time",
            flush=True,
        )
    for seed in map(str, range(repeats)):
        ours = autotune_threads("--seed", seed, "--model", "stories15M")
        print(f"autotune threads --model stories15M: {line(*ours)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main(arguments.repeats)
