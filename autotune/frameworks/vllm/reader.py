"""`vllm serve`, and the YAML of its --config. Source: vLLM 0.35.0, engine/arg_utils.py."""

import re

from autotune.frameworks.user_files.keys import (
    Config,
    Key,
    Link,
    Tool,
    choice,
    count,
    switch,
    text,
    word,
)
from autotune.frameworks.user_files.sections import Raw

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def length(raw: Raw) -> int | None:
    """A length may be written as 32k, or in powers of two as 32K."""
    if word(raw) == "-1":
        return None
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", word(raw))):
        raise ValueError(raw)
    return int(float(match[1]) * _UNITS[match[2]])


def share(raw: Raw) -> float:
    return float(word(raw))


def quantization(raw: Raw) -> str | None:
    """Other methods name the format of a checkpoint, whose config.json gives the precision."""
    name = word(raw).lower()
    return next((each for each in ("fp8", "int8") if each in name), None)


def cache_type(raw: Raw) -> str | None:
    if word(raw).startswith("fp8"):
        return "fp8"
    if word(raw) not in (*DTYPES, "bf16"):
        raise ValueError(raw)
    return DTYPES.get(word(raw), "bf16")


def replicas_on_a_node(config: Config) -> int:
    room = config["gpus_per_node"] // (config["tp"] * config["pp"])
    return int(max(1, min(room, config["replicas"])))


def _view(config: Config) -> Config:
    """With experts, vLLM's data-parallel ranks share them, and are no replicas."""
    ranks = config.get("attention_dp") or 1
    return {
        "tp": config["tp"] // ranks,
        "data_parallel": ranks if config["experts"] > 1 else replicas_on_a_node(config),
        "max_batch": -(-config["max_batch"] // ranks),
        "ep": "all" if (config.get("ep") or 1) > 1 else None,
        "servers": config["replicas"]
        // (1 if config["experts"] > 1 else replicas_on_a_node(config)),
    }


TOOL = Tool(
    title="vLLM",
    kind="inference",
    marks=r"max_num_seqs|max_model_len|gpu_memory_utilization|max_num_batched_tokens"
    r"|(tensor|pipeline|data)_parallel_size|enforce_eager|enable_prefix_caching",
    defaults={"engine": "vllm", "tp": 1, "pp": 1},
    switches=True,
    separator="-",
    keys=(
        text("model model_tag", "model"),
        count("tensor_parallel_size tp", "tp", usual=1),
        count("pipeline_parallel_size pp", "pp", usual=1),
        count("data_parallel_size dp", "data_parallel", usual=1),
        switch("enable_expert_parallel ep", "ep", "all"),
        count("max_num_seqs", "max_batch"),
        count("nnodes n", "nodes", usual=1),
        Key("max_model_len", "max_model_len", length),
        Key("gpu_memory_utilization", "gpu_memory_utilization", share),
        choice("dtype", "precision", DTYPES),
        Key("quantization q", "precision", quantization),
        Key("kv_cache_dtype", "kv_precision", cache_type),
    ),
    links=(Link("config"),),
    unmodelled=r"enforce_eager|max_num_batched_tokens|no_enable_chunked_prefill|speculative_\w+.*"
    r"|num_speculative_tokens|enable_lora|cpu_offload_gb|kv_cache_memory_bytes|kv_transfer_config.*"
    r"|num_gpu_blocks_override|(decode|prefill)_context_parallel_size|dcp|enable_(dbo|eplb)"
    r"|compilation_config.*|kv_offloading_size|enable_prefix_caching|all2all_backend",
    view=_view,
)
