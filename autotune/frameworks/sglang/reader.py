"""SGLang's server, and the YAML of its --config. Source: SGLang 1.0.1, srt/server_args.py."""

from autotune.frameworks.engines.deployment import replicas_on_a_node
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
    """Before --attn-dp-size, --enable-dp-attention turned the replicas into attention ranks."""
    if found.get("splits_attention") and "attention_dp" not in found:
        found["attention_dp"] = found.pop("replicas", 1)
    if "chunk_tokens" in found:  # which the copies of attention share
        found["max_batched_tokens"] = max(1, found["chunk_tokens"] // found.get("attention_dp", 1))
    return []


def _view(config: Config) -> Config:
    copies = config["attention_dp"]
    starts = 1 if copies > 1 else replicas_on_a_node(config)  # it takes only one of the two sizes
    shares = config["pp"] * copies
    return {
        "replicas": starts,
        "splits_attention": False,
        "splits_logits": copies > 1,  # each copy then computes its own, as in the other engines
        "servers": -(-config["replicas"] // starts),
        # Each micro-batch and each copy of attention gets a share, so a remainder would be lost.
        "max_batch": -(-config["max_batch"] // shares) * shares,
        "chunk_tokens": copies * (config.get("max_batched_tokens") or 0) or None,
    }


TOOL = Tool(
    title="SGLang",
    kind="inference",
    marks=r"model_path|(tp|pp|dp|ep)_size|mem_fraction_static|max_running_requests"
    r"|chunked_prefill_size|context_length",
    defaults={"engine": "sglang", "tp": 1, "pp": 1},
    switches=True,
    separator="-",
    keys=(
        text("model_path model", "model"),
        count("tp_size tensor_parallel_size tp", "tp", usual=1),
        count("pp_size pipeline_parallel_size pp", "pp", usual=1),
        count("dp_size data_parallel_size dp", "replicas", usual=1, serves="attention_dp"),
        count("ep_size expert_parallel_size ep", "ep", usual=1),
        switch("enable_dp_attention", "splits_attention", serves="attention_dp replicas"),
        count("attn_dp_size", "attention_dp", usual=1, serves="replicas"),
        switch("enable_dp_lm_head", "splits_logits", serves="attention_dp"),
        count("max_running_requests", "max_batch"),
        count("chunked_prefill_size", "chunk_tokens", serves="max_batched_tokens"),
        vllm.value_key("context_length", "max_model_len", vllm.length),
        vllm.value_key("mem_fraction_static", "gpu_memory_utilization", vllm.share),
        choice("dtype", "precision", vllm.DTYPES),
        vllm.quantization_key("quantization", "fp8"),
        vllm.cache_key("kv_cache_dtype", {"fp8": "fp8_e4m3", "bf16": "bfloat16"}),
        switch("disable_overlap_schedule", "async_scheduling", False),
        count("nnodes", "nodes", usual=1),
        vllm.unpredicted("speculative_algorithm speculative_algo", "speculative decoding"),
        vllm.unpredicted("disaggregation_mode", "separate prefill servers"),
    ),
    links=(Link("config"),),
    unmodelled=r"disable_cuda_graph|max_total_tokens|cpu_offload_gb|moe_a2a_backend"
    r"|enable_(torch_compile|lora|hierarchical_cache|two_batch_overlap|eplb)"
    r"|cuda_graph_max_bs|torchao_config",
    settle=_settle,
    view=_view,
)
