"""What a job read from files, so that its study does not resume after one of them has changed."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from autotune.hardware.cluster import Cluster
from autotune.inputs.files import AnyPath, read_yaml
from autotune.models.shape import Model

_NOT_THE_MODEL = ("transformers_version", "_name_or_path")


def file_contents(
    model: Model, cluster: Cluster, profile: AnyPath | None, section: str
) -> dict[str, Any]:
    """Nothing that ships with autotune is among them, so a study outlives an upgrade."""
    config = {k: v for k, v in (model.hf_config or {}).items() if k not in _NOT_THE_MODEL}
    constants = (read_yaml(profile).get(section) or {}).get("constants") if profile else None
    return {
        "gpu_figures": cluster.own_gpu and asdict(cluster.own_gpu),
        "model_config_digest": digest(config) if config else None,
        "profile_digest": digest(constants) if constants else None,
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
