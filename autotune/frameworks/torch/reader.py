"""What we export for PyTorch itself: `torch.json`, and the built-in workload's `layout.json`.

Their grids are spread over lists of layers, so a search keeps the grid that they have.
"""

from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.torch.fsdp import settle_mesh
from autotune.frameworks.user_files.keys import (
    Found,
    Key,
    Tool,
    choice,
    count,
    flag,
    truth,
    whole_number,
    word,
    words,
)
from autotune.frameworks.user_files.sections import Raw
from autotune.specs.inputs.settings import Setting, declared
from autotune.specs.models.shape import ModelName, Shape
from autotune.specs.settings.training import Job, Layout, Software

_GRID = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "virtual_stages": 1, "sequence_parallel": False}


def same_grid(found: Found) -> dict[str, Any]:
    pins: dict[str, Any] = {key: [found.get(key, plain)] for key, plain in _GRID.items()}
    pins |= {key: [found[key]] for key in ("tp_mode", "tp_depth", "stage_layers") if found.get(key)}
    return pins | {
        "tp_mode": pins.get("tp_mode", ["1d"]),
        "recompute": ["none", "selective", "full"],
    }


def settle_chunks(found: Found) -> None:
    """Turns the layers of each virtual stage, in order, into those of each pipeline rank."""
    if chunks := found.get("chunks"):
        pp = found.get("pp", 1)
        split = [sum(chunks[rank::pp]) for rank in range(pp)]
        found["virtual_stages"] = max(1, len(chunks) // pp)
        found["stage_layers"] = split if len(set(split)) > 1 else None


def _own(name: str, setting: Setting) -> Key:
    def read(raw: Raw) -> Any:
        try:
            return setting.parse(raw) if raw else None
        except InvalidInput:
            raise ValueError(raw) from None

    return Key(name, setting.name, read, lambda config, _: config.get(setting.name))


def _settle_mesh(found: Found) -> list[str]:
    mesh = dict(zip(found.get("mesh_names", ()), found.get("mesh_sizes", ()), strict=False))
    found |= {key: mesh[key] for key in ("tp", "pp", "cp") if key in mesh}
    found |= {"mesh_shards": mesh.get("dp", 1), "mesh_replicas": mesh.get("dp_replicate", 1)}
    settle_chunks(found)
    return settle_mesh(found)


TOOL = Tool(
    title="torch.distributed",
    marks=r"init_device_mesh\..*",
    defaults={"framework": "torch", "zero": 0},
    keys=(
        *(
            _own(name, declared(Job, Layout)[name])
            for name in (
                "micro_batch",
                "accumulation",
                "precision",
                "optimizer",
                "recompute",
                "recompute_layers",
                "mtp_layers",
            )
        ),
        *(_own(f"software.{name}", each) for name, each in declared(Software).items()),
        Key("init_device_mesh.mesh_shape", "mesh_sizes", lambda raw: [*map(whole_number, raw)]),
        Key("init_device_mesh.mesh_dim_names", "mesh_names", words),
        choice("init_device_mesh.device_type", "device", {"cpu": "cpu", "cuda": None}),
        Key(
            "fully_shard.reshard_after_forward",
            "zero",
            lambda raw: 2 + truth(raw),
            lambda c, _: c["zero"] == 3 if c["zero"] else None,
        ),
        choice(
            "fully_shard.offload_policy",
            "offload",
            {"CPUOffloadPolicy": "full", "OffloadPolicy": None},
            usual="OffloadPolicy",
        ),
        flag("tensor_parallel.sequence_parallel", "sequence_parallel"),
        count("expert_parallel.size", "ep"),
        count("expert_parallel.tensor_size", "expert_tp"),
        Key("pipelining.layers", "chunks", lambda raw: [len(word(part).split()) for part in raw]),
        count("pipelining.n_microbatches", "accumulation", adds=False),
    ),
    limits=lambda found: same_grid(found) | {"zero": [2, 3] if found.get("zero") else [0]},
    settle=_settle_mesh,
)
WORKLOAD = Tool(
    title="autotune",
    marks="tp_mode|virtual_stages|tp_depth",
    keys=tuple(
        _own(name, each)
        for name, each in declared(ModelName, Shape, Job, Layout).items()
        if name != "model_type"
    ),
    limits=same_grid,
)
