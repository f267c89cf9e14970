"""Plan a run, ask about a rival layout, export the winner, and tune a function. Needs no GPU."""

import json
import time
import zlib

import autotune

job = {"model": "llama-3-8b", "gpus": 16, "gpu": "h100-80gb", "global_batch": 256}
config = autotune.search(**job, framework="deepspeed")
figures = config["evidence"]["figures"]
print(f"ZeRO-{config['zero']}, micro-batch {config['micro_batch']}")
print(f"{figures['step_seconds']:.1f} s a step, {config['evidence']['basis']}")

rival = autotune.estimate(**job, framework="deepspeed", zero=0)
print(f"Without ZeRO it would need {rival['peak_memory_gib']:.0f} GiB. Fits: {rival['fits']}")

print(json.dumps(autotune.export(config)["zero_optimization"], indent=2))


def compress_seconds(settings):
    text = json.dumps(config).encode() * 50
    start = time.perf_counter()
    zlib.compress(text, settings["level"])
    return time.perf_counter() - start


fastest = autotune.tune(compress_seconds, space={"level": [1, 6, 9]}, direction="minimize")
print(f"Compression level {fastest['level']} is the fastest, {fastest['evidence']['basis']}")
