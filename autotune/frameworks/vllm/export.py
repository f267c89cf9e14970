"""`vllm serve`, and the YAML that its --config reads. Checked against vLLM 0.36.0."""

import yaml

from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import MASTER_ADDR, NODE_RANK, ByHand, Export, flags, present
from autotune.frameworks.vllm.reader import TOOL

PROGRAM = "vllm"
FILE = "vllm.yaml"
OUT_OF_MEMORY = (
    r"No available memory for the cache blocks",
    r"KV cache is needed, which is larger than the available KV cache memory",
    r"is larger than the maximum number of tokens that can be stored in KV cache",  # older releases
    r"exceeds available Mamba cache blocks",
    r"Cannot auto-fit max_model_len: not enough GPU memory",
)
GPU_IN_USE = "on startup is less than desired GPU memory utilization"


def export(deployment: Deployment) -> Export:
    job, nodes = deployment.job, deployment.replica_nodes
    # With experts, vLLM's data parallelism shares them among its ranks: that is `attention_dp`.
    starts = 1 if job.architecture.experts > 1 else deployment.replicas_on_a_node
    # The whole engine's share of the GPU. Unset, vLLM measures what it can use.
    share, limit = job.gpu_memory_utilization, job.cluster.memory_limit
    if limit:
        share = min(share or 1.0, round(limit / deployment.gpu_gib, 3))
    content = deployment.written(TOOL, gpu_memory_utilization=share)
    argv = [PROGRAM, "serve", deployment.model, *flags(content)]
    if nodes > 1:
        argv += ["--node-rank", NODE_RANK, "--master-addr", MASTER_ADDR]
    across_nodes = ByHand(
        f"Run it on {nodes} nodes, with NODE_RANK from 0 and MASTER_ADDR naming the "
        f"first. Add {deployment.engine.worker_flag} on all but the first."
    )
    export = Export(
        content=content,
        files={FILE: yaml.safe_dump(content, sort_keys=False)},
        argv=argv,
        notes=present([nodes > 1 and across_nodes]),
    )
    return deployment.finish(export, starts=starts)
