"""`vllm serve`, and the YAML that its --config reads. Checked against vLLM 0.35.0."""

from collections.abc import Mapping
from typing import Any

import yaml

from autotune.exporters.base import Export, flags, present
from autotune.exporters.engines.deployment import DTYPES, Deployment
from autotune.exporters.launch import MASTER_ADDR, NODE_RANK
from autotune.inputs.values import given
from autotune.serving.memory import STEP_TOKENS

FILE = "vllm.yaml"
_QUANTISED_ON_LOADING = {"fp8": "fp8_per_tensor", "int8": "int8_per_channel_weight_only"}


def export(config: Mapping[str, Any]) -> Export:
    plan = Deployment.of(config, "vllm")
    job, layout = plan.job, plan.layout
    # With experts, vLLM's data parallelism shards them over all the replicas: another layout.
    starts = 1 if job.shape.is_moe else plan.replicas_on_a_node
    limit = job.cluster.memory_limit
    quantization = _QUANTISED_ON_LOADING.get(str(plan.to_quantise))
    content = given(
        {
            "tensor-parallel-size": layout.tp,
            "pipeline-parallel-size": layout.pp,
            "data-parallel-size": starts if starts > 1 else None,
            "max-num-seqs": layout.max_batch,  # of one replica, over all its stages
            "max-num-batched-tokens": max(STEP_TOKENS, layout.max_batch),
            "max-model-len": plan.max_length,
            "dtype": DTYPES.get(job.precision),
            "quantization": quantization,
            "kv-cache-dtype": "fp8" if job.kv_precision == "fp8" else None,
            # The whole engine's share of the GPU. Unset, vLLM measures what it can use.
            "gpu-memory-utilization": limit and min(1.0, round(limit / plan.gpu_gib, 3)),
            "nnodes": plan.replica_nodes if plan.replica_nodes > 1 else None,
        }
    )
    argv = ["vllm", "serve", plan.model, *flags(content)]
    if plan.replica_nodes > 1:
        argv += ["--node-rank", NODE_RANK, "--master-addr", MASTER_ADDR]
    across_nodes = (
        f"Run it on {plan.replica_nodes} nodes, with NODE_RANK from 0 and MASTER_ADDR naming the "
        "first. Add --headless on all but the first."
    )
    export = Export(
        content=content,
        files={FILE: yaml.safe_dump(content, sort_keys=False)},
        argv=argv,
        notes=present([plan.replica_nodes > 1 and across_nodes]),
    )
    return plan.finish(export, starts=starts)
