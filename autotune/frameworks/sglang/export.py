"""`sglang serve`, and the YAML that its --config reads. Checked against SGLang 1.0.1."""

import shutil
import sys
from pathlib import Path

import yaml

from autotune.frameworks.engines.benchmark import (
    LOOPBACK,
    RESULT_FILE,
    Benchmark,
    Steps,
    read_server_report,
    traffic_flags,
)
from autotune.frameworks.engines.deployment import DTYPES, Deployment
from autotune.frameworks.export import MASTER_ADDR, NODE_RANK, ByHand, Export, flags, present
from autotune.specs.inputs.shell import Variable
from autotune.specs.inputs.values import given

FILE = "sglang.yaml"
OUT_OF_MEMORY = (
    r"Not enough memory\. Please try to increase --mem-fraction-static",
    r"Loaded weights leave no GPU memory for the KV cache",
    r"(Prefill|Decode) out of memory\.|Out of memory\. Try to lower your batch size",
)
_RENDEZVOUS_PORT = 25000


def export(deployment: Deployment) -> Export:
    job, layout = deployment.job, deployment.layout
    nodes = deployment.replica_nodes
    # It refuses --dp-size together with --attn-dp-size.
    starts = 1 if layout.attention_dp > 1 else deployment.replicas_on_a_node
    shares = layout.pp * layout.attention_dp
    content = given(
        {
            "tp-size": layout.tp,
            "pp-size": layout.pp,
            "dp-size": starts if starts > 1 else None,
            "ep-size": layout.ep if layout.ep > 1 else None,
            "attn-dp-size": layout.attention_dp if layout.attention_dp > 1 else None,
            # Each copy of attention then computes its own logits, as it does in the other engines.
            "enable-dp-lm-head": layout.attention_dp > 1 or None,
            # Of one replica. Its micro-batches and copies share it, so a remainder would be lost.
            "max-running-requests": -(-layout.max_batch // shares) * shares,
            "chunked-prefill-size": deployment.step_tokens * layout.attention_dp,
            "context-length": deployment.max_length,
            "mem-fraction-static": deployment.memory_flag,
            "dtype": DTYPES.get(job.precision),
            "quantization": "fp8" if deployment.to_quantise == "fp8" else None,
            "kv-cache-dtype": "fp8_e4m3" if job.kv_precision == "fp8" else None,
            "nnodes": nodes if nodes > 1 else None,
        }
    )
    argv = ["sglang", "serve", "--model-path", deployment.model, *flags(content)]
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
    return deployment.finish(export, starts=starts)


def _benchmark_steps(deployment: Deployment, export: Export, folder: Path) -> Steps:
    options = {
        "backend": "sglang",
        "dataset-name": "random-ids",  # `random` would download ShareGPT
        "random-range-ratio": 1.0,  # the default draws lengths from 1 up
        "tokenize-prompt": True,
        "output-file": folder / RESULT_FILE,
    }
    client = [_python_of("sglang"), "-m", "sglang.benchmark.server_traffic"]
    client += [*traffic_flags(deployment), *flags(options)]
    return Steps([*export.argv, *LOOPBACK, "--disable-radix-cache"], [client])


def _python_of(program: str) -> str:
    """An engine often has an environment of its own, whose Python lies beside its command."""
    found = shutil.which(program)
    return (found and shutil.which("python", path=Path(found).parent)) or sys.executable


BENCHMARK = Benchmark("SGLang's benchmark", "sglang", _benchmark_steps, read_server_report)
