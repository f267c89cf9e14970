"""How much speed is lost when a cluster's network is slower than it was said to be?

This is a simulation over whole search spaces, which published sweeps never cover. A trial
"measures" a layout with the model itself, given the true network. It shows what the search learns
from its trials, and nothing about the model's accuracy.

    python benchmarks/search_learning.py
"""

import os
import tempfile

import autotune
from autotune.api.best import read_study

TRIALS = 6
JOBS = {
    "gpt-10b on 32 A100": {"model": "gpt-10b", "gpus": 32, "gpu": "a100-80gb"},
    "llama-2-13b on 64 A100": {"model": "llama-2-13b", "gpus": 64, "gpu": "a100-80gb"},
    "llama-2-70b on 128 H100": {"model": "llama-2-70b", "gpus": 128, "gpu": "h100-80gb"},
    "gpt3-13b on 32 V100": {"model": "gpt3-13b", "gpus": 32, "gpu": "v100-32gb"},
}


def losses(job, slower):
    stated = autotune.search(**job)
    network = {"inter_node_gbps": stated["inter_node_gbps"] / slower}

    def seconds(config):
        return autotune.estimate(**config | network)["step_seconds"]

    best = seconds(autotune.search(**job, **network))
    ranking = read_study(stated["evidence"]["study"]).runs[:TRIALS]
    walked = min(seconds(stated | run.settings) for run in ranking)
    learned = seconds(autotune.search(**job, measure=seconds, trials=TRIALS))
    return [max(0, 1 - best / found) for found in (walked, learned)]


def main():
    print(f"Speed lost after {TRIALS} trials{'network':>14}{'ranking only':>14}{'autotune':>10}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, job in JOBS.items():
            for slower in (4, 16):
                walked, learned = losses(job, slower)
                print(f"{name:<25}{f'{slower}x slower':>14}{walked:>14.1%}{learned:>10.1%}")


if __name__ == "__main__":
    main()
