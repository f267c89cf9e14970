"""SGLang's server, and the YAML of its --config. Source: SGLang 1.0.1, srt/server_args.py."""

from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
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
    return []


def _view(config: Config) -> Config:
    replicas = vllm.replicas_on_a_node(config)
    shares = config["pp"] * config["attention_dp"]
    return {
        "replicas": replicas,
        "splits_attention": False,
        "servers": config["replicas"] // replicas,
        # Each micro-batch and each copy of attention gets a share, so a remainder would be lost.
        "max_batch": -(-config["max_batch"] // shares) * shares,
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
        switch("enable_dp_attention", "splits_attention", serves="attention_dp replicas"),
        count("attn_dp_size", "attention_dp", usual=1, serves="replicas"),
        count("ep_size expert_parallel_size ep", "ep", usual=1),
        count("max_running_requests", "max_batch"),
        count("nnodes", "nodes", usual=1),
        Key("context_length", "max_model_len", vllm.length),
        Key("mem_fraction_static", "gpu_memory_utilization", vllm.share),
        choice("dtype", "precision", vllm.DTYPES),
        Key("quantization", "precision", vllm.quantization),
        Key("kv_cache_dtype", "kv_precision", vllm.cache_type),
    ),
    links=(Link("config"),),
    unmodelled=r"chunked_prefill_size|disable_(cuda_graph|overlap_schedule)|speculative_\w+"
    r"|enable_(torch_compile|lora|hierarchical_cache|two_batch_overlap|eplb)|max_total_tokens"
    r"|cpu_offload_gb|disaggregation_mode|moe_a2a_backend|cuda_graph_max_bs|torchao_config",
    settle=_settle,
    view=_view,
)
