"""What we export for PyTorch itself: a torchtitan recipe, `torch.json` and `layout.json`.

Their grids are spread over code and lists of layers, so a search keeps the grid that they have.
"""

from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.accelerate.reader import settle_mesh
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Tool,
    choice,
    count,
    flag,
    switch,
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
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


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


def _settle_recipe(found: Found) -> list[str]:
    settle_chunks(found)
    if seq_len := found.get("seq_len"):
        for key, tokens in (("micro_batch", "micro_tokens"), ("global_batch", "step_tokens")):
            found |= {key: found[tokens] // seq_len} if tokens in found else {}
    # With nothing to shard over, FSDP is plain data parallelism.
    if found.get("mesh_shards") == 1 and found.get("zero") == 2:
        ranks = found.get("cp", 1) * found.get("ep", 1)
        found["zero"] = 2 if ranks > 1 or found.get("offload") == "full" else 0
    return settle_mesh(found)


def _view_recipe(config: Config) -> Config:
    shards = (config.get("dp_shard") or config["dp"] * config["cp"]) // config["cp"]
    shards = shards if config["zero"] else 1
    return {
        "mesh_shards": shards,
        "mesh_replicas": config["dp"] // shards,
        "micro_tokens": config["micro_batch"] * config["seq_len"],
        "step_tokens": config["global_batch"] * config["seq_len"],
    }


def _settle_mesh(found: Found) -> list[str]:
    mesh = dict(zip(found.get("mesh_names", ()), found.get("mesh_sizes", ()), strict=False))
    found |= {key: mesh[key] for key in ("tp", "pp", "cp") if key in mesh}
    found |= {"mesh_shards": mesh.get("dp", 1), "mesh_replicas": mesh.get("dp_replicate", 1)}
    settle_chunks(found)
    return settle_mesh(found)


_REMAT = {
    "None": "none",
    "DefaultActivationRematConfig": "selective",
    "FullActivationRematConfig": "full",
}
TORCHTITAN = Tool(
    title="torchtitan",
    marks=r"\w+_parallel_(\w+_)?degree|num_tokens_per_\w+",
    defaults={"framework": "torch", "implementation": "native"},
    keys=(
        count("max_context_length", "seq_len"),
        count("num_tokens_per_microbatch_per_dp_rank", "micro_tokens", serves="micro_batch"),
        count("num_tokens_per_train_step", "step_tokens", serves="global_batch"),
        count("num_pp_microbatches", "accumulation", serves="micro_batch"),
        choice("mixed_precision_param", "precision", _DTYPES),
        choice("dtype", "optimizer", {"bfloat16": "adamw-bf16", "float32": None}),
        choice("moment_dtype", "optimizer", {"bfloat16": "adamw-bf16-moments"}),
        count("data_parallel_replicate_degree", "mesh_replicas", serves="zero gpus"),
        count("data_parallel_shard_degree", "mesh_shards", serves="zero gpus"),
        choice("fsdp_reshard_after_forward", "zero", {"always": 3, "never": 2, "default": 3}),
        Key(
            "fsdp_reshard_after_forward",
            "",
            lambda raw: None,
            lambda c, _: "always" if c["zero"] == 3 else "never",
            serves="zero",
        ),
        count("tensor_parallel_degree", "tp"),
        count("pipeline_parallel_degree", "pp"),
        count("context_parallel_degree", "cp"),
        count("expert_parallel_degree", "ep"),
        flag("enable_sequence_parallel", "sequence_parallel"),
        Key(
            "pipeline_parallel_module_fqns_per_model_part",
            "chunks",
            lambda raw: [part.count("layers.") for part in raw],
        ),
        switch("enable_cpu_offload", "offload", "full"),
        Key(
            "disable_cuda_graphs",
            "cuda_graphs",
            lambda raw: "none" if truth(raw) else None,
            lambda c, _: c["cuda_graphs"] == "none",
            serves="offload",
        ),
        choice("activation_remat", "recompute", _REMAT),
    ),
    # Which class recomputes is a matter of the recipe's imports.
    limits=lambda found: same_grid(found) | {"recompute": [found.get("recompute", "none")]},
    settle=_settle_recipe,
    view=_view_recipe,
)
TORCH = Tool(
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
