"""What must be the same for a study to resume, in a form that outlives an upgrade."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from autotune.jobs.planning.request import Request
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.files import read_yaml
from autotune.specs.inputs.settings import defaults
from autotune.specs.models.shape import Shape

# The settings of format 1. A later one enters a study only where it is in use, so that the studies
# that are older than it still resume.
_FIRST_OF_BOTH = """
    model model_type family layers hidden heads kv_heads head_dim ffn_hidden vocab tied_embeddings
    experts experts_per_token bias qk_norm learned_positions sliding_window gpu gpus gpus_per_node
    inter_node_gbps node_memory_gib node_cores device memory_limit precision tp pp
"""
_FIRST_OF_TRAINING = """
    seq_len global_batch attention optimizer lora_rank lora_targets weight_bits framework dp tp_mode
    tp_depth virtual_stages stage_layers cp ep micro_batch accumulation zero offload recompute
    sequence_parallel threads
"""
_FIRST_OF_SERVING = """
    engine kv_precision input_tokens output_tokens max_ttft_ms max_tpot_ms request_rate
    checkpoint_precision replicas max_batch concurrency
"""
FIRST_SETTINGS = frozenset((_FIRST_OF_BOTH + _FIRST_OF_TRAINING).split())
_FIRST_SERVING_SETTINGS = frozenset((_FIRST_OF_BOTH + _FIRST_OF_SERVING).split())
_NOT_THE_MODEL = ("transformers_version", "_name_or_path")


def _is_first(key: str, values: Mapping[str, Any]) -> bool:
    serves = "engine" in values or "replicas" in values
    return key in (_FIRST_SERVING_SETTINGS if serves else FIRST_SETTINGS)


def without_later_defaults(values: Mapping[str, Any], *owners: type) -> dict[str, Any]:
    unused = defaults(Shape, Cluster, *owners).items()
    return {k: v for k, v in values.items() if _is_first(k, values) or (k, v) not in unused}


def job_identity(request: Request[Any, Any], section: str) -> dict[str, Any]:
    """Holds what the user's files said too, but nothing that ships with autotune."""
    job, profile = request.job, request.profile
    read = job.model.hf_config if job.model.source != "preset" else None
    config = {k: v for k, v in (read or {}).items() if k not in _NOT_THE_MODEL}
    config |= {"hf_quant_config": job.model.quant_config} if job.model.quant_config else {}
    sections = read_yaml(profile) if profile else {}
    own = sections.get(section) or {}
    later = [each for each in (own.get("software"), sections.get("kernels")) if each]
    constants = [own.get("constants"), *later] if later else own.get("constants")
    return {
        **{k: v for k, v in job.config.items() if _is_first(k, job.config) or k in request.values},
        "gpu_figures": job.cluster.gpu_figures,
        "model_config_digest": digest(config) if config else None,
        "profile_digest": digest(constants) if constants else None,
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
