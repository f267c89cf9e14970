"""The calls that made the later kinds of stored study. Like jobs.py, they may not change."""

import autotune
from tests.compatibility.jobs import TRAINING

PRICES = {"a100-80gb": 1.5, "h100": 2.5}
CLUSTERS = TRAINING | {"gpu": list(PRICES), "gpus": [2, 4], "train_tokens": "1B", "price": PRICES}
FLEET = {"model": "llama-2-7b", "gpu": list(PRICES), "request_rate": 20, "max_tpot_ms": 50}
DEEPSPEED = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
COMMAND = ["sh", "-c", "for step in 1 2 3 4 5 6 7 8 9; do echo took 0.{micro_batch}; done"]
OWN = {"gpus": 1, "device": "cpu", "global_batch": 4, "metric_regex": r"took ([\d.]+)"}
GRPO = {"model": "qwen3-0.6b", "gpu": "a100-80gb", "gpus": 1, "task": "grpo", "seq_len": 1024}
GRPO |= {"global_batch": 8, "framework": "torch", "recompute": "none", "vllm_sleep": False}
GRPO |= {"sample_lengths": [200, 700], "completion_lengths": [150, 400], "micro_batch": [4, 8]}
DESKTOP = {"model": "qwen3-30b-a3b", "precision": "q4_k_m", "gpu": "rtx-3060", "gpus": 1}
SERVED = {"input_tokens": 8, "output_tokens": 6, "concurrency": 4, "trials": 2}
LINE = ["vllm", "serve", "gpt2", "--max-num-seqs", "1"]
KNOBS = {"tpot-ms": [5, 10]}
ONE_RANK = {"model": "stories15M", "gpus": 8, "device": "cpu", "global_batch": 8, "seq_len": 32}
ONE_RANK |= {"node_cores": 8, "node_memory_gib": 64, "single_rank": True, "steps": 2}
ONE_RANK |= {"layouts": [{"framework": "torch", "zero": 3, "micro_batch": 1}]}

# These resume. The two that need torch to be made, "traced" and "module", are only opened.
LATER_JOBS = {
    "clusters": lambda **run: autotune.search(**CLUSTERS, objective="cost", deadline="9d", **run),
    "fleet": lambda **run: autotune.inference(**FLEET, price=PRICES, **run),
    "grpo": lambda **run: autotune.search(**GRPO, **run),
    "llamacpp": lambda **run: autotune.inference(**DESKTOP, node_cores=8, **run),
    "single-rank": lambda **run: autotune.search(**ONE_RANK, **{"trials": 1} | run),
    "baseline": lambda **run: autotune.search(**TRAINING, baseline=DEEPSPEED, **run),
    "command": lambda **run: autotune.search(**OWN, command=COMMAND, **{"trials": 2} | run),
}
# These resume with their trials spent, so no server starts. "server" and "url" are only opened.
SERVER_JOBS = {
    "line": lambda **run: autotune.inference(**SERVED, gpu="h100", command=LINE, **run),
    "knobs": lambda **run: autotune.inference(**SERVED, set=KNOBS, command=LINE, **run),
}
