"""`sglang serve`, and the YAML that its --config reads. Checked against SGLang 1.0.1."""

from collections.abc import Mapping
from typing import Any

import yaml

from autotune.exporters.base import Export, flags, present
from autotune.exporters.engines.deployment import DTYPES, Deployment
from autotune.exporters.launch import MASTER_ADDR, NODE_RANK
from autotune.inputs.shell import Variable
from autotune.inputs.values import given
from autotune.serving.memory import STEP_TOKENS

FILE = "sglang.yaml"
_RENDEZVOUS_PORT = 25000


def export(config: Mapping[str, Any]) -> Export:
    plan = Deployment.of(config, "sglang")
    job, layout, memory = plan.job, plan.layout, plan.memory
    starts = plan.replicas_on_a_node
    content = given(
        {
            "tp-size": layout.tp,
            "pp-size": layout.pp,
            "dp-size": starts if starts > 1 else None,
            # Of one replica. Each micro-batch gets this // pp, so a remainder would be lost.
            "max-running-requests": -(-layout.max_batch // layout.pp) * layout.pp,
            "chunked-prefill-size": STEP_TOKENS,
            # The share of the GPU for weights and KV cache together.
            "mem-fraction-static": round(
                (memory.weights_gib + memory.kv_pool_gib) / plan.gpu_gib, 3
            ),
            "dtype": DTYPES.get(job.precision),
            "quantization": "fp8" if plan.to_quantise == "fp8" else None,
            "kv-cache-dtype": "fp8_e4m3" if job.kv_precision == "fp8" else None,
            "nnodes": plan.replica_nodes if plan.replica_nodes > 1 else None,
        }
    )
    argv = ["sglang", "serve", "--model-path", plan.model, *flags(content)]
    if plan.replica_nodes > 1:
        address = Variable(f"{MASTER_ADDR}:{_RENDEZVOUS_PORT}")
        argv += ["--node-rank", NODE_RANK, "--dist-init-addr", address]
    across_nodes = (
        f"Run it on {plan.replica_nodes} nodes, with NODE_RANK from 0 and MASTER_ADDR naming the "
        "first."
    )
    export = Export(
        content=content,
        files={FILE: yaml.safe_dump(content, sort_keys=False)},
        argv=argv,
        notes=present([plan.replica_nodes > 1 and across_nodes]),
    )
    return plan.finish(export, starts=starts)
