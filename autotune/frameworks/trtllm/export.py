"""`trtllm-serve`, and the YAML of LLM API options that it reads."""

from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Any

import yaml

from autotune.frameworks.engines.benchmark import (
    RESULT_FILE,
    THROUGHPUT,
    Benchmark,
    Figures,
    Steps,
    request_count,
)
from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import ByHand, Export, flags, present, refuse
from autotune.frameworks.trtllm.reader import TOOL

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

    argv = ["trtllm-serve", deployment.model, *flags(on_the_line), "--extra_llm_api_options", FILE]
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


def _benchmark_steps(deployment: Deployment, export: Export, folder: Path) -> Steps:
    assert isinstance(export.content, dict)
    settings, dataset = export.content, str(folder / "dataset.jsonl")
    lengths = {
        "num-requests": request_count(deployment),
        "input-mean": deployment.job.input_tokens,
        "output-mean": deployment.job.output_tokens,
        "input-stdev": 0,
        "output-stdev": 0,
    }
    options = {
        "dataset": dataset,
        "tp": deployment.layout.tp,
        "pp": deployment.layout.pp,
        "ep": settings.get("moe_expert_parallel_size"),
        **{key: settings.get(key) for key in _LIMITS},
        "kv_cache_free_gpu_mem_fraction": settings["kv_cache_config"]["free_gpu_memory_fraction"],
        "extra_llm_api_options": folder / next(iter(export.files)),
        "concurrency": deployment.layout.concurrency,
        "streaming": True,  # without it there are no latencies
        "report_json": folder / RESULT_FILE,
    }
    bench = ["trtllm-bench", "--model", deployment.model]
    if Path(deployment.model).is_dir():
        bench += ["--model_path", deployment.model]
    prepare = [*bench, "prepare-dataset", "--output", dataset, "token-norm-dist", *flags(lengths)]
    return Steps(None, [prepare, [*bench, "throughput", *flags(options)]])


def _read_report(report: Mapping[str, Any], deployment: Deployment) -> Figures:
    streaming = report.get("streaming_metrics") or {}
    latencies = {key: streaming.get(f"avg_{key}") for key in ("ttft_ms", "tpot_ms")}
    found = {THROUGHPUT: float(report["performance"]["system_output_throughput_tok_s"])}
    return found | {key: float(ms) for key, ms in latencies.items() if ms is not None}


BENCHMARK = Benchmark("trtllm-bench", "trtllm-bench", _benchmark_steps, _read_report)
