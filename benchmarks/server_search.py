"""Search a real llama-server in a third of a full grid's starts, and score the answer on that grid.

A change in the machine's load between the two would spoil that score, so the search is also
replayed on the grid's own figures. The baseline is the best of as many starts drawn at random.
llama-server has to be on PATH. Without a file, the model is a small one whose weights are zero.

    python -m benchmarks.server_search [MODEL.gguf]
"""

import argparse
import tempfile
from itertools import product
from math import comb
from pathlib import Path

import autotune
from tests.gguf_files import write_gguf

JOB = {"device": "cpu", "input_tokens": 24, "output_tokens": 12, "concurrency": 8}
LAYOUTS = {"threads": [1, 2], "max_batch": [1, 2, 8], "max_batched_tokens": [32, 512]}
KNOB, VALUES = "flash-attn", ["on", "off"]  # which no formula predicts


def point_of(config):
    return (*(config[key] for key in LAYOUTS), config["set"][KNOB])


def search(model, folder, trials, **settings):
    storage = Path(folder, "studies.journal")
    return autotune.inference(model, **JOB, **settings, trials=trials, storage=storage)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    with tempfile.TemporaryDirectory() as folder:
        model = parser.parse_args().model or write_gguf(
            Path(folder, "small.gguf"),
            hidden=512,
            ffn=1536,
            head_dim=64,
            vocab=2048,
            tokenizer=True,
        )
        points = list(product(*LAYOUTS.values(), VALUES))
        starts = len(points) // 3
        found = search(model, folder, starts, **LAYOUTS, set={KNOB: VALUES})
        for each in ({"settings": found, **found["evidence"]}, *found["evidence"]["alternatives"]):
            speed = each["figures"].get("output_tokens_per_second", 0)
            print("search", point_of(each["settings"]), f"{speed:,.0f} tokens/s", flush=True)
        grid = {}
        for *layout, value in points:
            pins = dict(zip(LAYOUTS, layout, strict=True))
            one = search(model, folder, 1, **pins, set={KNOB: value})
            grid[point_of(one)] = one["evidence"]["figures"]["output_tokens_per_second"]
            print(point_of(one), f"{grid[point_of(one)]:,.0f} tokens/s", flush=True)
        replayed = search(
            model,
            folder,
            starts,
            **LAYOUTS,
            set={KNOB: VALUES},
            measure=lambda c: grid[point_of(c)],
        )
    ranked = sorted(grid.values())
    drawn = sum(each * comb(rank, starts - 1) for rank, each in enumerate(ranked))
    drawn /= comb(len(ranked), starts)
    used = sum(found["evidence"]["trials"].values())
    print(f"The grid's best of {len(points)} starts: {max(grid, key=grid.get)}")
    print(
        f"The search, in {used}: {point_of(found)}, {grid[point_of(found)] / ranked[-1]:.1%} of it"
    )
    print(f"Replayed: {point_of(replayed)}, {grid[point_of(replayed)] / ranked[-1]:.1%} of it")
    print(f"{starts} at random: {drawn / ranked[-1]:.1%} of it, on average")
