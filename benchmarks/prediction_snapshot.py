"""Holds a change of the code to the predictions that were made before it.

    python benchmarks/prediction_snapshot.py before.json     # on the old code: writes the file
    python benchmarks/prediction_snapshot.py before.json     # on the new code: compares with it

It uses the public functions alone, so it runs on any release. Keys that are new are ignored.
"""

import json
import math
import os
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import autotune

LAYOUTS_OF_EACH_JOB = 2500
CONFIG = str(Path(__file__).parents[1] / "tests/jobs/training/llama_config.json")
MODELS = ["gpt2", "gpt-4b", "llama-2-7b", "llama-3-70b", "mistral-7b", "mixtral-8x7b"]
MODELS += ["qwen2.5-7b", "qwen3-0.6b", "qwen3-30b-a3b", CONFIG]
GPUS = ["a100-80gb", "h100-80gb", "v100-32gb", "b200", "l40s", "mi300x", "cpu"]
# A value that is listed several times is drawn more often.
TRAINING = {
    "framework": [
        "deepspeed",
        "torch",
        "torch",
        "megatron",
        "megatron-deepspeed",
        "colossalai",
        "nanotron",
    ],
    "gpus": [1, 2, 8, 8, 16, 64, 256],
    "global_batch": [16, 256, 512],
    "seq_len": [512, 1024, 8192],
    "precision": [None] * 4 + ["fp16", "fp8", "fp32"],
    "attention": ["flash", "flash", "eager"],
    "optimizer": ["adamw"] * 6 + ["adamw-8bit", "adafactor"],
    "lora_rank": [0, 0, 0, 16],
    "lora_targets": [None] * 5 + ["q,v", "down"],
    "weight_bits": [16] * 5 + [4, 8],
    "tp": [1, 1, 2, 4, 8],
    "tp_mode": ["1d"] * 6 + ["2d", "2.5d", "3d"],
    "sequence_parallel": [False, True],
    "pp": [1, 1, 1, 2, 4, 8],
    "virtual_stages": [1, 1, 2],
    "cp": [1, 1, 1, 2],
    "ep": [1, 1, 2, 8],
    "micro_batch": [1, 2, 8],
    "zero": [0, 1, 2, 3],
    "offload": ["none", "none", "optimizer", "full"],
    "recompute": ["none", "selective", "full"],
}
SERVING = {
    "engine": ["vllm", "trtllm", "sglang", "llamacpp", "fastertransformer", "builtin"],
    "precision": [None, None, "fp16", "fp8", "int8", "int4", "fp32"],
    "input_tokens": [26, 512, 6000, 20000],
    "output_tokens": [1, 128, 1000],
    "tp": [1, 2, 4, 8, 16],
    "pp": [1, 1, 2, 3],
    "concurrency": [1, 16, 256],
}
SEARCHES = [
    ("search", {"model": "gpt-4b", "gpus": 8, "gpu": "a100-40gb", "global_batch": [8, 128]}),
    ("search", {"model": "mixtral-8x7b", "gpus": 32, "gpu": "h100", "baseline": "pp=4,ep=8"}),
    ("search", {"model": CONFIG, "gpus": 2, "gpu": "l40s", "lora_rank": 8, "weight_bits": 4}),
    ("inference", {"model": "llama-2-7b", "gpus": 4, "gpu": "a100-40gb", "concurrency": [4, 16]}),
    ("inference", {"model": "llama-3-70b", "gpus": 8, "gpu": "h100", "request_rate": 5}),
]


def predictions() -> dict[str, object]:
    found, draw = {}, random.Random(0)
    for choices in (TRAINING, SERVING):
        wanted = len(found) + LAYOUTS_OF_EACH_JOB
        while len(found) < wanted:
            row = {key: draw.choice(values) for key, values in choices.items()}
            row |= {"model": draw.choice(MODELS), "gpu": draw.choice(GPUS)}
            row |= {"node_cores": 32, "node_memory_gib": 512}
            try:
                found[json.dumps(row)] = autotune.estimate(**row)
            except autotune.InvalidInput:
                continue
    for job, settings in SEARCHES:
        config = getattr(autotune, job)(**settings)
        del config["evidence"]["study"], config["evidence"]["storage"]
        found[json.dumps([job, settings])] = config
    return json.loads(json.dumps(found).replace(CONFIG, "config.json"))


def differences(before, now, where=()):
    """Yields the path of each value that differs, and by what share. Text differs wholly."""
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        for key, value in before.items():
            yield from differences(value, now.get(key, "absent"), (*where, key))
    elif isinstance(before, float) and isinstance(now, float | int):
        if not math.isclose(before, now, rel_tol=1e-9, abs_tol=1e-12):
            yield where, abs(now - before) / max(abs(before), abs(now)), before, now
    elif before != now:
        yield where, 1.0, before, now


if __name__ == "__main__":
    file = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        made = predictions()
    if not file.exists():
        file.write_text(json.dumps(made))
        sys.exit(print(f"Wrote {len(made):,} predictions to {file}."))
    by_key = defaultdict(list)
    for (row, *keys), share, before, now in differences(json.loads(file.read_text()), made):
        key = ".".join(each for each in keys if isinstance(each, str))
        by_key[key].append((share, f"{before!r:.80} is now {now!r:.80} for {row}"))
    for key, changes in sorted(by_key.items()):
        share, example = max(changes)
        print(f"{key}: {len(changes):,} differ, by at most {share:.1e}: {example}")
    print(f"{len(by_key)} keys differ in {len(made):,} predictions.")
    sys.exit(bool(by_key))
