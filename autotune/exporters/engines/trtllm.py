"""`trtllm-serve`, and the YAML of LLM API options that it and `trtllm-bench` read."""

from collections.abc import Mapping
from typing import Any

import yaml

from autotune.exporters.base import Export, flags, present, refuse
from autotune.exporters.engines.deployment import DTYPES, Deployment
from autotune.serving.memory import KV_SHARE_OF_FREE, STEP_TOKENS

FILE = "trtllm.yaml"


def export(config: Mapping[str, Any]) -> Export:
    plan = Deployment.of(config, "trtllm")
    job, layout = plan.job, plan.layout
    refuse((job.on_cpu, "it needs NVIDIA GPUs"), remedy="search again with --engine llamacpp")
    # The engine admits pp times this many sequences.
    micro_batch = -(-layout.max_batch // layout.pp)
    # The KV cache's share of what is free once the weights are loaded.
    fraction = KV_SHARE_OF_FREE
    if job.cluster.memory_limit:
        memory = plan.memory
        fraction = round(memory.kv_pool_gib / (plan.gpu_gib - memory.fixed_gib), 3)
    content: dict[str, Any] = {
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
        "max_batch_size": micro_batch,
        "max_num_tokens": max(STEP_TOKENS, micro_batch),
        "max_seq_len": plan.max_length,
        "kv_cache_config": {"free_gpu_memory_fraction": fraction},
    }
    on_the_line = {
        "tp_size": layout.tp,
        "pp_size": layout.pp,
        **{key: content[key] for key in ("max_batch_size", "max_num_tokens", "max_seq_len")},
        "kv_cache_free_gpu_memory_fraction": fraction,
    }
    # The rest has no flags. Unpadded, only batches of 1 to 32, 64 and 128 run as CUDA graphs.
    content["cuda_graph_config"] = {"max_batch_size": micro_batch, "enable_padding": True}
    if job.precision in DTYPES:  # or the checkpoint's own type is used
        content["dtype"] = DTYPES[job.precision]
    if job.kv_precision == "fp8":
        content["kv_cache_config"]["dtype"] = "fp8"
    if job.input_tokens + micro_batch > STEP_TOKENS:
        content["enable_chunked_prefill"] = True

    argv = ["trtllm-serve", plan.model, *flags(on_the_line), "--extra_llm_api_options", FILE]
    across_nodes = (
        f"Start it as {layout.replica_gpus} MPI ranks on {plan.replica_nodes} nodes, with srun or "
        "mpirun in front."
    )
    export = Export(
        content=content,
        files={FILE: yaml.safe_dump(content, sort_keys=False)},
        argv=["trtllm-llmapi-launch", *argv] if plan.replica_nodes > 1 else argv,
        notes=present([plan.replica_nodes > 1 and across_nodes]),
    )
    return plan.finish(export, starts=1)
