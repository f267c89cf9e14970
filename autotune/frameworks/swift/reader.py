"""`swift sft` and `megatron sft`, with their flags or a YAML of them.

Source: ms-swift 4.6.0, arguments/, trainers/arguments.py, megatron/arguments and config/.
"""

from dataclasses import replace
from math import inf

from autotune.frameworks import launchers
from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.megatron import reader as megatron
from autotune.frameworks.transformers import peft
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Link,
    Raws,
    Tool,
    choice,
    count,
    presets,
    switch,
    text,
    truth,
    unplanned,
    word,
)

_ZERO: dict[str, Config] = {
    **{f"zero{n}": {"framework": "deepspeed", "zero": n} for n in range(4)},
    "zero2_offload": {"framework": "deepspeed", "zero": 2, "offload": "optimizer"},
    "zero3_offload": {"framework": "deepspeed", "zero": 3, "offload": "full"},
}
_FSDP: dict[str, Config] = {"fsdp2": {"framework": "torch", "zero": 3, "recompute": "full"}}
_TUNER = "tuner_type train_type sft_type"
_COMMON_KEYS = (
    text("model", "model"),  # --model_name is what the trained model is to call itself
    count("max_length", "seq_len"),
    count("packing_length", "seq_len"),
    text(_TUNER, "tuner"),
    choice("torch_dtype", "precision", {"bfloat16": "bf16", "float16": "fp16", "float32": "fp16"}),
    choice("torch_dtype", "weights_dtype", trainer.DTYPES),
    count("env.nnodes", "nodes", adds=False),
    count("env.nproc_per_node", "ranks_per_node", adds=False),
    launchers.devices("env.cuda_visible_devices"),
    *trainer.LENGTH_KEYS,
)


def _uses_lora(raws: Raws) -> bool:
    return all(word(raws.get(name, "lora")) == "lora" for name in _TUNER.split())


def _settle(found: Found) -> list[str]:
    if found.get("tuner", "full") not in ("lora", "full"):
        raise unplanned(f"ms-swift's tuner {found['tuner']}")
    if found.get("model_task", "causal_lm") != "causal_lm":
        raise unplanned(f"ms-swift's task {found['model_task']}")
    if found.get("visible_gpus", 0) >= 2 * found.get("ranks_per_node", inf):
        found["unplanned"] = "a model that ms-swift spreads over GPUs with device_map"
    if found.get("tuner") == "lora":
        found.setdefault("lora_rank", 8)
    if found.get("preset") in _ZERO:
        found |= {"dp_overlap": False, "saves_whole_weights": True}
    return trainer.settle(found)


def _settle_megatron(found: Found) -> list[str]:
    if found.get("tuner", "full") != "full":
        raise unplanned("LoRA on Megatron")
    if found.get("ep", 1) > 1 and found.get("tp", 1) > 1:
        found.setdefault("expert_tp", 1)
    megatron.settle_layout(found)
    return []


# Without NPROC_PER_NODE it starts one process, however many GPUs it sees.
VARIABLES = replace(launchers.TORCHRUN_VARIABLES, defaults={"ranks_per_node": 1})
_DEFAULTS = {"precision": "bf16", "precision_is_checkpoints": True}
TOOL = Tool(
    title="ms-swift",
    defaults=trainer.DEFAULTS
    | _DEFAULTS
    # Without --gradient_accumulation_steps it accumulates up to a batch of 16.
    | {"accumulation": None, "least_batch": 16, "micro_batch": 1, "recompute": "full"}
    | {"tuner": "lora", "weights_dtype": "bf16"},
    keys=(
        *_COMMON_KEYS,
        count("per_device_train_batch_size", "micro_batch"),
        count("gradient_accumulation_steps", "accumulation"),
        switch("fp16", "precision", "fp16"),
        switch("bf16", "precision", "bf16"),
        *trainer.optimizer("optim"),
        text("task_type", "model_task"),
        switch("gradient_checkpointing", "recompute", "full", otherwise="none", usual=True),
        count("lora_rank", "lora_rank", when=_uses_lora),
        peft.targets("target_modules", when=_uses_lora),
        choice("quant_bits quantization_bit", "weight_bits", {"0": None, "4": 4, "8": 8}),
        *trainer.attention("attn_impl"),
        switch("use_liger_kernel", "fused_loss", "linear_cross_entropy"),
        count("sequence_parallel_size", "cp", usual=1),
        count("deepspeed_autotp_size", "tp", adds=False),
        *presets("deepspeed", _ZERO),
        *presets("fsdp", _FSDP, plain={"framework": "torch", "zero": 0}),
        trainer.SYNC_EACH_BATCH,
    ),
    links=(
        Link("deepspeed", deepspeed.TOOL, presets=_ZERO),
        Link("fsdp", presets=_FSDP),
        trainer.ACCELERATOR_CONFIG,
    ),
    unmodelled=r"freeze_\w+|trainable_parameters\w*|modules_to_save|use_dora|zero_hpz_partition_size"
    r"|max_pixels|optimizer|tuner_backend",
    unplanned="use_galore|lisa_activated_layers|device_map",
    suspects={"global_batch": "batch_size", "precision": "dtype"},  # the names of its 2.x
    limits=trainer.limits,
    settle=_settle,
    needs=trainer.needs,
)


def _as_swift_has_it(key: Key) -> Key:
    """Its flags take a value, and three of them are on unless they are given."""
    if key.names == "recompute_granularity":
        names = ("selective", "full", "none")
        return choice(
            key.names, "recompute", dict(zip(names, names, strict=True)), usual="selective"
        )
    if key.names == "use_distributed_optimizer":
        return replace(key, read=lambda raw: int(truth(raw)), usual=True)
    return (
        replace(key, otherwise="none", usual=True)
        if key.names == "cross_entropy_loss_fusion"
        else key
    )


MEGATRON = replace(
    megatron.TOOL,
    title="ms-swift's Megatron",
    marks="(?!)",
    defaults=_DEFAULTS
    | {"framework": "megatron", "implementation": "native", "tuner": "full", "zero": 1}
    | {"micro_batch": 1, "global_batch": 16, "recompute": "selective"}
    | {"dp_overlap": False, "fused_loss": "cross_entropy"},
    keys=(
        *(key for key in _COMMON_KEYS if key.setting != "padding_free"),
        *(
            _as_swift_has_it(key)
            for key in megatron.LAYOUT_KEYS
            if key.setting not in ("chunk_layers", "virtual_stages")
        ),
        count("virtual_pipeline_model_parallel_size", "virtual_stages", adds=False),
    ),
    switches=False,
    separator="_",
    varies=("tp", "pp", "cp", "ep", "sequence_parallel", "recompute_layers"),
    limits=lambda found: {"zero": [0, 1]},
    settle=_settle_megatron,
)
