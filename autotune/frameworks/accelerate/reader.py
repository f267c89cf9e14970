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
    flag,
    is_on,
    switch,
    text,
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


def is_configured(raws: Raws) -> bool:
    """Otherwise it takes the config that `accelerate config` has saved, if there is one."""
    return bool(_kind(raws)) or "multi_gpu" in raws


def limits(found: Found) -> Config:
    """It has no key for overlap_comm, which DeepSpeed then turns on at ZeRO-3 only."""
    return {"dp_overlap": [False, True]} if found.get("framework") == "deepspeed" else {}


def _settle(found: Found) -> list[str]:
    fsdp.settle_mesh(found)
    if found.get("mixed_precision") == "fp8":
        found["precision"] = "fp8"
    elif found.get("mixed_precision") == "no":
        found.setdefault("precision", "fp32")
    deepspeed.settle_overlap(found)
    return deepspeed.settle_offload(found) if found.get("framework") == "deepspeed" else []


TOOL = Tool(
    title="accelerate",
    marks=r"compute_environment|distributed_type|num_processes|num_machines|machine_rank",
    defaults={"framework": "torch", "zero": 0},
    keys=(
        launchers.devices("gpu_ids"),
        count("num_processes", "gpus"),
        Key(
            "multi_gpu", "", lambda raw: None, lambda c, _: c["gpus"] > 1, adds=False, serves="gpus"
        ),
        count("num_machines", "nodes", usual=1),
        choice(
            "mixed_precision",
            "precision",
            {"no": None, "bf16": "bf16", "fp16": "fp16", "fp8": "fp8"},
        ),
        text("mixed_precision", "mixed_precision"),
        choice("distributed_type", "framework", _FRAMEWORKS, adds=False),
        switch("use_deepspeed", "framework", "deepspeed"),
        switch("use_cpu cpu", "device", "cpu"),
        Key("dynamo_config.dynamo_backend dynamo_backend", "compile", _compiles),
        count(_deepspeed("gradient_accumulation_steps"), "accumulation", adds=False),
        flag(_deepspeed("zero3_save_16bit_model"), "saves_whole_weights", when=_holds_deepspeed),
        Key(
            _deepspeed("zero3_init_flag"),
            "",
            lambda raw: None,
            lambda config, _: config["zero"] == 3,
            adds=False,
            serves="zero",
        ),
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
            adds=False,
            serves="gpus",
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
    unmodelled=rf"{fsdp.UNMODELLED}|.*nvme_path",
    unplanned=r"megatron_lm_config\..*|use_megatron_lm|tpu",
    settle=_settle,
    view=fsdp.mesh,
    limits=lambda found: {} if found.get("has_deepspeed_file") else limits(found),
    needs=deepspeed.needs,
    cautions=lambda old, new: (
        deepspeed.cautions(old, new) if new["framework"] == "deepspeed" else ()
    ),
)
