"""`TrainingArguments`, as flags, JSON or YAML, with the arguments that scripts usually add to them.

Sources: transformers 5.27.1, training_args.py and the example scripts; TRL 1.20.
"""

from dataclasses import replace

from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.export import present
from autotune.frameworks.torch import fsdp
from autotune.frameworks.transformers import peft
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
    positive,
    switch,
    text,
    truth,
    word,
    words,
)
from autotune.frameworks.user_files.sections import Raw, Value

_ADAMW = ("torch_fused", "torch", "hf", "apex_fused", "torch_xla", "torch_npu_fused")
_ADAMW_8BIT = (
    "adamw_bnb_8bit",
    "adamw_8bit",
    "adamw_torch_8bit",
    "paged_adamw_8bit",
    "ao_adamw_8bit",
)
_OF_BITSANDBYTES = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit")
OPTIMIZERS = {
    **{f"adamw_{each}": "adamw" for each in _ADAMW},
    **dict.fromkeys(_ADAMW_8BIT, "adamw-8bit"),
    "paged_adamw_32bit": "adamw",
    "adafactor": "adafactor",
    "muon": "muon",
}
_KERNELS = {"sdpa": "sdpa", **{f"flash_attention_{n}": f"fa{n}" for n in (2, 3, 4)}, "eager": None}
_KERNELS |= {f"kernels-community/flash-attn{n}": f"fa{n or 2}" for n in ("", 2, 3, 4)}
_KERNELS |= {"kernels-community/vllm-flash-attn3": "fa3", "flash": "fa2"}
_USUAL_RANK = 16
_CHECKPOINTING = "gradient_checkpointing_kwargs."
DEFAULTS = {"framework": "torch", "zero": 0, "recompute": "none", "implementation": "transformers"}
DEFAULTS |= {"fused_loss": "none", "accumulation": 1}


def attention(names: str) -> tuple[Key, ...]:
    return (
        choice(names, "attention_kernel", _KERNELS),
        Key(names, "attention", lambda raw: "eager" if word(raw) == "eager" else None),
    )


def optimizer(name: str) -> tuple[Key, ...]:
    return (
        choice(name, "optimizer", OPTIMIZERS),
        Key(name, "bitsandbytes", lambda raw: raw in _OF_BITSANDBYTES),
    )


def limits(found: Found) -> Config:
    """bitsandbytes cannot update FSDP2's shards, and the optimizer is not ours to change."""
    is_plain = found["framework"] == "torch" and not found.get("zero")
    return {"zero": [0]} if is_plain and found.get("bitsandbytes") else {}


def _uses_fsdp(raws: Raws) -> bool:
    return is_on(raws, "fsdp")


def _fsdp_zero(raw: Raw) -> int | None:
    stages = [fsdp.STRATEGIES[each] for each in words(raw) if each in fsdp.STRATEGIES]
    return stages[0] if stages else 3 if _uses_fsdp({"fsdp": raw}) else None


def _fsdp_options(config: Config, raws: Raws) -> Value:
    """Writes the options as words, which every release takes, unless `fsdp_config` holds them."""
    old = raws.get("fsdp", "auto_wrap")
    if config["framework"] != "torch" or not config["zero"]:
        return None if _uses_fsdp(raws) else raws.get("fsdp")
    if word(old).lower() == "true" and any(key.startswith("fsdp_config") for key in raws):
        return True
    options = [fsdp.strategy(config["zero"], hybrid="hybrid" in word(old)), "auto_wrap"]
    options += ["offload"] * (config["offload"] != "none")
    return options if isinstance(old, list) else " ".join(options)


FSDP_KEYS = (
    Key("fsdp", "zero", _fsdp_zero, _fsdp_options, serves="offload"),
    Key("fsdp", "offload", lambda raw: "full" if "offload" in words(raw) else None),
    Key("fsdp", "shards_by_node", lambda raw: "hybrid" in word(raw) or None),
)
# Those that LLaMA-Factory, whose arguments extend the Trainer's, has too.
SHARED_KEYS = (
    count("per_device_train_batch_size per_gpu_train_batch_size", "micro_batch"),
    count("gradient_accumulation_steps", "accumulation", usual=1),
    switch("fp16", "precision", "fp16"),
    switch("bf16", "precision", "bf16"),
    *optimizer("optim"),
    flag("torch_compile", "compile"),
    switch("use_cpu no_cuda", "device", "cpu"),
    *FSDP_KEYS,
    *fsdp.keys(_uses_fsdp, prefixed=False, offload="cpu_offload"),
)
LINKS = (Link("deepspeed", deepspeed.TOOL), Link("fsdp_config", prefix="fsdp_config."))
UNMODELLED = (
    rf"{fsdp.UNMODELLED}|auto_find_batch_size|ddp_(bucket_cap_mb|find_unused_parameters)"
    r"|torch_empty_cache_steps|group_by_length|full_determinism|use_dora|optim_target_modules"
    r"|lora_modules_to_save|modules_to_save|freeze_\w+|tune_mm_\w+"
)


def _uses_lora(raws: Raws) -> bool:
    """Scripts that have a switch for it ignore the rank without that."""
    switches = [
        name for name in ("use_peft", "use_lora", "lora_enable", "use_peft_lora") if name in raws
    ]
    return is_on(raws, " ".join(switches)) if switches else "lora_r" in raws or "lora_rank" in raws


def _settle(found: Found) -> list[str]:
    if (
        found.get("recompute_every", 1) > 1
        and found.get("recompute") == "full"
        and "layers" in found
    ):
        found["recompute_layers"] = -(-found["layers"] // found["recompute_every"])
    if not found.get("uses_lora") or "lora_rank" in found:
        return []
    found["lora_rank"] = _USUAL_RANK
    return [f"They give no LoRA rank, so TRL's {_USUAL_RANK} is assumed (--lora-rank)."]


def cautions(old: Config, new: Config, raws: Raws) -> tuple[str, ...]:
    shards = new["framework"] == "torch" and new["zero"] > 0
    return present(
        [
            shards
            and new["accumulation"] > 1
            and not any(
                key.endswith("sync_each_batch") or key == "accelerator_config" for key in raws
            )
            and "While FSDP accumulates, each rank keeps whole gradients, and the plan has no room "
            "for that. Set "
            'accelerator_config {"gradient_accumulation_kwargs": {"sync_each_batch": true}}.',
            shards
            and not old["zero"]
            and raws.get("optim", raws.get("optimizer")) in _OF_BITSANDBYTES
            and "bitsandbytes cannot update FSDP2's shards: use the optimizer adamw_torch_8bit.",
        ]
    )


TOOL = Tool(
    title="TrainingArguments",
    marks=r"per_(device|gpu)_train_batch_size|gradient_checkpointing|model_name_or_path|output_dir"
    r"|num_train_epochs|optim|fsdp|use_liger_kernel|gradient_accumulation_steps",
    defaults=DEFAULTS | {"micro_batch": 8, "precision": "fp32"},
    keys=(
        text("model_name_or_path model_name model_id model_path model config_name", "model"),
        count(
            "max_length max_seq_length model_max_length block_size seq_length max_seq_len "
            "seq_len sequence_length context_length",
            "seq_len",
        ),
        *SHARED_KEYS,
        switch(
            "gradient_checkpointing activation_checkpointing", "recompute", "full", otherwise="none"
        ),
        Key(
            f"{_CHECKPOINTING}every_n_layers",
            "recompute_every",
            positive,
            lambda c, _: 1,
            adds=False,
            serves="recompute_layers",
        ),
        switch(f"{_CHECKPOINTING}offload", "activation_offload", adds=False),
        switch("use_liger_kernel use_liger", "fused_loss", "linear_cross_entropy"),
        switch("liger_kernel_config.cross_entropy", "fused_loss", "cross_entropy", adds=False),
        flag("activation_offloading", "activation_offload", adds=False),
        Key(
            "use_flash_attn use_flash_attention_2",
            "attention_kernel",
            lambda raw: "fa2" if truth(raw) else None,
        ),
        *attention("attn_implementation model_init_kwargs.attn_implementation"),
        switch("use_peft use_lora lora_enable use_peft_lora", "uses_lora"),
        count("lora_r lora_rank", "lora_rank", when=_uses_lora),
        switch("use_peft", "lora_targets", ("q", "v")),  # peft's choice for most models
        peft.targets("lora_target_modules target_modules", when=_uses_lora),
        *peft.quantised(),
        switch("use_4bit_quantization q_lora", "weight_bits", 4),
    ),
    links=(*LINKS, Link(_CHECKPOINTING[:-1], prefix=_CHECKPOINTING)),
    limits=limits,
    settle=_settle,
    unmodelled=rf"{UNMODELLED}|padding_free|parallelism_config.*|ref_model\w*|use_vllm|num_generations",
    cautions=cautions,
)
# TRL's command has other defaults than the Trainer.
TRL = replace(
    TOOL,
    title="TRL",
    defaults={**TOOL.defaults, "precision": "bf16", "recompute": "full", "seq_len": 1024},
    keys=tuple(replace(k, usual=None) if k.otherwise == "none" else k for k in TOOL.keys),
)
