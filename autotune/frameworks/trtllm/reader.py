"""`trtllm-serve`, and the YAML of its LLM API options. Source: TensorRT-LLM, commands/serve.py."""

from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Link,
    Tool,
    choice,
    count,
    switch,
    text,
)
from autotune.frameworks.vllm import reader as vllm


def _settle(found: Found) -> list[str]:
    """Its batch is that of one stage and of one copy of attention."""
    found["attention_dp"] = found.get("tp", 1) if found.get("splits_attention") else 1
    if "stage_batch" in found:
        found["max_batch"] = found["stage_batch"] * found.get("pp", 1) * found["attention_dp"]
    return []


def _view(config: Config) -> Config:
    shares = config["pp"] * config["attention_dp"]
    batch = -(-config["max_batch"] // shares)
    return {
        "splits_attention": config["attention_dp"] > 1,
        "stage_batch": batch,
        "max_batch": batch * shares,
        "max_batched_tokens": max(config.get("max_batched_tokens") or 0, batch),
        "servers": config["replicas"],
    }


TOOL = Tool(
    title="TensorRT-LLM",
    kind="inference",
    marks=r"max_batch_size|max_num_tokens|max_seq_len|(kv_cache|cuda_graph)_config\..*",
    defaults={"engine": "trtllm", "tp": 1, "pp": 1},
    keys=(
        text("model", "model"),
        count("tensor_parallel_size tp_size", "tp", usual=1),
        count("pipeline_parallel_size pp_size", "pp", usual=1),
        count("moe_expert_parallel_size ep_size", "ep", usual=1),
        switch("enable_attention_dp", "splits_attention", serves="attention_dp"),
        count(
            "cuda_graph_config.max_batch_size",
            "stage_batch",
            adds=False,
            serves="max_batch pp attention_dp",
        ),
        count("max_batch_size", "stage_batch", serves="max_batch pp attention_dp"),
        count("max_num_tokens", "max_batched_tokens"),
        vllm.value_key("max_seq_len", "max_model_len", vllm.length),
        vllm.value_key(
            "kv_cache_config.free_gpu_memory_fraction kv_cache_free_gpu_memory_fraction "
            "free_gpu_memory_fraction",
            "gpu_memory_utilization",
            vllm.share,
        ),
        choice("dtype", "precision", vllm.DTYPES),
        vllm.cache_key("kv_cache_config.dtype kv_cache_dtype", {"fp8": "fp8"}),
        switch("disable_overlap_scheduler", "async_scheduling", False),
        vllm.unpredicted("speculative_config.decoding_type", "speculative decoding"),
        vllm.unpredicted("cache_transceiver_config.backend", "separate prefill servers"),
    ),
    links=(Link("extra_llm_api_options config"),),
    unmodelled=r"moe_config\..*",
    settle=_settle,
    view=_view,
)
