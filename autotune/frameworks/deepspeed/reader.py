"""DeepSpeed's JSON. Source: DeepSpeed 0.20.3, runtime/config.py and runtime/zero/config.py."""

from typing import Any

from autotune.frameworks.export import present
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Raws,
    Tool,
    choice,
    count,
    positive,
    switch,
    truth,
    whole_number,
    word,
)

_ZERO = "zero_optimization."
_OPTIMIZERS = dict.fromkeys(("Adam", "AdamW", "FusedAdam", "CPUAdam"), "adamw") | {"Muon": "muon"}


def stage(names: str, **more: Any) -> Key:
    return Key(names, "zero", whole_number, lambda config, _: config["zero"], usual=0, **more)


def offload_device(names: str, *means: str, **more: Any) -> Key:
    """NVMe is read as the host's RAM, which is faster, and `nvme_path` is named for it."""

    def write(config: Config, raws: Raws) -> str:
        return "cpu" if config["offload"] in means else "none"

    meanings = {"cpu": means[0], "nvme": means[0], "none": None}
    return Key(names, "offload", choice(names, "", meanings).read, write, usual="none", **more)


def settle_offload(found: Found) -> list[str]:
    if found.get("offload", "none") == "none" or found.get("zero") in (3, None):
        return []
    offloads = found["zero"] and (found["offload"] == "optimizer" or found.get("host_optimizer"))
    ignored, found["offload"] = found["offload"] == "full", "optimizer" if offloads else "none"
    return ["DeepSpeed ignores offload_param below ZeRO-3."] * ignored


def on_host(names: str, **more: Any) -> Key:
    return Key(names, "host_optimizer", lambda raw: word(raw).lower() in ("cpu", "nvme"), **more)


def settle_overlap(found: Found) -> None:
    if found.get("framework") == "deepspeed":
        found["overlaps"] = found.get("overlap_comm", found.get("zero", 3) == 3)
        found |= {} if found["overlaps"] else {"dp_overlap": False}


def _settle(found: Found) -> list[str]:
    """The engine's checkpointing works only where the model's code calls it."""
    notes = settle_offload(found)
    settle_overlap(found)
    if found.pop("configures_recompute", False) and "recompute" not in found:
        found["recompute"] = "full"
        notes.append("Since it configures activation_checkpointing, the model is taken to use it.")
    return notes


def needs(old: Config, new: Config) -> Config:
    """A run that moves to ZeRO-3 would otherwise save a checkpoint without its weights."""
    wanted = {
        "saves_whole_weights": old["zero"] != 3 == new["zero"],
        "overlaps": new["zero"] >= 2 and new.get("dp_overlap") and new["dp"] > 1,
    }
    return {key: True for key, on in wanted.items() if on and new["framework"] == "deepspeed"}


def cautions(old: Config, new: Config) -> tuple[str, ...]:
    return present(
        [
            old["zero"] != 3 == new["zero"]
            and "Under ZeRO-3 each rank loads the whole model, unless it is built under zero.Init. "
            "The Trainer sees to that if its arguments are made before the model.",
            old["offload"] == "none" != new["offload"]
            and "Offload needs DeepSpeed's CPU Adam, which the first launch compiles.",
        ]
    )


TOOL = Tool(
    title="DeepSpeed",
    marks=r"zero_optimization\..*|train_batch_size|train_micro_batch_size_per_gpu"
    r"|(bf16|fp16)\.enabled|steps_per_print|wall_clock_breakdown",
    defaults={"framework": "deepspeed", "zero": 0, "precision": "fp32", "accumulation": 1}
    | {"has_deepspeed_file": True},
    keys=(
        Key(
            "train_batch_size",
            "global_batch",
            positive,
            # With AutoTP, DeepSpeed would check it against all the ranks.
            lambda c, _: (
                None if c["tp"] > 1 and c["framework"] == "deepspeed" else c["global_batch"]
            ),
            adds=False,
            serves="tp",
        ),
        count("train_micro_batch_size_per_gpu", "micro_batch"),
        count("gradient_accumulation_steps", "accumulation"),
        switch("fp16.enabled", "precision", "fp16"),
        switch("bf16.enabled bfloat16.enabled", "precision", "bf16"),
        choice("optimizer.type", "optimizer", _OPTIMIZERS),
        switch("bf16.bf16_optimizer_states", "optimizer", "adamw-bf16"),
        choice(
            "data_types.grad_accum_dtype",
            "grad_precision",
            {"fp32": "fp32", "bf16": "bf16", "fp16": "bf16"},
        ),
        stage(_ZERO + "stage"),
        switch(_ZERO + "cpu_offload", "offload", "optimizer", "full", adds=False),
        offload_device(_ZERO + "offload_optimizer.device", "optimizer", "full"),
        on_host(_ZERO + "offload_optimizer.device"),
        offload_device(_ZERO + "offload_param.device", "full"),
        Key(
            _ZERO + "overlap_comm",
            "overlap_comm",
            truth,
            lambda c, _: c["dp_overlap"],
            serves="dp_overlap overlaps",
        ),
        switch(
            f"{_ZERO}stage3_gather_16bit_weights_on_model_save "
            f"{_ZERO}stage3_gather_fp16_weights_on_model_save",
            "saves_whole_weights",
        ),
        count("tensor_parallel.autotp_size", "tp", usual=1),
        count("pipeline.stages", "pp", adds=False),
        count("sequence_parallel_size", "cp", adds=False),
        Key(
            "activation_checkpointing.partition_activations "
            "activation_checkpointing.cpu_checkpointing",
            "configures_recompute",
            lambda raw: True,
        ),
        switch("activation_checkpointing.cpu_checkpointing", "activation_offload", adds=False),
        Key(
            "pipeline.activation_checkpoint_interval",
            "recompute",
            lambda raw: "full" if whole_number(raw) else "none",
            lambda config, _: int(config["recompute"] == "full"),
            adds=False,
        ),
    ),
    unmodelled=r"zero_optimization\.(.*bucket_size|sub_group_size|(stage3_)?max_(live|reuse).*"
    r"|.*persistence_threshold|zero_quantized.*|zero_hpz_partition_size|mics_shard_size|zenflow\..*"
    r"|offload_\w+\.(nvme_path|ratio|super_offload))|communication_data_type|compile\.deepcompile"
    r"|activation_checkpointing\.(partition_activations|contiguous_memory_optimization)"
    r"|(amp|torch_autocast|hybrid_engine|curriculum_learning|data_efficiency)\.enabled"
    r"|sparse_attention\.mode|fp16\.fp16_master_weights_and_grads",
    settle=_settle,
    needs=needs,
    cautions=cautions,
)
