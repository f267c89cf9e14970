"""`sglang serve`, and the YAML that its --config reads. Checked against SGLang 1.0.1."""

import yaml

from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import MASTER_ADDR, NODE_RANK, ByHand, Export, flags, present
from autotune.frameworks.sglang.reader import TOOL
from autotune.specs.inputs.shell import Variable

PROGRAM = "sglang"
FILE = "sglang.yaml"
OUT_OF_MEMORY = (
    r"Not enough memory\. Please try to increase --mem-fraction-static",
    r"Loaded weights leave no GPU memory for the KV cache",
    r"(Prefill|Decode) out of memory\.|Out of memory\. Try to lower your batch size",
)
_RENDEZVOUS_PORT = 25000


def export(deployment: Deployment) -> Export:
    nodes = deployment.replica_nodes
    content = deployment.written(TOOL, gpu_memory_utilization=deployment.memory_flag)
    argv = [PROGRAM, "serve", "--model-path", deployment.model, *flags(content)]
    if nodes > 1:
        address = Variable(f"{MASTER_ADDR}:{_RENDEZVOUS_PORT}")
        argv += ["--node-rank", NODE_RANK, "--dist-init-addr", address]
    across_nodes = ByHand(
        f"Run it on {nodes} nodes, with NODE_RANK from 0 and MASTER_ADDR naming the first."
    )
    export = Export(
        content=content,
        files={FILE: yaml.safe_dump(content, sort_keys=False)},
        argv=argv,
        notes=present([nodes > 1 and across_nodes]),
    )
    return deployment.finish(export, starts=content.get("dp-size", 1))
