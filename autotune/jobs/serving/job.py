"""A serving job: read from the user's values or from a config, with its defaults and checks."""

import os
from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engines.profile import Engine, engines
from autotune.jobs.planning import request as any_job
from autotune.jobs.serving.local import job as local
from autotune.jobs.serving.workload import read_workload, summary_of
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.hardware.resolve import CLUSTER_KEYS, resolve_cluster
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.models.resolve import MODEL_KEYS, resolve_model
from autotune.specs.models.shape import Model
from autotune.specs.settings.serving import QUANTISED, Job, Layout, Synonyms

DEFAULT_TOKENS = {"input_tokens": 1024, "output_tokens": 256}
JOB_KEYS = (*MODEL_KEYS, *CLUSTER_KEYS, *declared(Job, Synonyms))


def resolve_job(values: Mapping[str, Any], detect: bool = True, searching: bool = False) -> Job:
    """Returns the job that `values` describe. Keys that belong to something else are left alone."""
    values = asked = local.with_engine(values)
    if values.get("engine") == local.ENGINE:
        model, cluster = local.model_and_machine(values, detect)
    else:
        model, cluster = resolve_model(values), resolve_cluster(values, detect=detect)
    if not model.architecture.generates:
        raise InvalidInput(
            f"{model.short_name} is an encoder. Only a model that generates is served."
        )
    own = stated(Job, values)
    values, notes = own | stated(Synonyms, values), list[str]()
    name = values.get("engine", "builtin" if cluster.device == "cpu" else "vllm")
    engine = engines()[name]
    if engine.nvidia_only and cluster.gpu.capabilities.vendor == "amd":
        raise InvalidInput(
            f"{engine.title} runs on NVIDIA GPUs only, and {cluster.gpu.name} is AMD's. "
            "Use --engine vllm or sglang."
        )
    if "gpu_memory_utilization" in values and not engine.paged:
        raise InvalidInput(
            f"{engine.title} has no flag for its share of the GPU. Use --memory-limit in place "
            "of --gpu-memory-utilization."
        )
    if engine.offloads:
        precision = local.file_precision(_asked_precision(values), model)
        kv_precision = values.get("kv_precision", "fp32" if precision == "fp32" else "fp16")
    else:
        precision = _precision(values, model, cluster, notes)
        kv_precision = _kv_precision(values, precision, engine, model, cluster)
    own |= (workload := workload_fields(values, notes))
    values |= workload
    tokens = _tokens(values, model)
    defaults: dict[str, Any] = {"engine": name, **tokens}
    if not (_asked_precision(values) or model.gguf):
        origin = " (its quantization_config)" if model.weight_precision else ""
        defaults["precision"] = precision + origin
    if precision in QUANTISED:
        defaults["kv_precision"] = kv_precision
    if values.get("prefix_hit_rate") and engine.paged:
        defaults["distinct_prefixes"] = 1
    if taken := [f"{key} {value}" for key, value in defaults.items() if key not in values]:
        notes.insert(0, f"Defaults: {', '.join(taken)}.")
    own |= tokens | {"engine": name, "precision": precision, "kv_precision": kv_precision}
    own["checkpoint_precision"] = model.weight_precision
    job = Job(model=model, cluster=cluster, notes=tuple(notes), **own)
    return local.settled(job, asked, searching) if engine.offloads else job


def length_warning(job: Job) -> str | None:
    limit = job.model.max_seq_len
    if not limit or job.longest_tokens <= limit:
        return None
    whose = "The max_model_len's" if job.longest_tokens == job.max_model_len else "A request's"
    return (
        f"{whose} {job.longest_tokens:,} tokens are past the model's own limit of "
        f"{limit:,}, which engines refuse unless they are told to extend it."
    )


def model_warning(job: Job) -> str | None:
    """We do not know which architectures each release of an engine has."""
    if job.engine == "fastertransformer":
        doubtful = not job.model.is_plain
    else:
        doubtful = len(job.architecture.stacks) > 1 and job.engine != "builtin"
    title = engines()[job.engine].title
    return f"Check that {title} runs this architecture: it may well not." if doubtful else None


def workload_fields(values: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """Returns the fields of a job that follow from its workload file."""
    if "workload" not in values:
        return {}
    lengths = read_workload(path := values["workload"])
    summary = summary_of(lengths)
    for key in DEFAULT_TOKENS:
        if values.get(key, summary[key]) != summary[key]:
            raise InvalidInput(
                f"{key} is {values[key]:,}, but its mean in {path} is {summary[key]:,}. "
                f"Leave {key} out: the workload gives the lengths."
            )
    notes.append(
        f"The workload has {len(lengths):,} requests, the longest of "
        f"{summary['longest_request']:,} tokens."
    )
    path = os.path.abspath(os.path.expanduser(path))
    return summary | {"workload": path, "workload_lengths": lengths}


def _tokens(values: Mapping[str, Any], model: Model) -> dict[str, int]:
    limit = values.get("max_model_len") or model.max_seq_len or 2**24
    half = max(1, limit // 2)
    tokens = {key: values.get(key, min(usual, half)) for key, usual in DEFAULT_TOKENS.items()}
    total = values.get("longest_request") or sum(tokens.values())
    if total > values.get("max_model_len", total):
        raise InvalidInput(
            f"max_model_len is {limit:,}, so the server would reject a request of {total:,} "
            "tokens. Raise it, or leave it out."
        )
    if model.lacks_positions_for(total):
        limit = model.shape.learned_positions
        raise InvalidInput(
            f"{model.name} has learned {limit} positions, so it cannot run a request of {total} "
            "tokens. Lower input_tokens or output_tokens."
        )
    return tokens


def _unquantised(cluster: Cluster) -> str:
    return "fp32" if cluster.device == "cpu" else "bf16" if cluster.gpu.bf16 else "fp16"


def _precision(values: Mapping[str, Any], model: Model, cluster: Cluster, notes: list[str]) -> str:
    gpu, stored = cluster.gpu, model.weight_precision
    asked = _asked_precision(values)
    precision = asked or stored or _unquantised(cluster)
    if asked and stored and asked != stored:
        notes.append(f"{model.name} is stored in {stored}, so {asked} needs another checkpoint.")
    if precision == "bf16" and not gpu.bf16:
        raise InvalidInput(f"{gpu.name} has no bf16 tensor cores. Use fp16.")
    if precision == "fp8" and not gpu.fp8_tflops:
        notes.append(f"{gpu.name} has no fp8 units, so fp8 saves memory but multiplies in 16 bits.")
    if precision == "nvfp4" and not gpu.fp4_tflops:
        notes.append(
            f"{gpu.name} has no fp4 units, so nvfp4 saves memory but multiplies in 16 bits."
        )
    return precision


def _asked_precision(values: Mapping[str, Any]) -> str | None:
    """`weight_bits`, training's word, is another way to ask for int8 or int4."""
    asked, bits = values.get("precision"), values.get("weight_bits", 16)
    if bits == 16:
        return asked
    if asked not in QUANTISED:
        return f"int{bits}"
    if not str(asked).endswith(str(bits)):
        raise InvalidInput(f"weight_bits {bits} contradicts precision {asked}. Leave one out.")
    return asked


def _kv_precision(
    values: Mapping[str, Any], precision: str, engine: Engine, model: Model, cluster: Cluster
) -> str:
    if "kv_precision" in values:
        return values["kv_precision"]
    if precision not in QUANTISED:
        return precision
    # An fp8 cache changes the numerics, so only a checkpoint's scales choose it. A bare shape that
    # the engine cannot quantise stands for one of NVIDIA's checkpoints, which have them.
    scaled = model.quantisation and model.quantisation.cache_precision == "fp8"
    is_nvidias = model.source == "shape" and engine.nvidia_only and precision in ("fp8", "nvfp4")
    fp8 = (scaled or is_nvidias) and engine.fp8_kv and cluster.gpu.fp8_tflops
    return "fp8" if fp8 else _unquantised(cluster)


def read_config(config: Mapping[str, Any]) -> tuple[Job, Layout]:
    return any_job.read_config(config, Job, Layout, "inference")
