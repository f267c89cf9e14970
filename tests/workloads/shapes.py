"""Tiny models that between them have every feature of a shape."""

from math import prod

from tests.frameworks.configs import config_of

# The vocabulary divides by nothing, so tensor parallelism has to pad it.
_SIZES = {"layers": 2, "hidden": 32, "heads": 4, "ffn_hidden": 48, "vocab": 101}
GPT = _SIZES | {"family": "gpt", "tied_embeddings": True, "bias": "all", "learned_positions": 16}
LLAMA = _SIZES | {"family": "llama", "tied_embeddings": False, "kv_heads": 2}
QWEN = LLAMA | {"head_dim": 16, "qk_norm": True, "bias": "qkv", "sliding_window": 6}
MIXTRAL = LLAMA | {"experts": 4, "experts_per_token": 2}
GPT_MOE = GPT | {"experts": 4, "experts_per_token": 1}
DEEP = {"layers": 4}
SHAPES = {
    "deep-gpt": GPT | DEEP,
    "deep-llama": LLAMA | DEEP,
    "gpt": GPT,
    "llama": LLAMA,
    "qwen": QWEN,
    "mixtral": MIXTRAL,
    "gpt-moe": GPT_MOE,
}


def cpu_config(shape, **settings):
    gpus = prod(settings.get(key, 1) for key in ("dp", "tp", "pp", "cp"))
    job = {"device": "cpu", "gpus": gpus, "seq_len": 16, "global_batch": 8, "precision": "fp32"}
    # Two micro-batches, or four in a pipeline: each collective is slow on so few cores.
    micro_batch = 2 if "pp" in settings else max(1, 4 // settings.get("dp", 1))
    layout = {"framework": "torch", "micro_batch": micro_batch, "threads": 1}
    return config_of(**shape | job | layout | settings)
