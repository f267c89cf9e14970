"""The calls that made the stored studies. They stand for users' programs: do not change them."""

import autotune

TRAINING = {"model": "gpt2", "gpus": 2, "gpu": "h100-80gb", "global_batch": 8, "pp": 1, "tp": 1}
TRAINING |= {"framework": "deepspeed", "offload": "none", "recompute": "none", "zero": [1, 2]}
SERVING = {"model": "llama-2-7b", "gpus": 4, "gpu": "a100-40gb", "concurrency": 16}


def step_seconds(config):
    if config["zero"] == 1 and config["micro_batch"] == 4:
        raise MemoryError("no room")
    return 1 + 0.1 / config["micro_batch"]


def tokens_per_second(config):
    return 1000 + 10 * config["pp"]


def speed(settings):
    return {1: 10, 2: 18, 4: 15}[settings["threads"]]


JOBS = {
    "search-predicted": lambda **run: autotune.search(**TRAINING, **run),
    "search": lambda **run: autotune.search(**TRAINING, measure=step_seconds, **run),
    "inference-predicted": lambda **run: autotune.inference(**SERVING, **run),
    "inference": lambda **run: autotune.inference(**SERVING, measure=tokens_per_second, **run),
    "threads": lambda **run: autotune.threads(
        command=["echo", "{threads}"], threads=[1, 2], metric=r"(\d+)", direction="maximize", **run
    ),
    "tune": lambda **run: autotune.tune(
        speed, space={"threads": [1, 2, 4]}, direction="maximize", **run
    ),
}
# Few enough that each measured study has something left to do.
TRIALS = {"search": 2, "inference": 2, "threads": 4, "tune": 7}
