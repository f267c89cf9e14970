"""accelerate's YAML, and the flags of `accelerate launch`, which override it.

Source: accelerate 1.16.0, commands/launch.py and commands/config/config_args.py.
"""

from dataclasses import replace

from autotune.frameworks import launchers
from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.torch import fsdp
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Link,
    Raws,
    Tool,
    choice,
    count,
    is_on,
    switch,
    word,
)
from autotune.frameworks.user_files.sections import Raw, Value

_FRAMEWORKS = dict.fromkeys(("NO", "MULTI_GPU", "MULTI_CPU", "FSDP"), None) | {
    "DEEPSPEED": "deepspeed"
}


def _kind(raws: Raws) -> str:
    flagged = [kind for kind in ("deepspeed", "fsdp") if is_on(raws, f"use_{kind}")]
    return flagged[0] if flagged else word(raws.get("distributed_type", "")).lower()


def _uses_fsdp(raws: Raws) -> bool:
    return _kind(raws) == "fsdp"


def _holds_deepspeed(raws: Raws) -> bool:
    """With a DeepSpeed file, accelerate refuses these settings in its own."""
    return _kind(raws) == "deepspeed" and not any(key.endswith("_config_file") for key in raws)


def _distributed_type(config: Config, raws: Raws) -> Value:
    if config["framework"] == "deepspeed":
        return "DEEPSPEED"
    if "distributed_type" not in raws or (config["gpus"] == 1 and not config["zero"]):
        return "NO" if _uses_fsdp(raws) else raws.get("distributed_type")
    return "FSDP" if config["zero"] else "MULTI_CPU" if config["device"] == "cpu" else "MULTI_GPU"


def _deepspeed(name: str) -> str:
    return f"deepspeed_config.{name} {name}"


def _size(name: str, setting: str) -> Key:
    flag = f"parallelism_config_{name}_size"
    return count(f"parallelism_config.{flag} {flag}", setting, adds=False, serves="gpus tp cp")


def _compiles(raw: Raw) -> bool:
    return word(raw).lower() not in ("no", "false", "eager")


def settle_mesh(found: Found) -> list[str]:
    """Reads the sizes of a device mesh, whose product is all the GPUs."""
    if found.get("mesh_replicas", 1) > 1 and found.get("mesh_shards", 1) > 1:
        found["dp_shard"] = found["mesh_shards"] * found.get("cp", 1)
    return []


def mesh(config: Config) -> Config:
    shards = (config.get("dp_shard") or config["dp"] * config["cp"]) // config["cp"]
    shards = max(1, shards) if config["zero"] else 1
    return {"mesh_shards": shards, "mesh_replicas": config["dp"] // shards}


def _settle(found: Found) -> list[str]:
    settle_mesh(found)
    return deepspeed.settle_offload(found) if found.get("framework") == "deepspeed" else []


TOOL = Tool(
    title="accelerate",
    marks=r"compute_environment|distributed_type|num_processes|num_machines|machine_rank",
    defaults={"framework": "torch", "zero": 0},
    keys=(
        launchers.devices("gpu_ids"),
        count("num_processes", "gpus"),
        count("num_machines", "nodes", usual=1),
        choice(
            "mixed_precision",
            "precision",
            {"no": None, **{p: p for p in ("bf16", "fp16", "fp8")}},
            otherwise="fp32",
        ),
        choice("distributed_type", "framework", _FRAMEWORKS, adds=False),
        switch("use_deepspeed", "framework", "deepspeed"),
        switch("use_cpu cpu", "device", "cpu"),
        Key("dynamo_config.dynamo_backend dynamo_backend", "compile", _compiles),
        count(_deepspeed("gradient_accumulation_steps"), "accumulation", adds=False),
        deepspeed.stage(_deepspeed("zero_stage"), when=_holds_deepspeed),
        deepspeed.offload_device(
            _deepspeed("offload_optimizer_device"), "optimizer", "full", when=_holds_deepspeed
        ),
        deepspeed.on_host(_deepspeed("offload_optimizer_device"), when=_holds_deepspeed),
        deepspeed.offload_device(_deepspeed("offload_param_device"), "full", when=_holds_deepspeed),
        Key(
            "distributed_type",
            "zero",
            lambda raw: 3 if word(raw).lower() == "fsdp" else None,
            _distributed_type,
            when=lambda raws: _kind(raws) != "deepspeed",
        ),
        switch("use_fsdp", "zero", 3, 2, adds=False),
        fsdp.starter("fsdp_config.fsdp_version", 2),
        fsdp.starter("fsdp_config.fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"),
        *fsdp.keys(_uses_fsdp, prefixed=True, offload="offload_params"),
        _size("dp_replicate", "mesh_replicas"),
        _size("dp_shard", "mesh_shards"),
        _size("tp", "tp"),
        _size("cp", "cp"),
        replace(_size("sp", "cp"), write=None),
    ),
    links=(
        Link("config_file"),
        Link(_deepspeed("deepspeed_config_file"), deepspeed.TOOL),
    ),
    unmodelled=rf"{fsdp.UNMODELLED}|.*nvme_path|megatron_lm_config\..*",
    settle=_settle,
    view=mesh,
    cautions=lambda *change: deepspeed.cautions(*change) if _holds_deepspeed(change[2]) else (),
)
