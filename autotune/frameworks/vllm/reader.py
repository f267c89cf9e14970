"""`vllm serve`, and the YAML of its --config. Source: vLLM 0.36.0, engine/arg_utils.py."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from autotune.frameworks.engines.deployment import replicas_on_a_node
from autotune.frameworks.user_files.keys import (
    Config,
    Key,
    Link,
    Raws,
    Tool,
    choice,
    count,
    switch,
    text,
    truth,
    word,
)
from autotune.frameworks.user_files.sections import Raw

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_FITTED_LENGTHS = ("-1", "auto")  # vLLM then takes the longest that its cache holds
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def length(raw: Raw) -> int | None:
    """A length may be written as 32k, or in powers of two as 32K."""
    if word(raw).lower() in _FITTED_LENGTHS:
        return None
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", word(raw))):
        raise ValueError(raw)
    return int(float(match[1]) * _UNITS[match[2]])


def share(raw: Raw) -> float:
    return float(word(raw))


def quantization(raw: Raw) -> str | None:
    """Returns the weights' precision. A quantised checkpoint's config.json overrules it."""
    name = word(raw).lower()
    if name in ("experts_int8", "int8_per_channel_weight_only"):  # the dense layers stay wide
        raise ValueError(raw)
    widths = {"fp8": "fp8", "int8": "int8", "mxfp4": "mxfp4", "fp4": "nvfp4"}
    widths |= dict.fromkeys(("awq", "gptq", "bitsandbytes"), "int4")
    return next((precision for part, precision in widths.items() if part in name), None)


def cache_type(raw: Raw) -> str | None:
    if word(raw).startswith("fp8"):
        return "fp8"
    if word(raw) not in (*DTYPES, "bf16"):
        raise ValueError(raw)
    return DTYPES.get(word(raw), "bf16")


def value_key(names: str, setting: str, read: Callable[[Raw], Any], **more: Any) -> Key:
    """Returns a key that holds a setting as it is."""
    return Key(names, setting, read, lambda config, raws: config.get(setting), **more)


def quantization_key(names: str, fp8: str) -> Key:
    def write(config: Config, raws: Raws) -> str | None:
        return fp8 if config.get("quantised_on_loading") else None

    return Key(names, "precision", quantization, write)


def cache_key(names: str, spellings: Mapping[str, str]) -> Key:
    """A 16-bit cache has to be named only where the checkpoint's scales would make it fp8."""

    def write(config: Config, raws: Raws) -> str | None:
        is_named = config["kv_precision"] == "fp8" or config.get("cache_has_scales")
        return spellings.get(config["kv_precision"]) if is_named else None

    return Key(names, "kv_precision", cache_type, write)


def unpredicted(names: str, feature: str) -> Key:
    """Returns a key that turns on a feature for which we have no formulas."""
    return Key(names, "unpredicted", lambda raw: None if word(raw) in ("", "null") else feature)


def _view(config: Config) -> Config:
    """With experts, vLLM's data-parallel ranks share them, and are no replicas."""
    ranks, has_experts = config.get("attention_dp") or 1, config["experts"] > 1
    starts, batch = (
        1 if has_experts else replicas_on_a_node(config),
        -(-config["max_batch"] // ranks),
    )
    return {
        "tp": config["tp"] // ranks,
        "data_parallel": starts * ranks,
        "attention_dp": 1,  # which the line above has taken up
        "max_batch": batch,  # of one data-parallel rank, over all its stages
        "max_batched_tokens": max(config.get("max_batched_tokens") or 0, batch),
        "ep": "all" if (config.get("ep") or 1) > 1 else None,
        "servers": -(-config["replicas"] // starts),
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
        count("data_parallel_size dp", "data_parallel", usual=1, serves="attention_dp"),
        switch("enable_expert_parallel ep", "ep", "all"),
        count("max_num_seqs", "max_batch"),
        value_key("max_num_batched_tokens", "max_batched_tokens", length),
        value_key("max_model_len", "max_model_len", length),
        Key("max_model_len", "fits_length", lambda raw: word(raw) in _FITTED_LENGTHS or None),
        choice("dtype", "precision", DTYPES),
        quantization_key("quantization q", "fp8_per_tensor"),
        cache_key("kv_cache_dtype", {"fp8": "fp8", "bf16": "bfloat16", "fp16": "float16"}),
        value_key("gpu_memory_utilization", "gpu_memory_utilization", share),
        Key("async_scheduling", "async_scheduling", truth),
        switch("no_async_scheduling", "async_scheduling", False),
        count("nnodes n", "nodes", usual=1),
        unpredicted(
            "speculative_config sc speculative_config.method speculative_config.model "
            "speculative_config.num_speculative_tokens speculative_model num_speculative_tokens",
            "speculative decoding",
        ),
        unpredicted("kv_transfer_config kv_transfer_config.kv_role", "separate prefill servers"),
    ),
    links=(Link("config"),),
    unmodelled=r"enforce_eager|no_enable_chunked_prefill|enable_lora|cpu_offload_gb"
    r"|kv_cache_memory_bytes|num_gpu_blocks_override|(decode|prefill)_context_parallel_size|dcp"
    r"|enable_(dbo|eplb)|compilation_config.*|kv_offloading_size|all2all_backend",
    view=_view,
)
