"""`trtllm-serve`, and the YAML of LLM API options that it reads."""

from math import inf
from typing import Any

import yaml

from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import ByHand, Export, flags, present, refuse
from autotune.frameworks.trtllm.reader import TOOL

PROGRAM = "trtllm-serve"
FILE = "trtllm.yaml"
OUT_OF_MEMORY = (  # Source: TensorRT-LLM issues 260 and 5872.
    r"Executor creation failed due to insufficient GPU memory",
    r"CUDA runtime error in .*: out of memory",
)
_LIMITS = ("max_batch_size", "max_num_tokens", "max_seq_len")


def export(deployment: Deployment) -> Export:
    job, layout = deployment.job, deployment.layout
    nodes = deployment.replica_nodes
    refuse((job.on_cpu, "it needs NVIDIA GPUs"), remedy="search again with --engine llamacpp")
    gpu = job.cluster.gpu
    refuse((gpu.capabilities.vendor == "amd", f"it runs on NVIDIA GPUs only, not on {gpu.name}"))
    fraction = deployment.memory_flag  # the KV cache's share of what is free after loading
    content: dict[str, Any] = {}
    for name, value in deployment.written(TOOL, gpu_memory_utilization=fraction).items():
        section, _, key = name.replace("-", "_").rpartition(".")
        is_json = isinstance(value, str) and value.startswith("{")  # from `set`
        value = yaml.safe_load(value) if is_json else value
        (content.setdefault(section, {}) if section else content)[key] = value
    if job.architecture.experts > 1:  # left out, the engine may choose another
        content["moe_expert_parallel_size"] = layout.ep
    micro_batch = content["max_batch_size"]
    on_the_line = {
        "tp_size": layout.tp,
        "pp_size": layout.pp,
        "ep_size": content.get("moe_expert_parallel_size"),
        **{key: content.get(key) for key in _LIMITS},
        "kv_cache_free_gpu_memory_fraction": fraction,
    }
    # The rest has no flags. Unpadded, only batches of 1 to 32, 64 and 128 run as CUDA graphs.
    content["cuda_graph_config"] = {"max_batch_size": micro_batch, "enable_padding": True}
    # Without chunks, it rejects a prompt that is longer than one pass.
    if (deployment.max_length or inf) + micro_batch > deployment.step_tokens:
        content["enable_chunked_prefill"] = True

    argv = [PROGRAM, deployment.model, *flags(on_the_line), "--extra_llm_api_options", FILE]
    across_nodes = ByHand(
        f"Start it as {layout.replica_gpus} MPI ranks on {nodes} nodes, with srun or "
        "mpirun in front."
    )
    export = Export(
        content=content,
        files={FILE: yaml.safe_dump(content, sort_keys=False)},
        argv=["trtllm-llmapi-launch", *argv] if nodes > 1 else argv,
        notes=present([nodes > 1 and across_nodes]),
    )
    return deployment.finish(export, starts=1)
